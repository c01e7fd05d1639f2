"""The device's side of decoding: prefill, and several rounds in a row with no host sync.

A round reads and updates tensors at fixed addresses, so a GPU can replay it as one CUDA graph.
"""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ds_dflash.decoding.cache import ForwardContext, KVCache
from ds_dflash.decoding.drafting import DraftRunner
from ds_dflash.decoding.images import BatchImages, ImageInputs
from ds_dflash.decoding.sampling import Sampling
from ds_dflash.decoding.target_runner import TargetRunner
from ds_dflash.device import Stopwatch, to_device
from ds_dflash.errors import reason
from ds_dflash.images.table import without_image_ids
from ds_dflash.kernels.paged import PAGE, BatchMetadata
from ds_dflash.target.vision import Span, Vision

_MIN_ROUND_TOKENS = 2
"""A pass of one token would need compiled graphs of its own, which take seconds to make."""
_GRAPH_SIZE_STEP = 32
"""CUDA graphs are captured for the powers of two up to this batch size, then for its multiples."""


class SequenceInput(NamedTuple):
    """One sequence's part of a batch."""

    tokens: Sequence[int]  # the new ones
    cached_len: int  # how many tokens before them are in the cache
    pages: Sequence[int]
    slot: int  # its batch slot
    uniforms: Sequence[float]  # the random numbers in [0, 1) to sample with
    sequence: NDArray[np.int64] | None = None  # all its tokens, in a prefill of one with images

    @property
    def span(self) -> Span:
        stop = self.cached_len + len(self.tokens)
        tokens = np.zeros(stop, np.int64) if self.sequence is None else self.sequence
        return Span(tokens, self.cached_len, stop)


class RoundShape(NamedTuple):
    batch_size: int
    draft_tokens: int


class ModelRunner:
    """Runs the target and the drafter on up to ``batch_size`` sequences.

    Each has at most ``max_pages`` pages of the KV cache. ``drafters`` has the one drafter's runner
    for each draft length that a round may have; a length of 0 needs none. With ``matches_drafts``,
    drafts are greedy and ``Sampling.match`` verifies them.
    """

    def __init__(
        self,
        target: TargetRunner,
        drafters: Mapping[int, DraftRunner],
        sampling: Sampling,
        device: torch.device,
        batch_size: int,
        max_pages: int,
        max_rounds: int,  # in one call of ``run_rounds``
        matches_drafts: bool = False,
        vision: Vision | None = None,
    ) -> None:
        self._target = target
        self._drafters = drafters
        self._sampling = sampling
        self._matches_drafts = matches_drafts
        self.device = device
        self.cache = KVCache()
        self.use_cuda_graphs = False
        self.max_batch_size = max(batch_size, _MIN_ROUND_TOKENS)
        self.images = BatchImages(vision, batch_size, device) if vision else None

        # These are the inputs of a round. The four rows of ``_state`` hold each sequence's last
        # token, its cached length, its batch slot, and how many of its uniforms are used up.
        self._state = torch.zeros(4, self.max_batch_size, dtype=torch.long, device=device)
        self._page_table = self._state.new_zeros(self.max_batch_size, max_pages)
        most_uniforms = max_rounds * self.round_uniforms(max(drafters, default=0))
        self._uniforms = self._state.new_zeros(
            self.max_batch_size, most_uniforms, dtype=torch.float64
        )
        self._warm_lengths: set[int] = set()
        # For each shape, a graph and the tensor that it writes its result to.
        self._graphs: dict[RoundShape, tuple[torch.cuda.CUDAGraph, Tensor]] = {}

    def round_uniforms(self, draft_tokens: int) -> int:
        """The most random numbers that a sequence needs in a round.

        That is one for each token that the target reads, and one for each that the drafter samples.
        """
        if self._matches_drafts or not draft_tokens:
            return draft_tokens + 1
        return draft_tokens + 1 + self._drafters[draft_tokens].proposed_tokens

    def prefill(self, inputs: Sequence[SequenceInput]) -> Tensor:
        """Read all the sequences' new tokens in one pass, and choose the token after each."""
        batch = _prefill_metadata(inputs, self.device)
        all_tokens = list(chain.from_iterable(each.tokens for each in inputs))
        tokens = to_device(without_image_ids(all_tokens), self.device)
        slots = to_device(np.array([each.slot for each in inputs]), self.device)
        uniforms = to_device(np.array([each.uniforms[0] for each in inputs]), self.device)

        context = ForwardContext(self.cache, "target", batch, slots)
        last_tokens = batch.query_starts[1:] - 1
        images = ImageInputs()
        if self.images:
            images = self.images.for_prefill([each.span for each in inputs], batch, slots)
        logits, target_states = self._target(tokens, context, last_tokens, images)
        self._extend_drafters_context(batch, target_states)
        return self._sampling.choose(logits, uniforms)

    def prepare(self, sequences: int, draft_tokens: int) -> RoundShape:
        """Return the padded shape for so many sequences, and compile or capture it if need be."""
        if not self.use_cuda_graphs:
            if draft_tokens not in self._warm_lengths:
                self.warm_up(RoundShape(sequences, draft_tokens))
            return RoundShape(sequences, draft_tokens)
        next_power_of_two = 1 << (sequences - 1).bit_length()
        step = min(next_power_of_two, _GRAPH_SIZE_STEP)
        rounded_up = sequences + -sequences % step
        smallest = 1 if draft_tokens else _MIN_ROUND_TOKENS
        shape = RoundShape(min(max(rounded_up, smallest), self.max_batch_size), draft_tokens)
        if shape not in self._graphs:
            self._capture(shape)
        return shape

    def run_rounds(
        self, inputs: Sequence[SequenceInput], rounds: int, draft_tokens: int
    ) -> tuple[Tensor, Stopwatch]:
        """Start the rounds, for sequences that each have one new token, and time them.

        The result is [sequences, rounds, draft_tokens + 2]. Its last dimension holds the draft, the
        number of its tokens that were accepted, and the target's next token.
        """
        sequences = len(inputs)
        shape = self.prepare(sequences, draft_tokens)
        batch_size = shape.batch_size
        state = np.zeros((len(self._state), batch_size), np.int64)
        state[0, :sequences] = [each.tokens[0] for each in inputs]
        state[1, :sequences] = [each.cached_len for each in inputs]
        state[2, :sequences] = [each.slot for each in inputs]
        page_table = _page_table(inputs, batch_size)
        self._state[:, :batch_size] = to_device(state, self.device)
        self._page_table[:batch_size, : page_table.shape[1]] = to_device(page_table, self.device)
        if self._sampling.temperature:
            uniforms = np.array([each.uniforms for each in inputs])
            self._uniforms[:sequences, : uniforms.shape[1]] = to_device(uniforms, self.device)

        results = []
        stopwatch = Stopwatch(self.device)
        for _ in range(rounds):
            if self.use_cuda_graphs:
                graph, result = self._graphs[shape]
                graph.replay()
                results.append(result.clone())
            else:
                results.append(self._round(shape))
        stopwatch.stop()
        return torch.stack(results, 1)[:sequences], stopwatch

    def warm_up(self, shape: RoundShape) -> None:
        """Run one round on dummy sequences, which write only to the cache's page 0 and slot 0."""
        self._state.zero_()
        self._page_table.zero_()
        self._round(shape)
        self._warm_lengths.add(shape.draft_tokens)

    def obstacle_to_capture(self, shape: RoundShape) -> str | None:
        """Say why a round cannot be a CUDA graph, or return None if it can.

        It finds out without capturing, since a failed capture would leave CUDA in a bad state.
        """
        if self._target.uses_transformers_mixer:
            return "its recurrent layers have no kernel of ours"
        # The first round compiles, and the compiler itself reads tensors on the host.
        self.warm_up(shape)
        try:
            with _forbid_host_sync():
                self.warm_up(shape)
        except RuntimeError as error:
            if "synchroniz" not in reason(error):
                raise
            return "it reads tensors on the host, as dynamic RoPE scaling and experts in fp32 do"
        return None

    def _capture(self, shape: RoundShape) -> None:
        # Whatever compiles, or is set up on first use, must not do so inside a capture.
        self.warm_up(shape)
        graph = torch.cuda.CUDAGraph()
        # All the graphs share the memory pool of the first.
        pool = next((earlier.pool() for earlier, _ in self._graphs.values()), None)
        with torch.cuda.graph(graph, pool=pool):
            self._graphs[shape] = (graph, self._round(shape))

    def _round(self, shape: RoundShape) -> Tensor:
        """Run one round, and update the inputs in place for the next."""
        batch_size, draft_tokens = shape
        last_tokens, cached_lens, slots, used_uniforms = self._state[:, :batch_size]
        page_table = self._page_table[:batch_size]
        offsets = torch.arange(self.round_uniforms(draft_tokens), device=self.device)
        uniforms = self._uniforms[:batch_size].gather(1, used_uniforms[:, None] + offsets)
        batch = BatchMetadata.uniform(page_table, cached_lens, draft_tokens + 1)
        context = ForwardContext(self.cache, "target", batch, slots, speculative=draft_tokens > 0)
        images = self.images.for_round(batch, slots) if self.images else ImageInputs()
        if draft_tokens:
            draft_uniforms = uniforms[:, : -draft_tokens - 1]
            draft, scores = self._drafters[draft_tokens].propose(
                self.cache,
                page_table,
                cached_lens,
                last_tokens,
                partial(self._choose_draft, draft_uniforms),
            )
            tokens = torch.cat([last_tokens[:, None], draft], 1).flatten()
            logits, target_states = self._target(tokens, context, images=images)
            accepted, next_tokens = self._verify(
                draft,
                scores,
                logits.unflatten(0, (batch_size, -1)),
                uniforms[:, -draft_tokens - 1 :],
            )
            columns = [draft, accepted[:, None], next_tokens[:, None]]
        else:
            logits, target_states = self._target(last_tokens, context, images=images)
            next_tokens = self._sampling.choose(logits, uniforms[:, 0])
            accepted = torch.zeros_like(next_tokens)
            columns = [accepted[:, None], next_tokens[:, None]]
        self._extend_drafters_context(batch, target_states)
        committed = accepted + 1
        context.commit(committed)
        cached_lens += committed
        used_uniforms += committed if self._matches_drafts else len(offsets)
        # After an overflow the token is ``sampling.NOT_FINITE``, which is negative and must not
        # reach the embedding in the next round.
        torch.clamp(next_tokens, min=0, out=last_tokens)
        return torch.cat(columns, 1)

    def _choose_draft(self, uniforms: Tensor, scores: Tensor, positions: int | slice) -> Tensor:
        if self._matches_drafts:
            return scores.argmax(-1)
        return self._sampling.choose_draft(scores, uniforms[:, positions].flatten())

    def _verify(
        self, draft: Tensor, scores: Tensor, logits: Tensor, uniforms: Tensor
    ) -> tuple[Tensor, Tensor]:
        if self._matches_drafts:
            return self._sampling.match(draft, logits, uniforms)
        return self._sampling.verify(draft, scores, logits, uniforms)

    def _extend_drafters_context(self, batch: BatchMetadata, states: Sequence[Tensor]) -> None:
        """This follows rounds without a draft too, since a later one may have one."""
        if self._drafters:
            self._drafters[min(self._drafters)].extend_context(self.cache, batch, states)


def produced_tokens(results: NDArray[np.int64]) -> list[list[int]]:
    """Join the tokens of each request's rounds, from the result of ``ModelRunner.run_rounds``."""
    accepted = results[..., -2:-1]
    positions = np.arange(results.shape[2] - 1)
    tokens = np.where(positions < accepted, results[..., :-1], results[..., -1:])
    produced = tokens[positions <= accepted].tolist()
    ends = (accepted + 1).sum((1, 2)).cumsum().tolist()
    return [produced[start:end] for start, end in pairwise([0, *ends])]


def _prefill_metadata(inputs: Sequence[SequenceInput], device: torch.device) -> BatchMetadata:
    query_lens = np.array([len(each.tokens) for each in inputs])
    cached_lens = np.array([each.cached_len for each in inputs])
    query_starts = np.cumsum([0, *query_lens])
    page_table = _page_table(inputs, len(inputs))
    sequence = np.repeat(np.arange(len(inputs)), query_lens)  # of each token
    positions = cached_lens[sequence] + np.arange(len(sequence)) - query_starts[sequence]
    cache_indices = page_table[sequence, positions // PAGE] * PAGE + positions % PAGE
    upload = partial(to_device, device=device)
    return BatchMetadata(
        page_table=upload(page_table),
        query_starts=upload(query_starts),
        seq_lens=upload(cached_lens + query_lens),
        positions=upload(positions),
        cache_indices=upload(cache_indices),
        max_query_len=int(query_lens.max()),
    )


def _page_table(inputs: Sequence[SequenceInput], batch_size: int) -> NDArray[np.int64]:
    """Return the sequences' pages, padded with page 0 to [batch_size, most pages]."""
    table = np.zeros((batch_size, max(len(each.pages) for each in inputs)), np.int64)
    for index, each in enumerate(inputs):
        table[index, : len(each.pages)] = each.pages
    return table


@contextmanager
def _forbid_host_sync() -> Iterator[None]:
    """Make torch raise an error wherever the host would wait for the GPU."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)
