"""Requests, and how they belong together.

A request is the unit of data: the ids that the target was given, and those that it wrote, with a
stop token if it stopped. Requests that continue one another are a conversation. Conversations that
must be all held out or all trained on, as when they share a prompt, are a *group*.
"""

import os
import struct
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
import xxhash
from numpy.typing import NDArray

from ds_dflash.data.hashes import HashIndex, mixed, prefix_hashes
from ds_dflash.data.rows.store import FLAGGED_ID, TOKEN_ID, flag_ids
from ds_dflash.data.tokens.continuations import RecordLinks
from ds_dflash.data.tokens.incremental import Segment, reply_spans

REQUEST = np.dtype(
    [
        ("offset", "<i8"),  # of its first id in the file
        ("prompt_length", "<i4"),  # ids in its prompt
        ("length", "<i4"),  # ids in its prompt and its reply
        ("record", "<i4"),  # the number of its record
        ("prompt_hash", "<u8"),
        ("whole_hash", "<u8"),  # of its prompt and its reply
    ]
)
_PACKED = struct.Struct("<qiiiQQ")
"""The same bytes as ``REQUEST``, with which one request is appended quickly."""
SHORTEST_PROMPT = 2
"""Where supervision starts after fewer ids, the text is a document and not a reply to a prompt."""
_MAX_BRANCHES = 32
"""A request is a *fixed opening* if more than this many different prompts continue it.

A few-shot example is one. It does not join the requests that continue it into one conversation.
"""

Indices = NDArray[np.int64]


class RequestStore:
    """The requests of all records, in the order of reading.

    Their ids are kept in a file. Memory holds only a few numbers for each request.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._stored_ids = 0
        self._requests = bytearray()
        self.record_hashes = array("Q")
        """A hash of each record's ids, and of which are supervised or start a segment."""
        self.extends = array("i")
        """For each record, the nearest record that its messages continue, or -1."""
        self.repeats = array("i")
        """For each record, the first with the same messages, system prompts aside, or -1."""
        self.needs_one_row = bytearray()
        """For each record, whether any of its segments does."""

    def add(self, segments: Sequence[Segment], links: RecordLinks) -> None:
        """Add the next record. One that is of no use has no segments."""
        record = len(self.record_hashes)
        digest = xxhash.xxh3_64()
        for segment in segments:
            flagged = flag_ids(segment.tokens, segment.supervised)
            digest.update(flagged.data)
            self._file.write(flagged.data)
            hashes = prefix_hashes(flagged & TOKEN_ID)
            for prompt_length, length in reply_spans(segment.supervised):
                if prompt_length < SHORTEST_PROMPT:
                    # Documents that begin alike do not share a prompt, so the whole is hashed.
                    prompt = whole = xxhash.xxh3_64_intdigest(flagged.data)
                else:
                    prompt = hashes[prompt_length - 1]
                    whole = hashes[length - 1]
                self._requests += _PACKED.pack(
                    self._stored_ids, prompt_length, length, record, prompt, whole
                )
            self._stored_ids += len(flagged)
        self.record_hashes.append(digest.intdigest())
        self.needs_one_row.append(any(segment.needs_one_row for segment in segments))
        self.extends.append(links.extends)
        self.repeats.append(links.repeats)

    @property
    def requests(self) -> NDArray[np.void]:
        """An array of ``REQUEST``. No record can be added while it is held."""
        return np.frombuffer(self._requests, REQUEST)

    def ids(self, offset: int, count: int) -> NDArray[np.uint32]:
        """Read ``count`` ids from the file, without the flag bits that are stored with them."""
        self._file.flush()
        # Read, not mapped: pages of a mapping would count as this process's memory.
        content = os.pread(
            self._file.fileno(), count * FLAGGED_ID.itemsize, offset * FLAGGED_ID.itemsize
        )
        return np.frombuffer(content, FLAGGED_ID) & np.uint32(TOKEN_ID)

    def earlier_in_segment(self) -> NDArray[np.int64]:
        """For each request, return the one before it in the same segment of its record, or -1."""
        offsets = self.requests["offset"]
        return np.where(np.diff(offsets, prepend=-1) == 0, np.arange(len(offsets)) - 1, -1)

    def prefixes(self) -> NDArray[np.int64]:
        """For each request, return the longest request with which its prompt starts, or -1.

        That one may be from any record, and must match with both its prompt and its reply.
        """
        requests = self.requests
        wholes = HashIndex(requests["whole_hash"])
        longest = self.earlier_in_segment()
        starts = np.flatnonzero(longest < 0)
        for first, stop in zip(starts, np.append(starts[1:], len(requests)), strict=True):
            # The prompt of a segment's last request holds those of the others.
            last = requests[stop - 1]
            found = wholes.find(prefix_hashes(self.ids(last["offset"], last["prompt_length"])))
            lengths = np.flatnonzero(found >= 0) + 1
            if len(lengths):
                within = lengths.searchsorted(requests["prompt_length"][first:stop], side="right")
                longest[first:stop] = np.where(
                    within > 0, found[lengths[within - 1] - 1], longest[first:stop]
                )
        return longest


@dataclass(frozen=True)
class Grouping:
    """How requests belong together. Each array has an entry for each request of the store."""

    original: Indices
    """The first request with the same prompt and reply, which may be itself."""
    prefix: Indices
    """The longest original in its conversation with which its prompt starts, or -1."""
    conversation: Indices
    """The number of its conversation."""
    group: Indices
    """Conversations that share a prompt, or differ only in their system prompts, are one group."""
    opening: NDArray[np.bool_]
    """Whether it is a fixed opening, which is a conversation apart from all that continue it."""


def group_requests(store: RequestStore) -> Grouping:
    """Find duplicates, conversations and groups, numbered in the order of their first requests."""
    requests = store.requests
    count = len(requests)
    identities = mixed(requests["prompt_hash"].copy()) + requests["whole_hash"]
    original = HashIndex(identities).find(identities)
    prefix = store.prefixes()
    prefix = np.where(prefix < 0, -1, original[prefix])

    # The graph has a node for each request, and then one for each record. A record's own node is
    # used only if it has no request.
    nodes = count + len(store.extends)
    first, last = _ends_of_records(store, original)
    earlier, later = _continuations(store, original, prefix, first, last)
    same_prompt = HashIndex(requests["prompt_hash"]).find(requests["prompt_hash"])
    prompts = np.append(same_prompt, np.arange(count, nodes))
    repeats = np.asarray(store.repeats)
    alike = [(same_prompt, np.arange(count)), (last[repeats[repeats >= 0]], last[repeats >= 0])]

    # The first pass counts the branches after each request. If that leaves a single group, all
    # conversations share a prompt, such as a greeting. The second pass counts the branches after
    # each prompt, which makes that one a fixed opening whatever the reply to it.
    for start_of in (np.arange(nodes), prompts):
        # Each distinct pair of a start and a following prompt is encoded as one number.
        branches = np.unique(start_of[earlier] * nodes + prompts[later]) // nodes
        opening = np.bincount(branches, minlength=nodes)[start_of] > _MAX_BRANCHES
        joined = ~opening[earlier]
        links = [(earlier[joined], later[joined]), (original, np.arange(count))]
        group = _components(nodes, links + alike)[:count]
        if group.max() > 0:
            break
    prefix[opening[prefix]] = -1
    conversation = _components(nodes, links)[:count]
    return Grouping(original, prefix, conversation, group, opening[original])


def _ends_of_records(store: RequestStore, original: Indices) -> tuple[Indices, Indices]:
    """Return the nodes of each record's first and last requests."""
    records = store.requests["record"]
    first = len(records) + np.arange(len(store.extends))
    last = first.copy()
    starts = np.flatnonzero(np.diff(records, prepend=-1))
    first[records[starts]] = original[starts]
    last[records[starts]] = original[np.append(starts[1:], len(records)) - 1]
    return first, last


def _continuations(
    store: RequestStore, original: Indices, prefix: Indices, first: Indices, last: Indices
) -> tuple[Indices, Indices]:
    """Return the pairs of nodes in which the second continues the first.

    It may do so by its ids, by following it in one record, or by its record's messages.
    """
    follows = np.flatnonzero(np.diff(store.requests["record"]) == 0) + 1
    extends = np.asarray(store.extends)
    earlier = [prefix[prefix >= 0], original[follows - 1], last[extends[extends >= 0]]]
    later = [original[prefix >= 0], original[follows], first[extends >= 0]]
    return np.concatenate(earlier), np.concatenate(later)


def _components(nodes: int, links: list[tuple[Indices, Indices]]) -> Indices:
    """Number each node by its connected component. Each link is two arrays of nodes to join."""
    # Opening a cached entry does without SciPy.
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    from_nodes, to_nodes = map(np.concatenate, zip(*links, strict=True))
    graph = coo_array(
        (np.ones(len(from_nodes), np.bool_), (from_nodes, to_nodes)), shape=(nodes, nodes)
    )
    return connected_components(graph, directed=False)[1].astype(np.int64)
