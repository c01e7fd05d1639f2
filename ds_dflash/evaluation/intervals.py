"""95% confidence intervals for ratios of sums, such as tokens over rounds.

Each sample is a pair of a numerator and a denominator. The requests of one conversation resemble
each other, so they are summed into one sample.
"""

import math
from collections.abc import Hashable, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

Samples = NDArray[np.float64]
"""[samples, 2]: the numerator and the denominator of each."""

_QUANTILE = 0.975


def grouped(keys: Iterable[Hashable], pairs: Iterable[tuple[float, float]]) -> Samples:
    """Sum the pairs that have the same key. The samples are in the order of the keys' first use."""
    sums: dict[Hashable, Samples] = {}
    for key, pair in zip(keys, pairs, strict=True):
        sums[key] = sums.get(key, np.zeros(2)) + pair
    return np.array(list(sums.values()))


def ratio(samples: Samples) -> float:
    numerator, denominator = samples.sum(0)
    return float(numerator / denominator)


def ratio_margin(samples: Samples) -> float:
    """Return half the width of the interval of the ratio's logarithm. One sample gives infinity."""
    return _margin(_influences(samples[samples[:, 1] > 0]))


def length_interval(samples: Samples, draft_tokens: int) -> list[float]:
    """Return [low, high] for an accepted length, from samples of tokens and rounds."""
    length = ratio(samples)
    # A few samples may agree by chance. But a count of rounds is uncertain by its rounding at
    # least, whose variance is 1/12.
    counted = samples[samples[:, 1] > 0]
    rounding = np.full(len(counted), math.sqrt(1 / 12) / samples[:, 1].sum())
    margin = max(ratio_margin(samples), _margin(rounding))
    # A server's counters may give a length that no drafts of this size could.
    possible = (min(1.0, length), max(draft_tokens + 1.0, length))
    return interval(length, [margin], possible)


def paired_ratio(samples: Samples, baseline: Samples) -> tuple[float, list[float]]:
    """Return one ratio over another, with its interval, if both come from the same conversations.

    What makes a conversation easy or hard for both cancels, so the interval is narrower than that
    of two separate measurements.
    """
    quotient = ratio(samples) / ratio(baseline)
    return quotient, interval(quotient, [_margin(_influences(samples) - _influences(baseline))])


def interval(
    value: float, margins: Sequence[float], bounds: tuple[float, float] | None = None
) -> list[float]:
    """Return [low, high] for a product of independent ratios with these ``margins``.

    It stays within ``bounds``. Their default, a hundredfold either way, keeps it finite for JSON.
    """
    lowest, highest = bounds or (value / 100, value * 100)
    factor = math.exp(min(math.hypot(*margins), 100))
    return [max(value / factor, lowest), min(value * factor, highest)]


def _influences(samples: Samples) -> NDArray[np.float64]:
    """Each sample's part in the error of the ratio's logarithm, to first order."""
    shares = samples / samples.sum(0)
    return shares[:, 0] - shares[:, 1]


def _margin(influences: NDArray[np.float64]) -> float:
    count = len(influences)
    if count < 2:
        return math.inf
    variance = np.square(influences).sum() * count / (count - 1)
    # This is Student's t quantile. scipy.stats has it too, but takes most of a second to import.
    return float(stdtrit(count - 1, _QUANTILE) * math.sqrt(variance))
