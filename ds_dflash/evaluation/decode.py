"""Speculative and plain decoding of one prompt, from token ids to token ids. Nothing is compiled for it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ds_dflash.decoding.engine import Engine
from ds_dflash.decoding.sampling import GREEDY, Sampling
from ds_dflash.decoding.scheduler import Round
from ds_dflash.drafter.model import Drafter


@dataclass(frozen=True)
class Response:
    tokens: list[int]
    """Without the prompt; with the stop token, if there was one."""
    seconds: float
    """From the first token to the last. The target's pass over the prompt is the same with and without a drafter."""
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
    """``target`` is a transformers causal LM, on the drafter's device and in its dtype."""
    context = len(prompt) + max_new_tokens
    sizes: dict[str, Any] = {"batch_size": 1, "context_tokens": context, "cache_tokens": context}
    engine = Engine(
        target, sampling=sampling, stop_ids=stop, drafter=drafter, backend="none", **sizes
    )
    engine.submit(0, prompt, max_new_tokens, seed)
    (request,) = engine.drain()
    return Response(request.tokens, engine.counts.seconds, request.rounds)


def decode_plainly(
    target: Any,
    prompt: Sequence[int],
    max_new_tokens: int,
    stop: Collection[int] = (),
    sampling: Sampling = GREEDY,
    seed: int = 0,
) -> Response:
    return speculate(target, None, prompt, max_new_tokens, stop, sampling, seed)


@torch.no_grad()
def next_logits(target: Any, prompt: Sequence[int]) -> Tensor:
    """The target's logits after ``prompt``, [vocabulary], by transformers' own attention."""
    return target(
        torch.as_tensor(prompt, device=target.device)[None], use_cache=False, logits_to_keep=1
    ).logits[0, 0]
