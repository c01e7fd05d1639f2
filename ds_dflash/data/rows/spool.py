"""Tokenised conversations, kept on disk until they are packed."""

import os
from array import array
from typing import BinaryIO

import numpy as np
import xxhash
from numpy.typing import NDArray

from ds_dflash.data.rows.segments import Segment
from ds_dflash.data.rows.store import CELL, to_cells


class Spool:
    """Segments in a file, in the order of reading. Memory holds only a few numbers for each."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._starts = array("q", [0])
        self._first_segments = array("q", [0])
        self._keys = array("Q")
        self.supervised_tokens = 0

    def __len__(self) -> int:
        """The number of conversations."""
        return len(self._keys)

    def add(self, segments: list[Segment]) -> None:
        """Append one conversation."""
        content = b"".join(to_cells(segment.tokens, segment.supervised).tobytes() for segment in segments)
        self._file.write(content)
        for segment in segments:
            self._starts.append(self._starts[-1] + len(segment.tokens))
            self.supervised_tokens += segment.supervised.count(1)
        self._first_segments.append(len(self._starts) - 1)
        self._keys.append(xxhash.xxh3_64_intdigest(content))

    @property
    def tokens(self) -> int:
        """Tokens in all segments."""
        return self._starts[-1]

    @property
    def segments(self) -> int:
        """The number of segments."""
        return len(self._starts) - 1

    def keys(self) -> NDArray[np.uint64]:
        """A hash of each conversation's tokens, so that equal conversations have equal keys."""
        return np.frombuffer(self._keys, np.uint64)

    def sizes(self) -> NDArray[np.int64]:
        """Tokens in each conversation."""
        return np.diff(np.frombuffer(self._starts, np.int64)[np.frombuffer(self._first_segments, np.int64)])

    def segments_of(self, copies: NDArray[np.integer]) -> NDArray[np.int64]:
        """The numbers of the segments, each as often as ``copies`` says for its conversation."""
        return np.repeat(np.arange(self.segments), np.repeat(copies, np.diff(self._first_segments)))

    def lengths(self, segments: NDArray[np.int64]) -> NDArray[np.int32]:
        """Tokens in each of these segments."""
        return np.diff(self._starts).astype(np.int32)[segments]

    def read(self, segments: list[int]) -> NDArray[np.uint32]:
        """The cells of these segments, end to end."""
        self._file.flush()
        # Read, not mapped: pages of a mapping would count as this process's memory.
        spans = ((self._starts[index], self._starts[index + 1]) for index in segments)
        pieces = [
            os.pread(self._file.fileno(), (stop - start) * CELL.itemsize, start * CELL.itemsize)
            for start, stop in spans
        ]
        return np.frombuffer(b"".join(pieces), CELL)
