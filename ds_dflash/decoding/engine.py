"""Continuous batching, with or without a drafter: token ids in, token ids out."""

import random
import time
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from ds_dflash.compiler import Compiler
from ds_dflash.config.schema import Backend
from ds_dflash.decoding.capacity import PREFILL_TOKENS, size_cache
from ds_dflash.decoding.decoder_check import checked_windows
from ds_dflash.decoding.device_loop import DeviceLoop, Work
from ds_dflash.decoding.drafting import Drafting, check_fit
from ds_dflash.decoding.pages import PagePool, pages_for
from ds_dflash.decoding.sampling import GREEDY, NOT_FINITE, Sampling
from ds_dflash.decoding.target_pass import TargetPass
from ds_dflash.drafter.model import Drafter
from ds_dflash.errors import UserError
from ds_dflash.kernels.paged import PAGE
from ds_dflash.target.outline import rope_switch

ROUNDS_AT_ONCE = {"cuda": (8, 4), "cpu": (1, 1)}
"""Between two looks at the tokens, plain and speculative. A look stalls a GPU; a response that has ended idles."""
BATCH_SIZE = {"cuda": 512, "cpu": 16}
"""Beyond this, the products are bound by arithmetic, and more at once are no faster."""
_ROUND_TOKENS = 1024
REFILL_ONE_IN = 32
"""A pass over a few prompts costs as much as a round, so it waits for this share of the batch."""
_HEADROOM_PAGES = 4
"""No sequence is admitted unless those under way can each grow by this much."""


@dataclass(frozen=True)
class Round:
    """One draft and its verification."""

    draft: list[int]
    accepted: int
    """The leading draft tokens that went into the response."""
    produced: int
    """Those and the target's own next token, unless the response ended first."""


@dataclass(eq=False)
class Request:
    """A prompt, and its response so far."""

    key: int
    text: list[int]
    prompt_tokens: int
    limit: int
    rng: random.Random
    rounds: list[Round] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    seat: int = 0

    @property
    def tokens(self) -> list[int]:
        return self.text[self.prompt_tokens :]

    @property
    def room(self) -> int:
        return self.prompt_tokens + self.limit - len(self.text)


@dataclass
class Counts:
    """What an engine has done."""

    prefilled: int = 0
    """Tokens read in passes over prompts."""
    restarts: int = 0
    short_of_pages: int = 0
    """How often a prompt had to wait for memory."""
    rounds: int = 0
    """Summed over the sequences, without those that came after a response's end."""
    produced: int = 0
    """The tokens of those rounds, and so all but each response's first."""
    seconds: float = 0.0
    """In rounds, without compiling and capturing."""


class Engine:
    """Decodes many responses at once with a transformers causal LM, and starts new ones as others end.

    A response ends with a token of ``stop_ids``, which it includes, at its own limit, or when it and its prompt fill
    ``context_tokens``. Call ``generate`` with a list of prompts, or ``submit`` and ``advance`` to stream them.
    """

    def __init__(
        self,
        model: Any,
        *,
        batch_size: int | None = None,
        context_tokens: int,
        sampling: Sampling = GREEDY,
        stop_ids: Collection[int] = (),
        cuda_graphs: bool = True,
        drafter: Drafter | None = None,
        draft_tokens: int | None = None,
        backend: Backend | None = None,
        cache_tokens: int | None = None,
        memory_share: float = 1.0,
    ) -> None:
        self._device, on_gpu = model.device, model.device.type == "cuda"
        self._context_tokens, self._stop_ids, self._sampled = (
            context_tokens,
            frozenset(stop_ids),
            sampling.temperature,
        )
        compiler, drafting = (
            Compiler(backend or ("inductor" if on_gpu else "none"), self._device),
            None,
        )
        if drafter is not None:
            check_fit(drafter.shape, model.config)
            ends = model.get_input_embeddings().weight, model.get_output_embeddings().weight
            drafting = Drafting(drafter, *ends, compiler, draft_tokens)
        if context_tokens > (
            switch := rope_switch(model.config.get_text_config()) or context_tokens
        ):
            raise UserError(
                f"The target's rotary angles change beyond {switch:,} tokens, so no context can be longer."
            )
        taps = drafter.shape.target_layer_ids if drafter else ()
        target = TargetPass(model, checked_windows(model), taps, compiler, context_tokens)
        width, self._rounds = (
            1 + (drafting.tokens if drafting else 0),
            ROUNDS_AT_ONCE[self._device.type][bool(drafter)],
        )
        usual = min(
            BATCH_SIZE["cpu" if target.foreign else self._device.type], _ROUND_TOKENS // width
        )
        batch_size, most_pages = (
            batch_size or usual,
            pages_for(context_tokens + self._rounds * width),
        )
        self._loop = DeviceLoop(target, drafting, sampling, self._device, batch_size, most_pages)
        self.notes: list[str] = []
        with self._computing():
            self.batch_size = size_cache(
                self._loop, batch_size, most_pages, cache_tokens, memory_share
            )
            obstacle = self._loop.obstacle_to_capture() if cuda_graphs and on_gpu else None
        self._loop.captures = cuda_graphs and on_gpu and obstacle is None
        if obstacle:
            self.notes.append(
                f"The target runs without CUDA graphs, and so more slowly: {obstacle}."
            )
        self.cache_tokens, self.counts = (self._loop.cache.pages - 1) * PAGE, Counts()
        # The pages of a shared start would be of no use without the recurrent states at their end.
        self._pool, self._shares = PagePool(self._loop.cache.pages), not target.recurrent
        self._seats = list(range(self.batch_size, 0, -1))
        self._waiting: deque[Request] = deque()
        self._running: list[Request] = []
        self._under_way: tuple[list[Request], Tensor, float] | None = None

    def generate(
        self, prompts: Sequence[Sequence[int]], max_new_tokens: int | Sequence[int], seed: int = 0
    ) -> list[list[int]]:
        """The response to each prompt, in order. ``max_new_tokens`` is one limit for all, or one for each."""
        limits = (
            [max_new_tokens] * len(prompts) if isinstance(max_new_tokens, int) else max_new_tokens
        )
        seeds = random.Random(seed)
        for key, (prompt, limit) in enumerate(zip(prompts, limits, strict=True)):
            self.submit(key, prompt, limit, seeds.getrandbits(64))
        responses = {request.key: request.tokens for request in self.drain()}
        return [responses[key] for key in range(len(prompts))]

    def submit(
        self,
        key: int,
        prompt: Sequence[int],
        max_new_tokens: int,
        seed: int = 0,
        first: bool = False,
    ) -> None:
        """Queue a prompt. A chat's next turn should go ``first``, while the cache still has the earlier ones."""
        limit = min(max_new_tokens, self._context_tokens - len(prompt))
        if len(prompt) == 0 or limit < 1:
            raise UserError(
                f"A prompt of {len(prompt)} tokens with a limit of {limit} new ones has no response."
            )
        request = Request(key, list(map(int, prompt)), len(prompt), limit, random.Random(seed))
        self._waiting.insert(0 if first else len(self._waiting), request)

    def advance(self) -> dict[int, list[int]]:
        """Decode a little, and return the responses that have ended, by their keys."""
        return {request.key: request.tokens for request in self.step()}

    def drain(self) -> Iterator[Request]:
        """Each request as it ends, until none is left."""
        while self._waiting or self._running:
            yield from self.step()

    def step(self) -> list[Request]:
        """Returns those that have ended. A GPU is by then at the next rounds, so the caller does not hold it up."""
        with self._computing():
            ended = self._collect() + self._admit()
            if self._running:
                self._start_rounds()
        return ended

    @contextmanager
    def _computing(self) -> Iterator[None]:
        # All models in a process share the compiled functions, each with graphs of its own.
        with (
            torch.no_grad(),
            torch.cuda.device(self._device if self._device.type == "cuda" else -1),
            torch.compiler.config.patch(recompile_limit=256),  # type: ignore[attr-defined]
        ):
            yield

    def _admit(self) -> list[Request]:
        wanted = min(len(self._waiting), len(self._running) // REFILL_ONE_IN)
        pages = sum(pages_for(len(request.text)) for request in islice(self._waiting, wanted))
        worthwhile, admitted = (
            wanted <= 1 or (wanted <= len(self._seats) and pages <= self._spare_pages()),
            [],
        )
        self.counts.short_of_pages += not worthwhile and wanted <= len(self._seats)
        while (
            worthwhile
            and self._waiting
            and self._seats
            and (cached := self._seat(self._waiting[0])) is not None
        ):
            admitted.append((self._waiting.popleft(), cached))
        firsts = self._prefill(admitted)
        # One that was started again has its next token already.
        new = [
            (request, first)
            for (request, _), first in zip(admitted, firsts, strict=True)
            if not request.tokens
        ]
        for request, first in new:
            self._extend(request, [first])
        return [request for request, _ in new if not request.seat]

    def _spare_pages(self) -> int:
        return self._pool.free - _HEADROOM_PAGES * len(self._running)

    def _seat(self, request: Request) -> int | None:
        """Returns how many of its tokens the cache has already, or None if there is no room for the rest."""
        shared = self._pool.share(_read_so_far(request)[:-1]) if self._shares else []
        needed = pages_for(len(request.text)) - len(shared)
        if needed > self._spare_pages():
            self._pool.release(shared)
            self.counts.short_of_pages += 1
            return None
        request.pages, request.seat = shared + self._pool.take(needed), self._seats.pop()
        self._running.append(request)
        if self._shares:
            # A layer stores all of a pass's keys before it reads any, so prompts can share within one pass.
            self._pool.offer(request.pages, _read_so_far(request))
        return len(shared) * PAGE

    def _prefill(self, admitted: Sequence[tuple[Request, int]]) -> list[int]:
        """The token that follows each. Prompts are packed into passes, and cut where one is full."""
        passes: list[list[Work]] = []
        room, lasts, pieces = 0, [], 0
        for request, done in admitted:
            tokens, uniform = _read_so_far(request), 0.0 if request.tokens else request.rng.random()
            self.counts.prefilled += len(tokens) - done
            while done < len(tokens):
                if not room:
                    passes, room = [*passes, []], PREFILL_TOKENS
                piece = tokens[done : done + room]
                passes[-1].append(Work(piece, done, request.pages, request.seat, [uniform]))
                done, room, pieces = done + len(piece), room - len(piece), pieces + 1
            lasts.append(pieces - 1)
        chosen = torch.cat([self._loop.prefill(work) for work in passes]).tolist() if passes else []
        return [chosen[last] for last in lasts]

    def _start_rounds(self) -> None:
        loop = self._loop
        rounds = min(self._rounds, max(request.room for request in self._running))
        self._reserve(rounds * loop.width)
        # The longest start first, so that the GPU is not left waiting for them at the end.
        batch, draws = (
            sorted(self._running, key=lambda request: -len(request.text)),
            rounds * (2 * loop.width - 1),
        )
        loop.prepare(len(batch))
        started, work = time.perf_counter(), []
        for request in batch:
            uniforms = [request.rng.random() for _ in range(draws if self._sampled else 0)]
            work.append(
                Work(
                    request.text[-1:], len(request.text) - 1, request.pages, request.seat, uniforms
                )
            )
        self._under_way = batch, loop.run(work, rounds), started

    def _reserve(self, growth: int) -> None:
        """Give each the pages for so many more tokens. If they run out, the newest starts again later."""
        for request in self._running:
            needed = pages_for(len(request.text) + growth) - len(request.pages)
            while needed > self._pool.free and request.seat:
                self._waiting.appendleft(self._running[-1])
                self._unseat(self._running[-1])
                self.counts.restarts += 1
            if needed > 0 and request.seat:
                request.pages += self._pool.take(needed)

    def _collect(self) -> list[Request]:
        if self._under_way is None:
            return []
        (batch, results, started), self._under_way = self._under_way, None
        width, before = self._loop.width, sum(len(request.text) for request in batch)
        for request, rounds in zip(
            batch, (results if width > 1 else results[..., -1]).tolist(), strict=True
        ):
            self.counts.rounds += (
                self._take_rounds(request, rounds) if width > 1 else self._extend(request, rounds)
            )
        self.counts.produced += sum(len(request.text) for request in batch) - before
        self.counts.seconds += time.perf_counter() - started
        return [request for request in batch if not request.seat]

    def _take_rounds(self, request: Request, rounds: Sequence[Sequence[int]]) -> int:
        """Returns how many it took."""
        for count, (*draft, accepted, own) in enumerate(rounds, 1):
            produced = self._extend(request, [*draft[:accepted], own])
            request.rounds.append(Round(draft, min(accepted, produced), produced))
            if not request.seat:
                return count
        return len(rounds)

    def _extend(self, request: Request, tokens: list[int]) -> int:
        """Returns how many it took. A request that ends gives up its seat."""
        tokens = tokens[: request.room]
        if not self._stop_ids.isdisjoint(tokens):
            tokens = tokens[
                : 1 + min(tokens.index(token) for token in self._stop_ids.intersection(tokens))
            ]
        if NOT_FINITE in tokens:
            raise UserError(
                "The target's logits are not finite; check its weights, or try the precision fp32."
            )
        request.text += tokens
        if tokens[-1] in self._stop_ids or not request.room:
            self._unseat(request)
        return len(tokens)

    def _unseat(self, request: Request) -> None:
        if self._shares:
            self._pool.offer(request.pages, request.text[:-1])
        self._pool.release(request.pages)
        self._seats.append(request.seat)
        self._running.remove(request)
        request.pages, request.seat = [], 0


def _read_so_far(request: Request) -> list[int]:
    """What the cache must hold before its next round: the prompt, and all but the last token of the response."""
    return request.text[: max(request.prompt_tokens, len(request.text) - 1)]
