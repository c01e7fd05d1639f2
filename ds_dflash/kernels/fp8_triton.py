"""The GPU kernel behind ``ds_dflash.kernels.fp8``."""

import triton
import triton.language as tl
from torch import Tensor

TILE, WARPS = (64, 64), 4


@triton.jit
def store_cast(places: tl.tensor, values: tl.tensor, scale: tl.tensor, inside: tl.tensor) -> None:
    # The load is volatile so that two stores never share a conversion, which ptxas 12 miscompiles.
    scaled = values * (1 / tl.load(scale, volatile=True))
    tl.store(places, scaled.to(places.dtype.element_ty), mask=inside)


@triton.jit
def _cast_twice(
    source: tl.tensor,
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
    values = tl.load(source + row * WIDTH + column, mask=inside).to(tl.float32)
    store_cast(output + row * WIDTH + column, values, scale, inside)
    store_cast(transposed + column * HEIGHT + row, values, scale, inside)


def fill(output: Tensor, transposed: Tensor, source: Tensor, scale: Tensor) -> None:
    """All tensors are contiguous."""
    height, width = source.shape
    grid = triton.cdiv(width, TILE[1]), triton.cdiv(height, TILE[0])
    _cast_twice[grid](source, scale, output, transposed, height, width, *TILE, num_warps=WARPS)
