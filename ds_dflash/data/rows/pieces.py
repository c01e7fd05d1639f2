"""A chain as the drafter sees it: rows of the *pieces* of segments that its anchors need.

An anchor needs the window of states before it, and the block of labels after it. So the pieces of a
long reply overlap, and a stretch with no reply near it is in none. Each possible anchor belongs to
exactly one row.

A stopped run resumes on these rows, so the same chain must always give the same pieces.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from ds_dflash.data.rows.chains import Branch, Chain


class Piece(NamedTuple):
    """A part of a segment. All fields but the first are positions in that segment."""

    branch: int
    start: int
    stop: int
    first_anchor: int
    anchor_stop: int
    """The anchors from here on are in a later piece."""


class ChainLayout:
    """The pieces of a chain's rows, and the passes in which their tokens are computed."""

    def __init__(self, chain: Chain, window: int, block_size: int) -> None:
        self.chain = chain
        self.pieces = cut_pieces(chain.branches, chain.row_tokens, window, block_size)
        """The pieces of each row."""

    def __len__(self) -> int:
        return len(self.pieces)

    def sources(self, row: int) -> list[tuple[int, slice]]:
        """Where a row's tokens are computed, in the row's order: a pass, and a part of it."""
        return [
            source
            for piece in self.pieces[row]
            for source in self._in_passes(piece.branch, piece.start, piece.stop)
        ]

    @cached_property
    def last_passes(self) -> list[int]:
        """For each row, the last pass that it or an earlier row needs."""
        own = (max(number for number, _ in self.sources(row)) for row in range(len(self)))
        return list(accumulate(own, max))

    @cached_property
    def last_rows(self) -> dict[int, int]:
        """For each pass that some row has tokens of, the last such row."""
        return {number: row for row in range(len(self)) for number, _ in self.sources(row)}

    def anchor_counts(self) -> list[int]:
        """The number of possible anchors in each row."""
        return [sum(map(self._count_anchors, pieces)) for pieces in self.pieces]

    def _in_passes(self, branch: int, start: int, stop: int) -> Iterator[tuple[int, slice]]:
        size = self.chain.row_tokens
        for offsets in self.chain.offsets(branch, start, stop):
            for number in range(offsets.start // size, offsets[-1] // size + 1):
                first = number * size
                yield number, slice(max(offsets.start - first, 0), min(offsets.stop - first, size))

    def _count_anchors(self, piece: Piece) -> int:
        return sum(
            max(min(stop - 1, piece.anchor_stop) - max(start, piece.first_anchor), 0)
            for start, stop in self.chain.branches[piece.branch].replies
        )


def can_cut_pieces(row_tokens: int, window: int, block_size: int) -> bool:
    """Whether the overlap leaves a quarter of a row for new tokens."""
    return 4 * (window + block_size) <= 3 * row_tokens


def cut_pieces(
    branches: Sequence[Branch], row_tokens: int, window: int, block_size: int
) -> list[list[Piece]]:
    """Return the pieces of each of a chain's rows."""
    assert can_cut_pieces(row_tokens, window, block_size)
    rows = _fill_rows(branches, row_tokens, window, block_size)
    # A row costs the drafter the same however few anchors it has, so the last is not left empty.
    tokens = sum(piece.stop - piece.start for row in rows for piece in row)
    even_share = tokens // len(rows) + window + 2 * block_size
    if even_share < row_tokens:
        even_rows = _fill_rows(branches, even_share, window, block_size)
        if len(even_rows) == len(rows):
            return even_rows
    return rows


def _fill_rows(
    branches: Sequence[Branch], capacity: int, window: int, block_size: int
) -> list[list[Piece]]:
    """Fill each row with up to ``capacity`` tokens, before the next is begun."""
    rows: list[list[Piece]] = [[]]
    room = capacity
    for number, branch in enumerate(branches):
        for anchor, reply_stop in branch.replies:
            # A reply's last token is no anchor, as it has nothing after it to draft.
            while anchor < reply_stop - 1:
                row = rows[-1]
                start = max(anchor - window + 1, 0)
                extends = bool(row) and row[-1].branch == number and start <= row[-1].stop
                new_from = row[-1].stop if extends else start
                stop = min(reply_stop, new_from + room)
                anchor_stop = stop - 1 if stop == reply_stop else stop - block_size
                if anchor_stop > anchor:
                    piece = row.pop() if extends else Piece(number, start, 0, anchor, 0)
                    row.append(piece._replace(stop=stop, anchor_stop=anchor_stop))
                    room -= stop - new_from
                    anchor = anchor_stop
                if stop < reply_stop:
                    rows.append([])
                    room = capacity
    return rows
