"""What a drafter would gain in vLLM, before it exists: break-even and speed-up by load.

A drafter's quality is given as its accepted length with the whole block, as training reports it.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ds_dflash.exports.advice import Advice, advise, draft_lengths
from ds_dflash.planning.acceptance import acceptance_rates
from ds_dflash.planning.memory import GIB
from ds_dflash.planning.serving_cost import ServingCost

_LIKELY_LENGTHS = (1.5, 2.0, 3.0, 4.0, 6.0)
_LENGTHS_SHOWN = 4
_OTHER_CONTEXTS = (2048, 16384)


@dataclass(frozen=True)
class Payoff:
    """A drafter of some ``accepted_length``, for requests that have ``context`` tokens."""

    cost: ServingCost
    context: int
    accepted_length: float

    @property
    def rates(self) -> tuple[float, ...]:
        return acceptance_rates(self.accepted_length, self.cost.shape.draft_tokens)

    def tokens_per_round(self, verified: int) -> float:
        return 1 + sum(self.rates[:verified])

    def tokens_per_s(self, proposed: int, verified: int, requests: int) -> float:
        seconds = self.cost.seconds(proposed, verified, requests, self.context)
        return requests * self.tokens_per_round(verified) / seconds

    def speedup(self, proposed: int, verified: int, requests: int) -> float:
        """Over a server without a drafter. It is 0 if the cache does not fit."""
        if not self.cost.fits(proposed, requests, self.context):
            return 0.0
        return self.tokens_per_s(proposed, verified, requests) / self.tokens_per_s(0, 0, requests)

    def advice(self, batch_sizes: Sequence[int]) -> Advice:
        return advise(self.speedup, draft_lengths(self.cost.shape.draft_tokens), batch_sizes)


def break_even(cost: ServingCost, requests: int, context: int) -> float | None:
    """The least accepted length at which some draft is as fast as none. None if none ever is."""
    most = cost.shape.draft_tokens

    def keeps_up(hundredths: int) -> bool:
        payoff = Payoff(cost, context, hundredths / 100)
        return any(payoff.speedup(tokens, tokens, requests) >= 1 for tokens in draft_lengths(most))

    candidates = range(100, 100 * (most + 1) + 1)
    index = bisect_left(candidates, True, key=keeps_up)
    return candidates[index] / 100 if index < len(candidates) else None


def contexts_for(own: float, longest: int) -> list[int]:
    """The data's ``own`` context first, then others that are unlike it and that the target has."""
    own = min(max(round(own), 1), longest)
    others = (size for size in _OTHER_CONTEXTS if size <= longest and not 0.5 < size / own < 2)
    return [own, *others]


def describe_payoff(
    cost: ServingCost, contexts: Sequence[int], batch_sizes: Sequence[int]
) -> dict[str, Any]:
    """The key ``payoff`` of ``plan --json``. The first of ``contexts`` is the data's."""
    most = cost.shape.draft_tokens
    lengths = [length for length in _LIKELY_LENGTHS if length < most + 1][-_LENGTHS_SHOWN:]
    sizes = sorted(set(batch_sizes))
    cells = []
    for context in sorted(contexts):
        payoffs = [Payoff(cost, context, length) for length in lengths]
        advised = [(payoff, payoff.advice(sizes)) for payoff in payoffs]
        cells += [_cell(cost, context, size, advised) for size in sizes]
    return {
        "gpus": cost.gpus,
        "precision": cost.precision,
        "sampling": cost.sampling.describe(),
        "draft_tokens": most,
        "data_context": contexts[0],
        "accepted_lengths": lengths,
        "room_gib": cost.room_for_cache(1) / GIB,
        "cells": cells,
    }


def advised_tokens(advice: Advice, requests: int) -> tuple[int, int]:
    """The tokens that are proposed and verified. A drafter that never pays is not served."""
    return (advice.proposed_tokens if advice.pays else 0), advice.draft_tokens[requests]


def _cell(
    cost: ServingCost, context: int, requests: int, advised: Sequence[tuple[Payoff, Advice]]
) -> dict[str, Any]:
    cell = {
        "context": context,
        "batch_size": requests,
        "cache_gib": cost.cache_bytes(1, requests, context) / GIB,
        "window_gib": cost.window_bytes(requests, context) / GIB,
    }
    if not cost.fits(1, requests, context):
        return cell | {"fits": False, "plain_tokens_per_s": None, "break_even": None, "likely": []}
    likely = []
    for payoff, advice in advised:
        alone = advised_tokens(payoff.advice([requests]), requests)
        shared = advised_tokens(advice, requests)
        likely.append(
            {
                "accepted_length": payoff.accepted_length,
                "draft_tokens": alone[1],
                "speedup": payoff.speedup(*alone, requests),
                "shared_speedup": payoff.speedup(*shared, requests) or None,
            }
        )
    return cell | {
        "fits": True,
        "plain_tokens_per_s": requests / cost.seconds(0, 0, requests, context),
        "break_even": break_even(cost, requests, context),
        "likely": likely,
    }
