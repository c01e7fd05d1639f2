"""Sampling, and the rejection sampling that makes speculative decoding keep the target's output.

All randomness comes in as uniform numbers in [0, 1), so that a response does not depend on which
others share its batch. ``p`` is the target's distribution, and ``q`` the drafter's.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ds_dflash.kernels.softmax import top_ids, top_p_threshold

NOT_FINITE = -1
"""Takes the place of a token where the target's logits have overflowed."""
_GROUP_COLUMNS = 128
"""The number of columns in each of the groups that ``draw`` cuts a row into."""


@dataclass(frozen=True)
class Sampling:
    """How tokens are chosen: temperature, then top-k, then top-p. Temperature 0 is greedy."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int | None = None
    greedy_drafts: bool = False
    """Whether a draft is each slot's likeliest token, even when the target samples.

    Otherwise it is sampled at the temperature alone, with no top-k or top-p, as in vLLM.
    """

    def describe(self) -> str:
        """Put the target's sampling in words, such as "temperature 0.7, top_p 0.8"."""
        if self.temperature == 0:
            return "greedy"
        parts = [f"temperature {self.temperature:g}"]
        if self.top_p < 1:
            parts.append(f"top_p {self.top_p:g}")
        if self.top_k is not None:
            parts.append(f"top_k {self.top_k}")
        return ", ".join(parts)

    def choose(self, logits: Tensor, uniforms: Tensor) -> Tensor:
        """Choose a token, or ``NOT_FINITE``, for each row of ``logits`` [rows, vocabulary]."""
        largest, tokens = logits.max(-1)
        if self.temperature > 0:
            tokens = self._draw(logits, uniforms)
        return torch.where(largest.isfinite(), tokens, NOT_FINITE)

    def choose_draft(self, scores: Tensor, uniforms: Tensor) -> Tensor:
        """Choose a draft token for each row.

        Scores that are not finite need no check, since the target verifies whatever is chosen.
        """
        if self.temperature > 0 and not self.greedy_drafts:
            return draw(distribution(scores, Sampling(self.temperature)), uniforms)
        return scores.argmax(-1)

    def verify(
        self,
        draft: Tensor,  # [sequences, k], for k draft tokens
        scores: Tensor,  # [sequences, k, vocabulary]: what ``choose_draft`` chose it from
        logits: Tensor,  # [sequences, k + 1, vocabulary]: the target's
        uniforms: Tensor,  # [sequences, k + 1]
    ) -> tuple[Tensor, Tensor]:
        """Return how many tokens of each draft are accepted, and the target's token after those."""
        largest, greedy = logits.max(-1)
        if self.temperature == 0:
            accepted = _count_leading(draft == greedy[:, :-1])
            next_token = greedy.gather(1, accepted)[:, 0]
        else:
            p = distribution(logits.flatten(0, 1), self).view(logits.shape)
            q = self._draft_distribution(draft, scores)
            accepted, next_token = _rejection_sample(draft, p, q, uniforms)
        is_finite = largest.gather(1, accepted)[:, 0].isfinite()
        return accepted[:, 0], torch.where(is_finite, next_token, NOT_FINITE)

    def match(self, draft: Tensor, logits: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
        """Do what ``verify`` does, by accepting the draft tokens that ``choose`` picks too.

        Given the uniform number of each position, the response is then the one without a drafter,
        whatever the drafts are. Greedy drafts are accepted as often as in ``verify``.
        """
        tokens = self.choose(logits.flatten(0, 1), uniforms.flatten()).view(uniforms.shape)
        accepted = _count_leading(draft == tokens[:, :-1])
        return accepted[:, 0], tokens.gather(1, accepted)[:, 0]

    def _draw(self, logits: Tensor, uniforms: Tensor) -> Tensor:
        probabilities, ids = _kept_distribution(logits, self)
        if ids is None:
            return draw(probabilities, uniforms)
        # In the vocabulary's order, so that two logits that rounding swaps move no other token.
        ids, order = ids.sort()
        column = draw(probabilities.gather(1, order), uniforms)
        return ids.gather(1, column[:, None])[:, 0]

    def _draft_distribution(self, draft: Tensor, scores: Tensor) -> Tensor:
        """The probabilities [sequences, k, vocabulary] with which ``choose_draft`` chose."""
        if self.greedy_drafts:
            q = scores.new_zeros(scores.shape, dtype=torch.float32)
            return q.scatter_(2, draft[..., None], 1.0)
        return distribution(scores.flatten(0, 1), Sampling(self.temperature)).view(scores.shape)


GREEDY = Sampling()


def distribution(logits: Tensor, sampling: Sampling) -> Tensor:
    """Return fp32 probabilities [rows, vocabulary] after temperature, top-k and top-p.

    Top-p keeps or drops all the tokens of a tie together.
    """
    kept, ids = _kept_distribution(logits, sampling)
    if ids is None:
        return kept
    return kept.new_zeros(logits.shape).scatter_(1, ids, kept)


def _kept_distribution(logits: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor | None]:
    """Return the probabilities of the tokens that top-k keeps, and their ids, or None for all."""
    ids = None
    kept = logits  # the columns that top-k keeps: their logits, and later their probabilities
    if sampling.top_k is not None:
        ids = top_ids(logits, min(sampling.top_k, logits.shape[1]))
        kept = logits.gather(1, ids)
    # Subtracting first, and bounding the divisor, keeps a tiny temperature from giving infinities.
    kept = (kept - kept.amax(-1, keepdim=True).float()).float()
    kept = kept.div_(max(sampling.temperature, 1e-30)).softmax(-1)
    if sampling.top_p < 1:
        kept.masked_fill_(kept < top_p_threshold(kept, sampling.top_p), 0)
        kept /= kept.sum(-1, keepdim=True)
    return kept, ids


def draw(weights: Tensor, uniforms: Tensor) -> Tensor:
    """Draw one column from each row of ``weights``, with chances in proportion to them.

    A running sum over a whole vocabulary in fp32 would lose the smallest weights. So it draws a
    group of columns first, and then a column within that group.
    """
    rows, columns = weights.shape
    if columns % _GROUP_COLUMNS:
        weights = F.pad(weights, (0, -columns % _GROUP_COLUMNS))
    groups = weights.view(rows, -1, _GROUP_COLUMNS)
    group, uniforms = _invert_cdf(groups.sum(-1), uniforms[:, None])
    group_weights = groups.gather(1, group[..., None].expand(-1, 1, _GROUP_COLUMNS))[:, 0]
    within, _ = _invert_cdf(group_weights, uniforms)
    return (group * _GROUP_COLUMNS + within)[:, 0].clamp(max=columns - 1)


def _invert_cdf(weights: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """Return the column that each uniform number falls into, with ``weights`` as their widths.

    Also return how far into that column it falls, which serves as a fresh uniform number.
    """
    cumulative = weights.cumsum(-1, dtype=torch.float64)
    point = uniforms.double().clamp(0, 1 - 1e-12) * cumulative[:, -1:]
    column = (cumulative[:, :-1] <= point).sum(-1, keepdim=True)
    return column, 1 - (cumulative.gather(1, column) - point) / weights.gather(1, column)


def _rejection_sample(
    draft: Tensor, p: Tensor, q: Tensor, uniforms: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the number of accepted tokens [sequences, 1], and the token after them [sequences]."""
    draft_tokens = draft.shape[1]
    draft_p = p.gather(2, draft[..., None])[..., 0]
    draft_q = q.gather(2, draft[..., None])[..., 0]
    accepted = _count_leading(is_accepted(draft_p, draft_q, uniforms[:, :-1]))

    position = accepted[..., None].expand(-1, 1, p.shape[2])
    # Past the draft's end nothing was proposed, so q is 0 there and the residual is p itself.
    next_q = q.gather(1, position.clamp(max=draft_tokens - 1))[:, 0]
    within_draft = accepted < draft_tokens
    next_q = next_q * within_draft
    return accepted, draw(residual(p.gather(1, position)[:, 0], next_q), uniforms[:, -1])


def is_accepted(p: Tensor, q: Tensor, uniforms: Tensor) -> Tensor:
    """Accept each draft token with the chance min(1, p / q)."""
    return uniforms * q < p


def residual(p: Tensor, q: Tensor) -> Tensor:
    """Return max(p - q, 0), the weights from which a rejected token's replacement is drawn."""
    shortfall = (p - q).clamp_min(0)
    # Where p and q differ only by rounding, a rejection can leave no weight at all.
    return torch.where(shortfall.any(-1, keepdim=True), shortfall, p)


def _count_leading(flags: Tensor) -> Tensor:
    """Count the true values before the first false one in each row, [rows, 1]."""
    return flags.cumprod(1).sum(1, keepdim=True)
