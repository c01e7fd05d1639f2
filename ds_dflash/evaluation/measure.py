"""Decoding a set of prompts with and without a drafter, and the figures that follow.

Acceptance is counted over all prompts, decoded together. The pace of the rounds is timed apart, at each batch size.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple

import torch

from ds_dflash.decoding.engine import Engine
from ds_dflash.decoding.sampling import GREEDY, Sampling
from ds_dflash.decoding.scheduler import Request
from ds_dflash.drafter.model import Drafter
from ds_dflash.errors import UserError
from ds_dflash.evaluation.bandwidth import limit_tokens_per_s
from ds_dflash.evaluation.decode import Response, next_logits

_TIMED_S, _NEAR_THE_LIMIT, _STEADY = 2.0, 0.6, 0.15
# Rounding adds up over the layers, so logits differ by several steps of their own precision.
_TIE_STEPS, _SMALLEST_TIE, _TIES_CHECKED = 8, 1e-3, 16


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
    draft_tokens: int | None = None
    batch_size: int = 1
    bandwidth_share: float | None = None
    """How close plain decoding of one sequence came to the limit that the device's memory sets."""
    by_category: dict[str, dict[str, float]] = field(default_factory=dict)
    recommended_draft_tokens: int | None = None
    """The fastest of those that were tried for this drafter, prompt set and batch size; 0 if plain decoding is."""
    settings: dict[str, Any] = field(default_factory=dict)


class Pace(NamedTuple):
    rounds_per_s: float
    swing: float = 0.0
    """How much faster one half of the timing was than the other."""

    @classmethod
    def of(cls, marks: Sequence[tuple[int, float]]) -> "Pace":
        """From the rounds and the seconds so far, at several moments."""
        (rounds, seconds), (early_rounds, early_s) = marks[-1], marks[(len(marks) - 1) // 2]
        if early_rounds in (0, rounds):
            return cls(rounds / seconds)
        halves = early_rounds / early_s, (rounds - early_rounds) / (seconds - early_s)
        return cls(rounds / seconds, max(halves) / min(halves) - 1)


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
    """With the speed-up for one sequence. ``advance`` is called after each prompt."""
    comparison = Comparison(target, prompts, max_new_tokens, stop, sampling, seed)
    return comparison.report(drafter, comparison.decode(drafter, None, advance), batch_size=1)


@dataclass
class Comparison:
    """One target on one set of prompts. What plain decoding does with them is measured once, for all drafters."""

    target: Any
    prompts: Sequence[Sequence[int]]
    max_new_tokens: int
    stop: Collection[int]
    sampling: Sampling
    seed: int
    categories: Sequence[str | None] = ()
    engine_options: dict[str, Any] = field(default_factory=dict)
    context_tokens: int | None = None
    """A response also ends when it and its prompt have this many."""
    _plain_paces: dict[int, Pace] = field(default_factory=dict)
    _notes: dict[str, None] = field(default_factory=dict)

    def decode(
        self,
        drafter: Drafter | None,
        draft_tokens: int | None,
        advance: Callable[[], None] = lambda: None,
    ) -> list[Request]:
        """Every prompt's response, in order."""
        engine, ended = self._engine(drafter, draft_tokens, None), []
        for index in range(len(self.prompts)):
            self._submit(engine, index)
        for request in engine.drain():
            ended.append(request)
            advance()
        return sorted(ended, key=lambda request: request.key)

    @cached_property
    def plain(self) -> list[Request]:
        return self.decode(None, None)

    def report(self, drafter: Drafter, drafted: Sequence[Request], batch_size: int) -> Report:
        """``drafted`` is what ``decode`` gave for this drafter."""
        if not (rounds := [one for response in drafted for one in response.rounds]):
            raise UserError(
                "Every response ended with its first token, so nothing was drafted."
                " Check that the prompts and the chat template suit this target."
            )
        length, draft_tokens = accepted_length(drafted), len(rounds[0].draft)
        lossless, on_the_text = self._compare_texts(drafted)
        for size in {1, batch_size} - self._plain_paces.keys():
            self._plain_paces[size] = self._pace(None, None, size)
        pace, plain_pace = (
            self._pace(drafter, draft_tokens, batch_size),
            self._plain_paces[batch_size],
        )
        rate, plain_rate = length * pace.rounds_per_s, plain_pace.rounds_per_s
        share = self._plain_paces[1].rounds_per_s / limit_tokens_per_s(self.target)
        case = f"with drafts of {draft_tokens}, {batch_size} at a time"
        on_the_speed = [] if rate > plain_rate else [_no_speedup(case, length, rate / plain_rate)]
        if (swing := max(pace.swing, plain_pace.swing)) > _STEADY:
            on_the_speed.append(
                f"The speed-up {case} is rough: the pace changed by {swing:.0%} while it was timed."
            )
        return Report(
            accepted_length=length,
            acceptance_by_slot=[
                sum(one.accepted > at for one in rounds) / len(rounds) for at in range(draft_tokens)
            ],
            speedup=rate / plain_rate,
            lossless=lossless,
            tokens_per_s=rate,
            plain_tokens_per_s=plain_rate,
            prompts=len(drafted),
            tokens=sum(len(response.tokens) for response in drafted),
            rounds=len(rounds),
            notes=[*self._notes, _how_far_to_trust(share), *on_the_speed, *on_the_text],
            draft_tokens=draft_tokens,
            batch_size=batch_size,
            bandwidth_share=share,
            by_category=self._by_category(drafted),
            recommended_draft_tokens=draft_tokens if rate > plain_rate else 0,
        )

    def _engine(
        self, drafter: Drafter | None, draft_tokens: int | None, batch_size: int | None
    ) -> Engine:
        needed = max(map(len, self.prompts)) + self.max_new_tokens
        engine = Engine(
            self.target,
            batch_size=batch_size,
            context_tokens=min(needed, self.context_tokens or needed),
            sampling=self.sampling,
            stop_ids=self.stop,
            drafter=drafter,
            draft_tokens=draft_tokens,
            **self.engine_options,
        )
        self._notes |= dict.fromkeys(engine.notes)
        return engine

    def _submit(self, engine: Engine, index: int) -> None:
        engine.submit(
            index, self.prompts[index % len(self.prompts)], self.max_new_tokens, self.seed + index
        )

    def _pace(self, drafter: Drafter | None, draft_tokens: int | None, batch_size: int) -> Pace:
        """Summed over a batch that is kept full by going through the prompts again and again."""
        engine, numbers, ended = self._engine(drafter, draft_tokens, batch_size), count(), 0
        for _ in range(2 * batch_size):
            self._submit(engine, next(numbers))
        counts, marks = engine.counts, []
        while not counts.rounds or (
            counts.seconds < _TIMED_S and ended < max(len(self.prompts), batch_size)
        ):
            for _ in engine.step():
                self._submit(engine, next(numbers))
                ended += 1
            marks.append((counts.rounds, counts.seconds))
        torch.get_device_module(self.target.device).synchronize(self.target.device)
        if engine.batch_size < batch_size or counts.short_of_pages:
            self._notes[
                f"The memory does not always hold {batch_size} sequences, so fewer were timed at once."
            ] = None
        return Pace.of(marks)

    def _by_category(self, drafted: Sequence[Request]) -> dict[str, dict[str, float]]:
        groups = defaultdict(list)
        for category, response in zip(self.categories, drafted, strict=False):
            if category is not None:
                groups[category].append(response)
        return {
            name: {"prompts": len(group), "accepted_length": accepted_length(group)}
            for name, group in groups.items()
            if any(response.rounds for response in group)
        }

    def _compare_texts(self, drafted: Sequence[Request]) -> tuple[bool | None, list[str]]:
        if self.sampling.temperature > 0:
            return None, [
                "Sampled responses differ from run to run, so they are not compared: rejection sampling keeps the"
                " target's distribution, not its text. Use --temperature 0 to check the text."
            ]
        pairs = [
            (ours, theirs)
            for ours, theirs in zip(drafted, self.plain, strict=True)
            if ours.text != theirs.text
        ]
        return not pairs, [_explain_differences(self.target, pairs, len(drafted))] if pairs else []


def accepted_length(responses: Sequence[Response | Request]) -> float:
    """Tokens produced after the first, over verification rounds, pooled over speculative ``responses``."""
    return sum(len(one.tokens) - 1 for one in responses) / sum(len(one.rounds) for one in responses)


def _how_far_to_trust(share: float) -> str:
    finding = f"Plain decoding of one sequence ran at {share:.0%} of the limit that this device's memory bandwidth sets"
    if share >= _NEAR_THE_LIMIT:
        return f"{finding}, so no engine is much faster, and the speed-up should carry over."
    return f"{finding}, so a faster engine may gain less from the drafter. The accepted length carries over."


def _no_speedup(case: str, length: float, speedup: float) -> str:
    return (
        f"No speed-up {case}: decoding ran at {speedup:.2f} times the plain speed. On this device a round"
        f" costs {length / speedup:.2f} plain steps, so the accepted length, now {length:.2f}, must exceed that."
    )


def _explain_differences(target: Any, pairs: Sequence[tuple[Request, Request]], total: int) -> str:
    gaps, ties = [], []
    for ours, theirs in pairs[:_TIES_CHECKED]:
        at = next(
            at
            for at, (one, other) in enumerate(zip(ours.text, theirs.text, strict=False))
            if one != other
        )
        logits = next_logits(target, ours.text[:at]).float()
        gaps.append(abs(float(logits[ours.text[at]] - logits[theirs.text[at]])))
        step = torch.finfo(target.dtype).eps * float(logits.abs().max())
        ties.append(gaps[-1] <= max(_TIE_STEPS * step, _SMALLEST_TIE))
    finding = (
        f"{len(pairs)} of {total} responses differ from plain decoding. Where the first {len(gaps)} part, the target's"
        f" logits for the two tokens are at most {max(gaps):.2g} apart."
    )
    remedy = "" if target.dtype == torch.float32 else " Use --precision fp32 for an exact check."
    if all(ties):
        return f"{finding} These are near ties, which a pass over a block rounds unlike a pass over one token.{remedy}"
    return f"{finding} That is more than a near tie, so do not rely on these figures for this target.{remedy}"
