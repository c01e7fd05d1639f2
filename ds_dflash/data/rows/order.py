"""The order of rows and their random draws, as pure functions of the seed and the row's number in the run."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

_ORDER, _DRAWS = 0, 1


def row_index(seed: int, rows: int, number: int) -> int:
    """Which of the data's rows comes at place ``number``. Each epoch has an order of its own."""
    epoch, place = divmod(number, rows)
    return int(_shuffled(seed, rows, epoch)[place])


def row_rng(seed: int, number: int, draw: int) -> np.random.Generator:
    """The randomness for one set of anchors. Numbers never repeat, so each epoch gets fresh ones."""
    return np.random.default_rng([seed, _DRAWS, number, draw])


@lru_cache(maxsize=2)
def _shuffled(seed: int, rows: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, _ORDER, epoch]).permutation(rows)
