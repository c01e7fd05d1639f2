"""Choosing the next token."""

from dataclasses import dataclass

import torch
from torch import Tensor

NOT_FINITE = -1


@dataclass(frozen=True)
class Sampling:
    """Temperature, then top-k, then top-p. Temperature 0 is greedy."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int | None = None

    def choose(self, logits: Tensor, uniforms: Tensor) -> Tensor:
        """A token for each row of `logits` [rows, vocabulary], or `NOT_FINITE` where the model has overflowed.

        All randomness comes from `uniforms` [rows], so a response does not depend on which others share its batch.
        """
        best, tokens = logits.max(-1)
        if self.temperature > 0:
            tokens = self._draw(logits.float() - best[:, None], uniforms)
        return torch.where(best.isfinite(), tokens, NOT_FINITE)

    def _draw(self, logits: Tensor, uniforms: Tensor) -> Tensor:
        order = None
        if self.top_k is not None:
            logits, order = logits.topk(min(self.top_k, logits.shape[-1]))
        elif self.top_p < 1:
            logits, order = logits.sort(descending=True)
        # In fp32, a running sum near 1 would swallow the tail of a large vocabulary.
        cumulative = (logits.double() / self.temperature).softmax(-1).cumsum(-1)
        last = (cumulative[:, :-1] < self.top_p * cumulative[:, -1:]).sum(-1, keepdim=True)
        point = uniforms[:, None] * cumulative.gather(1, last)
        chosen = (cumulative <= point).sum(-1, keepdim=True).minimum(last)
        return (chosen if order is None else order.gather(1, chosen))[:, 0]
