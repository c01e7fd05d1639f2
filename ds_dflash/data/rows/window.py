"""``drafter.sliding_window: auto``: the largest window that the training data fills.

A drafter fails on distances that it has not been trained on. With a window that training fills, it
meets no new ones at any depth.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from ds_dflash.data.rows.chains import Branch, Chain
from ds_dflash.data.rows.row import candidates
from ds_dflash.data.rows.store import Rows
from ds_dflash.errors import UserError

LARGEST_WINDOW = 1024
"""The pieces of a long conversation overlap by the window, and this is a quarter of a usual row."""
FILLING_SHARE = 0.1
"""A window is filled if this share of the anchors have as many tokens before them."""
_SAMPLE_ROWS = 256
NEEDS_WINDOW = (
    "data.context_tokens is above data.row_tokens. That needs a window in every drafter layer, "
    "with drafter.sliding_window plus drafter.block_size at most three quarters of a row. Change "
    "those, or raise data.row_tokens."
)


@dataclass(frozen=True)
class WindowRule:
    """How the drafter's window is found, on which the rows of long conversations depend."""

    block_size: int = 16
    window: int | None = None
    """The drafter's own, if all its layers have it."""
    chooses: Literal["always", "for chains", "never"] = "always"
    """When the data decides instead."""
    takes_chains: bool = True
    """Whether the drafter can be trained on pieces of conversations."""

    def choose(self, stored: Rows, chains: Sequence[Chain], has_chains: bool) -> int | None:
        """Return the window for these training rows, or None if the drafter keeps its own.

        ``has_chains`` says whether the training rows or the held-out ones have any.
        """
        anchors_from = partial(_stored_anchors_from, stored, chains)
        return self.choose_by(anchors_from, stored.row_tokens, has_chains)

    def choose_by(
        self,
        anchors_from: Callable[[NDArray[np.int64]], NDArray[np.float64]],
        row_tokens: int,
        has_chains: bool,
    ) -> int | None:
        """Do the same, given a function that counts the anchors that are at least so deep."""
        if has_chains and not self.takes_chains:
            raise UserError(NEEDS_WINDOW)
        if self.chooses == "never" or (self.chooses == "for chains" and not has_chains):
            return None
        windows = np.array(auto_windows(self.block_size, row_tokens if has_chains else None))
        deeper = anchors_from(np.append(0, windows))
        return int(windows[deeper[1:] >= FILLING_SHARE * deeper[0]].max(initial=windows[0]))


def auto_windows(block_size: int, row_tokens: int | None = None) -> list[int]:
    """The windows to choose from, ascending. For chains, give the size of their rows."""
    largest = min(LARGEST_WINDOW, row_tokens // 2) if row_tokens else LARGEST_WINDOW
    smallest = (block_size - 1).bit_length()
    return [2**power for power in range(smallest, max(largest.bit_length(), smallest + 1))]


def count_anchors_from(segments: Sequence[Branch], depths: NDArray[np.int64]) -> NDArray[np.int64]:
    """Count the anchors in the segments' replies that are at least so deep."""
    replies = np.array([reply for segment in segments for reply in segment.replies])
    return (replies[:, 1:] - 1 - np.maximum(replies[:, :1], depths)).clip(min=0).sum(0)


def _stored_anchors_from(
    stored: Rows, chains: Sequence[Chain], depths: NDArray[np.int64]
) -> NDArray[np.float64]:
    """Estimate how many anchors are at least so deep, from all chains and some packed rows."""
    counts = np.zeros(len(depths))
    packed = len(stored) - sum(chain.passes for chain in chains)
    sample = range(0, packed, packed // _SAMPLE_ROWS + 1)
    for index in sample:
        row = stored[index]
        counts += (row.positions[candidates(row), None] >= depths).sum(0) * packed / len(sample)
    for chain in chains:
        counts += count_anchors_from(chain.branches, depths)
    return counts
