"""Picks the draft length that writes fastest, from timings of the rounds themselves.

A draft pays while a round is bound by reading the KV cache or the weights, and not once it is bound
by compute. That changes as responses grow and as the batch drains. It touches no tensors.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

MAX_ROUND_TOKENS = 2048
"""No draft is so long that a round reads more tokens. Its logits would crowd out the KV cache."""
_LENGTHS = (3, 7, 15)
"""Each length needs CUDA graphs of its own, and one between these would gain little."""
_DRIFT = 1.2
"""A timing holds until the batch or its contexts have grown or shrunk by this factor."""
_LIFETIME = 200
"""Or for so many picks, so that no stall and no change of topic misleads for long."""
_REMEMBERED_DRAFTS = 1000
"""The acceptance rates are averages over about so many."""


class Workload(NamedTuple):
    """What decides a round's time, beside its draft length."""

    sequences: int
    context_tokens: int  # of them all

    def resembles(self, other: "Workload") -> bool:
        return all(max(pair) <= _DRIFT * min(pair) for pair in zip(self, other, strict=True))


class _Timing(NamedTuple):
    workload: Workload
    round_seconds: float
    pick: int  # how many picks had been made


def draft_lengths(most: int) -> list[int]:
    """The lengths to choose from for a drafter that drafts at ``most`` so many tokens."""
    return [length for length in _LENGTHS if length <= most] or [most]


class DraftLengthPicker:
    """Chooses among no draft and the ascending ``lengths``."""

    def __init__(self, lengths: Sequence[int]) -> None:
        self._lengths = [0, *lengths]
        self._picks = 0
        self._timings: dict[int, _Timing] = {}
        # For each position in a draft: how often all before it were accepted, and how often it was
        # too.
        self._reached = np.zeros(lengths[-1])
        self._accepted = np.zeros(lengths[-1])

    def pick(self, workload: Workload) -> tuple[int, bool]:
        """Return a draft length, and whether it is only to be timed, for which a round will do."""
        self._picks += 1
        best = 0
        best_rate = 0.0
        for length in self._lengths:
            if length and workload.sequences * (length + 1) > MAX_ROUND_TOKENS:
                break
            rate = self._rate(length, workload)
            if rate is None:
                return length, True
            if rate > best_rate:
                best = length
                best_rate = rate
            else:
                # A longer draft adds less for each token than this one did.
                break
        return best, False

    def record(
        self,
        workload: Workload,
        length: int,
        round_seconds: float,
        accepted: NDArray[np.int64],  # how many tokens of each draft
    ) -> None:
        """Learn from rounds with drafts of that ``length``."""
        self._timings[length] = _Timing(workload, round_seconds, self._picks)
        positions = np.arange(length)
        reached = (accepted.reshape(-1, 1) >= positions).sum(0)
        kept = _REMEMBERED_DRAFTS / (_REMEMBERED_DRAFTS + accepted.size)
        self._reached[:length] = kept * self._reached[:length] + reached
        self._accepted[:length] *= kept
        self._accepted[:length] += (accepted.reshape(-1, 1) > positions).sum(0)

    def _rate(self, length: int, workload: Workload) -> float | None:
        """A sequence's tokens a second with that length, or None if it needs a new timing."""
        timing = self._timings.get(length)
        if timing is None or self._picks - timing.pick > _LIFETIME:
            return None
        if not workload.resembles(timing.workload):
            return None
        chances = (self._accepted[:length] + 1) / (self._reached[:length] + 2)
        tokens = 1 + chances.cumprod().sum()
        return tokens / timing.round_seconds
