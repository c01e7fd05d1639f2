"""Tokens on disk, before and after packing.

Each token is a *flagged id*: a little-endian 32-bit number with the token's or its image's id in
its low bits, and two flags above it.
"""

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
from ds_dflash.images.table import FIRST_IMAGE_ID

FLAGGED_ID = np.dtype("<u4")
SUPERVISED = 1 << 31
"""The flag on a token that the target wrote."""
START = 1 << 30
"""The flag on the first token of a segment."""
TOKEN_ID = START - 1
"""The mask that removes the flags."""


def flag_ids(tokens: Sequence[int], supervised: bytes) -> NDArray[np.uint32]:
    """Return the flagged ids of one segment."""
    flagged = np.array(tokens, FLAGGED_ID)
    flagged[np.frombuffer(supervised, np.bool_)] |= SUPERVISED
    flagged[0] |= START
    return flagged


class Rows:
    """A sequence of rows in a file.

    Opening it hashes every row, and a row that has changed since is refused when it is read.
    """

    def __init__(self, path: Path, count: int, row_tokens: int) -> None:
        self.row_tokens = row_tokens
        self._path = path
        self._row_bytes = row_tokens * FLAGGED_ID.itemsize
        if path.stat().st_size != count * self._row_bytes:
            raise ValueError(f"{path} has the wrong size")
        self._hashes = array("Q")
        whole = xxhash.xxh3_128()
        # The file is read and not mapped. A mapped file that is cut short, or lost by its server,
        # ends the process with SIGBUS.
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        with open(self._descriptor, "rb", buffering=1 << 20, closefd=False) as file:
            while row := file.read(self._row_bytes):
                whole.update(row)
                self._hashes.append(xxhash.xxh3_64_intdigest(row))
        self.digest = whole.hexdigest()
        """The hash of the whole file, equal to what ``disk.hash_files`` gives."""

    def __reduce__(self) -> tuple[type["Rows"], tuple[Path, int, int]]:
        """Let a pickled copy open the file for itself, as a descriptor cannot be pickled."""
        return Rows, (self._path, len(self), self.row_tokens)

    def __len__(self) -> int:
        return len(self._hashes)

    def __getitem__(self, index: int) -> Row:
        index = range(len(self))[operator.index(index)]
        with explained(f"Cannot read the cached rows in {self._path}", OSError):
            content = os.pread(self._descriptor, self._row_bytes, index * self._row_bytes)
        if xxhash.xxh3_64_intdigest(content) != self._hashes[index]:
            raise UserError(
                f"The cached rows in {self._path} changed while in use. Run again to have them "
                "rebuilt."
            )
        flagged = np.frombuffer(content, FLAGGED_ID)
        indices = np.arange(len(flagged), dtype=np.int64)
        starts = np.maximum.accumulate(np.where(flagged & START, indices, 0))
        return Row(
            tokens=(flagged & TOKEN_ID).astype(np.int64),
            positions=indices - starts,
            supervised=flagged >= SUPERVISED,
        )

    def __iter__(self) -> Iterator[Row]:
        return (self[index] for index in range(len(self)))


@dataclass
class RowCounts:
    """What a file of rows holds. Padding is not counted."""

    rows: int = 0
    tokens: int = 0
    image_tokens: int = 0
    supervised_tokens: int = 0
    """Those of the packed rows. A chain's are counted from its segments."""
    candidates: Counter[int] = field(default_factory=Counter)
    """For each number of possible anchors, how many packed rows have it."""


def write_rows(
    path: Path,
    rows: Iterable[NDArray[np.uint32]],
    chains: Iterable[NDArray[np.uint32]],
    row_tokens: int,
    used: NDArray[np.bool_],
) -> RowCounts:
    """Pad and write the packed rows and then the chains, and mark in ``used`` the ids in them."""
    counts = RowCounts()
    with path.open("wb") as file:

        def write(flagged: NDArray[np.uint32]) -> None:
            padding = np.zeros(-len(flagged) % row_tokens, FLAGGED_ID)
            padding[:1] = START
            file.writelines([flagged.data, padding.data])
            ids = flagged & TOKEN_ID
            is_text = ids < FIRST_IMAGE_ID
            used[ids[is_text]] = True
            counts.image_tokens += len(ids) - int(is_text.sum())
            counts.rows += (len(flagged) + len(padding)) // row_tokens
            counts.tokens += len(flagged)

        for flagged in rows:
            write(flagged)
            supervised = flagged >= SUPERVISED
            anchors = supervised[:-1] & supervised[1:] & (flagged[1:] & START == 0)
            counts.supervised_tokens += int(supervised.sum())
            counts.candidates[int(anchors.sum())] += 1
        for flagged in chains:
            write(flagged)
    sync(path)
    return counts
