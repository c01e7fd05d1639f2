"""The drafter's gated MLP. ``both`` is [rows, 2 * width]: the gate, then the values that it lets through."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ds_dflash.kernels import fp8

Cast = tuple[Tensor, Tensor, Tensor]
"""From ``fp8.both_layouts``."""
_STEEPEST = 1.1
"""SiLU's largest slope."""


def gate(both: Tensor) -> Tensor:
    """For the backward pass, the compiler's own kernel would read everything once for each half."""
    return _Gate.apply(both) if both.is_cuda and both.requires_grad else _plain_gate(both)


def mlp_in_fp8(x: Tensor, gate_up: Tensor, down: Tensor, casts: tuple[Cast, Cast]) -> Tensor:
    """As two of ``fp8.trained_linear`` with ``gate`` between them, but with no wide tensor written twice."""
    if len(x) % fp8.ALIGNMENT:
        return mlp_in_fp8(F.pad(x, (0, 0, 0, -len(x) % fp8.ALIGNMENT)), gate_up, down, casts)[
            : len(x)
        ]
    return _Fp8Mlp.apply(x, gate_up, down, *casts[0], *casts[1])


def _plain_gate(both: Tensor) -> Tensor:
    opening, values = both.chunk(2, -1)
    return F.silu(opening) * values


@torch.library.custom_op("ds_dflash::gate_pass", mutates_args=())
def gate_pass(both: Tensor, upstream: Tensor | None, scale: Tensor | None) -> list[Tensor]:
    """The gate's output or, given ``upstream``, its gradient. With a ``scale`` it is in FP8, and transposed too."""
    results = _blanks(both, upstream, scale)
    if both.is_cuda:
        from ds_dflash.kernels import gated_triton

        gated_triton.fill(
            results, both.contiguous(), None if upstream is None else upstream.contiguous(), scale
        )
        return results
    opening, values = both.float().chunk(2, -1)
    result = F.silu(opening) * values
    if upstream is not None:
        slope = opening.sigmoid() * (1 + opening - F.silu(opening))
        result = torch.cat([upstream * values * slope, upstream * F.silu(opening)], 1)
    result = result if scale is None else result / scale
    return [blank.copy_(layout) for blank, layout in zip(results, (result, result.T), strict=False)]


@gate_pass.register_fake
def _blanks(both: Tensor, upstream: Tensor | None, scale: Tensor | None) -> list[Tensor]:
    rows, width = both.shape[0], both.shape[1] // 2 if upstream is None else both.shape[1]
    if scale is None:
        return [both.new_empty(rows, width)]
    dtype = fp8.E4M3 if upstream is None else fp8.E5M2
    return [both.new_empty(rows, width, dtype=dtype), both.new_empty(width, rows, dtype=dtype)]


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, both: Tensor) -> Tensor:
        ctx.save_for_backward(both)
        return _plain_gate(both)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        return gate_pass(ctx.saved_tensors[0], upstream, None)[0]


class _Fp8Mlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate_up: Tensor, down: Tensor, *casts: Tensor) -> Tensor:
        first, first_t, first_scale, second, second_t, second_scale = casts
        x_cast, x_t, x_scale = fp8.both_layouts(x)
        both = fp8.product(x_cast, first, x_scale, first_scale, fast=True)
        by_row = (
            torch.maximum(*both.float().abs().chunk(2, -1)).amax(-1),
            _plain_gate(both.float()).abs().amax(-1),
        )
        # As one tensor, or the compiler leaves the first to the backward pass, which would read ``both`` again.
        largest = torch.stack(by_row).amax(-1)
        scale = fp8.scale_for(largest[1], fp8.E4M3)
        gated, gated_t = gate_pass(both, None, scale)
        ctx.save_for_backward(
            x_t,
            x_scale,
            both,
            largest,
            gated_t,
            scale,
            first_t,
            first_scale,
            second_t,
            second_scale,
        )
        return fp8.product(gated, second, scale, second_scale, fast=True)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (
            x_t,
            x_scale,
            both,
            largest,
            gated_t,
            gated_scale,
            first_t,
            first_scale,
            second_t,
            second_scale,
        ) = ctx.saved_tensors
        cast, cast_t, scale = fp8.both_layouts(upstream, fp8.E5M2)
        for_gated = fp8.product(cast, second_t, scale, second_scale)
        for_down = fp8.product(cast_t, gated_t, scale, gated_scale)
        # A bound saves a pass over the gradient. It wastes a few of the 30 powers of two that the format spans.
        scale = fp8.scale_for(
            for_gated.abs().amax(-1).amax().float() * largest[0] * _STEEPEST, fp8.E5M2
        )
        cast, cast_t = gate_pass(both, for_gated, scale)
        for_gate_up = fp8.product(cast_t, x_t, scale, x_scale)
        return fp8.product(cast, first_t, scale, first_scale), for_gate_up, for_down, *[None] * 6
