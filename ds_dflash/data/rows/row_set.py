"""The rows that a drafter is trained or evaluated on: packed ones, and then those of the chains."""

import operator
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from ds_dflash.data.rows.chains import Chain
from ds_dflash.data.rows.pieces import ChainLayout, Piece
from ds_dflash.data.rows.row import Row
from ds_dflash.data.rows.store import Rows


class ChainRows(ChainLayout):
    """One chain's rows. Its passes are the rows of the file ``stored``, from number ``first``."""

    def __init__(self, chain: Chain, stored: Rows, first: int, window: int, block: int) -> None:
        super().__init__(chain, window, block)
        self._stored = stored
        self._first = first

    def stored_pass(self, number: int) -> Row:
        """A pass's tokens. The row's positions count from the start of the pass at most."""
        return self._stored[self._first + number]

    def row(self, number: int) -> Row:
        """A row in which each piece stands as if it were a whole segment."""
        pieces = self.pieces[number]
        positions = [np.arange(piece.stop - piece.start) for piece in pieces]
        depths = [np.arange(piece.start, piece.stop) for piece in pieces]
        supervised = list(map(self._supervised, pieces))
        tokens = self._tokens(self.sources(number))
        padding = self.chain.row_tokens - len(tokens)
        return Row(
            tokens=np.pad(tokens, (0, padding)),
            positions=np.concatenate([*positions, np.arange(padding)]),
            supervised=np.pad(np.concatenate(supervised), (0, padding)),
            depths=np.concatenate([*depths, np.arange(padding)]),
            # Only a row's last piece can end within a reply.
            anchor_stop=len(tokens) - (pieces[-1].stop - pieces[-1].anchor_stop),
        )

    def whole_segment(self, branch: int) -> Row:
        """One segment as a row of its own length."""
        length = self.chain.branches[branch].length
        tokens = self._tokens(list(self._in_passes(branch, 0, length)))
        supervised = self._supervised(Piece(branch, 0, length, 0, length))
        return Row(tokens, np.arange(length), supervised)

    def sequences(self, number: int) -> Iterator[NDArray[np.int64]]:
        """For each chunk of a pass, the tokens of its segment from the start to its own end."""
        own = self.stored_pass(number).tokens
        first = 0
        for chunk in self.chain.chunks[number]:
            stop = first + chunk.length
            earlier = own[:0]
            if chunk.start:
                branch = self.chain.branch_at(number * self.chain.row_tokens + first)
                earlier = self._tokens(list(self._in_passes(branch, 0, chunk.start)))
            yield np.concatenate([earlier, own[first:stop]])
            first = stop

    def _tokens(self, sources: Sequence[tuple[int, slice]]) -> NDArray[np.int64]:
        passes = {number: self.stored_pass(number) for number in dict(sources)}
        return np.concatenate([passes[number].tokens[part] for number, part in sources])

    def _supervised(self, piece: Piece) -> NDArray[np.bool_]:
        """Mark the piece's replies. What is before its first anchor is only context."""
        supervised = np.zeros(piece.stop - piece.start, np.bool_)
        for start, stop in self.chain.branches[piece.branch].replies:
            if stop > piece.first_anchor:
                supervised[max(start, piece.first_anchor) - piece.start : stop - piece.start] = True
        return supervised


class RowSet:
    """A sequence of rows. The file ``stored`` has the packed rows, and then each chain's passes.

    A *unit* is a packed row or a chain, numbered in that order.
    """

    def __init__(self, stored: Rows, chains: Sequence[Chain], window: int, block: int) -> None:
        self._stored = stored
        self.packed = len(stored) - sum(chain.passes for chain in chains)
        """How many rows are of whole segments, and so need no other row."""
        firsts = accumulate((chain.passes for chain in chains), initial=self.packed)
        self.chains = [
            ChainRows(chain, stored, first, window, block)
            for chain, first in zip(chains, firsts, strict=False)
        ]
        self._first_rows = list(accumulate(map(len, self.chains), initial=self.packed))

    def __len__(self) -> int:
        return self._first_rows[-1]

    def __getitem__(self, index: int) -> Row:
        return self.row(*self.locate(index))

    def __iter__(self) -> Iterator[Row]:
        return (self[index] for index in range(len(self)))

    def locate(self, index: int) -> tuple[int, int]:
        """Return a row's unit, and its number within that."""
        index = range(len(self))[operator.index(index)]
        if index < self.packed:
            return index, 0
        chain = bisect_right(self._first_rows, index) - 1
        return self.packed + chain, index - self._first_rows[chain]

    def row(self, unit: int, number: int) -> Row:
        if unit < self.packed:
            return self._stored[unit]
        return self.chains[unit - self.packed].row(number)

    def segment_numbers(self, unit: int, number: int) -> Sequence[int] | None:
        """The segment of its chain that each piece of a row is from. None for a packed row."""
        if unit < self.packed:
            return None
        return [piece.branch for piece in self.chains[unit - self.packed].pieces[number]]

    def whole_segments(self) -> Iterator[tuple[int, Sequence[int] | None, Row]]:
        """Yield the packed rows, and each segment of a chain as a row of its own length.

        Each comes after its unit and its ``segment_numbers``.
        """
        for unit in range(self.packed):
            yield unit, None, self._stored[unit]
        for unit, rows in enumerate(self.chains, self.packed):
            for branch in range(len(rows.chain.branches)):
                yield unit, [branch], rows.whole_segment(branch)
