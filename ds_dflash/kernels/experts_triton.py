"""The GPU kernel behind ``ds_dflash.kernels.experts``. It reads and writes rows in place, so none is ever sorted."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor


class _Tiling(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int


# The fastest on an H100: for decoding, which waits for the weights, and for whole rows.
_FEW, _MANY = _Tiling(16, 64, 128, 4, 4), _Tiling(128, 256, 128, 8, 4)
# Ada and the small Blackwells have 99 KB of shared memory.
_MANY_IN_LITTLE_ROOM, _ROOM = _Tiling(64, 128, 128, 4, 3), 200_000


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
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    CHOICES: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    lane, tile = tl.arange(0, LANES), tl.program_id(1)
    starts = tl.load(ends + lane - 1, mask=(lane > 0) & (lane < EXPERTS), other=0)
    tiles = tl.cdiv(tl.load(ends + lane, mask=lane < EXPERTS, other=0) - starts, ROWS)
    before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(before.to(tl.int32), 0)
    if expert < EXPERTS:
        first = (
            tl.sum(tl.where(lane == expert, starts, 0) - tl.where(before, tiles * ROWS, 0), 0)
            + tile * ROWS
        )
        places, end = first + tl.arange(0, ROWS), tl.load(ends + expert)
        choices = tl.load(order + tl.minimum(places, end - 1))
        columns, inputs = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS), tl.arange(0, INPUTS)
        channels = expert.to(tl.int64) * HEIGHT + tl.minimum(columns, HEIGHT - 1)
        left = x + (choices // CHOICES)[:, None] * WIDTH + inputs[None, :]
        right = weights + channels[None, :] * WIDTH + inputs[:, None]
        total = tl.zeros([ROWS, OUTPUTS], tl.float32)
        for start in range(0, WIDTH, INPUTS):
            inside = start + inputs < WIDTH
            rows = tl.load(left + start, mask=inside[None, :], other=0.0)
            total = tl.dot(rows, tl.load(right + start, mask=inside[:, None], other=0.0), total)
        total *= tl.load(x_scale + choices // CHOICES)[:, None] * tl.load(scale + channels)[None, :]
        kept = (places < end)[:, None] & (columns < HEIGHT)[None, :]
        tl.store(
            output + choices[:, None] * HEIGHT + columns[None, :], total.to(tl.bfloat16), mask=kept
        )


def grouped_product(
    x: Tensor, x_scale: Tensor, weights: Tensor, scale: Tensor, order: Tensor, ends: Tensor
) -> Tensor:
    """All tensors are contiguous."""
    experts, outputs, _ = weights.shape
    properties: Any = torch.cuda.get_device_properties(x.device)
    roomy = properties.shared_memory_per_block_optin > _ROOM
    tiling = (
        _FEW if len(order) <= 2 * _FEW.rows * experts else _MANY if roomy else _MANY_IN_LITTLE_ROOM
    )
    output = x.new_empty(len(order), outputs, dtype=torch.bfloat16)
    # The host does not know the groups' sizes, so it allows each a tile that is not full.
    grid = (
        triton.cdiv(outputs, tiling.outputs),
        len(order) // tiling.rows + min(experts, len(order)),
    )
    sizes = *weights.shape, len(order) // len(x), triton.next_power_of_2(experts), *tiling[:3]
    _grouped_product[grid](
        x,
        x_scale,
        weights,
        scale,
        order,
        ends,
        output,
        *sizes,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    return output
