"""Dividing decoded rounds by their depth."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import accumulate
from typing import NamedTuple

from ds_dflash.decoding.scheduler import Request
from ds_dflash.depth import DEPTH_EDGES, depth_ranges
from ds_dflash.evaluation.intervals import grouped, length_interval, ratio
from ds_dflash.exports.by_depth import DepthFigures


class _Round(NamedTuple):
    request: int
    conversation: Hashable
    depth: int
    tokens: int


def figures_by_depth(
    drafted: Sequence[Request], conversations: Sequence[Hashable], draft_tokens: int
) -> list[DepthFigures]:
    """Return the figures of each range that has rounds. ``conversations`` has each request's."""
    ranges = defaultdict(list)
    for request, conversation in zip(drafted, conversations, strict=True):
        produced = [each.produced for each in request.rounds]
        # The first anchor is the response's first token.
        depths = list(accumulate(produced, initial=request.prompt_tokens))[:-1]
        for index, depth, tokens in zip(depth_ranges(depths), depths, produced, strict=True):
            ranges[index].append(_Round(request.key, conversation, depth, tokens))
    return [_figures(index, ranges[index], draft_tokens) for index in sorted(ranges)]


def _figures(index: int, rounds: Sequence[_Round], draft_tokens: int) -> DepthFigures:
    samples = grouped((each.conversation for each in rounds), ((each.tokens, 1) for each in rounds))
    deepest = max(each.depth for each in rounds)
    has_end = index + 1 < len(DEPTH_EDGES)
    return DepthFigures(
        first_depth=DEPTH_EDGES[index],
        last_depth=DEPTH_EDGES[index + 1] - 1 if has_end else deepest,
        deepest=deepest,
        requests=len({each.request for each in rounds}),
        rounds=len(rounds),
        accepted_length=ratio(samples),
        accepted_length_interval=length_interval(samples, draft_tokens),
    )
