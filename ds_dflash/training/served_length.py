"""Estimates, from held-out responses, the accepted length that a server gets when it samples.

``p`` is the target's distribution after temperature, top-k and top-p. ``q`` is the drafter's: at
the temperature alone for sampled drafts, and all on one token for greedy drafts. The result is that
of the better kind of draft. A slot's chance of being accepted is found in one of two ways:

- *By token.* If the response's token x was drawn from p, it came from an accepted draft with the
  chance min(1, q(x) / p(x)). That is exact, but flatters the drafter on greedy responses.
- *By overlap.* The sum of min(p, q) holds whoever wrote the response. It comes out a little low,
  since later slots follow the response's token and not the accepted one.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from ds_dflash.decoding.sampling import Sampling
from ds_dflash.drafter.batch import Batch
from ds_dflash.drafter.loss import Objective, Teacher
from ds_dflash.drafter.proposals import proposals

_TAIL_TOKENS = 256
"""The number of tokens over which the probability outside the teacher's top k is spread."""
_TINY = 1e-30
_SURPLUS_DEVIATIONS = 3
"""By how many standard deviations a count of tokens in sampled responses may miss its mean."""
_SURPLUS_SHARE = 0.01
"""By what share of all tokens it may miss it besides, as ``p`` is known only roughly."""


class ServedTeacher(NamedTuple):
    """The target's distribution as it is served, at each position."""

    probs: Tensor
    """[positions, k]: ``p`` of the teacher's tokens."""
    uncut: Tensor
    """[positions, k + 1]: the same had top-k and top-p spared them, then a typical other token's.

    A response may hold a token that we would cut, as rounding moves the edge.
    """


def served_teacher(probs: Tensor, sampling: Sampling) -> ServedTeacher:
    """Apply ``sampling`` to the teacher's falling probabilities [positions, k].

    Of the other tokens, the *tail*, only the sum is known. They are taken to go on falling from the
    k-th by a constant ratio.
    """
    width = probs.shape[1]
    ranks = torch.arange(width + _TAIL_TOKENS, device=probs.device)
    tail_mass = (1 - probs.sum(1, keepdim=True)).clamp_min(_TINY)
    tail = (tail_mass / (tail_mass + probs[:, -1:])) ** ranks[:_TAIL_TOKENS]
    tail *= tail_mass / tail.sum(1, keepdim=True)
    log_probs = torch.cat([probs, tail], 1).log()
    log_probs -= log_probs.amax(1, keepdim=True)
    weights = (log_probs / max(sampling.temperature, _TINY)).exp()

    kept = weights.masked_fill(ranks >= (sampling.top_k or len(ranks)), 0)
    mass_before = kept.cumsum(1) - kept
    kept.masked_fill_(mass_before > sampling.top_p * kept.sum(1, keepdim=True), 0)
    total = kept.sum(1, keepdim=True).clamp_min(_TINY)
    tail = weights[:, width:]
    typical = tail.square().sum(1, keepdim=True) / tail.sum(1, keepdim=True).clamp_min(_TINY)
    uncut = torch.cat([weights[:, :width], typical], 1)
    return ServedTeacher(kept[:, :width] / total, uncut / total)


def expected_rounds(
    anchors: NDArray[np.int64], chances: NDArray[np.floating]
) -> NDArray[np.float64]:
    """Return the mean number of rounds that decoding some responses takes, for each kind of draft.

    ``anchors`` are all positions of the responses but their last, ascending. ``chances`` [anchors,
    draft tokens, kinds] are each draft token's chance of being accepted if those before it are.
    """
    _, draft_tokens, kinds = chances.shape
    reached = np.pad(chances, ((0, 0), (1, 0), (0, 0)), constant_values=1).cumprod(1)
    # The chance that a round yields 1, 2, ... tokens, the last of which is the target's own.
    yields = -np.diff(reached, axis=1, append=0)
    starts_response = np.diff(anchors, prepend=-2) > 1
    # For each anchor, the chance that a round starts there.
    starts = np.zeros((len(anchors) + draft_tokens + 1, kinds))
    bounds = np.append(np.flatnonzero(starts_response), len(anchors))
    for first, end in pairwise(bounds):
        # The last rounds of the response before have reached beyond its end.
        starts[first : first + draft_tokens + 1] = 0
        starts[first] = 1
        for index in range(first, end):
            starts[index + 1 : index + draft_tokens + 2] += starts[index] * yields[index]
    return starts[: len(anchors)].sum(0)


class ServedLength:
    """Gathers the estimate over held-out rows: ``add_batch`` for all of a row, then ``end_row``."""

    def __init__(self, objective: Objective, sampling: Sampling) -> None:
        self._objective = objective
        self._sampling = sampling
        self._chances: list[Tensor] = []
        self._tokens = 0
        # How many more tokens than sampling explains are the target's likeliest, and how many more
        # are the greedy draft's. Then the variances of those two surpluses.
        self._hits = objective.head.weight.new_zeros(4, dtype=torch.float64)
        # For sampled and greedy drafts by token, and then for both by overlap.
        self._rounds = np.zeros(4)

    def add_batch(self, hidden: Tensor, teacher: Teacher, batch: Batch) -> None:
        """Add a batch in which all slots are scored. ``hidden`` are their states."""
        ids = teacher.ids[batch.source].long()
        p = served_teacher(teacher.probs[batch.source], self._sampling)
        labels = batch.labels[:, None]
        q = proposals(
            self._objective.drafter.variant,
            self._objective.head.weight,
            hidden,
            batch.previous,
            torch.cat([ids, labels], 1),
            self._sampling.temperature,
        )
        is_label = ids == labels
        in_tail = ~is_label.any(1, keepdim=True)
        label_prob = (p.uncut * torch.cat([is_label, in_tail], 1)).sum(1)
        is_draft = q.greedy == batch.labels
        greedy_overlap = (p.probs * (ids == q.greedy[:, None])).sum(1)
        kinds = [
            (q.probs[:, -1] / label_prob.clamp_min(_TINY)).clamp(max=1),
            is_draft.to(label_prob.dtype),
            torch.minimum(p.probs, q.probs[:, :-1]).sum(1),
            greedy_overlap,
        ]
        has_label = batch.weights > 0
        # A drafter whose scores are not finite has nothing accepted.
        chances = torch.stack(kinds, 1).nan_to_num(0).view(*has_label.shape, -1)
        self._chances.append(chances * has_label[..., None])

        # A token outside the top k is no likelier than the k-th.
        draft_prob = torch.maximum(greedy_overlap, p.probs[:, -1])
        hits = torch.stack([is_label[:, 0], is_draft], 1).to(draft_prob.dtype)
        expected = torch.stack([p.probs[:, 0], draft_prob], 1)
        counts = torch.cat([hits - expected, expected * (1 - expected)], 1)
        # Each of a response's tokens is the label of one block's first slot.
        self._hits += (counts.view(*has_label.shape, -1)[:, 0] * has_label[:, :1]).sum(0)

    def end_row(self, anchors: NDArray[np.int64]) -> None:
        """Count the rounds of the row whose batches were added. Only the last may have padding."""
        chances = torch.cat(self._chances)[: len(anchors)]
        self._rounds += expected_rounds(anchors, chances.cpu().numpy())
        self._tokens += len(anchors)
        self._chances = []

    def pooled(self) -> float:
        """The accepted length over all ranks' rows. A collective."""
        sums = torch.cat([self._hits, self._hits.new_tensor([*self._rounds, self._tokens])])
        dist.all_reduce(sums)
        surplus, variance, by_token, by_overlap = sums[:-1].cpu().numpy().reshape(4, 2)
        tokens = sums[-1].item()
        tolerance = _SURPLUS_DEVIATIONS * np.sqrt(variance) + _SURPLUS_SHARE * tokens
        # Greedy responses have too many of the likeliest tokens, and most other authors too few.
        # Where the target is unsure that does not show, but a drafter that has learnt the author
        # is right more often than any can be on sampled text.
        is_sampled_as_served = abs(surplus[0]) <= tolerance[0] and surplus[1] <= tolerance[1]
        return float(tokens / min(by_token if is_sampled_as_served else by_overlap))
