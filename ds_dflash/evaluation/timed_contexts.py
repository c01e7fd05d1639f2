"""Choosing the contexts from which rounds are timed.

A round's time grows with its contexts, so the timings with and without a drafter get the same ones.
"""

from bisect import bisect_right
from collections.abc import Sequence

import numpy as np

from ds_dflash.decoding.scheduler import Request
from ds_dflash.images.table import without_image_ids

_SHORTEST_CUT = 256
"""A batch that fits only with shorter contexts says nothing about a server, and is not timed."""


class TimedContexts:
    """For each batch size, contexts that are spread evenly over the depths of ``drafted``.

    Each is a prompt with the first half of its response, since a short timing from the prompts
    alone would see shorter contexts than a server does. With a ``budget``, the longest are cut so
    that a batch has no more tokens than that.
    """

    def __init__(self, drafted: Sequence[Request], budget: int | None) -> None:
        halfway = (
            request.all_tokens[: request.prompt_tokens + (len(request.tokens) - 1) // 2]
            for request in drafted
            if request.rounds
        )
        self._contexts = sorted(_as_text(list(halfway)), key=len)
        self._budget = budget
        self._lowered_budgets: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self._contexts)

    def batch(self, size: int) -> list[list[int]]:
        limit = self.limit(size)
        return [context[-limit:] if limit else context for context in self._whole_batch(size)]

    def limit(self, size: int) -> int | None:
        """The length to which this batch's contexts are cut, or None if they are whole."""
        budget = self._lowered_budgets.get(size, self._budget)
        if budget is None:
            return None
        lengths = list(map(len, self._whole_batch(size)))

        def tokens(limit: int) -> int:
            return sum(min(length, limit) for length in lengths)

        fitting = bisect_right(range(1, max(lengths) + 1), budget, key=tokens)
        limit = max(fitting, _SHORTEST_CUT)
        return limit if limit < max(lengths) else None

    def shorten(self, size: int) -> bool:
        """Halve the tokens of a batch that the memory does not hold. False if it may not be cut."""
        batch = self.batch(size)
        if self._budget is None or max(map(len, batch)) <= _SHORTEST_CUT:
            return False
        self._lowered_budgets[size] = sum(map(len, batch)) // 2
        return True

    def _whole_batch(self, size: int) -> list[list[int]]:
        middles = ((2 * place + 1) * len(self) // (2 * size) for place in range(size))
        return [self._contexts[index] for index in middles]


def _as_text(contexts: Sequence[list[int]]) -> list[list[int]]:
    """Put text in place of images, since a round takes as long behind it.

    Images get different tokens, or their contexts would share pages that no server can share.
    """
    largest_token = max((without_image_ids(each).max() for each in contexts), default=0)
    return [np.remainder(each, largest_token + 1).tolist() for each in contexts]
