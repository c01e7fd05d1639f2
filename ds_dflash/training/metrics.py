"""Metrics as sums on the device, so that they pool exactly over rows and ranks with no sync."""

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from ds_dflash.depth import DEPTH_EDGES, depth_ranges
from ds_dflash.drafter.loss import Scores


class MetricSums:
    """Loss, accuracy by slot, and accepted length averaged over anchors."""

    def __init__(self, draft_tokens: int, device: torch.device) -> None:
        # The weighted sum of the loss, and the sum of the weights.
        self._loss = torch.zeros(2, dtype=torch.float64, device=device)
        # By slot: labels, correct tokens, and correct tokens with no mistake before them.
        self._slots = torch.zeros(3, draft_tokens, dtype=torch.float64, device=device)

    def add(self, scores: Scores, slot_weights: Tensor, weight: float) -> None:
        self._loss[0].add_(scores.loss)
        self._loss[1].add_(weight)
        self._slots += torch.stack(
            [slot_weights, slot_weights * scores.correct, slot_weights * scores.correct.cumprod(1)]
        ).sum(1)

    def merge(self, other: "MetricSums") -> None:
        self._loss += other._loss
        self._slots += other._slots

    def pooled(self, prefix: str) -> dict[str, float]:
        """The metrics of all ranks together, after which the sums are reset. A collective."""
        sums = torch.cat([self._loss, self._slots.flatten()])
        dist.all_reduce(sums)
        self._loss.zero_()
        self._slots.zero_()
        sums = sums.cpu()
        loss, weight = sums[:2].tolist()
        labels, correct, accepted = sums[2:].view(3, -1).tolist()
        if weight == 0:
            return {}
        # The target's own token ends every round.
        metrics = {
            f"{prefix}/loss": loss / weight,
            f"{prefix}/accepted_length": 1 + sum(accepted) / labels[0],
        }
        for slot, (right, count) in enumerate(zip(correct, labels, strict=True), 1):
            if count:
                metrics[f"{prefix}/accuracy_slot_{slot:02d}"] = right / count
        return metrics


def round_starts(anchors: NDArray[np.int64], accepted: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Simulate speculative decoding of some responses, and mark the anchors that begin a round.

    ``anchors`` are all positions of the responses but their last, ascending, so there is one for
    each token that the rounds yield. ``accepted`` counts, for each, the leading draft tokens that
    equal the response. A round yields those and the target's own next token.
    """
    starts = np.diff(anchors, prepend=-2) > 1
    next_anchor = -1
    for index, (anchor, count) in enumerate(zip(anchors, accepted, strict=True)):
        if starts[index] or anchor == next_anchor:
            starts[index] = True
            next_anchor = anchor + count + 1
    return starts


def count_by_depth(depths: NDArray[np.int64], starts: NDArray[np.bool_]) -> NDArray[np.int64]:
    """Count the tokens and the rounds of anchors at these depths: [ranges of depth, 2]."""
    counts = np.zeros((len(DEPTH_EDGES), 2), np.int64)
    ranges = np.array(depth_ranges(depths.tolist()), np.int64)
    np.add.at(counts, ranges, np.stack([np.ones_like(depths), starts], 1))
    return counts
