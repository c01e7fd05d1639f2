"""Matrix products with FP8 operands and bf16 results.

A *cast* is a tensor's values in FP8. Multiplying it by its fp32 *scale* restores them.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ds_dflash.torch_private import scaled_mm

E4M3 = torch.float8_e4m3fn
E5M2 = torch.float8_e5m2
ALIGNMENT = 16
"""A GPU's FP8 matrix products need a weight's sides to be multiples of this."""

BothLayouts = tuple[Tensor, Tensor, Tensor]
"""A matrix in FP8, its transpose for the backward pass, and their scale.

*Layout* here means the order of a matrix in memory: by rows or by columns.
"""


def quantise(
    values: Tensor, dtype: torch.dtype = E4M3, per_row: bool = False
) -> tuple[Tensor, Tensor]:
    """Return the cast and its scale, which is one number, or [rows, 1] with ``per_row``."""
    largest = values.abs().amax(-1, keepdim=True)
    if not per_row:
        largest = largest.amax()
    limit = torch.finfo(dtype).max
    scale = scale_for(largest, dtype)
    return (values.float() * scale.reciprocal()).clamp(-limit, limit).to(dtype), scale


def scale_for(largest: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the scale that maps the magnitude ``largest`` to the largest value of ``dtype``."""
    return largest.float().clamp_min(1e-20) / torch.finfo(dtype).max


def product(
    left: Tensor, right: Tensor, left_scale: Tensor, right_scale: Tensor, fast: bool = False
) -> Tensor:
    """Compute ``left @ right.T`` for row-major FP8 matrices.

    ``fast`` accumulates with less precision, which long sums cannot afford.
    """
    return scaled_mm(left, right.t(), left_scale, right_scale, fast)


def both_layouts(matrix: Tensor, dtype: torch.dtype = E4M3) -> BothLayouts:
    """Cast a matrix and its transpose, since a product reads only row-major operands."""
    scale = scale_for(matrix.abs().amax(-1).amax(), dtype)
    cast, transposed = _cast_twice(matrix, scale, dtype)
    return cast, transposed, scale


# This is a custom op to keep it from the compiler, whose kernel for it can corrupt the transpose
# (triton-lang/triton#11111).
@torch.library.custom_op("ds_dflash::cast_twice", mutates_args=())
def _cast_twice(values: Tensor, scale: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    cast, transposed = _empty_outputs(values, scale, dtype)
    if values.is_cuda:
        from ds_dflash.kernels import fp8_triton

        fp8_triton.cast_twice(cast, transposed, values.contiguous(), scale)
    else:
        cast.copy_(values.float() * scale.reciprocal())
        transposed.copy_(cast.T)
    return cast, transposed


@_cast_twice.register_fake
def _empty_outputs(values: Tensor, scale: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    cast = values.new_empty(values.shape, dtype=dtype)
    transposed = values.new_empty(values.shape[::-1], dtype=dtype)
    return cast, transposed


def trained_linear(x: Tensor, weight: Tensor, cast: BothLayouts) -> Tensor:
    """Compute ``x @ weight.T`` and its gradients in FP8, with one scale for each tensor.

    The caller keeps ``cast``, which is ``both_layouts(weight)``, since it changes only once a step.
    """
    rows = len(x)
    if rows % ALIGNMENT == 0:
        return _TrainedLinear.apply(x, weight, *cast)
    # The weight's gradient sums over the rows, so they too must be aligned.
    padded = F.pad(x, (0, 0, 0, -rows % ALIGNMENT))
    return _TrainedLinear.apply(padded, weight, *cast)[:rows]


class _TrainedLinear(torch.autograd.Function):
    """The forward and backward passes of ``trained_linear``.

    ``weight`` is passed only to receive its gradient. The suffix ``_t`` marks a transpose.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        weight_cast: Tensor,
        weight_t: Tensor,
        weight_scale: Tensor,
    ) -> Tensor:
        x_cast, x_t, x_scale = both_layouts(x)
        ctx.save_for_backward(x_t, x_scale, weight_t, weight_scale)
        return product(x_cast, weight_cast, x_scale, weight_scale, fast=True)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x_t, x_scale, weight_t, weight_scale = ctx.saved_tensors
        grad_cast, grad_t, grad_scale = both_layouts(grad_output, E5M2)
        grad_x = None
        if ctx.needs_input_grad[0]:
            grad_x = product(grad_cast, weight_t, grad_scale, weight_scale)
        grad_weight = product(grad_t, x_t, grad_scale, x_scale)
        return grad_x, grad_weight, None, None, None


class FrozenLinear(nn.Module):
    """A frozen linear layer in FP8, with a scale for each token and for each output channel."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.cast, scale = quantise(linear.weight.detach(), per_row=True)
        self.scale = scale.flatten()
        self.one = torch.ones((), device=scale.device)
        self.bias = linear.bias

    def forward(self, x: Tensor) -> Tensor:
        x_cast, x_scale = quantise(x.flatten(0, -2), per_row=True)
        # The unscaled product is the faster kernel, and the compiler folds the scales into
        # whatever reads its result.
        output = product(x_cast, self.cast, self.one, self.one, fast=True)
        output = output.float() * x_scale * self.scale
        if self.bias is not None:
            output = output + self.bias
        return output.to(x.dtype).unflatten(0, x.shape[:-1])
