"""Tokens on disk, before and after packing: a little-endian 32-bit cell for each, with two flags above the id."""

import operator
import os
import weakref
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from ds_dflash.data.rows.row import Row
from ds_dflash.disk import sync
from ds_dflash.errors import UserError, explained

CELL = np.dtype("<u4")
SUPERVISED = 1 << 31
START = 1 << 30
TOKEN_ID = START - 1


def to_cells(tokens: Sequence[int], supervised: bytes) -> NDArray[np.uint32]:
    cells = np.array(tokens, CELL)
    cells[np.frombuffer(supervised, np.bool_)] |= SUPERVISED
    cells[0] |= START
    return cells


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
            raise UserError(
                f"The cached rows in {self._path} changed while in use. Run again to have them rebuilt."
            )
        cells = np.frombuffer(content, CELL)
        places = np.arange(len(cells), dtype=np.int64)
        starts = np.maximum.accumulate(np.where(cells & START, places, 0))
        return Row((cells & TOKEN_ID).astype(np.int64), places - starts, cells >= SUPERVISED)

    def __iter__(self) -> Iterator[Row]:
        return (self[index] for index in range(len(self)))


@dataclass
class Written:
    rows: int = 0
    tokens: int = 0
    supervised_tokens: int = 0
    candidates: Counter[int] = field(default_factory=Counter)
    """For each number of possible anchors, how many rows have it."""


def write_rows(
    path: Path, rows: Iterable[NDArray[np.uint32]], row_tokens: int, used: NDArray[np.bool_]
) -> Written:
    """Pad and write the rows, and mark in ``used`` the ids that occur in them."""
    written = Written()
    with path.open("wb") as file:
        for cells in rows:
            padding = np.zeros(row_tokens - len(cells), CELL)
            padding[:1] = START
            file.writelines([cells.data, padding.data])
            used[cells & TOKEN_ID] = True
            supervised = cells >= SUPERVISED
            anchors = supervised[:-1] & supervised[1:] & (cells[1:] & START == 0)
            written.rows += 1
            written.tokens += len(cells)
            written.supervised_tokens += int(supervised.sum())
            written.candidates[int(anchors.sum())] += 1
    sync(path)
    return written
