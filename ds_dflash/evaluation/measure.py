"""Decoding a set of prompts with and without a drafter, and the figures that follow.

A *round* is one pass of the target: it verifies a draft, or in plain decoding makes one token.
Acceptance is counted over all prompts, decoded together. Rounds per second are timed separately, at
each batch size.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import Any

import torch

from ds_dflash.decoding.engine import Engine
from ds_dflash.decoding.sampling import GREEDY, Sampling
from ds_dflash.decoding.scheduler import Request
from ds_dflash.drafter.model import Drafter
from ds_dflash.errors import UserError
from ds_dflash.evaluation.decode import Response
from ds_dflash.evaluation.speed import Pace, limit_tokens_per_s

_TIMED_S = 2.0
"""How long decoding is timed, unless enough responses end sooner."""
_NEAR_THE_LIMIT = 0.6
"""From this share of the memory-bandwidth limit on, plain decoding counts as fast."""
_STEADY_VARIATION = 0.15
"""If the speed varies by more than this share while it is timed, the report calls it rough."""
_TIE_STEPS = 8
"""Two logits are a *near tie* if they are within this many rounding steps of the target's dtype.
One step would be too few, since rounding adds up over the layers."""
_SMALLEST_TIE = 1e-3
"""Logits this close are a near tie in any dtype."""
_DIFFERENCES_EXAMINED = 16


@dataclass(frozen=True)
class Report:
    """The figures of one measurement. Its fields are the keys of ``ds-dflash eval --json``."""

    accepted_length: float
    """The tokens after each response's first, divided by the rounds, both summed over prompts."""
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
    """How close plain decoding of one sequence came to the limit that memory bandwidth sets."""
    by_category: dict[str, dict[str, float]] = field(default_factory=dict)
    recommended_draft_tokens: int | None = None
    """The fastest draft length tried for this drafter, prompt set and batch size, or 0 if plain
    decoding is faster."""
    settings: dict[str, Any] = field(default_factory=dict)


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
    """Measure a drafter on ``prompts``, with the speed-up for one sequence at a time.

    ``advance`` is called after each prompt.
    """
    comparison = Comparison(target, prompts, max_new_tokens, stop, sampling, seed)
    drafted = comparison.decode(drafter, None, advance)
    return comparison.report(drafter, drafted, batch_size=1)


@dataclass
class Comparison:
    """Compares drafters with plain decoding, for one loaded target and one set of prompts.

    Plain decoding is measured once, for all drafters.
    """

    target: Any
    prompts: Sequence[Sequence[int]]
    max_new_tokens: int
    stop: Collection[int]
    sampling: Sampling
    seed: int
    categories: Sequence[str | None] = ()
    """Each prompt's category, if its record names one. Each category gets an accepted length."""
    engine_options: dict[str, Any] = field(default_factory=dict)
    context_tokens: int | None = None
    """A response also ends when it and its prompt have this many."""
    _plain_paces: dict[int, Pace] = field(default_factory=dict)
    _notes: list[str] = field(default_factory=list)

    def decode(
        self,
        drafter: Drafter | None,
        draft_tokens: int | None,
        advance: Callable[[], None] = lambda: None,
    ) -> list[Request]:
        """Decode all prompts, and return the finished requests in the prompts' order."""
        engine = self._engine(drafter, draft_tokens, None)
        for index in range(len(self.prompts)):
            self._submit(engine, index)
        finished = []
        for request in engine.drain():
            finished.append(request)
            advance()
        return sorted(finished, key=lambda request: request.key)

    @cached_property
    def plain(self) -> list[Request]:
        """The responses without a drafter."""
        return self.decode(None, None)

    def report(self, drafter: Drafter, drafted: Sequence[Request], batch_size: int) -> Report:
        """Time the drafter at ``batch_size``, and report on ``drafted``, which ``decode`` gave."""
        rounds = [each for request in drafted for each in request.rounds]
        if not rounds:
            raise UserError(
                "Every response ended with its first token, so nothing was drafted."
                " Check that the prompts and the chat template suit this target."
            )
        length = accepted_length(drafted)
        draft_tokens = len(rounds[0].draft)
        acceptance_by_slot = [
            sum(each.accepted > slot for each in rounds) / len(rounds)
            for slot in range(draft_tokens)
        ]
        lossless, text_notes = self._compare_texts(drafted)

        for size in {1, batch_size} - self._plain_paces.keys():
            self._plain_paces[size] = self._pace(None, None, size)
        pace = self._pace(drafter, draft_tokens, batch_size)
        plain_pace = self._plain_paces[batch_size]
        rate = length * pace.rounds_per_s
        plain_rate = plain_pace.rounds_per_s
        bandwidth_share = self._plain_paces[1].rounds_per_s / limit_tokens_per_s(self.target)

        case = f"with drafts of {draft_tokens}, {batch_size} at a time"
        notes = [*dict.fromkeys(self._notes), _bandwidth_note(bandwidth_share)]
        if rate <= plain_rate:
            notes.append(_no_speedup_note(case, length, rate / plain_rate))
        variation = max(pace.variation, plain_pace.variation)
        if variation > _STEADY_VARIATION:
            notes.append(
                f"The speed-up {case} is rough: the pace changed by {variation:.0%} while it was "
                "timed."
            )
        return Report(
            accepted_length=length,
            acceptance_by_slot=acceptance_by_slot,
            speedup=rate / plain_rate,
            lossless=lossless,
            tokens_per_s=rate,
            plain_tokens_per_s=plain_rate,
            prompts=len(drafted),
            tokens=sum(len(request.tokens) for request in drafted),
            rounds=len(rounds),
            notes=notes + text_notes,
            draft_tokens=draft_tokens,
            batch_size=batch_size,
            bandwidth_share=bandwidth_share,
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
        self._notes += engine.notes
        return engine

    def _submit(self, engine: Engine, index: int) -> None:
        prompt = self.prompts[index % len(self.prompts)]
        engine.submit(index, prompt, self.max_new_tokens, self.seed + index)

    def _pace(self, drafter: Drafter | None, draft_tokens: int | None, batch_size: int) -> Pace:
        """Time the rounds of a batch that is kept full by submitting the prompts over and over."""
        engine = self._engine(drafter, draft_tokens, batch_size)
        indices = count()
        for _ in range(2 * batch_size):
            self._submit(engine, next(indices))
        counts = engine.counts
        enough_requests = max(len(self.prompts), batch_size)
        finished = 0
        readings = []
        while not counts.rounds or (counts.seconds < _TIMED_S and finished < enough_requests):
            for _ in engine.step():
                self._submit(engine, next(indices))
                finished += 1
            readings.append((counts.rounds, counts.seconds))
        torch.get_device_module(self.target.device).synchronize(self.target.device)
        if engine.batch_size < batch_size or counts.short_of_pages:
            self._notes.append(
                f"The memory does not always hold {batch_size} sequences, so fewer were timed at "
                "once."
            )
        return Pace.of(readings)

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
        """Return ``Report.lossless``, and the notes that explain it."""
        if self.sampling.temperature > 0:
            return None, [
                "Sampled responses differ from run to run, so they are not compared: rejection "
                "sampling keeps the target's distribution, not its text. Use --temperature 0 to "
                "check the text."
            ]
        different = [
            (speculative.all_tokens, plain.all_tokens)
            for speculative, plain in zip(drafted, self.plain, strict=True)
            if speculative.all_tokens != plain.all_tokens
        ]
        if not different:
            return True, []
        return False, [_explain_differences(self.target, different, len(drafted))]


def accepted_length(responses: Sequence[Response | Request]) -> float:
    """The mean tokens per round. A response's first token is left out, as prefill produces it."""
    tokens = sum(len(response.tokens) - 1 for response in responses)
    return tokens / sum(len(response.rounds) for response in responses)


def _bandwidth_note(share: float) -> str:
    finding = (
        f"Plain decoding of one sequence ran at {share:.0%} of the limit that this device's memory "
        "bandwidth sets"
    )
    if share >= _NEAR_THE_LIMIT:
        return f"{finding}, so no engine is much faster, and the speed-up should carry over."
    return (
        f"{finding}, so a faster engine may gain less from the drafter. The accepted length "
        "carries over."
    )


def _no_speedup_note(case: str, length: float, speedup: float) -> str:
    return (
        f"No speed-up {case}: decoding ran at {speedup:.2f} times the plain speed. On this device "
        f"a round costs {length / speedup:.2f} plain steps, so the accepted length, now "
        f"{length:.2f}, must exceed that."
    )


def _explain_differences(
    target: Any, different: Sequence[tuple[list[int], list[int]]], total: int
) -> str:
    """Say whether rounding explains why speculative and plain decoding gave different tokens.

    ``different`` has the two token sequences of each such response, out of ``total`` responses.
    """
    gaps = []
    all_ties = True
    for speculative, plain in different[:_DIFFERENCES_EXAMINED]:
        same = [one == other for one, other in zip(speculative, plain, strict=False)]
        position = same.index(False)
        logits = _next_logits(target, speculative[:position]).float()
        gap = abs(float(logits[speculative[position]] - logits[plain[position]]))
        rounding_step = torch.finfo(target.dtype).eps * float(logits.abs().max())
        all_ties = all_ties and gap <= max(_TIE_STEPS * rounding_step, _SMALLEST_TIE)
        gaps.append(gap)
    finding = (
        f"{len(different)} of {total} responses differ from plain decoding. Where the first "
        f"{len(gaps)} part, the target's logits for the two tokens are at most {max(gaps):.2g} "
        "apart."
    )
    if all_ties:
        verdict = (
            "These are near ties, which a pass over a block rounds unlike a pass over one token."
        )
    else:
        verdict = "That is more than a near tie, so do not rely on these figures for this target."
    remedy = "" if target.dtype == torch.float32 else " Use --precision fp32 for an exact check."
    return f"{finding} {verdict}{remedy}"


@torch.no_grad()
def _next_logits(target: Any, tokens: Sequence[int]) -> torch.Tensor:
    """The target's logits [vocabulary] after ``tokens``, by transformers' own attention."""
    input_ids = torch.as_tensor(tokens, device=target.device)[None]
    return target(input_ids, use_cache=False, logits_to_keep=1).logits[0, 0]
