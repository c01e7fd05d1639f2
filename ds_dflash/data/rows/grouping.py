"""Which requests are the same, which are one conversation, and which must stay on one side of the held-out split."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ds_dflash.data.rows.hashes import HashIndex, mixed
from ds_dflash.data.rows.requests import Spool

Numbers = NDArray[np.int64]
_MOST_BRANCHES = 32
"""A request from which more different prompts go on is a fixed opening, as few-shot examples are."""


@dataclass(frozen=True)
class Grouping:
    """Each array has an entry for each request of the spool."""

    original: Numbers
    """The first request with the same prompt and reply, which may be itself."""
    prefix: Numbers
    """The longest original of its conversation with which its prompt starts, or -1."""
    conversation: Numbers
    group: Numbers
    """Conversations that have a prompt in common, or differ only in their system prompts, are one group."""
    opening: NDArray[np.bool_]
    """Whether it is a fixed opening. That is a conversation of its own, and joins none that go on from it."""


def group_requests(spool: Spool) -> Grouping:
    """Conversations and groups are numbered in the order of their first requests."""
    requests = spool.requests
    count = len(requests)
    identities = mixed(requests["prompt_hash"].copy()) + requests["whole_hash"]
    original = HashIndex(identities).find(identities)
    prefix = spool.prefixes()
    prefix = np.where(prefix < 0, -1, original[prefix])

    # The graph has a node for each request, and then one for each record, which stands in if it has no request.
    nodes = count + len(spool.extends)
    first, last = _ends_of_records(spool, original)
    earlier, later = _continuations(spool, original, prefix, first, last)
    same_prompt = HashIndex(requests["prompt_hash"]).find(requests["prompt_hash"])
    prompts = np.append(same_prompt, np.arange(count, nodes))
    repeats = np.asarray(spool.repeats)
    alike = [(same_prompt, np.arange(count)), (last[repeats[repeats >= 0]], last[repeats >= 0])]

    # Where all conversations share a prompt, such as a greeting, that is a fixed opening whatever the reply to it.
    for start_of in (np.arange(nodes), prompts):
        branches = np.unique(start_of[earlier] * nodes + prompts[later]) // nodes
        opening = np.bincount(branches, minlength=nodes)[start_of] > _MOST_BRANCHES
        joined = ~opening[earlier]
        links = [(earlier[joined], later[joined]), (original, np.arange(count))]
        group = _components(nodes, links + alike)[:count]
        if group.max() > 0:
            break
    prefix[opening[prefix]] = -1
    return Grouping(original, prefix, _components(nodes, links)[:count], group, opening[original])


def _ends_of_records(spool: Spool, original: Numbers) -> tuple[Numbers, Numbers]:
    """The nodes of each record's first and last requests."""
    records = spool.requests["record"]
    first = len(records) + np.arange(len(spool.extends))
    last = first.copy()
    starts = np.flatnonzero(np.diff(records, prepend=-1))
    first[records[starts]] = original[starts]
    last[records[starts]] = original[np.append(starts[1:], len(records)) - 1]
    return first, last


def _continuations(
    spool: Spool, original: Numbers, prefix: Numbers, first: Numbers, last: Numbers
) -> tuple[Numbers, Numbers]:
    """Pairs of nodes of which the second goes on from the first: by their ids, in one record, or by their messages."""
    follows = np.flatnonzero(np.diff(spool.requests["record"]) == 0) + 1
    extends = np.asarray(spool.extends)
    earlier = [prefix[prefix >= 0], original[follows - 1], last[extends[extends >= 0]]]
    later = [original[prefix >= 0], original[follows], first[extends >= 0]]
    return np.concatenate(earlier), np.concatenate(later)


def _components(nodes: int, links: list[tuple[Numbers, Numbers]]) -> Numbers:
    # Opening a cached entry does without SciPy.
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    ones, others = map(np.concatenate, zip(*links, strict=True))
    graph = coo_array((np.ones(len(ones), np.bool_), (ones, others)), shape=(nodes, nodes))
    return connected_components(graph, directed=False)[1].astype(np.int64)
