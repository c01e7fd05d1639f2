"""The drafter's MLP, whose activation is SwiGLU: ``silu(gate) * up``.

Throughout, ``gate_up`` is [rows, 2 * width]: the outputs of the gate and the up projections.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ds_dflash.kernels import fp8

_MAX_SILU_SLOPE = 1.1
"""An upper bound on the derivative of SiLU."""


def swiglu(gate_up: Tensor) -> Tensor:
    """Return the activation, [rows, width]."""
    # For the backward pass, the compiler's own kernel would read everything once for each half.
    if gate_up.is_cuda and gate_up.requires_grad:
        return _SwiGlu.apply(gate_up)
    return _plain_swiglu(gate_up)


def mlp_in_fp8(
    x: Tensor,
    gate_up_weight: Tensor,
    down_weight: Tensor,
    casts: tuple[fp8.BothLayouts, fp8.BothLayouts],  # FP8 copies of the two weights
) -> Tensor:
    """Compute ``fp8.trained_linear``, ``swiglu`` and ``fp8.trained_linear`` as one operation.

    Unlike the three calls, it writes no tensor of the MLP's width twice.
    """
    rows = len(x)
    if rows % fp8.ALIGNMENT:
        padded = F.pad(x, (0, 0, 0, -rows % fp8.ALIGNMENT))
        return mlp_in_fp8(padded, gate_up_weight, down_weight, casts)[:rows]
    return _Fp8Mlp.apply(x, gate_up_weight, down_weight, *casts[0], *casts[1])


def _plain_swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return F.silu(gate) * up


@torch.library.custom_op("ds_dflash::swiglu_pass", mutates_args=())
def swiglu_pass(gate_up: Tensor, grad_output: Tensor | None, scale: Tensor | None) -> list[Tensor]:
    """Compute the activation or, given ``grad_output``, the gradient of ``gate_up``.

    Without ``scale``, the list holds only that result. With ``scale``, it holds the result divided
    by ``scale`` in FP8, and then the transpose of that.
    """
    outputs = _empty_outputs(gate_up, grad_output, scale)
    if gate_up.is_cuda:
        from ds_dflash.kernels import swiglu_triton

        if grad_output is not None:
            grad_output = grad_output.contiguous()
        swiglu_triton.swiglu_pass(outputs, gate_up.contiguous(), grad_output, scale)
        return outputs
    gate, up = gate_up.float().chunk(2, -1)
    if grad_output is None:
        result = F.silu(gate) * up
    else:
        slope = gate.sigmoid() * (1 + gate - F.silu(gate))
        result = torch.cat([grad_output * up * slope, grad_output * F.silu(gate)], 1)
    if scale is not None:
        result = result / scale
        outputs[1].copy_(result.T)
    outputs[0].copy_(result)
    return outputs


@swiglu_pass.register_fake
def _empty_outputs(
    gate_up: Tensor, grad_output: Tensor | None, scale: Tensor | None
) -> list[Tensor]:
    rows, width = gate_up.shape
    if grad_output is None:
        width = width // 2
    if scale is None:
        return [gate_up.new_empty(rows, width)]
    dtype = fp8.E4M3 if grad_output is None else fp8.E5M2
    cast = gate_up.new_empty(rows, width, dtype=dtype)
    transposed = gate_up.new_empty(width, rows, dtype=dtype)
    return [cast, transposed]


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor) -> Tensor:
        ctx.save_for_backward(gate_up)
        return _plain_swiglu(gate_up)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Tensor:
        return swiglu_pass(ctx.saved_tensors[0], grad_output, None)[0]


class _Fp8Mlp(torch.autograd.Function):
    """The forward and backward passes of ``mlp_in_fp8``.

    ``w1`` is the weight of the gate and up projections, and ``w2`` that of the down projection.
    Names that end in ``_cast`` are FP8 copies, and those that end in ``_t`` are their transposes.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, w1: Tensor, w2: Tensor, *casts: Tensor) -> Tensor:
        w1_cast, w1_t, w1_scale, w2_cast, w2_t, w2_scale = casts
        x_cast, x_t, x_scale = fp8.both_layouts(x)
        gate_up = fp8.product(x_cast, w1_cast, x_scale, w1_scale, fast=True)
        gate_up_max = torch.maximum(*gate_up.float().abs().chunk(2, -1)).amax(-1)
        hidden_max = _plain_swiglu(gate_up.float()).abs().amax(-1)
        # Unless the two maxima are one tensor, the compiler leaves ``gate_up_max`` to the backward
        # pass, which would then read ``gate_up`` again.
        maxima = torch.stack((gate_up_max, hidden_max)).amax(-1)
        hidden_scale = fp8.scale_for(maxima[1], fp8.E4M3)
        hidden, hidden_t = swiglu_pass(gate_up, None, hidden_scale)
        ctx.save_for_backward(
            x_t, x_scale, gate_up, maxima, hidden_t, hidden_scale, w1_t, w1_scale, w2_t, w2_scale
        )
        return fp8.product(hidden, w2_cast, hidden_scale, w2_scale, fast=True)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x_t, x_scale, gate_up, maxima, hidden_t, hidden_scale, w1_t, w1_scale, w2_t, w2_scale = (
            ctx.saved_tensors
        )
        grad, grad_t, grad_scale = fp8.both_layouts(grad_output, fp8.E5M2)
        grad_hidden = fp8.product(grad, w2_t, grad_scale, w2_scale)
        grad_w2 = fp8.product(grad_t, hidden_t, grad_scale, hidden_scale)

        # Scaling by an upper bound saves a pass over the gradient of ``gate_up``. It wastes a few
        # of the 30 powers of two that E5M2 spans.
        bound = grad_hidden.abs().amax(-1).amax().float() * maxima[0] * _MAX_SILU_SLOPE
        grad_scale = fp8.scale_for(bound, fp8.E5M2)
        grad, grad_t = swiglu_pass(gate_up, grad_hidden, grad_scale)
        grad_w1 = fp8.product(grad_t, x_t, grad_scale, x_scale)
        grad_x = fp8.product(grad, w1_t, grad_scale, w1_scale)
        return grad_x, grad_w1, grad_w2, None, None, None, None, None, None
