"""Matrix products with FP8 operands and bf16 results."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ds_dflash.torch_private import scaled_mm

E4M3 = torch.float8_e4m3fn
E5M2 = torch.float8_e5m2
ALIGNMENT = 16
"""The FP8 units need a weight's sides to be multiples of this."""


def quantise(
    values: Tensor, dtype: torch.dtype = E4M3, per_row: bool = False
) -> tuple[Tensor, Tensor]:
    """FP8 values, and the fp32 scale (one, or [rows, 1]) that restores them."""
    largest = values.abs().amax(-1, keepdim=True)
    if not per_row:
        largest = largest.amax()
    limit, scale = torch.finfo(dtype).max, scale_for(largest, dtype)
    return (values.float() * scale.reciprocal()).clamp(-limit, limit).to(dtype), scale


def scale_for(largest: Tensor, dtype: torch.dtype) -> Tensor:
    return largest.float().clamp_min(1e-20) / torch.finfo(dtype).max


def product(
    left: Tensor, right: Tensor, left_scale: Tensor, right_scale: Tensor, fast: bool = False
) -> Tensor:
    """``left @ right.T`` for row-major FP8 matrices. ``fast`` accumulates coarsely, which long sums cannot afford."""
    return scaled_mm(left, right.t(), left_scale, right_scale, fast)


def both_layouts(weight: Tensor, dtype: torch.dtype = E4M3) -> tuple[Tensor, Tensor, Tensor]:
    """A matrix in FP8, its transpose for the backward pass, and their scale."""
    scale = scale_for(weight.abs().amax(-1).amax(), dtype)
    cast, transposed = _cast_twice(weight, scale, dtype)
    return cast, transposed, scale


@torch.library.custom_op("ds_dflash::cast_twice", mutates_args=())
def _cast_twice(values: Tensor, scale: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Kept from the compiler, whose kernel for it can corrupt the transpose (triton-lang/triton#11111)."""
    cast, transposed = _blanks(values, scale, dtype)
    if values.is_cuda:
        from ds_dflash.kernels import fp8_triton

        fp8_triton.fill(cast, transposed, values.contiguous(), scale)
        return cast, transposed
    return cast.copy_(values.float() * scale.reciprocal()), transposed.copy_(cast.T)


@_cast_twice.register_fake
def _blanks(values: Tensor, scale: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return values.new_empty(values.shape, dtype=dtype), values.new_empty(
        values.shape[::-1], dtype=dtype
    )


class TrainedProduct(torch.autograd.Function):
    """``x @ weight.T`` with one scale per tensor. The weight arrives cast, since it changes only once a step."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, cast: Tensor, cast_transposed: Tensor, scale: Tensor
    ) -> Tensor:
        x_cast, x_transposed, x_scale = both_layouts(x)
        ctx.save_for_backward(x_transposed, x_scale, cast_transposed, scale)
        return product(x_cast, cast, x_scale, scale, fast=True)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x_transposed, x_scale, cast_transposed, scale = ctx.saved_tensors
        cast, transposed, cast_scale = both_layouts(gradient, E5M2)
        for_x = (
            product(cast, cast_transposed, cast_scale, scale) if ctx.needs_input_grad[0] else None
        )
        return for_x, product(transposed, x_transposed, cast_scale, x_scale), None, None, None


def trained_linear(x: Tensor, weight: Tensor, cast: tuple[Tensor, Tensor, Tensor]) -> Tensor:
    """[rows, in] to [rows, out], with ``cast`` from ``both_layouts(weight)``."""
    rows = len(x)
    if rows % ALIGNMENT == 0:
        return TrainedProduct.apply(x, weight, *cast)
    # The weight's gradient sums over the rows, so they too must be aligned.
    return TrainedProduct.apply(F.pad(x, (0, 0, 0, -rows % ALIGNMENT)), weight, *cast)[:rows]


class FrozenLinear(nn.Module):
    """A frozen linear layer with one scale for each token and one for each output channel."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.cast, scale = quantise(linear.weight.detach(), per_row=True)
        self.scale = scale.flatten()
        self.one = torch.ones((), device=scale.device)
        self.bias = linear.bias

    def forward(self, x: Tensor) -> Tensor:
        x_cast, x_scale = quantise(x.flatten(0, -2), per_row=True)
        # The unscaled product is the faster kernel, and the compiler folds the scales into whatever reads it.
        output = (
            product(x_cast, self.cast, self.one, self.one, fast=True).float() * x_scale * self.scale
        )
        if self.bias is not None:
            output = output + self.bias
        return output.to(x.dtype).unflatten(0, x.shape[:-1])
