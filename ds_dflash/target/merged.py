"""Saving a target with its LoRA adapter merged and its weights dequantised, for serving.

That is the model that a drafter was trained on.
"""

import json
import shutil
from collections.abc import Iterator
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from ds_dflash.disk import usual_mode
from ds_dflash.errors import UserError, explained
from ds_dflash.target.location import GENERATION_CONFIG, INDEX, Location
from ds_dflash.target.shards import Unreadable, Weight, read_weight
from ds_dflash.target.weights import TargetWeights

_SHARD_VALUES = 1 << 31
"""The most elements in one safetensors file, unless a single tensor has more."""


def write_merged(
    folder: Path, weights: TargetWeights, base: Location, generation_config: Any, tokenizer: Any
) -> None:
    """Write a new model folder, which appears only once it is complete.

    Merged and dequantised weights are saved in bf16, or in fp32 if the base is. All other tensors
    are copied, including those of vision and audio towers.
    """
    hf_config = weights.plain_config
    dtype = torch.float32 if hf_config.dtype == torch.float32 else torch.bfloat16
    with (
        explained(f"Cannot write {folder}", OSError),
        TemporaryDirectory(dir=folder.parent) as scratch,
    ):
        partial = Path(scratch, "model")
        partial.mkdir()
        weight_map: dict[str, str] = {}
        for number, shard in enumerate(_read_in_shards(weights.by_name, dtype), 1):
            path = partial / f"model-{number:05}.safetensors"
            with usual_mode(path):
                save_file(shard, path, {"format": "pt"})
            weight_map |= dict.fromkeys(shard, path.name)
        index = {"metadata": {}, "weight_map": weight_map}
        (partial / INDEX).write_text(json.dumps(index, indent=2))
        for path in base.folder.glob("*processor_config.json"):
            shutil.copyfile(path, partial / path.name)
        hf_config.save_pretrained(partial)
        generation_config.to_json_file(partial / GENERATION_CONFIG)
        tokenizer.save_pretrained(partial)
        partial.rename(folder)


def _read_in_shards(weights: dict[str, Weight], dtype: torch.dtype) -> Iterator[dict[str, Tensor]]:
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
            shard = {}
            size = 0
        shard[name] = read_weight(weight, dtype)
        size += prod(weight.shape)
    yield shard
