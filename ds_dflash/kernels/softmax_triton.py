"""The GPU kernels behind ``ds_dflash.kernels.softmax``."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 4096
# ``_summarise`` finds a row's log-sum-exp and argmax. It reads the row in tiles [depth, lanes], so
# a *lane* is a column of the tile. Each of a warp's 32 threads has eight lanes.
_SUMMARISE_DEPTH = 4
_SUMMARISE_WARPS = 4
_SUMMARISE_LANES = 32 * 8 * _SUMMARISE_WARPS


@triton.jit
def _summarise(
    logits: tl.tensor,
    lse: tl.tensor,
    argmax: tl.tensor,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    tile = tl.arange(0, DEPTH)[:, None] * LANES + tl.arange(0, LANES)[None, :]
    # Each lane keeps its own running maximum and sum, so the lanes meet only once, after the loop.
    running_max = tl.full([LANES], -1e30, tl.float32)
    running_sum = tl.zeros([LANES], tl.float32)
    best_start = tl.zeros([LANES], tl.int32)
    for start in range(0, COLUMNS, DEPTH * LANES):
        in_bounds = start + tile < COLUMNS
        values = tl.load(logits + row * COLUMNS + start + tile, mask=in_bounds, other=float("-inf"))
        new_max = tl.maximum(running_max, tl.max(values.to(tl.float32), 0))
        rescaled = running_sum * tl.exp(running_max - new_max)
        running_sum = rescaled + tl.sum(tl.exp(values.to(tl.float32) - new_max[None, :]), 0)
        best_start = tl.where(new_max > running_max, start, best_start)
        running_max = new_max
    row_max = tl.max(running_max, 0)
    tl.store(lse + row, row_max + tl.log(tl.sum(running_sum * tl.exp(running_max - row_max), 0)))

    # Only the first tile that holds the maximum is read again, to find its column.
    first_start = tl.min(tl.where(running_max == row_max, best_start, COLUMNS), 0)
    column = tl.multiple_of(first_start, LANES) + tile
    best_tile = tl.load(logits + row * COLUMNS + column, mask=column < COLUMNS, other=float("-inf"))
    tl.store(
        argmax + row,
        tl.min(tl.where(best_tile.to(tl.float32) == row_max, column, COLUMNS - 1)).to(tl.int64),
    )


@triton.jit
def _scaled_softmax(
    logits: tl.tensor,
    lse: tl.tensor,
    factor: tl.tensor,
    output: tl.tensor,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(1).to(tl.int64)
    column = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(logits + row * COLUMNS + column, mask=column < COLUMNS, other=0.0)
    result = tl.exp(values.to(tl.float32) - tl.load(lse + row)) * tl.load(factor + row)
    output_ptr = output + row * COLUMNS + column
    tl.store(output_ptr, result.to(output.dtype.element_ty), mask=column < COLUMNS)


@triton.jit
def _group_maxima(
    values: tl.tensor,
    output: tl.tensor,
    groups: tl.tensor,
    WIDTH: tl.constexpr,
    GROUPS_PER_PROGRAM: tl.constexpr,
) -> None:
    group = tl.program_id(0).to(tl.int64) * GROUPS_PER_PROGRAM + tl.arange(0, GROUPS_PER_PROGRAM)
    in_bounds = group[:, None] < groups
    tile = tl.load(values + group[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :], mask=in_bounds)
    tl.store(output + group, tl.max(tile, 1).to(output.dtype.element_ty), mask=group < groups)


@triton.jit
def _top_p_threshold(
    probabilities: tl.tensor,
    thresholds: tl.tensor,  # int32: the bits of an fp32 number
    top_p: tl.tensor,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Search for one row's threshold, three bits in each pass over the row.

    The threshold is the smallest probability that top-p sampling keeps. A search by bits works
    because positive floats are ordered as their bits are.
    """
    row = tl.program_id(0).to(tl.int64)
    threshold = 0
    for step in range(10):
        pivots = threshold + (tl.arange(0, 8) << (27 - 3 * step))
        mass = tl.zeros([8, BLOCK], tl.float32)
        for start in range(0, COLUMNS, BLOCK):
            column = start + tl.arange(0, BLOCK)[None, :]
            in_bounds = column < COLUMNS
            values = tl.load(probabilities + row * COLUMNS + column, mask=in_bounds, other=0.0)
            mass += tl.where(values.to(tl.int32, bitcast=True) >= pivots[:, None], values, 0.0)
        threshold = tl.max(tl.where(tl.sum(mass, 1) >= top_p, pivots, threshold), 0)
    tl.store(thresholds + row, threshold)


def summarise(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Find the log-sum-exp and the argmax in one read of the logits."""
    assert logits.is_contiguous()
    rows, columns = logits.shape
    lse = logits.new_empty(rows, dtype=torch.float32)
    argmax = logits.new_empty(rows, dtype=torch.int64)
    _summarise[(rows,)](
        logits, lse, argmax, columns, _SUMMARISE_DEPTH, _SUMMARISE_LANES, num_warps=_SUMMARISE_WARPS
    )
    return lse, argmax


def scaled_softmax(logits: Tensor, lse: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """Read the logits once and write the result once, in place unless the type changes."""
    assert logits.is_contiguous()
    rows, columns = logits.shape
    output = logits if dtype == logits.dtype else torch.empty_like(logits, dtype=dtype)
    grid = (triton.cdiv(columns, _BLOCK), rows)
    _scaled_softmax[grid](
        logits, lse.contiguous(), factor.contiguous(), output, columns, _BLOCK, num_warps=8
    )
    return output


def group_maxima(groups: Tensor) -> Tensor:
    """Take the maximum over the last dimension, whose size is a small power of two.

    torch reduces so short a dimension at a fraction of the memory bandwidth.
    """
    width = groups.shape[-1]
    output = groups.new_empty(groups.shape[:-1])
    groups_per_program = _BLOCK // width
    grid = (triton.cdiv(output.numel(), groups_per_program),)
    _group_maxima[grid](groups.contiguous(), output, output.numel(), width, groups_per_program)
    return output


def top_p_threshold(probabilities: Tensor, top_p: float) -> Tensor:
    rows, columns = probabilities.shape
    thresholds = probabilities.new_empty(rows, 1, dtype=torch.int32)
    _top_p_threshold[(rows,)](
        probabilities.contiguous(), thresholds, top_p, columns, _BLOCK, num_warps=16
    )
    return thresholds.view(torch.float32)
