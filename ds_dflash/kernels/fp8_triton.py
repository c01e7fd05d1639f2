"""The GPU kernel behind ``ds_dflash.kernels.fp8``.

It reads a matrix once, and writes both the matrix and its transpose in FP8.
"""

import triton
import triton.language as tl
from torch import Tensor

TILE = 64
WARPS = 4


@triton.jit
def store_cast(pointer: tl.tensor, values: tl.tensor, scale: tl.tensor, mask: tl.tensor) -> None:
    """Store ``values / scale`` in the pointer's FP8 type."""
    # The load is volatile so that two stores never share a conversion, which ptxas 12 miscompiles.
    scaled = values * (1 / tl.load(scale, volatile=True))
    tl.store(pointer, scaled.to(pointer.dtype.element_ty), mask=mask)


@triton.jit
def _cast_twice(
    source: tl.tensor,
    scale: tl.tensor,
    output: tl.tensor,
    transposed: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = (tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None]).to(tl.int64)
    column = (tl.program_id(0) * TILE + tl.arange(0, TILE)[None, :]).to(tl.int64)
    in_bounds = (row < ROWS) & (column < COLUMNS)
    values = tl.load(source + row * COLUMNS + column, mask=in_bounds).to(tl.float32)
    store_cast(output + row * COLUMNS + column, values, scale, in_bounds)
    store_cast(transposed + column * ROWS + row, values, scale, in_bounds)


def cast_twice(output: Tensor, transposed: Tensor, source: Tensor, scale: Tensor) -> None:
    """Fill ``output`` and ``transposed`` with ``source / scale``. All tensors are contiguous."""
    rows, columns = source.shape
    _cast_twice[triton.cdiv(columns, TILE), triton.cdiv(rows, TILE)](
        source, scale, output, transposed, ROWS=rows, COLUMNS=columns, TILE=TILE, num_warps=WARPS
    )
