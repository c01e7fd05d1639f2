"""Choosing which segments share a row."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

_WINDOW = 4096
_CANDIDATES = 256


def pack(lengths: NDArray[np.integer], row_tokens: int) -> Iterator[list[int]]:
    """Rows as lists of indices into ``lengths``, each index once.

    Within a window of segments, a row takes the longest that is left, and then the earliest ones that fill it
    exactly, or else as far as possible. The window bounds the work for a row, so time grows in proportion.
    """
    carried: list[int] = []
    for start in range(0, len(lengths), _WINDOW):
        stop = min(start + _WINDOW, len(lengths))
        indices = np.array([*carried, *range(start, stop)])
        rows = list(_pack_window(lengths[indices].astype(np.int64), row_tokens))
        # The last row has the leftovers, which the next window can fill up.
        carried = indices[rows.pop()].tolist() if stop < len(lengths) else []
        yield from (indices[row].tolist() for row in rows)


def _pack_window(lengths: NDArray[np.int64], row_tokens: int) -> Iterator[list[int]]:
    taken = row_tokens + 1
    for first in np.argsort(-lengths, kind="stable").tolist():
        if lengths[first] == taken:
            continue
        room = row_tokens - int(lengths[first])
        lengths[first] = taken
        fitting = np.flatnonzero(lengths <= room)
        # Enough to fill the row even if they are all short, and plenty more to choose from.
        fitting = fitting[: np.searchsorted(np.cumsum(lengths[fitting]), room) + _CANDIDATES]
        rest = fitting[_best_subset(lengths[fitting].tolist(), room)]
        lengths[rest] = taken
        yield sorted([first, *rest.tolist()])


def _best_subset(lengths: list[int], room: int) -> list[int]:
    """Indices of the lengths with the largest sum within ``room``. Bit n of a mask says that n can be reached."""
    within = (2 << room) - 1
    masks = [1]
    for length in lengths:
        masks.append((masks[-1] | masks[-1] << length) & within)
        if masks[-1] >> room:
            break
    total = masks.pop().bit_length() - 1
    chosen = []
    for index in reversed(range(len(masks))):
        if not masks[index] >> total & 1:
            chosen.append(index)
            total -= lengths[index]
    return chosen
