"""The target's frozen head, with a backward pass that needs no saved logits.

A loss reads only a few logits of each slot and their log-sum-exp. Its gradient for all logits is therefore a multiple
of the softmax plus a few entries. That is written over the logits and multiplied back at once, so the head costs two
products and only one chunk of logits ever exists.
"""

from typing import Any

import torch
from torch import Tensor

from ds_dflash.kernels import fp8
from ds_dflash.kernels.softmax import scaled_softmax, summarise, widen


class _KnownGradient(torch.autograd.Function):
    """A zero whose gradient with respect to ``source`` is given."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, gradient: Tensor) -> Tensor:
        ctx.save_for_backward(gradient)
        return source.new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return ctx.saved_tensors[0] * upstream, None


class FrozenHead:
    """``weight`` is [vocabulary, H]. With ``use_fp8``, training runs its products in FP8."""

    def __init__(self, weight: Tensor, use_fp8: bool = False) -> None:
        self.weight = weight
        self.cast = fp8.both_layouts(weight) if use_fp8 else None


class Logits:
    """One chunk's logits: ``hidden @ head.T``, plus ``code @ table.T`` if there is a trained ``bias`` (code, table)."""

    def __init__(
        self, head: FrozenHead, hidden: Tensor, bias: tuple[Tensor, Tensor] | None = None
    ) -> None:
        self._head, self.hidden, self.bias = head, hidden, bias
        self._cast = head.cast if hidden.requires_grad else None
        with torch.no_grad():
            if self._cast is None:
                self.values = hidden @ head.weight.T
            else:
                cast, scale = fp8.quantise(hidden)
                self.values = fp8.product(cast, self._cast[0], scale, self._cast[2], fast=True)
            if bias is not None:
                self.values.addmm_(bias[0], bias[1].T)
            self.lse, self.best = summarise(self.values)
        self.lse.requires_grad_(hidden.requires_grad)

    def pick(self, ids: Tensor) -> Tensor:
        """The logits of ``ids`` [slots, k], which may repeat. Call it once; a loss may use these and ``lse``."""
        self._ids = ids
        self._picked = widen(self.values.gather(1, ids)).requires_grad_(self.hidden.requires_grad)
        return self._picked

    def connect(self, loss: Tensor) -> Tensor:
        """``loss``, with its gradient passed on to ``hidden`` and ``bias``. Frees the logits."""
        if loss.requires_grad:
            for_picked, for_lse = torch.autograd.grad(
                loss, (self._picked, self.lse), retain_graph=True
            )
            with torch.no_grad():
                gradients = self._backward(for_picked, for_lse)
            for source, gradient in zip((self.hidden, *(self.bias or ())), gradients, strict=True):
                loss = loss + _KnownGradient.apply(source, gradient)
        del self.values
        return loss

    def _backward(self, for_picked: Tensor, for_lse: Tensor) -> list[Tensor]:
        # Where the two parts nearly cancel, they meet here in fp32, before anything is rounded.
        same = self._ids[:, :, None] == self._ids[:, None, :]
        entries = (same * for_picked[:, None, :]).sum(-1) + for_lse[:, None] * (
            self._picked - self.lse[:, None]
        ).exp()
        if self._cast is not None and self.bias is None:
            return [self._backward_in_fp8(entries, for_lse, self._cast)]
        gradient = scaled_softmax(self.values, self.lse, for_lse, self.values.dtype)
        gradient.scatter_(1, self._ids, entries.to(gradient.dtype))
        if self.bias is None:
            return [gradient @ self._head.weight]
        code, table = self.bias
        return [gradient @ self._head.weight, gradient @ table, gradient.T @ code]

    def _backward_in_fp8(
        self, entries: Tensor, for_lse: Tensor, cast: tuple[Tensor, Tensor, Tensor]
    ) -> Tensor:
        top = (self.values.gather(1, self.best[:, None])[:, 0] - self.lse).exp()
        largest = torch.maximum(for_lse.abs() * top, entries.abs().amax(1))
        scale = largest.clamp_min(1e-20) / torch.finfo(fp8.E4M3).max
        gradient = scaled_softmax(self.values, self.lse, for_lse / scale, fp8.E4M3)
        gradient.view(torch.uint8).scatter_(
            1, self._ids, (entries / scale[:, None]).to(fp8.E4M3).view(torch.uint8)
        )
        unscaled = fp8.product(gradient, cast[1], torch.ones_like(cast[2]), cast[2])
        return (unscaled * scale[:, None]).to(self.hidden.dtype)
