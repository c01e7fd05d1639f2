"""Speculative decoding of one prompt, from token ids to token ids, without compiling."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from ds_dflash.decoding.engine import Engine
from ds_dflash.decoding.sampling import GREEDY, Sampling
from ds_dflash.decoding.scheduler import Round
from ds_dflash.drafter.model import Drafter


@dataclass(frozen=True)
class Response:
    """What was decoded after one prompt."""

    tokens: list[int]
    """The new tokens, which end with the stop token if there was one."""
    seconds: float
    """The time from the first token to the last. Prefill is left out, as no drafter changes it."""
    rounds: Sequence[Round] = ()


def speculate(
    target: Any,
    drafter: Drafter | None,
    prompt: Sequence[int],
    max_new_tokens: int,
    stop: Collection[int] = (),
    sampling: Sampling = GREEDY,
    seed: int = 0,
) -> Response:
    """Decode one prompt with ``drafter``, or plainly if it is None.

    ``target`` is a transformers causal LM, on the drafter's device and in its dtype.
    """
    context_tokens = len(prompt) + max_new_tokens
    engine = Engine(
        target,
        batch_size=1,
        context_tokens=context_tokens,
        cache_tokens=context_tokens,
        sampling=sampling,
        stop_ids=stop,
        drafter=drafter,
        backend="none",
    )
    engine.submit(0, prompt, max_new_tokens, seed)
    (request,) = engine.drain()
    return Response(request.tokens, engine.counts.seconds, request.rounds)
