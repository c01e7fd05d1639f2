"""Metrics as sums on the device, so that they pool exactly over rows and ranks with no sync."""

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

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


def count_rounds(anchors: NDArray[np.int64], accepted: NDArray[np.int64]) -> tuple[int, int]:
    """Simulate speculative decoding of some responses, and return its tokens and its rounds.

    ``anchors`` are all positions of the responses but their last, ascending. ``accepted`` counts,
    for each, the leading draft tokens that equal the response. A round yields those and the
    target's own next token. A response's first token comes from the prefill, and is not counted.
    """
    starts_response = np.diff(anchors, prepend=-2) > 1
    rounds = 0
    next_anchor = -1
    for anchor, count, is_start in zip(anchors, accepted, starts_response, strict=True):
        if is_start or anchor == next_anchor:
            rounds += 1
            next_anchor = anchor + count + 1
    return len(anchors), rounds
