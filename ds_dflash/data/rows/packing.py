"""Merging requests into segments, and choosing which segments share a row.

Requests that extend one another id for id share a segment, so that the target computes their common
prefix once. A conversation is *long* if a segment exceeds a row, or if its segments have a row's
worth of tokens in common. It is packed by the tokens of its last, partly filled pass, and the row
that it is packed into becomes a chain; see chains.py.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from ds_dflash.config.data import DataConfig
from ds_dflash.data.hashes import shuffled
from ds_dflash.data.rows.chains import Branch, walk_tree, with_earliest_replies
from ds_dflash.data.rows.requests import Grouping, Indices, RequestStore
from ds_dflash.data.rows.store import START, SUPERVISED, TOKEN_ID
from ds_dflash.data.tokens.incremental import reply_spans
from ds_dflash.errors import UserError

_WINDOW = 4096
"""How many segments are packed at a time."""
_EXTRA_CHOICES = 256
"""How many more segments than are needed to fill a row are considered for it."""
_CHAIN_PASSES = 16
"""Long conversations share a chain only up to this many whole passes, as one pipeline runs it."""


class SegmentTable:
    """The ``wanted`` requests as segments, in the order of their conversations.

    ``wanted`` has a flag for each request of the store. Each wanted request is supervised in
    exactly one segment.
    """

    def __init__(
        self, store: RequestStore, grouping: Grouping, wanted: NDArray[np.bool_], config: DataConfig
    ) -> None:
        self._store = store
        self._row_tokens = config.row_tokens
        requests = store.requests
        last = _last_of_chain(grouping.prefix, wanted, requests["whole_hash"])
        reply_lengths = requests["length"] - requests["prompt_length"]
        # A segment is of use only if it has an anchor: two supervised tokens in a row.
        useful = np.zeros(len(requests), np.bool_)
        useful[last[wanted & (reply_lengths > 1)]] = True
        members = np.flatnonzero(wanted & useful[last])
        order = np.lexsort(
            (requests["length"][members], last[members], grouping.conversation[members])
        )
        self._members = members[order]
        """The requests of each segment in turn, from the shortest."""
        self._bounds = np.flatnonzero(np.diff(last[self._members], prepend=-1, append=-1))
        """Where each segment's requests start in ``_members``, and where the last one's end."""
        ends = self._members[self._bounds[1:] - 1]
        self.lengths = requests["length"][ends]
        """The tokens of each segment."""
        self.conversation = grouping.conversation[ends]
        """The conversation of each segment."""
        self.sizes = np.bincount(
            self.conversation, self.lengths, grouping.conversation.max() + 1
        ).astype(np.int64)
        """The tokens that the target computes for each conversation. One with no segment has 0."""
        self.unchained = np.zeros(len(self.sizes), np.bool_)
        """For each conversation, whether a segment needs one row. A chain's passes could cut it."""
        needs_one_row = np.array(store.needs_one_row, np.bool_)[requests["record"][ends]]
        self.unchained[self.conversation[needs_one_row]] = True
        self.requests = len(members)
        self.supervised_tokens = int(reply_lengths[members].sum())
        self.walks: dict[int, list[tuple[int, int]]] = {}
        """For each long conversation, its segments' numbers with their ``Branch.shared``."""
        if config.segment_tokens > config.row_tokens:
            self._find_long_conversations()

    def __len__(self) -> int:
        return len(self.lengths)

    def repeated_tokens(self) -> int:
        """Estimate how many tokens are earlier turns, shown again in a later segment's prompt."""
        prompts = self._store.requests["prompt_length"][self._members[self._bounds[:-1]]]
        order = np.lexsort((self.lengths, self.conversation))
        repeated = np.minimum(self.lengths[order[:-1]], prompts[order[1:]])
        conversations = self.conversation[order]
        is_repeated = (np.diff(conversations) == 0) & ~np.isin(conversations[1:], list(self.walks))
        return int(repeated[is_repeated].sum())

    def repeat(self, copies: NDArray[np.integer]) -> Indices:
        """Return the segments' numbers, each as often as ``copies`` says for its conversation.

        A long conversation's first segment stands for all of them.
        """
        is_first = np.diff(self.conversation, prepend=-1) != 0
        is_packed = is_first | ~np.isin(self.conversation, list(self.walks))
        return np.repeat(np.arange(len(self)), np.where(is_packed, copies[self.conversation], 0))

    def packed_lengths(self, numbers: Indices) -> Indices:
        """Return the room that each of ``repeat``'s segments takes in a row."""
        conversations = self.conversation[numbers]
        is_long = np.isin(conversations, list(self.walks))
        tokens = np.where(is_long, self.sizes[conversations], self.lengths[numbers])
        return room_in_row(tokens, self._row_tokens)

    def is_chain(self, row: Sequence[int]) -> bool:
        return not self.walks.keys().isdisjoint(self.conversation[row].tolist())

    def walk(self, row: Sequence[int]) -> list[tuple[int, int]]:
        """Return the numbers of all segments of a planned row, with their ``Branch.shared``."""
        walks = (self.walks.get(self.conversation[number], [(number, 0)]) for number in row)
        return [step for walk in walks for step in walk]

    def passes(self, row: Sequence[int]) -> int:
        tokens = sum(int(self.lengths[number]) - shared for number, shared in self.walk(row))
        return -(-tokens // self._row_tokens)

    def chain(self, row: Sequence[int]) -> tuple[list[Branch], NDArray[np.uint32]]:
        """Return the segments of a planned row that is a chain, and its flagged ids."""
        branches = []
        parts = []
        for number, shared in self.walk(row):
            flagged = self.flagged_ids(number)
            replies = list(reply_spans((flagged >= SUPERVISED).tobytes()))
            branches.append(Branch(shared, len(flagged), replies))
            own = flagged[shared:].copy()
            own[:1] |= START
            parts.append(own)
        return with_earliest_replies(branches), np.concatenate(parts)

    def flagged_ids(self, segment: int) -> NDArray[np.uint32]:
        """Return a segment's token ids, with the ``START`` and ``SUPERVISED`` bits set on them."""
        members = self._members[self._bounds[segment] : self._bounds[segment + 1]]
        requests = self._store.requests[members]
        flagged = self._store.ids(requests["offset"][-1], requests["length"][-1])
        for prompt_length, length in zip(
            requests["prompt_length"], requests["length"], strict=True
        ):
            flagged[prompt_length:length] |= SUPERVISED
        flagged[0] |= START
        return flagged

    def _find_long_conversations(self) -> None:
        longest = np.zeros_like(self.sizes)
        np.maximum.at(longest, self.conversation, self.lengths)
        exceeds_row = longest > self._row_tokens
        may_share_row = (self.sizes - longest >= self._row_tokens) & ~self.unchained
        if (exceeds_row & self.unchained).any():
            raise UserError(
                "A conversation has images, which this target must see within one row, and also a "
                "branch that is longer than a row. Raise data.row_tokens, or set "
                "data.context_tokens to it."
            )
        for conversation in np.flatnonzero(exceeds_row | may_share_row).tolist():
            numbers = range(*self.conversation.searchsorted([conversation, conversation + 1]))
            walk = walk_tree([self.flagged_ids(number) & np.uint32(TOKEN_ID) for number in numbers])
            shared_tokens = sum(shared for _, shared in walk)
            if exceeds_row[conversation] or shared_tokens >= self._row_tokens:
                self.walks[conversation] = [(numbers[index], shared) for index, shared in walk]
                self.sizes[conversation] -= shared_tokens


def _last_of_chain(
    prefix: Indices, wanted: NDArray[np.bool_], hashes: NDArray[np.uint64]
) -> Indices:
    """For each request, return the one that ends its segment.

    ``prefix`` has the request that each one extends, or -1. Where a conversation branches, the
    branch with the least hash continues the segment.
    """
    later = np.flatnonzero(wanted & (prefix >= 0))
    later = later[np.argsort(hashes[later], kind="stable")]
    earlier, chosen = np.unique(prefix[later], return_index=True)
    last = np.arange(len(prefix))
    last[earlier] = later[chosen]
    # Each pass doubles the distance that is followed.
    while not np.array_equal(last[last], last):
        last = last[last]
    return last


def room_in_row(tokens: Indices, row_tokens: int) -> Indices:
    """Return the lengths by which to pack segments and long conversations of so many tokens."""
    whole_passes, in_last_pass = np.divmod(tokens - 1, row_tokens)
    return np.maximum(in_last_pass + 1, whole_passes * row_tokens // _CHAIN_PASSES).clip(
        max=row_tokens
    )


def plan_rows(
    segments: SegmentTable, copies: NDArray[np.integer], config: DataConfig
) -> Iterator[list[int]]:
    """Yield rows as lists of segment numbers, with each conversation ``copies`` times."""
    numbers = segments.repeat(copies)
    numbers = numbers[shuffled(np.arange(len(numbers)), config.split_seed, "mix")]
    is_apart = segments.unchained[segments.conversation[numbers]] & bool(segments.walks)
    for group in (numbers[is_apart], numbers[~is_apart]):
        for row in pack(segments.packed_lengths(group), config.row_tokens):
            yield group[row].tolist()


def pack(lengths: NDArray[np.integer], row_tokens: int) -> Iterator[list[int]]:
    """Yield rows as lists of indices into ``lengths``, each index once.

    Within a window of segments, a row takes the longest that is left, and then the earliest ones
    that fill it exactly, or else as far as possible. The window bounds the work for a row, so the
    time is linear in the number of segments.
    """
    carried: list[int] = []
    for start in range(0, len(lengths), _WINDOW):
        stop = min(start + _WINDOW, len(lengths))
        indices = np.array([*carried, *range(start, stop)])
        rows = list(_pack_window(lengths[indices].astype(np.int64), row_tokens))
        # The last row has the leftovers, which the next window can fill up.
        carried = indices[rows.pop()].tolist() if stop < len(lengths) else []
        yield from (indices[row].tolist() for row in rows)


def _pack_window(lengths: NDArray[np.int64], row_tokens: int) -> Iterator[list[int]]:
    # A segment that is taken gets this length, which fits no row.
    taken = row_tokens + 1
    for first in np.argsort(-lengths, kind="stable").tolist():
        if lengths[first] == taken:
            continue
        room = row_tokens - int(lengths[first])
        lengths[first] = taken
        fitting = np.flatnonzero(lengths <= room)
        # Enough to fill the row even if they are all short, and plenty more to choose from.
        fitting = fitting[: np.searchsorted(np.cumsum(lengths[fitting]), room) + _EXTRA_CHOICES]
        rest = fitting[_best_subset(lengths[fitting].tolist(), room)]
        lengths[rest] = taken
        yield sorted([first, *rest.tolist()])


def _best_subset(lengths: list[int], room: int) -> list[int]:
    """Return the indices of the lengths that have the largest sum within ``room``."""
    # Bit n of masks[k] says that some of the first k lengths add up to n.
    within = (2 << room) - 1
    masks = [1]
    for length in lengths:
        masks.append((masks[-1] | masks[-1] << length) & within)
        if masks[-1] >> room:
            break
    total = masks.pop().bit_length() - 1
    chosen = []
    for index in reversed(range(len(masks))):
        if not masks[index] >> total & 1:
            chosen.append(index)
            total -= lengths[index]
    return chosen
