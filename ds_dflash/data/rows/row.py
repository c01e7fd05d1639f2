"""A packed row, and the random choices about it: when it is trained on, and where its anchors are.

An anchor is a position at which the drafter is asked to draft a block. Both choices are pure
functions of the seed and the row's number in the run.
"""

from collections.abc import Sequence
from dataclasses import dataclass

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
    depths: NDArray[np.int64] | None = None
    """If the row has only pieces of its segments, each token's position in the whole segment.

    ``positions`` then count from 0 in each piece, which is the same to a rotary embedding.
    """
    anchor_stop: int | None = None
    """The tokens from this index on are only labels here, and anchors in the next row."""


# These keep the two random streams of one seed apart.
_ORDER = 0
_DRAWS = 1


def epoch_order(seed: int, units: int, epoch: int) -> NDArray[np.int64]:
    """Return the order of the packed rows and the chains. Each epoch has one of its own."""
    return np.random.default_rng([seed, _ORDER, epoch]).permutation(units)


def row_rng(seed: int, number: int, draw: int) -> np.random.Generator:
    """Return the generator for one draw of anchors. A row's number is new in every epoch."""
    return np.random.default_rng([seed, _DRAWS, number, draw])


def candidates(row: Row) -> NDArray[np.int64]:
    """Return the possible anchors: tokens that the target wrote, with more of the reply to come."""
    is_possible = row.supervised[:-1] & row.supervised[1:] & (row.positions[1:] > 0)
    return np.flatnonzero(is_possible[: row.anchor_stop])


def draw_anchors(
    row: Row, count: int, rng: np.random.Generator, earlier: Sequence[int] = ()
) -> tuple[NDArray[np.int64], float]:
    """Draw up to ``count`` ascending anchors uniformly, and return them with their loss weight.

    Those of the row's ``earlier`` draws are taken again only when no others are left.

    The weight is the number of possible anchors divided by the number drawn. It gives a token the
    same expected weight in the loss, whether its row has many possible anchors or few.
    """
    possible = candidates(row)
    if len(possible) <= count:
        return possible, 1.0
    is_new = np.isin(possible, earlier, invert=True)
    new = rng.choice(possible[is_new], min(count, int(is_new.sum())), replace=False)
    repeated = rng.choice(possible[~is_new], count - len(new), replace=False)
    return np.sort(np.append(new, repeated)), len(possible) / count
