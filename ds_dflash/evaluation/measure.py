"""Decoding a set of prompts with and without a drafter, and the figures that follow."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ds_dflash.drafter.model import Drafter
from ds_dflash.errors import UserError
from ds_dflash.evaluation.decode import GREEDY, Response, decode_plainly, next_logits, speculate
from ds_dflash.generation.sampling import Sampling

# Rounding adds up over the layers, so logits differ by several steps of their own precision.
_TIE_STEPS = 8
_SMALLEST_TIE = 1e-3


@dataclass(frozen=True)
class Report:
    """Its fields are the keys of ``ds-dflash eval --json``."""

    accepted_length: float
    """Tokens produced after the first, over verification rounds, pooled over prompts."""
    acceptance_by_slot: list[float]
    """For each draft token, the share of rounds in which it went into the response."""
    speedup: float
    lossless: bool | None
    """Whether every response equals plain decoding's. None when sampling."""
    tokens_per_s: float
    plain_tokens_per_s: float
    prompts: int
    tokens: int
    rounds: int
    notes: list[str]


def evaluate(
    target: Any,
    drafter: Drafter,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    stop: Collection[int] = (),
    sampling: Sampling = GREEDY,
    seed: int = 0,
    advance: Callable[[], None] = lambda: None,
) -> Report:
    """``advance`` is called after each prompt."""
    # First calls load kernels and page the weights in, and neither side should be charged for that.
    speculate(target, drafter, prompts[0], 3, (), sampling)
    decode_plainly(target, prompts[0], 3, (), sampling)
    drafted, plain = [], []
    for index, prompt in enumerate(prompts):
        # Taking turns spreads any change in the machine's speed over both sides.
        drafted.append(speculate(target, drafter, prompt, max_new_tokens, stop, sampling, seed + index))
        plain.append(decode_plainly(target, prompt, max_new_tokens, stop, sampling, seed + index))
        advance()
    if not any(response.rounds for response in drafted):
        raise UserError(
            "Every response ended with its first token, so nothing was drafted."
            " Check that the prompts and the chat template suit this target."
        )
    length, rate, plain_rate = accepted_length(drafted), _rate(drafted), _rate(plain)
    rounds = [one for response in drafted for one in response.rounds]
    notes = [] if rate > plain_rate else [_no_speedup(length, rate / plain_rate)]
    lossless = None
    if sampling.temperature > 0:
        notes.append(
            "Sampled responses differ from run to run, so they are not compared: rejection sampling keeps the target's"
            " distribution, not its text. Use --temperature 0 to check the text."
        )
    elif not (lossless := all(ours.tokens == theirs.tokens for ours, theirs in zip(drafted, plain, strict=True))):
        notes.append(_explain_differences(target, prompts, drafted, plain))
    return Report(
        accepted_length=length,
        acceptance_by_slot=[
            sum(one.accepted > slot for one in rounds) / len(rounds) for slot in range(drafter.shape.draft_tokens)
        ],
        speedup=rate / plain_rate,
        lossless=lossless,
        tokens_per_s=rate,
        plain_tokens_per_s=plain_rate,
        prompts=len(prompts),
        tokens=sum(len(response.tokens) for response in drafted),
        rounds=len(rounds),
        notes=notes,
    )


def accepted_length(responses: Sequence[Response]) -> float:
    """Tokens produced after the first, over verification rounds, pooled over speculative ``responses``."""
    return sum(len(one.tokens) - 1 for one in responses) / sum(len(one.rounds) for one in responses)


def _rate(responses: Sequence[Response]) -> float:
    return sum(len(one.tokens) - 1 for one in responses) / sum(one.seconds for one in responses)


def _no_speedup(length: float, speedup: float) -> str:
    return (
        f"No speed-up: with this drafter, decoding ran at {speedup:.2f} times the plain speed. On this device a round"
        f" costs {length / speedup:.2f} plain steps, so the accepted length, now {length:.2f}, must exceed that."
    )


def _explain_differences(
    target: Any, prompts: Sequence[Sequence[int]], drafted: Sequence[Response], plain: Sequence[Response]
) -> str:
    gaps, ties = [], []
    for prompt, ours, theirs in zip(prompts, drafted, plain, strict=True):
        pairs = enumerate(zip(ours.tokens, theirs.tokens, strict=False))
        if (at := next((index for index, (one, other) in pairs if one != other), None)) is None:
            continue
        logits = next_logits(target, [*prompt, *ours.tokens[:at]]).float()
        gaps.append(abs(float(logits[ours.tokens[at]] - logits[theirs.tokens[at]])))
        step = torch.finfo(target.dtype).eps * float(logits.abs().max())
        ties.append(gaps[-1] <= max(_TIE_STEPS * step, _SMALLEST_TIE))
    finding = (
        f"{len(gaps)} of {len(prompts)} responses differ from plain decoding. Where they part, the target's logits for"
        f" the two tokens are at most {max(gaps):.2g} apart."
    )
    remedy = "" if target.dtype == torch.float32 else " Use --precision fp32 for an exact check."
    if all(ties):
        return f"{finding} These are near ties, which a pass over a block rounds unlike a pass over one token.{remedy}"
    return f"{finding} That is more than a near tie, so do not rely on these figures for this target.{remedy}"
