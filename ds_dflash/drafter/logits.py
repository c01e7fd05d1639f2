"""The target's frozen LM head, with a backward pass that needs no saved logits.

A loss reads only a few logits of each slot, and their log-sum-exp. Its gradient for all the logits
is therefore a multiple of the softmax plus a few entries. That gradient is written over the logits
and multiplied back through the head at once. So the head costs two matrix products. The loss goes
through the slots in *chunks*, and only one chunk's logits ever exist.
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
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return ctx.saved_tensors[0] * grad_output, None


class FrozenHead:
    """The head's weight [vocabulary, hidden]. With ``use_fp8``, training multiplies in FP8."""

    def __init__(self, weight: Tensor, use_fp8: bool = False) -> None:
        self.weight = weight
        self.cast = fp8.both_layouts(weight) if use_fp8 else None
        """The weight in FP8, its transpose, and their scale."""


class Logits:
    """One chunk's logits: ``hidden @ head.T``, plus ``code @ table.T`` if there is a ``bias``.

    ``bias`` is a variant's trained correction of a low rank r, as its two factors: ``code``
    [slots, r] and ``table`` [vocabulary, r]. ``values`` [slots, vocabulary] holds the logits,
    ``lse`` their log-sum-exp, and ``best`` their argmax.

    Autograd does not see the product. So compute the loss from ``pick`` and ``lse``, and pass it
    through ``connect``.
    """

    def __init__(
        self, head: FrozenHead, hidden: Tensor, bias: tuple[Tensor, Tensor] | None = None
    ) -> None:
        self.hidden = hidden
        self.bias = bias
        self._head = head
        self._cast = head.cast if hidden.requires_grad else None
        with torch.no_grad():
            if self._cast is None:
                self.values = hidden @ head.weight.T
            else:
                head_cast, _, head_scale = self._cast
                cast, scale = fp8.quantise(hidden)
                self.values = fp8.product(cast, head_cast, scale, head_scale, fast=True)
            if bias is not None:
                code, table = bias
                self.values.addmm_(code, table.T)
            self.lse, self.best = summarise(self.values)
        self.lse.requires_grad_(hidden.requires_grad)

    def pick(self, ids: Tensor) -> Tensor:
        """Return the logits of ``ids`` [slots, k], which may repeat.

        Call it once. A loss gets a gradient through the result and through ``lse``.
        """
        self._ids = ids
        self._picked = widen(self.values.gather(1, ids)).requires_grad_(self.hidden.requires_grad)
        return self._picked

    def connect(self, loss: Tensor) -> Tensor:
        """Return ``loss``, connected to ``hidden`` and ``bias`` for autograd. Free the logits."""
        if loss.requires_grad:
            grad_picked, grad_lse = torch.autograd.grad(
                loss, (self._picked, self.lse), retain_graph=True
            )
            with torch.no_grad():
                gradients = self._backward(grad_picked, grad_lse)
            sources = [self.hidden] if self.bias is None else [self.hidden, *self.bias]
            for source, gradient in zip(sources, gradients, strict=True):
                loss = loss + _KnownGradient.apply(source, gradient)
        del self.values
        return loss

    def _backward(self, grad_picked: Tensor, grad_lse: Tensor) -> list[Tensor]:
        """Return the gradient of ``hidden``, then those of the bias's code and table."""
        # A picked logit's gradient has two parts that can nearly cancel, so they are added here in
        # fp32, before anything is rounded.
        same_id = self._ids[:, :, None] == self._ids[:, None, :]
        direct = (same_id * grad_picked[:, None, :]).sum(-1)
        through_lse = grad_lse[:, None] * (self._picked - self.lse[:, None]).exp()
        grad_at_ids = direct + through_lse
        if self._cast is not None and self.bias is None:
            return [self._backward_in_fp8(grad_at_ids, grad_lse, self._cast)]
        gradient = scaled_softmax(self.values, self.lse, grad_lse, self.values.dtype)
        gradient.scatter_(1, self._ids, grad_at_ids.to(gradient.dtype))
        if self.bias is None:
            return [gradient @ self._head.weight]
        code, table = self.bias
        return [gradient @ self._head.weight, gradient @ table, gradient.T @ code]

    def _backward_in_fp8(
        self, grad_at_ids: Tensor, grad_lse: Tensor, cast: fp8.BothLayouts
    ) -> Tensor:
        """Return the gradient of ``hidden``. The logits' gradient gets an FP8 scale for each slot.

        ``grad_at_ids`` [slots, k] is the whole gradient of the logits that ``pick`` returned.
        """
        _, head_transposed, head_scale = cast
        top_probability = (self.values.gather(1, self.best[:, None])[:, 0] - self.lse).exp()
        largest = torch.maximum(grad_lse.abs() * top_probability, grad_at_ids.abs().amax(1))
        scale = largest.clamp_min(1e-20) / torch.finfo(fp8.E4M3).max
        gradient = scaled_softmax(self.values, self.lse, grad_lse / scale, fp8.E4M3)
        grad_at_ids = (grad_at_ids / scale[:, None]).to(fp8.E4M3)
        gradient.view(torch.uint8).scatter_(1, self._ids, grad_at_ids.view(torch.uint8))
        unscaled = fp8.product(gradient, head_transposed, torch.ones_like(head_scale), head_scale)
        return (unscaled * scale[:, None]).to(self.hidden.dtype)
