"""The rounds that a greedy decoder would take, from one draft at every position of a response."""

import numpy as np
from numpy.typing import NDArray


def walk_rounds(anchors: NDArray[np.int64], runs: NDArray[np.int64]) -> tuple[int, int]:
    """Tokens produced after each response's first, and the verification rounds that produce them.

    ``anchors`` are all positions of the responses but their last, ascending; ``runs`` count the leading draft tokens
    at each that equal the response. A round yields those and the target's own next token.
    """
    rounds, due = 0, -1
    for anchor, run, first in zip(anchors, runs, np.diff(anchors, prepend=-2) > 1, strict=True):
        if first or anchor == due:
            rounds, due = rounds + 1, anchor + run + 1
    return len(anchors), rounds
