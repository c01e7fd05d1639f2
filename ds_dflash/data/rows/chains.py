"""Long conversations as the target computes them: in passes that each continue the last.

A conversation's segments form a tree, since they may start alike. The tree is walked depth first,
and each token is listed once. A *chain* is such a list for one or more conversations, filled up
with short segments to a whole number of *passes* of ``data.row_tokens`` tokens. The target runs
a chain's passes in order, and keeps its KV cache and recurrent states between them.
"""

from bisect import bisect
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Branch(NamedTuple):
    """One segment of a chain. The data cache stores these fields as a list."""

    shared: int
    """How many first tokens it has in common with the segment before. The chain lists the rest."""
    length: int
    replies: Sequence[Sequence[int]]
    """The start and the stop of each run of supervised tokens."""


class ChainChunk(NamedTuple):
    """Consecutive tokens of one segment, within one pass.

    The target reads these fields by their order, since it may import nothing from ``data``.
    """

    start: int
    """The first token's position in its segment."""
    length: int
    keeps_start: bool
    """Whether a later chunk branches off at ``start``, and so needs the target's state there."""
    conversation_tokens: int
    """The longest segment of its tree, by which some targets choose their rotary frequencies."""


def walk_tree(segments: Sequence[NDArray[np.uint32]]) -> list[tuple[int, int]]:
    """Return each segment's index and its ``Branch.shared``, in the order of the walk.

    Where the tree branches, the part with the most segments comes last. The target then has to keep
    its state at no more than log2(segments) branch points at once.
    """
    order = sorted(range(len(segments)), key=lambda index: segments[index].astype(">u4").tobytes())
    common = np.array([_common_length(segments[a], segments[b]) for a, b in pairwise(order)])
    walk = []
    # Each is a range of ``order``, and what its first segment shares with the one walked before.
    subtrees = [(0, len(order), 0)]
    while subtrees:
        first, stop, shared = subtrees.pop()
        if stop - first == 1:
            walk.append((order[first], shared))
            continue
        within = common[first : stop - 1]
        fork = int(within.min())
        bounds = [first, *(first + 1 + np.flatnonzero(within == fork)).tolist(), stop]
        smallest, *others = sorted(pairwise(bounds), key=lambda part: part[1] - part[0])
        subtrees += [(*part, fork) for part in reversed(others)]
        subtrees.append((*smallest, shared))
    return walk


def with_earliest_replies(branches: Sequence[Branch]) -> list[Branch]:
    """Move each reply that lies in a shared start to the first segment that has its tokens.

    Its row is then made as soon as the target has computed it, and its states need not be kept.
    """
    replies = [[(start, stop) for start, stop in branch.replies] for branch in branches]
    for index in reversed(range(1, len(branches))):
        earlier = replies[index - 1]
        own = []
        for start, stop in replies[index]:
            place = bisect(earlier, (start, stop))
            neighbours = earlier[max(place - 1, 0) : place + 1]
            touches = any(start <= end and begin <= stop for begin, end in neighbours)
            if stop <= branches[index].shared and not touches:
                earlier.insert(place, (start, stop))
            else:
                own.append((start, stop))
        replies[index] = own
    return [branch._replace(replies=own) for branch, own in zip(branches, replies, strict=True)]


def _common_length(first: NDArray[np.uint32], second: NDArray[np.uint32]) -> int:
    shorter = min(len(first), len(second))
    return int(np.append(first[:shorter] != second[:shorter], True).argmax())


class Chain:
    """Where a chain's segments lie in its passes.

    An *offset* counts the chain's tokens, through all its passes.
    """

    def __init__(self, branches: Sequence[Branch], row_tokens: int) -> None:
        self.branches = branches
        self.row_tokens = row_tokens
        self._offsets = [0, *accumulate(each.length - each.shared for each in branches)]
        self.passes = -(-self._offsets[-1] // row_tokens)
        self.longest = max(each.length for each in branches)

    def offsets(self, branch: int, start: int, stop: int) -> list[range]:
        """Return where the tokens of a segment are, from position ``start`` up to ``stop``."""
        found = []
        while start < stop:
            shared = self.branches[branch].shared
            if shared < stop:
                first = max(start, shared)
                shift = self._offsets[branch] - shared
                found.append(range(first + shift, stop + shift))
                stop = first
            branch -= 1
        return found[::-1]

    def branch_at(self, offset: int) -> int:
        """The segment whose own part has the token at this offset."""
        return bisect(self._offsets, offset) - 1

    @cached_property
    def chunks(self) -> list[list[ChainChunk]]:
        """The chunks of each pass. The last pass may end with one of padding."""
        passes: list[list[ChainChunk]] = [[] for _ in range(self.passes)]
        offset = 0
        for chunk in self._between_forks():
            while chunk.length:
                number, used = divmod(offset, self.row_tokens)
                length = min(chunk.length, self.row_tokens - used)
                passes[number].append(chunk._replace(length=length))
                offset += length
                rest = chunk.length - length
                chunk = ChainChunk(chunk.start + length, rest, False, chunk.conversation_tokens)
        padding = -offset % self.row_tokens
        if padding:
            passes[-1].append(ChainChunk(0, padding, False, padding))
        return passes

    def positions(self, number: int) -> NDArray[np.int64]:
        """The position in its segment of each token of a pass."""
        ranges = [np.arange(each.start, each.start + each.length) for each in self.chunks[number]]
        return np.concatenate(ranges)

    @property
    def summed_depth(self) -> int:
        """The positions of all its tokens, added up. The cost of attention grows with it."""
        return sum(each.length**2 - each.shared**2 for each in self.branches) // 2

    @property
    def most_kept_states(self) -> int:
        """The most branch points at which the target keeps its state at once."""
        most = 0
        kept = set()
        for chunk in self._between_forks():
            if chunk.keeps_start:
                kept.add(chunk.start)
            else:
                kept.discard(chunk.start)
            most = max(most, len(kept))
        return most

    def _between_forks(self) -> Iterator[ChainChunk]:
        """Yield all tokens in order, cut where a later segment branches off."""
        roots = [index for index, each in enumerate(self.branches) if not each.shared]
        for root, next_root in pairwise([*roots, len(self.branches)]):
            tree = [each for each in self.branches[root:next_root] if each.length > each.shared]
            longest = max(each.length for each in tree)
            for branch, forks in zip(tree, _forks(tree), strict=True):
                cuts = sorted({branch.shared, *forks, branch.length})
                for start, stop in pairwise(cuts):
                    yield ChainChunk(start, stop - start, start in forks, longest)


def _forks(tree: Sequence[Branch]) -> list[set[int]]:
    """For each segment, return the positions in its own part at which later ones branch off."""
    forks = []
    # Where the later segments branch off from what is before them, ascending.
    open_forks: list[int] = []
    for branch in reversed(tree):
        own = set()
        while open_forks and open_forks[-1] >= branch.shared:
            own.add(open_forks.pop())
        forks.append(own)
        open_forks.append(branch.shared)
    return forks[::-1]
