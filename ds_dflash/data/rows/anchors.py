"""Choosing where in a row the drafter is asked to draft."""

import numpy as np
from numpy.typing import NDArray

from ds_dflash.data.rows.row import Row


def candidates(row: Row) -> NDArray[np.int64]:
    """Where a decoder could stand: on a token that the target wrote, with more of the response to come."""
    return np.flatnonzero(row.supervised[:-1] & row.supervised[1:] & (row.positions[1:] > 0))


def draw_anchors(row: Row, count: int, rng: np.random.Generator) -> tuple[NDArray[np.int64], float]:
    """Up to ``count`` ascending anchors, all equally likely, and how many candidates each stands for.

    Weighting by that number gives a token the same expected say whether its row is crowded or not.
    """
    possible = candidates(row)
    if len(possible) <= count:
        return possible, 1.0
    return np.sort(rng.choice(possible, count, replace=False)), len(possible) / count
