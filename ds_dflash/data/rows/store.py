"""Packed rows on disk: one little-endian 32-bit cell for each token, with two flags above the id."""

import operator
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from ds_dflash.data.rows.row import Row

CELL = np.dtype("<u4")
_SUPERVISED = 1 << 31
_START = 1 << 30
_ID = _START - 1


def to_cells(tokens: list[int], supervised: bytes) -> NDArray[np.uint32]:
    """One segment as cells."""
    cells = np.array(tokens, CELL)
    cells[np.frombuffer(supervised, np.bool_)] |= _SUPERVISED
    cells[0] |= _START
    return cells


class Rows:
    """A memory-mapped sequence of rows."""

    def __init__(self, path: Path, count: int, row_tokens: int) -> None:
        if path.stat().st_size != count * row_tokens * CELL.itemsize:
            raise ValueError(f"{path} has the wrong size")
        # An empty file cannot be mapped.
        self._cells = np.memmap(path, CELL, "r", shape=(count, row_tokens)) if count else np.empty((0, 0), CELL)

    def __len__(self) -> int:
        return len(self._cells)

    def __getitem__(self, index: int) -> Row:
        cells = np.asarray(self._cells[operator.index(index)])
        places = np.arange(len(cells), dtype=np.int64)
        starts = np.maximum.accumulate(np.where(cells & _START, places, 0))
        return Row((cells & _ID).astype(np.int64), places - starts, cells >= _SUPERVISED)

    def __iter__(self) -> Iterator[Row]:
        return (self[index] for index in range(len(self)))


@dataclass
class Written:
    """What went into one file of rows."""

    rows: int = 0
    tokens: int = 0
    supervised_tokens: int = 0
    candidates: Counter[int] = field(default_factory=Counter)
    """For each number of possible anchors, how many rows have it."""
    digest: str = ""


def write_rows(path: Path, rows: Iterable[NDArray[np.uint32]], row_tokens: int, used: NDArray[np.bool_]) -> Written:
    """Pad and write the rows, and mark in ``used`` the ids that occur in them."""
    written, digest = Written(), xxhash.xxh3_128()
    with path.open("wb") as file:
        for cells in rows:
            row = np.zeros(row_tokens, CELL)
            row[: len(cells)] = cells
            row[len(cells) : len(cells) + 1] = _START
            file.write(row.data)
            digest.update(row.data)
            used[cells & _ID] = True
            supervised = cells >= _SUPERVISED
            anchors = supervised[:-1] & supervised[1:] & (cells[1:] & _START == 0)
            written.rows += 1
            written.tokens += len(cells)
            written.supervised_tokens += int(supervised.sum())
            written.candidates[int(anchors.sum())] += 1
        file.flush()
        os.fsync(file.fileno())
    written.digest = digest.hexdigest()
    return written
