"""The GPU kernel behind ``ds_dflash.kernels.swiglu``: ``silu(gate) * up``, or its gradient."""

import triton
import triton.language as tl
from torch import Tensor

from ds_dflash.kernels.fp8_triton import TILE, WARPS, store_cast


@triton.jit
def _swiglu_pass(
    gate_up: tl.tensor,
    grad_output: tl.tensor,
    scale: tl.tensor,
    output: tl.tensor,
    transposed: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = (tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None]).to(tl.int64)
    column = (tl.program_id(0) * TILE + tl.arange(0, TILE)[None, :]).to(tl.int64)
    in_bounds = (row < ROWS) & (column < WIDTH)
    gate = tl.load(gate_up + row * 2 * WIDTH + column, mask=in_bounds).to(tl.float32)
    up = tl.load(gate_up + row * 2 * WIDTH + WIDTH + column, mask=in_bounds).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    if grad_output is None:
        results = (gate * sigmoid * up,)
    else:
        grad = tl.load(grad_output + row * WIDTH + column, mask=in_bounds).to(tl.float32) * sigmoid
        grad_gate = grad * up * (1 + gate - gate * sigmoid)
        grad_up = grad * gate
        results = (grad_gate, grad_up)  # type: ignore[assignment]
    for part in tl.static_range(len(results)):
        output_ptr = output + (row * len(results) + part) * WIDTH + column
        if scale is None:
            tl.store(output_ptr, results[part].to(output.dtype.element_ty), mask=in_bounds)
        else:
            store_cast(output_ptr, results[part], scale, in_bounds)
            transposed_ptr = transposed + (part * WIDTH + column) * ROWS + row
            store_cast(transposed_ptr, results[part], scale, in_bounds)


def swiglu_pass(
    outputs: list[Tensor], gate_up: Tensor, grad_output: Tensor | None, scale: Tensor | None
) -> None:
    """Fill ``outputs`` with the activation or, given ``grad_output``, the gradient of ``gate_up``.

    With ``scale`` there are two outputs: the result divided by it in FP8, and the transpose of
    that. All tensors are contiguous.
    """
    rows = gate_up.shape[0]
    width = gate_up.shape[1] // 2
    _swiglu_pass[triton.cdiv(width, TILE), triton.cdiv(rows, TILE)](
        gate_up,
        grad_output,
        scale,
        outputs[0],
        outputs[-1],
        ROWS=rows,
        WIDTH=width,
        TILE=TILE,
        num_warps=WARPS,
    )
