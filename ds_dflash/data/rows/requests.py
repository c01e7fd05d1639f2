"""The unit of data: the ids that the target was given, and those that it wrote, with a stop token if it stopped.

The ids wait in a file. Memory holds a few numbers for each request.
"""

import os
import re
import struct
from array import array
from collections.abc import Iterator, Sequence
from typing import BinaryIO, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from ds_dflash.data.rows.growing_chat import Segment
from ds_dflash.data.rows.hashes import HashIndex, prefix_hashes
from ds_dflash.data.rows.store import CELL, TOKEN_ID, to_cells

REQUEST = np.dtype(
    [
        ("offset", "<i8"),  # of its first id in the file
        ("given", "<i4"),  # ids in its prompt
        ("length", "<i4"),  # ids in its prompt and its reply
        ("record", "<i4"),
        ("prompt_hash", "<u8"),
        ("whole_hash", "<u8"),
    ]
)
_PACKED = struct.Struct("<qiiiQQ")
_WRITTEN = re.compile(b"\1+")
SHORTEST_PROMPT = 2
"""Ids that are supervised from before this many are a document, and no reply to a prompt."""


class Kin(NamedTuple):
    """What a record's messages say of its place among the others. Each is a record's number, or -1."""

    extends: int = -1
    """The nearest that it goes on from."""
    repeats: int = -1
    """The first with the same questions and answers, whatever the system prompt."""


def replies(supervised: bytes) -> Iterator[tuple[int, int]]:
    """Where each run of supervised tokens starts and ends."""
    return (run.span() for run in _WRITTEN.finditer(supervised))


class Spool:
    """The requests of all records, in the order of reading."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._cells = 0
        self._requests = bytearray()
        self.record_hashes = array("Q")
        """Of each record's ids and flags."""
        self.extends = array("i")
        self.repeats = array("i")
        """With ``extends``, each record's ``Kin``."""

    def add(self, segments: Sequence[Segment], kin: Kin) -> None:
        """The next record. One that is of no use has no segments."""
        digest = xxhash.xxh3_64()
        for segment in segments:
            cells = to_cells(segment.tokens, segment.supervised)
            digest.update(cells.data)
            self._file.write(cells.data)
            hashes = prefix_hashes(cells & TOKEN_ID)
            for given, length in replies(segment.supervised):
                if given < SHORTEST_PROMPT:
                    # Documents that begin alike are no repeats of a prompt.
                    prompt = whole = xxhash.xxh3_64_intdigest(cells.data)
                else:
                    prompt = hashes[given - 1]
                    whole = hashes[length - 1]
                self._requests += _PACKED.pack(
                    self._cells, given, length, len(self.extends), prompt, whole
                )
            self._cells += len(cells)
        self.record_hashes.append(digest.intdigest())
        self.extends.append(kin.extends)
        self.repeats.append(kin.repeats)

    @property
    def requests(self) -> NDArray[np.void]:
        """An array of ``REQUEST``. No record can be added while it is held."""
        return np.frombuffer(self._requests, REQUEST)

    def ids(self, offset: int, count: int) -> NDArray[np.uint32]:
        self._file.flush()
        # Read, not mapped: pages of a mapping would count as this process's memory.
        content = os.pread(self._file.fileno(), count * CELL.itemsize, offset * CELL.itemsize)
        return np.frombuffer(content, CELL) & np.uint32(TOKEN_ID)

    def earlier_in_segment(self) -> NDArray[np.int64]:
        """For each request, the one before it in the same segment of its record, or -1."""
        offsets = self.requests["offset"]
        return np.where(np.diff(offsets, prepend=-1) == 0, np.arange(len(offsets)) - 1, -1)

    def prefixes(self) -> NDArray[np.int64]:
        """For each request, the longest of any record with whose prompt and reply its own prompt starts, or -1."""
        requests = self.requests
        wholes = HashIndex(requests["whole_hash"])
        longest = self.earlier_in_segment()
        starts = np.flatnonzero(longest < 0)
        for first, stop in zip(starts, np.append(starts[1:], len(requests)), strict=True):
            last = requests[stop - 1]
            found = wholes.find(prefix_hashes(self.ids(last["offset"], last["given"])))
            lengths = np.flatnonzero(found >= 0) + 1
            if len(lengths):
                within = lengths.searchsorted(requests["given"][first:stop], side="right")
                longest[first:stop] = np.where(
                    within > 0, found[lengths[within - 1] - 1], longest[first:stop]
                )
        return longest
