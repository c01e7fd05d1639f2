"""Tokens on disk, before and after packing: a little-endian 32-bit cell for each, with two flags above the id."""

import operator
import os
import weakref
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO

import numpy as np
import xxhash
from numpy.typing import NDArray

from ds_dflash.data.rows.growing_chat import Segment
from ds_dflash.data.rows.row import Row
from ds_dflash.disk import sync
from ds_dflash.errors import UserError, explained

CELL = np.dtype("<u4")
_SUPERVISED = 1 << 31
_START = 1 << 30
_ID = _START - 1


def to_cells(tokens: Sequence[int], supervised: bytes) -> NDArray[np.uint32]:
    cells = np.array(tokens, CELL)
    cells[np.frombuffer(supervised, np.bool_)] |= _SUPERVISED
    cells[0] |= _START
    return cells


class Spool:
    """Segments that wait in a file to be packed, in the order of reading. Memory holds only a few numbers for each."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._starts = array("q", [0])
        self._first_segments = array("q", [0])
        self._keys = array("Q")
        self.segments = self.tokens = self.supervised_tokens = 0
        self.repeated_tokens = 0
        """About how many of the tokens are earlier turns, shown again at the start of a later segment."""

    def __len__(self) -> int:
        """The number of conversations."""
        return len(self._keys)

    def add(self, conversation: list[Segment]) -> None:
        content = b"".join(to_cells(segment.tokens, segment.supervised).tobytes() for segment in conversation)
        self._file.write(content)
        for segment in conversation:
            self.tokens += len(segment.tokens)
            self.supervised_tokens += segment.supervised.count(1)
            self._starts.append(self.tokens)
        for earlier, later in pairwise(conversation):
            self.repeated_tokens += min(len(earlier.tokens), later.supervised.index(1))
        self.segments += len(conversation)
        self._first_segments.append(self.segments)
        self._keys.append(xxhash.xxh3_64_intdigest(content))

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
        return np.diff(self._starts).astype(np.int32)[segments]

    def read(self, segments: list[int]) -> NDArray[np.uint32]:
        """The cells of these segments, end to end."""
        self._file.flush()
        spans = ((self._starts[index] * CELL.itemsize, self._starts[index + 1] * CELL.itemsize) for index in segments)
        # Read, not mapped: pages of a mapping would count as this process's memory.
        return np.frombuffer(b"".join(os.pread(self._file.fileno(), end - start, start) for start, end in spans), CELL)


class Rows:
    """A sequence of rows in a file. Opening reads them all, and each is refused later if it has changed since."""

    def __init__(self, path: Path, count: int, row_tokens: int) -> None:
        self._path, self._row_bytes = path, row_tokens * CELL.itemsize
        if path.stat().st_size != count * self._row_bytes:
            raise ValueError(f"{path} has the wrong size")
        self._hashes, whole = array("Q"), xxhash.xxh3_128()
        # Read, not mapped: a mapped file that is cut short, or lost by its server, ends the process with SIGBUS.
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        with open(self._descriptor, "rb", buffering=1 << 20, closefd=False) as file:
            while row := file.read(self._row_bytes):
                whole.update(row)
                self._hashes.append(xxhash.xxh3_64_intdigest(row))
        self.digest = whole.hexdigest()
        """What ``hash_files`` gives for the file."""

    def __reduce__(self) -> tuple[type["Rows"], tuple[Path, int, int]]:
        """A copy opens the file for itself."""
        return Rows, (self._path, len(self), self._row_bytes // CELL.itemsize)

    def __len__(self) -> int:
        return len(self._hashes)

    def __getitem__(self, index: int) -> Row:
        index = range(len(self))[operator.index(index)]
        with explained(f"Cannot read the cached rows in {self._path}", OSError):
            content = os.pread(self._descriptor, self._row_bytes, index * self._row_bytes)
        if xxhash.xxh3_64_intdigest(content) != self._hashes[index]:
            raise UserError(f"The cached rows in {self._path} changed while in use. Run again to have them rebuilt.")
        cells = np.frombuffer(content, CELL)
        places = np.arange(len(cells), dtype=np.int64)
        starts = np.maximum.accumulate(np.where(cells & _START, places, 0))
        return Row((cells & _ID).astype(np.int64), places - starts, cells >= _SUPERVISED)

    def __iter__(self) -> Iterator[Row]:
        return (self[index] for index in range(len(self)))


@dataclass
class Written:
    rows: int = 0
    tokens: int = 0
    supervised_tokens: int = 0
    candidates: Counter[int] = field(default_factory=Counter)
    """For each number of possible anchors, how many rows have it."""


def write_rows(path: Path, rows: Iterable[NDArray[np.uint32]], row_tokens: int, used: NDArray[np.bool_]) -> Written:
    """Pad and write the rows, and mark in ``used`` the ids that occur in them."""
    written = Written()
    with path.open("wb") as file:
        for cells in rows:
            padding = np.zeros(row_tokens - len(cells), CELL)
            padding[:1] = _START
            file.writelines([cells.data, padding.data])
            used[cells & _ID] = True
            supervised = cells >= _SUPERVISED
            anchors = supervised[:-1] & supervised[1:] & (cells[1:] & _START == 0)
            written.rows += 1
            written.tokens += len(cells)
            written.supervised_tokens += int(supervised.sum())
            written.candidates[int(anchors.sum())] += 1
    sync(path)
    return written
