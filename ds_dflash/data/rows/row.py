"""A packed row, and the random choices about it: when it is trained on, and where its anchors are.

An anchor is a position at which the drafter is asked to draft a block. Both choices are pure
functions of the seed and the row's number in the run.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Row:
    """Segments packed end to end. Each array has shape [data.row_tokens].

    A segment is a run of tokens that attend to each other, usually a whole conversation. Padding is
    one more segment, with nothing supervised.
    """

    tokens: NDArray[np.int64]
    positions: NDArray[np.int64]
    """Counted from 0 in each segment, so a 0 marks where one starts."""
    supervised: NDArray[np.bool_]
    """True on the tokens that the target wrote."""


# These keep the two random streams of one seed apart.
_ORDER = 0
_DRAWS = 1


def row_index(seed: int, rows: int, number: int) -> int:
    """Return the index of the run's ``number``-th row. Each epoch has an order of its own."""
    epoch, position = divmod(number, rows)
    return int(_epoch_order(seed, rows, epoch)[position])


def row_rng(seed: int, number: int, draw: int) -> np.random.Generator:
    """Return the generator for one draw of anchors. A row's number is new in every epoch."""
    return np.random.default_rng([seed, _DRAWS, number, draw])


@lru_cache(maxsize=2)
def _epoch_order(seed: int, rows: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, _ORDER, epoch]).permutation(rows)


def candidates(row: Row) -> NDArray[np.int64]:
    """Return the possible anchors: tokens that the target wrote, with more of the reply to come."""
    return np.flatnonzero(row.supervised[:-1] & row.supervised[1:] & (row.positions[1:] > 0))


def draw_anchors(row: Row, count: int, rng: np.random.Generator) -> tuple[NDArray[np.int64], float]:
    """Draw up to ``count`` ascending anchors uniformly, and return them with their loss weight.

    The weight is the number of possible anchors divided by the number drawn. It gives a token the
    same expected weight in the loss, whether its row has many possible anchors or few.
    """
    possible = candidates(row)
    if len(possible) <= count:
        return possible, 1.0
    return np.sort(rng.choice(possible, count, replace=False)), len(possible) / count
