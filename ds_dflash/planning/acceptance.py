"""What a drafter will accept, before it exists.

benchmarks/README.md says which measurement gave each constant.
"""

import math
from bisect import bisect_left
from functools import cache

import numpy as np

MEASURED_DRAFT_TOKENS = 7
"""The accepted lengths that this module predicts are for drafts of so many tokens."""

_DECAY = 1.2
"""With 1, all slots would fail equally often."""
_STEPS = 10**9

# The curve of accepted length against data lies below every run that has been measured.
_ONSET_TOKENS_PER_WIDTH = 100
"""A drafter is taken to learn nothing from fewer response tokens than this times its width."""
_GAIN_PER_DOUBLING = 0.4
_REPEATS = 5
"""All epochs after the first are together worth so many on new data."""
_MOST_ACCEPTED = 3.0
_KEPT_AT_TEMPERATURE = {0.0: 1.0, 0.7: 0.66, 1.0: 0.33, 1.5: 0.0}
"""The share of its accepted tokens that a draft keeps when the target samples."""


@cache
def acceptance_rates(accepted_length: float, most: int) -> tuple[float, ...]:
    """For each of ``most`` slots, the share of rounds that accept it and all before it.

    A later slot is further from what the drafter knows, so it fails more often even if all before
    it were right. The rates follow a Weibull curve, and the first one is solved for.
    """

    def rates(step: int) -> tuple[float, ...]:
        return tuple((step / _STEPS) ** (slot**_DECAY) for slot in range(1, most + 1))

    return rates(bisect_left(range(_STEPS), accepted_length - 1, key=lambda n: sum(rates(n))))


def effective_epochs(epochs: float) -> float:
    """The number of epochs on new data that teach as much as so many on the same."""
    if epochs <= 1:
        return epochs
    return 1 - _REPEATS * math.expm1((1 - epochs) / _REPEATS)


def length_after_training(
    response_tokens: float, epochs: float, hidden_size: int, temperature: float
) -> float:
    """A cautious guess at the accepted length of a new drafter, with greedy drafts."""
    tokens = response_tokens * effective_epochs(epochs)
    doublings = math.log2(max(tokens / (_ONSET_TOKENS_PER_WIDTH * hidden_size), 1))
    return _when_sampled(min(1 + _GAIN_PER_DOUBLING * doublings, _MOST_ACCEPTED), temperature)


def length_of_finished_drafter(temperature: float) -> float:
    """The same for a drafter that was trained on enough data."""
    return _when_sampled(_MOST_ACCEPTED, temperature)


def _when_sampled(greedy_length: float, temperature: float) -> float:
    kept = np.interp(temperature, list(_KEPT_AT_TEMPERATURE), list(_KEPT_AT_TEMPERATURE.values()))
    return 1 + (greedy_length - 1) * float(kept)
