"""Decoding a set of prompts with and without a drafter, and the figures that follow.

A *round* is one pass of the target: it verifies a draft, or in plain decoding makes one token.
Acceptance is counted over all prompts, decoded together. Rounds per second are timed separately, at
each batch size.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from typing import Any

from ds_dflash.decoding.drafting import check_draft_tokens
from ds_dflash.decoding.engine import Engine
from ds_dflash.decoding.sampling import Sampling
from ds_dflash.decoding.scheduler import Request
from ds_dflash.drafter.model import Drafter
from ds_dflash.errors import UserError
from ds_dflash.evaluation.decode import Response
from ds_dflash.evaluation.intervals import Samples, grouped, interval, length_interval
from ds_dflash.evaluation.paces import Drafts, Paces
from ds_dflash.evaluation.speed import Pace, time_rounds
from ds_dflash.evaluation.timed_contexts import TimedContexts
from ds_dflash.exports.advice import (
    WORTHWHILE_SPEEDUP,
    DraftSampling,
    ServingFigures,
    describe_drafts,
)
from ds_dflash.target.vision import Vision

Progress = Callable[[str, int, int | None], None]
"""Is told what is being counted, how many are done, and how many there will be, if known."""

_MOST_DOUBT = math.log(1.25)
"""A few conversations give the accepted length an interval so wide that no drafter would ever
clearly pay. So the advice allows for no larger margin than this."""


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
    conversations: Sequence[Hashable] = ()
    """Each prompt's conversation, if some share one. An interval counts conversations."""
    samplings: Sequence[Sampling] = ()
    """Each prompt's own sampling, if they differ. Rounds are timed with ``sampling``."""
    timed_tokens: int | None = None
    """If given, contexts are cut so that a timed batch has no more tokens, and fits the memory."""
    progress: Progress = lambda *_: None
    vision: Vision | None = None
    """Is needed if any prompt has an image."""
    _paces: Paces = field(default_factory=lambda: Paces(TimedContexts([], None)), init=False)
    notes: list[str] = field(default_factory=list, init=False)
    """What the user should know of the decoding and the timings so far."""

    @property
    def is_sampled(self) -> bool:
        return any(sampling.temperature for sampling in self.samplings or [self.sampling])

    @property
    def longest_sequence(self) -> int:
        """The most tokens that a prompt and its response may have."""
        needed = max(map(len, self.prompts)) + self.max_new_tokens
        return min(needed, self.context_tokens or needed)

    def decode(
        self,
        drafter: Drafter | None,
        draft_tokens: int | None,
        draft_sampling: DraftSampling = "probabilistic",
        proposed_tokens: int | None = None,
    ) -> list[Request]:
        """Decode all prompts, and return the finished requests in the prompts' order.

        The target verifies the first ``draft_tokens`` of ``proposed_tokens``, by default all.
        """
        indices_by_sampling = defaultdict(list)
        for index, sampling in enumerate(self.samplings or [self.sampling] * len(self.prompts)):
            indices_by_sampling[sampling].append(index)
        drafts = Drafts(draft_tokens, proposed_tokens, draft_sampling)
        longest = self.longest_sequence
        finished: list[Request] = []
        label = f"Decoding {self._describe(drafter, drafts)}: response"

        def show_progress() -> None:
            self.progress(label, len(finished), len(self.prompts))

        for sampling, indices in indices_by_sampling.items():
            engine = self._engine(
                drafter, drafts, sampling, None, self.stop, longest, show_progress, self.vision
            )
            for index in indices:
                engine.submit(index, self.prompts[index], self.max_new_tokens, self.seed + index)
            for request in engine.drain():
                finished.append(request)
                show_progress()
            del engine  # The next one sizes its cache by the memory that is free.
        return sorted(finished, key=lambda request: request.key)

    @cached_property
    def plain(self) -> list[Request]:
        """The responses without a drafter."""
        return self.decode(None, None)

    def samples(self, drafted: Sequence[Request]) -> Samples:
        """The tokens and rounds of each conversation, from which ``intervals`` works."""
        counts = ((len(each.tokens) - 1, len(each.rounds)) for each in drafted)
        return grouped(self.conversations_of(drafted), counts)

    def figures(
        self,
        drafter: Drafter,
        drafted: Sequence[Request],
        batch_size: int,
        draft_sampling: DraftSampling,
        proposed_tokens: int | None = None,
    ) -> ServingFigures:
        """Time the drafter at ``batch_size``, with the settings that ``drafted`` was decoded at."""
        length = accepted_length(drafted)
        draft_tokens = _draft_tokens(drafted)
        proposed_tokens = proposed_tokens or draft_tokens
        if not self._paces.contexts:
            self._paces = Paces(TimedContexts(drafted, self.timed_tokens))
        drafts = Drafts(draft_tokens, proposed_tokens, draft_sampling)
        pace, plain_pace = self._paces.with_plain(self._timer, drafter, drafts, batch_size)
        rate = length * pace.rounds_per_s
        speedup = rate / plain_pace.rounds_per_s
        length_bounds = self.length_interval(drafted)
        below, above = (abs(math.log(end / length)) for end in length_bounds)
        lowest, _ = interval(speedup, [below, pace.margin, plain_pace.margin])
        _, highest = interval(speedup, [above, pace.margin, plain_pace.margin])
        doubts = [min(below, _MOST_DOUBT), pace.margin, plain_pace.margin]
        pays = speedup >= WORTHWHILE_SPEEDUP and interval(speedup, doubts)[0] > 1
        return ServingFigures(
            batch_size=batch_size,
            draft_tokens=draft_tokens,
            proposed_tokens=proposed_tokens,
            draft_sampling=draft_sampling if self.is_sampled else "greedy",
            recommended_draft_tokens=draft_tokens if pays else 0,
            accepted_length=length,
            accepted_length_interval=length_bounds,
            speedup=speedup,
            speedup_interval=[lowest, highest],
            tokens_per_s=rate,
            plain_tokens_per_s=plain_pace.rounds_per_s,
            context_limit=self._paces.contexts.limit(batch_size),
        )

    def pace(self, drafter: Drafter | None, drafts: Drafts, batch_size: int) -> Pace:
        """The pace of those settings, on the contexts that the first ``figures`` chose."""
        return self._paces.of(self._timer, drafter, drafts, batch_size)

    def _engine(
        self,
        drafter: Drafter | None,
        drafts: Drafts,
        sampling: Sampling,
        batch_size: int | None,
        stop_ids: Collection[int],
        context_tokens: int,
        on_progress: Callable[[], None],
        vision: Vision | None = None,
    ) -> Engine:
        engine = Engine(
            self.target,
            batch_size=batch_size,
            context_tokens=context_tokens,
            sampling=replace(sampling, greedy_drafts=drafts.sampling == "greedy"),
            stop_ids=stop_ids,
            drafter=drafter,
            draft_tokens=drafts.tokens,
            proposed_tokens=drafts.proposed_tokens,
            on_progress=on_progress,
            vision=vision,
            times_rounds=True,
            **self.engine_options,
        )
        self.notes += engine.notes
        return engine

    def _describe(self, drafter: Drafter | None, drafts: Drafts) -> str:
        if drafter is None:
            return "without drafts"
        tokens = check_draft_tokens(drafter.shape, drafts.tokens)
        kind = f"{drafts.sampling} " if self.is_sampled else ""
        return f"with {kind}{describe_drafts(tokens, drafts.proposed_tokens or tokens)}"

    def _timer(self, drafter: Drafter | None, drafts: Drafts, batch_size: int) -> Pace:
        contexts = self._paces.contexts.batch(batch_size)
        longest = min(max(map(len, contexts)) + self.max_new_tokens, self.longest_sequence)
        label = f"Timing {batch_size} at a time {self._describe(drafter, drafts)}: step"
        steps = count(1)

        def show_progress() -> None:
            self.progress(label, next(steps), None)

        # With no stop tokens, every request has rounds to time.
        engine = self._engine(
            drafter, drafts, self.sampling, batch_size, (), longest, show_progress
        )
        pace = time_rounds(
            engine, contexts, self.max_new_tokens, len(self._paces.contexts), self.target.device
        )
        if engine.counts.preemptions:
            self.notes.append(
                f"The memory does not always hold {batch_size} sequences, so some had to wait."
            )
        return pace

    def conversations_of(self, drafted: Sequence[Request]) -> list[Hashable]:
        conversations = self.conversations or range(len(self.prompts))
        return [conversations[request.key] for request in drafted]

    def length_interval(self, drafted: Sequence[Request]) -> list[float]:
        return length_interval(self.samples(drafted), _draft_tokens(drafted))


def accepted_length(responses: Sequence[Response | Request]) -> float:
    """The mean tokens per round. A response's first token is left out, as prefill produces it."""
    tokens = sum(len(response.tokens) - 1 for response in responses)
    rounds = sum(len(response.rounds) for response in responses)
    if not rounds:
        raise UserError(
            "Every response ended with its first token, so nothing was drafted."
            " Check that the prompts and the chat template suit this target."
        )
    return tokens / rounds


def _draft_tokens(drafted: Sequence[Request]) -> int:
    return next(len(request.rounds[0].draft) for request in drafted if request.rounds)
