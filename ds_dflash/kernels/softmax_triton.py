"""The GPU kernels behind ``ds_dflash.kernels.softmax``."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_WIDTH = 4096
_DEPTH, _WARPS = 4, 4
"""For ``_summarise``, in which a thread has eight lanes and reads so many logits for each at a time."""


@triton.jit
def _summarise(
    logits: tl.tensor,
    lse: tl.tensor,
    best: tl.tensor,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    tile = tl.arange(0, DEPTH)[:, None] * LANES + tl.arange(0, LANES)[None, :]
    # Each lane keeps its own running maximum and sum, so the lanes meet only once, after the loop.
    top = tl.full([LANES], -1e30, tl.float32)
    total = tl.zeros([LANES], tl.float32)
    found = tl.zeros([LANES], tl.int32)
    for start in range(0, COLUMNS, DEPTH * LANES):
        values = tl.load(
            logits + row * COLUMNS + start + tile, mask=start + tile < COLUMNS, other=float("-inf")
        )
        higher = tl.maximum(top, tl.max(values.to(tl.float32), 0))
        total = total * tl.exp(top - higher) + tl.sum(
            tl.exp(values.to(tl.float32) - higher[None, :]), 0
        )
        found = tl.where(higher > top, start, found)
        top = higher
    overall = tl.max(top, 0)
    tl.store(lse + row, overall + tl.log(tl.sum(total * tl.exp(top - overall), 0)))
    # Only the tile in which the maximum first stood is searched for it.
    column = tl.multiple_of(tl.min(tl.where(top == overall, found, COLUMNS), 0), LANES) + tile
    again = tl.load(logits + row * COLUMNS + column, mask=column < COLUMNS, other=float("-inf"))
    tl.store(
        best + row,
        tl.min(tl.where(again.to(tl.float32) == overall, column, COLUMNS - 1)).to(tl.int64),
    )


@triton.jit
def _scaled_softmax(
    logits: tl.tensor,
    lse: tl.tensor,
    factor: tl.tensor,
    output: tl.tensor,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row = tl.program_id(1).to(tl.int64)
    column = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    values = tl.load(logits + row * COLUMNS + column, mask=column < COLUMNS, other=0.0).to(
        tl.float32
    )
    result = tl.exp(values - tl.load(lse + row)) * tl.load(factor + row)
    tl.store(
        output + row * COLUMNS + column, result.to(output.dtype.element_ty), mask=column < COLUMNS
    )


@triton.jit
def _maxima(
    values: tl.tensor,
    output: tl.tensor,
    groups: tl.tensor,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    group = tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS)
    tile = tl.load(
        values + group[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :], mask=group[:, None] < groups
    )
    tl.store(output + group, tl.max(tile, 1).to(output.dtype.element_ty), mask=group < groups)


@triton.jit
def _nucleus_floor(
    probabilities: tl.tensor,
    floors: tl.tensor,
    share: tl.tensor,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Positive floats are ordered as their bits are, so each pass over the row settles three more of the floor's."""
    row, floor = tl.program_id(0).to(tl.int64), 0
    for settled in range(10):
        pivots = floor + (tl.arange(0, 8) << (27 - 3 * settled))
        mass = tl.zeros([8, WIDTH], tl.float32)
        for start in range(0, COLUMNS, WIDTH):
            column = start + tl.arange(0, WIDTH)[None, :]
            values = tl.load(
                probabilities + row * COLUMNS + column, mask=column < COLUMNS, other=0.0
            )
            mass += tl.where(values.to(tl.int32, bitcast=True) >= pivots[:, None], values, 0.0)
        floor = tl.max(tl.where(tl.sum(mass, 1) >= share, pivots, floor), 0)
    tl.store(floors + row, floor)


def nucleus_floor(probabilities: Tensor, share: float) -> Tensor:
    rows, columns = probabilities.shape
    floors = probabilities.new_empty(rows, 1, dtype=torch.int32)
    _nucleus_floor[(rows,)](
        probabilities.contiguous(), floors, share, columns, _WIDTH, num_warps=16
    )
    return floors.view(torch.float32)


def maxima(groups: Tensor) -> Tensor:
    """Over the last dimension, a small power of two. torch reads such short runs at a fraction of the bandwidth."""
    output, at_once = groups.new_empty(groups.shape[:-1]), _WIDTH // groups.shape[-1]
    grid = (triton.cdiv(output.numel(), at_once),)
    _maxima[grid](groups.contiguous(), output, output.numel(), groups.shape[-1], at_once)
    return output


def summarise(logits: Tensor) -> tuple[Tensor, Tensor]:
    """One read of the logits."""
    assert logits.is_contiguous()
    rows, columns = logits.shape
    lse = logits.new_empty(rows, dtype=torch.float32)
    best = logits.new_empty(rows, dtype=torch.int64)
    _summarise[(rows,)](logits, lse, best, columns, _DEPTH, 32 * 8 * _WARPS, num_warps=_WARPS)
    return lse, best


def scaled_softmax(logits: Tensor, lse: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """One read and one write, in place unless the type changes."""
    assert logits.is_contiguous()
    rows, columns = logits.shape
    output = logits if dtype == logits.dtype else torch.empty_like(logits, dtype=dtype)
    grid = (triton.cdiv(columns, _WIDTH), rows)
    _scaled_softmax[grid](
        logits, lse.contiguous(), factor.contiguous(), output, columns, _WIDTH, num_warps=8
    )
    return output
