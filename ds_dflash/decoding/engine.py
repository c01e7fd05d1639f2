"""Continuous batching, with or without a drafter: token ids in, token ids out."""

import random
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ds_dflash.compiler import Compiler, room_for_graphs
from ds_dflash.config.schema import Backend
from ds_dflash.decoding.cache_sizing import (
    PREFILL_TOKENS,
    NoRoomForCache,
    largest_drafting_round,
    size_cache,
)
from ds_dflash.decoding.chunked_prefill import pack_prefill
from ds_dflash.decoding.draft_length import (
    MAX_ROUND_TOKENS,
    DraftLengthPicker,
    Workload,
    draft_lengths,
)
from ds_dflash.decoding.drafting import draft_runner
from ds_dflash.decoding.fp8_cache import use_fp8_cache
from ds_dflash.decoding.loops import first_loop
from ds_dflash.decoding.model_runner import ModelRunner, RoundShape, SequenceInput, produced_tokens
from ds_dflash.decoding.sampling import GREEDY, NOT_FINITE, Sampling
from ds_dflash.decoding.scheduler import Counts, Request, Round, Scheduler, pages_for
from ds_dflash.decoding.target_runner import TargetRunner, check_decoding
from ds_dflash.device import HostCopy, Stopwatch, made_current
from ds_dflash.drafter.model import Drafter
from ds_dflash.errors import UserError
from ds_dflash.images.table import image_ids
from ds_dflash.kernels.paged import PAGE
from ds_dflash.target.architecture import rope_switch
from ds_dflash.target.vision import IMAGES_AHEAD, Vision


class RoundsAtOnce(NamedTuple):
    """How many rounds run before the host reads their tokens.

    Each read stalls a GPU, but until the next one, a response that has ended wastes its batch slot.
    """

    plain: int
    speculative: int


ROUNDS_AT_ONCE = {"cuda": RoundsAtOnce(8, 4), "cpu": RoundsAtOnce(1, 1)}
BATCH_SIZE = {"cuda": 1024, "cpu": 16}
"""The default batch size. Beyond it a round is compute-bound, and a larger batch is no faster."""
_FIXED_ROUND_TOKENS = 1024
"""With a fixed draft length, the default batch size keeps a round within so many tokens."""
REFILL_ONE_IN = 32
"""New requests are prefilled in groups: at least one for every so many that are running."""


class _InFlight(NamedTuple):
    """Rounds that the device may still be running."""

    requests: list[Request]
    results: HostCopy  # [requests, rounds, n]: the draft, how many were accepted, the next token
    started: float  # by ``time.perf_counter``
    workload: Workload
    stopwatch: Stopwatch


class _Prefill(NamedTuple):
    """A prefill that the device may still be running."""

    requests: list[Request]
    tokens: HostCopy  # the one after each chunk
    last_chunks: list[int]  # for each request, the index of its last chunk


class Engine:
    """Decodes a batch of responses with a transformers causal LM, starting new ones as others end.

    A response ends with a token of ``stop_ids``, which it includes, or at its own limit, or when it
    and its prompt fill ``context_tokens``. With ``stop_loops`` it also ends where a loop is found,
    and includes the repeats. Call ``generate`` with a list of prompts, or ``submit`` and
    ``advance`` to stream them.

    A ``drafter`` works as in a server, with drafts of ``draft_tokens``. An ``adaptive`` one only
    saves time: the engine picks the draft length, or none, and each response is the one that its
    seed gives without a drafter.

    The KV cache has the model's type, or FP8 with ``fp8_cache``. It holds ``cache_tokens``, or by
    default fills this process's ``memory_share`` of the device. That may be less than a full
    context: a sequence that outgrows ``max_sequence_tokens`` raises ``NoRoomForCache``.

    A prefill is queued behind the rounds in flight, so the device does not wait while the host
    launches it, unless it encodes an image. With ``times_rounds`` it starts only after them: no
    batch slot then stays empty for a step, and ``counts.seconds`` has the rounds alone.

    Prompts may have the ids of images that are in the table of ``vision``.

    ``notes`` has any messages for the user, and ``counts`` the engine's statistics. ``on_progress``
    is called before each pass of a prefill and each set of rounds.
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
        proposed_tokens: int | None = None,
        backend: Backend | None = None,
        cache_tokens: int | None = None,
        memory_share: float = 1.0,
        stop_loops: bool = False,
        on_progress: Callable[[], None] = lambda: None,
        adaptive: bool = False,
        fp8_cache: bool = False,
        vision: Vision | None = None,
        times_rounds: bool = False,
    ) -> None:
        self._vision = vision
        self._times_rounds = times_rounds
        self._device = model.device
        self._context_tokens = context_tokens
        self._stop_ids = frozenset(stop_ids)
        self._stop_loops = stop_loops
        self._on_progress = on_progress
        self._sampling = sampling
        self._in_flight: _InFlight | None = None
        self.notes: list[str] = []
        self.counts = Counts()

        on_gpu = self._device.type == "cuda"
        default_backend: Backend = "inductor" if on_gpu else "none"
        compiler = Compiler(backend or default_backend, self._device)
        self._picker = None
        self._draft_tokens = 0  # the length of every draft, unless the picker chooses
        self._unverified_tokens = 0  # the end of the drafter's block, which needs pages too
        drafters = {}
        if drafter and adaptive:
            lengths = draft_lengths(drafter.shape.draft_tokens)
            self._picker = DraftLengthPicker(lengths)
            drafters = {each: draft_runner(model, drafter, compiler, each) for each in lengths}
        elif drafter:
            runner = draft_runner(model, drafter, compiler, draft_tokens, proposed_tokens)
            self._draft_tokens = runner.draft_tokens
            self._unverified_tokens = runner.proposed_tokens - runner.draft_tokens
            drafters = {runner.draft_tokens: runner}
        _check_context(model, context_tokens)
        tapped = drafter.shape.target_layer_ids if drafter else ()
        sliding_windows = check_decoding(model)
        target = TargetRunner(model, sliding_windows, tapped, compiler, context_tokens)

        self._rounds_at_once = ROUNDS_AT_ONCE[self._device.type]
        if not batch_size:
            # Recurrent layers that run on transformers' own code (its "mixers") take one sequence
            # after another, so a large batch gains nothing.
            kind = "cpu" if target.uses_transformers_mixer else self._device.type
            round_tokens = MAX_ROUND_TOKENS if self._picker else _FIXED_ROUND_TOKENS
            batch_size = min(BATCH_SIZE[kind], round_tokens // (1 + min(drafters, default=0)))
        # A sequence can run past its end until the host next reads its tokens.
        overrun = max(self._rounds(each) * (each + 1) for each in {self._draft_tokens, *drafters})
        overrun += self._unverified_tokens
        max_pages = pages_for(context_tokens + overrun)
        self._runner = ModelRunner(
            target,
            drafters,
            sampling,
            self._device,
            batch_size,
            max_pages,
            max(self._rounds_at_once),
            matches_drafts=self._picker is not None,
            vision=vision,
        )
        largest_rounds = [RoundShape(batch_size, self._draft_tokens)]
        if self._picker:
            largest_rounds.append(largest_drafting_round(batch_size, list(drafters)))
        with self._computing():
            if fp8_cache:
                vocab_size = model.config.get_text_config().vocab_size
                use_fp8_cache(self._runner, vocab_size, context_tokens)
            self.batch_size = size_cache(
                self._runner, largest_rounds, max_pages, cache_tokens, memory_share
            )
            if cuda_graphs and on_gpu:
                self._enable_cuda_graphs(largest_rounds[-1])
        self.cache_tokens = (self._runner.cache.pages - 1) * PAGE
        self.max_sequence_tokens = min(context_tokens, self.cache_tokens - overrun)
        self.scheduler = Scheduler(
            batch_size=self.batch_size,
            pages=self._runner.cache.pages,
            # A prefix's pages would be of no use without the recurrent states at their end.
            prefix_caching=not target.is_recurrent,
            refill_one_in=REFILL_ONE_IN,
            counts=self.counts,
        )

    def generate(
        self, prompts: Sequence[Sequence[int]], max_new_tokens: int | Sequence[int], seed: int = 0
    ) -> list[list[int]]:
        """Return the responses, in order. ``max_new_tokens`` is one limit, or a list of them."""
        if isinstance(max_new_tokens, int):
            max_new_tokens = [max_new_tokens] * len(prompts)
        seeds = random.Random(seed)
        for key, (prompt, limit) in enumerate(zip(prompts, max_new_tokens, strict=True)):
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
        """Queue a prompt under a ``key`` of the caller's choice.

        ``first`` puts it at the front of the queue. A chat's next turn should go there, to start
        while the cache still holds the earlier turns.
        """
        limit = min(max_new_tokens, self._context_tokens - len(prompt))
        if len(prompt) == 0 or limit < 1:
            raise UserError(
                f"A prompt of {len(prompt)} tokens with a limit of {limit} new ones "
                "has no response."
            )
        self._require_room(len(prompt) + 1)
        request = Request(
            key=key,
            all_tokens=[int(token) for token in prompt],
            prompt_tokens=len(prompt),
            max_new_tokens=limit,
            rng=random.Random(seed),
            image_ids=image_ids(prompt) if self._vision else [],
        )
        if first:
            self.scheduler.waiting.appendleft(request)
        else:
            self.scheduler.waiting.append(request)

    def advance(self) -> dict[int, list[int]]:
        """Run one ``step``, and return the responses that have ended, by their keys."""
        return {request.key: request.tokens for request in self.step()}

    def drain(self) -> Iterator[Request]:
        """Yield each request as it ends, until none is left."""
        while self.scheduler.waiting or self.scheduler.running:
            yield from self.step()

    def step(self) -> list[Request]:
        """Admit new requests, read the last rounds' tokens, and return the requests that ended.

        The next rounds are started before it returns, so the caller does not keep a GPU waiting.
        """
        with self._computing():
            # Rounds that are timed must end before a prefill begins. Others are read after that.
            ended = self._collect_rounds() if self._times_rounds else []
            admitted = self.scheduler.admit()
            prefill = self._start_prefill(admitted) if admitted else None
            ended += self._collect_rounds()
            if prefill:
                ended += self._collect_prefill(prefill)
            if self.scheduler.running:
                self._on_progress()
                self._start_rounds()
            self._expect_images([])
        return ended

    @contextmanager
    def _computing(self) -> Iterator[None]:
        """Set up torch for decoding on this engine's device."""
        # All the models in a process share the compiled functions, each with graphs of its own.
        with (
            torch.no_grad(),
            made_current(self._device),
            room_for_graphs(),
        ):
            yield

    def _enable_cuda_graphs(self, shape: RoundShape) -> None:
        obstacle = self._runner.obstacle_to_capture(shape)
        if obstacle is None:
            self._runner.use_cuda_graphs = True
        else:
            note = f"The target runs without CUDA graphs, and so more slowly: {obstacle}."
            self.notes.append(note)

    def _require_room(self, sequence_tokens: int) -> None:
        """Refuse a sequence that would wait for pages forever, even with the cache to itself."""
        if sequence_tokens > self.max_sequence_tokens:
            raise NoRoomForCache(
                f"A prompt and its response need more than the {self.max_sequence_tokens:,} tokens "
                f"that the KV cache on {self._device} has room for. Use shorter ones, or free some "
                "memory."
            )

    def _start_prefill(self, admitted: Sequence[tuple[Request, int]]) -> _Prefill:
        """Start to compute the token that follows each prompt.

        ``admitted`` has each request with the number of its tokens that are cached already.
        """
        passes, last_chunks = pack_prefill(admitted, PREFILL_TOKENS, self._vision)
        self.counts.prefilled += sum(len(each.tokens) for each in chain.from_iterable(passes))
        outputs = []
        for number, inputs in enumerate(passes):
            self._on_progress()
            self._expect_images(passes[number:])
            outputs.append(self._runner.prefill(inputs))
        requests = [request for request, _ in admitted]
        return _Prefill(requests, HostCopy(torch.cat(outputs)), last_chunks)

    def _collect_prefill(self, prefill: _Prefill) -> list[Request]:
        """Wait for the prefill, and return the requests that end with their first token."""
        tokens = prefill.tokens.wait()[prefill.last_chunks].tolist()
        for request, token in zip(prefill.requests, tokens, strict=True):
            # One that was preempted has its next token already.
            if not request.tokens:
                self._extend(request, [token])
        return [request for request in prefill.requests if not request.is_running]

    def _expect_images(self, passes: Sequence[Sequence[SequenceInput]]) -> None:
        """Have the images of these passes prepared, and then those of the next requests."""
        if self._vision:
            soon = (image_ids(each.tokens) for each in chain.from_iterable(passes))
            waiting = islice(self.scheduler.waiting, IMAGES_AHEAD)
            # A later turn finds its earlier images in the KV cache.
            later = (request.image_ids[-1:] for request in waiting)
            self._vision.expect(chain.from_iterable(chain(soon, later)))

    def _rounds(self, draft_tokens: int) -> int:
        return self._rounds_at_once.speculative if draft_tokens else self._rounds_at_once.plain

    def _start_rounds(self) -> None:
        running = self.scheduler.running
        lengths = [len(request.all_tokens) for request in running]
        self._require_room(max(lengths))
        workload = Workload(len(running), sum(lengths))
        draft_tokens = self._draft_tokens
        is_trial = False
        if self._picker:
            draft_tokens, is_trial = self._picker.pick(workload)
        most_tokens_left = max(request.tokens_left for request in running)
        rounds = 1 if is_trial else min(self._rounds(draft_tokens), most_tokens_left)
        self.scheduler.reserve(rounds * (draft_tokens + 1) + self._unverified_tokens)
        # The longest sequences go first, so that the GPU is not left waiting for them at the end.
        requests = sorted(self.scheduler.running, key=lambda request: -len(request.all_tokens))
        # A new CUDA graph is captured before the clock starts.
        self._runner.prepare(len(requests), draft_tokens)
        started = time.perf_counter()
        uniform_count = 0
        if self._sampling.temperature:
            uniform_count = rounds * self._runner.round_uniforms(draft_tokens)
        inputs = [
            SequenceInput(
                tokens=request.all_tokens[-1:],
                cached_len=len(request.all_tokens) - 1,
                pages=request.pages,
                slot=request.slot,
                uniforms=request.next_uniforms(uniform_count) if uniform_count else (),
            )
            for request in requests
        ]
        results, stopwatch = self._runner.run_rounds(inputs, rounds, draft_tokens)
        self._in_flight = _InFlight(requests, HostCopy(results), started, workload, stopwatch)

    def _collect_rounds(self) -> list[Request]:
        """Wait for the rounds in flight, and return the requests that ended in them."""
        if self._in_flight is None:
            return []
        requests, copy, started, workload, stopwatch = self._in_flight
        self._in_flight = None
        results = copy.wait()
        _, rounds, columns = results.shape
        draft_tokens = columns - 2
        tokens_before = sum(len(request.all_tokens) for request in requests)
        if self._draft_tokens:
            for request, own_rounds in zip(requests, results.tolist(), strict=True):
                request.uniforms.clear()
                self.counts.rounds += self._extend_by_drafts(request, own_rounds)
        else:
            used = []
            for request, tokens in zip(requests, produced_tokens(results), strict=True):
                del request.uniforms[: len(tokens)]
                used.append(self._extend(request, tokens))
            self._count_rounds(results[..., -2], np.array(used), draft_tokens)
        if self._picker:
            round_seconds = stopwatch.seconds() / rounds
            self._picker.record(workload, draft_tokens, round_seconds, results[..., -2])
        self.counts.produced += sum(len(request.all_tokens) for request in requests) - tokens_before
        self.counts.seconds += time.perf_counter() - started
        return [request for request in requests if not request.is_running]

    def _count_rounds(
        self,
        accepted: NDArray[np.int64],  # [requests, rounds]
        used: NDArray[np.int64],  # [requests]: how many of their tokens went into the response
        draft_tokens: int,
    ) -> None:
        produced = accepted + 1
        before_round = produced.cumsum(1) - produced
        rounds = int((before_round < used[:, None]).sum())
        self.counts.rounds += rounds
        self.counts.rounds_by_length[draft_tokens] += rounds
        self.counts.produced_by_length[draft_tokens] += int(used.sum())

    def _extend_by_drafts(self, request: Request, rounds: Sequence[Sequence[int]]) -> int:
        """Add speculative rounds to a response until it ends, and return how many were used."""
        for count, (*draft, accepted, next_token) in enumerate(rounds, 1):
            produced = self._extend(request, [*draft[:accepted], next_token])
            request.rounds.append(Round(draft, min(accepted, produced), produced))
            if not request.is_running:
                return count
        return len(rounds)

    def _extend(self, request: Request, tokens: list[int]) -> int:
        """Add tokens to a response until it ends, and return how many were used.

        A request that ends gives up its batch slot and its pages.
        """
        tokens = tokens[: request.tokens_left]
        stops = self._stop_ids.intersection(tokens)
        if stops:
            first_stop = min(tokens.index(token) for token in stops)
            tokens = tokens[: first_stop + 1]
        if NOT_FINITE in tokens:
            raise UserError(
                "The target's logits are not finite; check its weights, or try the precision fp32."
            )
        length_before = len(request.all_tokens)
        request.all_tokens += tokens
        loop = None
        if self._stop_loops:
            checked = length_before - request.prompt_tokens
            loop = first_loop(request.all_tokens, request.prompt_tokens, checked)
        if loop:
            del request.all_tokens[loop.found_at :]
        if stops or loop or request.tokens_left == 0:
            self.scheduler.release(request)
        return len(request.all_tokens) - length_before


def _check_context(model: Any, context_tokens: int) -> None:
    """Refuse a context so long that the target's RoPE scaling would change within it.

    LongRoPE and dynamic scaling then change every position's angles, but cached keys keep the old.
    """
    limit = rope_switch(model.config.get_text_config())
    if limit and context_tokens > limit:
        raise UserError(
            f"The target's rotary angles change beyond {limit:,} tokens, "
            "so no context can be longer."
        )
