"""Choosing tokens, and deciding which draft tokens stand, so that the output is the target's own.

All randomness comes in as uniform numbers, so a response does not depend on which others share its batch.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ds_dflash.kernels.softmax import nucleus_floor, top_ids

NOT_FINITE = -1
_GROUP = 128


@dataclass(frozen=True)
class Sampling:
    """Temperature, then top-k, then top-p. Temperature 0 is greedy."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int | None = None

    def choose(self, logits: Tensor, uniforms: Tensor) -> Tensor:
        """A token for each row of ``logits`` [rows, vocabulary], or ``NOT_FINITE`` where the model has overflowed."""
        best, tokens = logits.max(-1)
        if self.temperature > 0:
            tokens = draw(distribution(logits, self), uniforms)
        return torch.where(best.isfinite(), tokens, NOT_FINITE)

    def guess(self, scores: Tensor, uniforms: Tensor) -> Tensor:
        """The same for a draft. It is verified, so an overflow does no harm, and any token will do."""
        return (
            draw(distribution(scores, self), uniforms)
            if self.temperature > 0
            else scores.argmax(-1)
        )

    def judge(
        self, draft: Tensor, scores: Tensor, logits: Tensor, uniforms: Tensor
    ) -> tuple[Tensor, Tensor]:
        """How many of each sequence's ``draft`` [sequences, k] stand, and the target's token after those.

        ``guess`` took the draft from ``scores``. The target's ``logits`` and the ``uniforms`` have k + 1 for each.
        """
        best, tokens = logits.max(-1)
        if self.temperature == 0:
            accepted = (draft == tokens[:, :-1]).cumprod(1).sum(1, keepdim=True)
            own = tokens.gather(1, accepted)[:, 0]
        else:
            p, q = (
                distribution(each.flatten(0, 1), self).view(each.shape) for each in (logits, scores)
            )
            at_p, at_q = (each.gather(2, draft[..., None])[..., 0] for each in (p, q))
            accepted = stands(at_p, at_q, uniforms[:, :-1]).cumprod(1).sum(1, keepdim=True)
            at = accepted[..., None].expand(-1, 1, p.shape[2])
            # Past the draft's end nothing was proposed, so what is left of p there is p itself.
            offered = q.gather(1, at.clamp(max=draft.shape[1] - 1))[:, 0] * (
                accepted < draft.shape[1]
            )
            own = draw(leftover(p.gather(1, at)[:, 0], offered), uniforms[:, -1])
        return accepted[:, 0], torch.where(
            best.gather(1, accepted)[:, 0].isfinite(), own, NOT_FINITE
        )


GREEDY = Sampling()


def distribution(logits: Tensor, sampling: Sampling) -> Tensor:
    """fp32 probabilities, [rows, vocabulary], after temperature, top-k and top-p. Top-p keeps or drops ties whole."""
    ids = None if sampling.top_k is None else top_ids(logits, min(sampling.top_k, logits.shape[1]))
    kept = logits if ids is None else logits.gather(1, ids)
    # Subtracting first, and bounding the divisor, keeps a tiny temperature from giving infinities.
    kept = (
        (kept - kept.amax(-1, keepdim=True).float())
        .float()
        .div_(max(sampling.temperature, 1e-30))
        .softmax(-1)
    )
    if sampling.top_p < 1:
        kept.masked_fill_(kept < nucleus_floor(kept, sampling.top_p), 0)
        kept /= kept.sum(-1, keepdim=True)
    return kept if ids is None else kept.new_zeros(logits.shape).scatter_(1, ids, kept)


def draw(weights: Tensor, uniforms: Tensor) -> Tensor:
    """One column for each row. A running sum in fp32 would swallow the tail, so it picks a group, then within that."""
    rows, columns = weights.shape
    groups = (F.pad(weights, (0, -columns % _GROUP)) if columns % _GROUP else weights).view(
        rows, -1, _GROUP
    )
    chosen, uniforms = _invert(groups.sum(-1), uniforms[:, None])
    within, _ = _invert(groups.gather(1, chosen[..., None].expand(-1, 1, _GROUP))[:, 0], uniforms)
    return (chosen * _GROUP + within)[:, 0].clamp(max=columns - 1)


def _invert(weights: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """The column into which each uniform number falls, and where in that column, as another uniform number."""
    running = weights.cumsum(-1, dtype=torch.float64)
    point = uniforms.double().clamp(0, 1 - 1e-12) * running[:, -1:]
    chosen = (running[:, :-1] <= point).sum(-1, keepdim=True)
    return chosen, 1 - (running.gather(1, chosen) - point) / weights.gather(1, chosen)


def stands(p: Tensor, q: Tensor, uniforms: Tensor) -> Tensor:
    """A token that the drafter drew with chance q, and that the target gives p, stands with chance min(1, p / q)."""
    return uniforms * q < p


def leftover(p: Tensor, q: Tensor) -> Tensor:
    """The weights from which a rejected token is replaced: what accepted drafts fall short of p."""
    shortfall = (p - q).clamp_min(0)
    # Where p and q differ only by rounding, a rejection can leave nothing.
    return torch.where(shortfall.any(-1, keepdim=True), shortfall, p)
