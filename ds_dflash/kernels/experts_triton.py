"""The GPU kernel behind ``ds_dflash.kernels.experts``: a grouped matrix product in FP8.

It gathers its inputs and scatters its outputs by index, so no activations are sorted by expert.
A *choice* is one pair of a token and an expert that the router sent it to. ``order`` lists the
choices' indices sorted by expert, and ``ends`` says where each expert's choices end in it.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor


class _Tiling(NamedTuple):
    """A tile's size along three dimensions, then Triton's ``num_warps`` and ``num_stages``."""

    choices: int
    outputs: int
    inputs: int
    warps: int
    stages: int


# These were the fastest on an H100: the first for decoding, which is bound by reading the weights,
# and the second for packed rows.
_FEW_TOKENS = _Tiling(16, 64, 128, 4, 4)
_MANY_TOKENS = _Tiling(128, 256, 128, 8, 4)
# Ada and the small Blackwells have only 99 KB of shared memory.
_MANY_TOKENS_SMALL_GPU = _Tiling(64, 128, 128, 4, 3)
_LARGE_SHARED_MEMORY_BYTES = 200_000


@triton.jit
def _grouped_product(
    x: tl.tensor,
    x_scale: tl.tensor,
    weights: tl.tensor,
    scale: tl.tensor,
    order: tl.tensor,
    ends: tl.tensor,
    output: tl.tensor,
    EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    CHOICES_PER_ROW: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    TILE_CHOICES: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    """Compute one tile of outputs for one tile of choices, which all have the same expert."""
    # Tiles are numbered expert by expert, so a running count of them gives this tile's expert.
    experts = tl.arange(0, PADDED_EXPERTS)
    tile = tl.program_id(1)
    starts = tl.load(ends + experts - 1, mask=(experts > 0) & (experts < EXPERTS), other=0)
    counts = tl.load(ends + experts, mask=experts < EXPERTS, other=0) - starts
    tiles = tl.cdiv(counts, TILE_CHOICES)
    is_earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(is_earlier.to(tl.int32), 0)
    if expert < EXPERTS:
        own_start = tl.where(experts == expert, starts, 0)
        earlier_tiles = tl.where(is_earlier, tiles * TILE_CHOICES, 0)
        first = tl.sum(own_start - earlier_tiles, 0) + tile * TILE_CHOICES
        order_index = first + tl.arange(0, TILE_CHOICES)
        end = tl.load(ends + expert)
        choices = tl.load(order + tl.minimum(order_index, end - 1))

        columns = tl.program_id(0) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
        inputs = tl.arange(0, TILE_INPUTS)
        channels = expert.to(tl.int64) * OUTPUTS + tl.minimum(columns, OUTPUTS - 1)
        x_ptr = x + (choices // CHOICES_PER_ROW)[:, None] * INPUTS + inputs[None, :]
        weight_ptr = weights + channels[None, :] * INPUTS + inputs[:, None]
        acc = tl.zeros([TILE_CHOICES, TILE_OUTPUTS], tl.float32)
        for start in range(0, INPUTS, TILE_INPUTS):
            in_bounds = start + inputs < INPUTS
            x_tile = tl.load(x_ptr + start, mask=in_bounds[None, :], other=0.0)
            weight_tile = tl.load(weight_ptr + start, mask=in_bounds[:, None], other=0.0)
            acc = tl.dot(x_tile, weight_tile, acc)

        row_scale = tl.load(x_scale + choices // CHOICES_PER_ROW)[:, None]
        acc *= row_scale * tl.load(scale + channels)[None, :]
        valid = (order_index < end)[:, None] & (columns < OUTPUTS)[None, :]
        output_ptr = output + choices[:, None] * OUTPUTS + columns[None, :]
        tl.store(output_ptr, acc.to(tl.bfloat16), mask=valid)


def grouped_product(
    x: Tensor, x_scale: Tensor, weights: Tensor, scale: Tensor, order: Tensor, ends: Tensor
) -> Tensor:
    """Launch the kernel on contiguous tensors."""
    experts, outputs, inputs = weights.shape
    choices = len(order)
    tiling = _pick_tiling(choices, experts, x.device)
    output = x.new_empty(choices, outputs, dtype=torch.bfloat16)
    # The host does not know each expert's count, so it allows for a part-filled tile for each.
    choice_tiles = choices // tiling.choices + min(experts, choices)
    _grouped_product[triton.cdiv(outputs, tiling.outputs), choice_tiles](
        x,
        x_scale,
        weights,
        scale,
        order,
        ends,
        output,
        EXPERTS=experts,
        OUTPUTS=outputs,
        INPUTS=inputs,
        CHOICES_PER_ROW=choices // len(x),
        PADDED_EXPERTS=triton.next_power_of_2(experts),
        TILE_CHOICES=tiling.choices,
        TILE_OUTPUTS=tiling.outputs,
        TILE_INPUTS=tiling.inputs,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    return output


def _pick_tiling(choices: int, experts: int, device: torch.device) -> _Tiling:
    if choices <= 2 * _FEW_TOKENS.choices * experts:
        return _FEW_TOKENS
    properties: Any = torch.cuda.get_device_properties(device)
    if properties.shared_memory_per_block_optin > _LARGE_SHARED_MEMORY_BYTES:
        return _MANY_TOKENS
    return _MANY_TOKENS_SMALL_GPU
