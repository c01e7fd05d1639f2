"""The limit on decoding one sequence: every token takes one reading of the weights."""

import time
from functools import cache
from typing import Any

import torch

from ds_dflash.kernels.fp8 import FrozenLinear
from ds_dflash.target.facts import active_values

_COPIED_BYTES = {"cuda": 1 << 30, "cpu": 1 << 27}


def limit_tokens_per_s(model: Any) -> float:
    return bytes_per_s(model.device) / bytes_per_token(model)


def bytes_per_token(model: Any) -> int:
    """The head and the layers, with as many experts as one token meets."""
    config, embedding = model.config.get_text_config(), model.get_input_embeddings().weight
    casts = sum(
        module.cast.nbytes for module in model.modules() if isinstance(module, FrozenLinear)
    )
    read = sum(
        active_values(name, weight, config) * weight.itemsize
        for name, weight in model.named_parameters()
        if weight is not embedding or weight is model.get_output_embeddings().weight
    )
    return read + casts


@cache
def bytes_per_s(device: torch.device) -> float:
    """In the best of five large copies, counting what is read and what is written."""
    source, copy = torch.zeros(2, _COPIED_BYTES[device.type], dtype=torch.uint8, device=device)
    module, times, repeats = torch.get_device_module(device), [], 8 if device.type == "cuda" else 1
    for _ in range(5):
        module.synchronize(device)
        started = time.perf_counter()
        for _ in range(repeats):
            copy.copy_(source)
        module.synchronize(device)
        times.append(time.perf_counter() - started)
    return 2 * repeats * source.nbytes / min(times)
