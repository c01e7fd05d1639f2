"""Turns a KV cache to FP8, with a scale for each head that a pass over random tokens gives.

The scales depend on the models alone, so a response does not depend on what was written before it.
"""

import random
from collections.abc import Hashable

import torch
from torch import Tensor

from ds_dflash.decoding.cache import KVCache
from ds_dflash.decoding.model_runner import ModelRunner, SequenceInput
from ds_dflash.decoding.scheduler import pages_for
from ds_dflash.errors import UserError, setting_name
from ds_dflash.kernels.fp8 import E4M3, scale_for
from ds_dflash.kernels.paged import AttentionOptions, BatchMetadata, paged_attention, to_fp8

_TOKENS = 256
_HEADROOM = 16
"""Other text may give values so many times as large before they saturate. FP8 has the same relative
precision over a range of 28,000, so small values lose nothing by it."""
_MAX_ERROR = 1 / 3
"""The most that the cache may change a layer's attention output, relative to its size. It is three
times what SmolLM2's worst layer shows."""


class _MeasuringCache(KVCache):
    """An unquantised cache for one pass, which finds each layer's scales and what FP8 changes."""

    def __init__(self) -> None:
        super().__init__(pages=pages_for(_TOKENS), slots=1)
        self.found_scales: dict[Hashable, Tensor] = {}
        self.errors: dict[Hashable, Tensor] = {}

    def write(self, layer: Hashable, key: Tensor, value: Tensor, batch: BatchMetadata) -> None:
        super().write(layer, key, value, batch)
        largest = torch.stack([key.abs().amax((0, 2)), value.abs().amax((0, 2))])
        self.found_scales[layer] = scale_for(_HEADROOM * largest, E4M3)

    def attend(
        self, layer: Hashable, query: Tensor, batch: BatchMetadata, options: AttentionOptions
    ) -> Tensor:
        exact = super().attend(layer, query, batch, options)
        scales = self.found_scales[layer]
        keys, values = map(to_fp8, self.attention_layers[layer], scales)
        rounded = paged_attention(query, keys, values, batch, options, scales)
        self.errors[layer] = (rounded - exact).float().norm() / exact.float().norm()
        return exact


def use_fp8_cache(runner: ModelRunner, vocab_size: int, context_tokens: int) -> None:
    """Give the runner an empty FP8 cache. Refuses a target whose attention it would spoil."""
    measuring = _MeasuringCache()
    runner.cache = measuring
    tokens = random.Random(0).choices(range(vocab_size), k=min(_TOKENS, context_tokens))
    runner.prefill([SequenceInput(tokens, 0, range(measuring.pages), slot=0, uniforms=[0.0])])
    error = max(map(float, measuring.errors.values()), default=0)
    if error > _MAX_ERROR:
        raise UserError(
            f"An FP8 KV cache would change the output of one of this target's attention layers by "
            f"{error:.0%}, as happens when a few channels of the keys dwarf the rest. "
            f"Set {setting_name('generate.fp8_cache')} to false."
        )
    runner.cache = KVCache()
    runner.cache.scales = measuring.found_scales
