"""The paces of a comparison: each is timed once, and on the same contexts as plain decoding's."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch

from ds_dflash.decoding.cache_sizing import NoRoomForCache
from ds_dflash.drafter.model import Drafter
from ds_dflash.evaluation.speed import Pace
from ds_dflash.evaluation.timed_contexts import TimedContexts
from ds_dflash.exports.advice import DraftSampling


class Drafts(NamedTuple):
    """How an engine drafts. None stands for the drafter's own length."""

    tokens: int | None
    proposed_tokens: int | None
    sampling: DraftSampling


NO_DRAFTS = Drafts(None, None, "greedy")

Timer = Callable[[Drafter | None, Drafts, int], Pace]
"""Times a batch of so many of the contexts.

It is a method of the ``Comparison`` that owns the ``Paces``. They do not store it, as that
reference cycle would keep the target on the GPU until the garbage collector runs.
"""


class Paces:
    """Keeps the timings. ``contexts`` are shortened if a batch does not fit the memory."""

    def __init__(self, contexts: TimedContexts) -> None:
        self.contexts = contexts
        self._known: dict[Hashable, Pace] = {}
        self._timed_again: set[Hashable] = set()

    def of(self, timer: Timer, drafter: Drafter | None, drafts: Drafts, batch_size: int) -> Pace:
        key = self._key(drafter, drafts, batch_size)
        if key not in self._known:
            self._known[key] = timer(drafter, drafts, batch_size)
        return self._known[key]

    def with_plain(
        self, timer: Timer, drafter: Drafter, drafts: Drafts, batch_size: int
    ) -> tuple[Pace, Pace]:
        """Both paces, timed once more if a round came out faster than a plain step."""
        pace, plain_pace = self._both(timer, drafter, drafts, batch_size)
        key = self._key(drafter, drafts, batch_size)
        if pace.rounds_per_s <= plain_pace.rounds_per_s or key in self._timed_again:
            return pace, plain_pace
        # A round does more than a plain step, so the device's load has probably changed.
        self._timed_again.add(key)
        del self._known[key]
        del self._known[self._key(None, NO_DRAFTS, batch_size)]
        return self.with_plain(timer, drafter, drafts, batch_size)

    def _both(
        self, timer: Timer, drafter: Drafter, drafts: Drafts, batch_size: int
    ) -> tuple[Pace, Pace]:
        while True:
            try:
                pace = self.of(timer, drafter, drafts, batch_size)
                return pace, self.of(timer, None, NO_DRAFTS, batch_size)
            except (NoRoomForCache, torch.OutOfMemoryError):
                if not self.contexts.shorten(batch_size):
                    raise

    def _key(self, drafter: Drafter | None, drafts: Drafts, batch_size: int) -> Hashable:
        # A round's time does not depend on the weights, so drafters of one shape share a timing.
        shape = drafter.shape.model_dump_json() if drafter else None
        return (shape, drafts, batch_size, self.contexts.limit(batch_size))
