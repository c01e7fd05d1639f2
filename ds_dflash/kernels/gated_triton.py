"""The GPU kernel behind ``ds_dflash.kernels.gated``."""

import triton
import triton.language as tl
from torch import Tensor

from ds_dflash.kernels.fp8_triton import TILE, WARPS, store_cast


@triton.jit
def _gate_pass(
    both: tl.tensor,
    upstream: tl.tensor,
    scale: tl.tensor,
    output: tl.tensor,
    transposed: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = (tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    column = (tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]).to(tl.int64)
    inside = (row < HEIGHT) & (column < WIDTH)
    opening = tl.load(both + row * 2 * WIDTH + column, mask=inside).to(tl.float32)
    values = tl.load(both + row * 2 * WIDTH + WIDTH + column, mask=inside).to(tl.float32)
    share = tl.sigmoid(opening)
    if upstream is None:
        halves = (opening * share * values,)
    else:
        given = tl.load(upstream + row * WIDTH + column, mask=inside).to(tl.float32) * share
        halves = (given * values * (1 + opening - opening * share), given * opening)  # type: ignore[assignment]
    for half in tl.static_range(len(halves)):
        places = output + (row * len(halves) + half) * WIDTH + column
        if scale is None:
            tl.store(places, halves[half].to(output.dtype.element_ty), mask=inside)
        else:
            store_cast(places, halves[half], scale, inside)
            store_cast(
                transposed + (half * WIDTH + column) * HEIGHT + row, halves[half], scale, inside
            )


def fill(
    results: list[Tensor], both: Tensor, upstream: Tensor | None, scale: Tensor | None
) -> None:
    """All tensors are contiguous."""
    height, width = both.shape[0], both.shape[1] // 2
    grid = triton.cdiv(width, TILE[1]), triton.cdiv(height, TILE[0])
    _gate_pass[grid](
        both, upstream, scale, results[0], results[-1], height, width, *TILE, num_warps=WARPS
    )
