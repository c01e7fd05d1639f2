"""Requests that extend one another id for id share a segment, so that the target computes their common start once."""

import numpy as np
from numpy.typing import NDArray

from ds_dflash.data.rows.grouping import Grouping, Numbers
from ds_dflash.data.rows.requests import Spool
from ds_dflash.data.rows.store import START, SUPERVISED


class SegmentTable:
    """The ``wanted`` requests as segments, numbered by conversation. Each is supervised in exactly one."""

    def __init__(self, spool: Spool, grouping: Grouping, wanted: NDArray[np.bool_]) -> None:
        self._spool = spool
        requests = spool.requests
        last = _last_of_chain(grouping.prefix, wanted, requests["whole_hash"])
        written = requests["length"] - requests["given"]
        # A segment is of use only if it has an anchor: two supervised tokens in a row.
        useful = np.zeros(len(requests), np.bool_)
        useful[last[wanted & (written > 1)]] = True
        members = np.flatnonzero(wanted & useful[last])
        order = np.lexsort(
            (requests["length"][members], last[members], grouping.conversation[members])
        )
        self._members = members[order]
        """The requests of each segment in turn, from the shortest."""
        self._bounds = np.flatnonzero(np.diff(last[self._members], prepend=-1, append=-1))
        ends = self._members[self._bounds[1:] - 1]
        self.lengths = requests["length"][ends]
        self.conversation = grouping.conversation[ends]
        self.sizes = np.bincount(
            self.conversation, self.lengths, grouping.conversation.max() + 1
        ).astype(np.int64)
        """The tokens of each conversation. One with no segment has none."""
        self.requests = len(members)
        self.supervised_tokens = int(written[members].sum())

    def __len__(self) -> int:
        return len(self.lengths)

    def repeated_tokens(self) -> int:
        """About how many tokens are earlier turns, shown again at the start of a later segment."""
        prompts = self._spool.requests["given"][self._members[self._bounds[:-1]]]
        order = np.lexsort((self.lengths, self.conversation))
        repeated = np.minimum(self.lengths[order[:-1]], prompts[order[1:]])
        return int(repeated[np.diff(self.conversation[order]) == 0].sum())

    def of(self, copies: NDArray[np.integer]) -> Numbers:
        """The numbers of the segments, each as often as ``copies`` says for its conversation."""
        return np.repeat(np.arange(len(self)), copies[self.conversation])

    def cells(self, segment: int) -> NDArray[np.uint32]:
        requests = self._spool.requests[
            self._members[self._bounds[segment] : self._bounds[segment + 1]]
        ]
        cells = self._spool.ids(requests["offset"][-1], requests["length"][-1])
        for given, length in zip(requests["given"], requests["length"], strict=True):
            cells[given:length] |= SUPERVISED
        cells[0] |= START
        return cells


def _last_of_chain(
    prefix: Numbers, wanted: NDArray[np.bool_], hashes: NDArray[np.uint64]
) -> Numbers:
    """For each request, the one that ends its segment. Where a conversation branches, the least hash goes on."""
    later = np.flatnonzero(wanted & (prefix >= 0))
    later = later[np.argsort(hashes[later], kind="stable")]
    earlier, chosen = np.unique(prefix[later], return_index=True)
    last = np.arange(len(prefix))
    last[earlier] = later[chosen]
    # Each pass doubles the distance that is followed.
    while not np.array_equal(last[last], last):
        last = last[last]
    return last
