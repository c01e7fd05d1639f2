"""Changing a saved target's tensors and config."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

from ds_dflash.config.models import TargetConfig
from ds_dflash.target.model import Target


def rewrite(source, folder, change):
    """Copy a checkpoint as one file, with its weights and config passed through ``change``."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model*"))
    weights = {name: value for shard in source.glob("*.safetensors") for name, value in load_file(shard).items()}
    config = json.loads((source / "config.json").read_text())
    change(weights, config)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def target_at(folder, **settings):
    return Target(TargetConfig(model=str(folder), **settings))


def load(folder, precision="fp32", **settings):
    return target_at(folder, **settings).load(torch.device("cpu"), precision)
