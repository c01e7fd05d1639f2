"""Saving an adapted target as the plain model that a drafter was trained on, for an engine to serve."""

import json
import shutil
from collections.abc import Iterator
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import save_file
from torch import Tensor

from ds_dflash.config.models import TargetConfig
from ds_dflash.disk import usual_mode
from ds_dflash.errors import UserError, explained
from ds_dflash.target.location import INDEX, locate
from ds_dflash.target.shards import Stored, Unreadable, Weight
from ds_dflash.target.stop_tokens import read_generation_config
from ds_dflash.target.tokenizer import load_tokenizer
from ds_dflash.target.weights import TargetWeights, local_folder

_SHARD_VALUES = 1 << 31


def save_merged(target: TargetConfig, folder: Path) -> None:
    """What is merged or expanded is saved in bf16, or in fp32 if the base is. Towers and all else are copied."""
    if folder.exists():
        raise UserError(f"{folder} exists already; name a new folder.")
    (weights := TargetWeights(target)).check()
    local_folder(target)
    config, files = weights.whole_config, dict[str, str]()
    dtype = torch.float32 if config.dtype == torch.float32 else torch.bfloat16
    with (
        explained(f"Cannot write {folder}", OSError),
        TemporaryDirectory(dir=folder.parent) as scratch,
    ):
        (draft := Path(scratch, "model")).mkdir()
        for number, shard in enumerate(_shards(weights.by_name, dtype), 1):
            with usual_mode(draft / (name := f"model-{number:05}.safetensors")):
                save_file(shard, draft / name, {"format": "pt"})
            files |= dict.fromkeys(shard, name)
        (draft / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": files}, indent=2))
        for path in locate(target).base.folder.glob("*processor_config.json"):
            shutil.copyfile(path, draft / path.name)
        config.save_pretrained(draft)
        read_generation_config(target).to_json_file(draft / "generation_config.json")
        load_tokenizer(target).save_pretrained(draft)
        draft.rename(folder)


def _shards(weights: dict[str, Weight], dtype: torch.dtype) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for name, weight in weights.items():
        if isinstance(weight, Unreadable):
            raise UserError(f"The target cannot be saved merged: {weight.cause}.")
        if ".lora_" in name:
            raise UserError(
                f"The target cannot be saved merged: its base has no weight for {name}."
            )
        if shard and size + prod(weight.shape) > _SHARD_VALUES:
            yield shard
            shard, size = {}, 0
        shard[name] = weight.read() if isinstance(weight, Stored) else weight.compute(dtype)
        size += prod(weight.shape)
    yield shard
