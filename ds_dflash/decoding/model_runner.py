"""The device's side of decoding: prefill, and several rounds in a row with no host sync.

A round reads and updates tensors at fixed addresses, so a GPU can replay it as one CUDA graph.
"""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ds_dflash.decoding.cache import ForwardContext, KVCache
from ds_dflash.decoding.drafting import DraftRunner
from ds_dflash.decoding.sampling import Sampling
from ds_dflash.decoding.target_runner import TargetRunner
from ds_dflash.device import to_device
from ds_dflash.errors import reason
from ds_dflash.kernels.paged import PAGE, BatchMetadata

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


class ModelRunner:
    """Runs the target and the drafter on up to ``batch_size`` sequences.

    Each has at most ``max_pages`` pages of the KV cache.
    """

    def __init__(
        self,
        target: TargetRunner,
        drafter: DraftRunner | None,
        sampling: Sampling,
        device: torch.device,
        batch_size: int,
        max_pages: int,
    ) -> None:
        self._target = target
        self._drafter = drafter
        self._sampling = sampling
        self.device = device
        self.cache = KVCache()
        self.use_cuda_graphs = False
        self.round_tokens = 1 + (drafter.draft_tokens if drafter else 0)
        """The tokens of each sequence that the target reads in a round, and the most it yields."""
        self.round_uniforms = self.round_tokens + (drafter.proposed_tokens if drafter else 0)
        """A round needs a random number to propose each token, to verify it, and for the last."""
        self._min_batch_size = _MIN_ROUND_TOKENS if self.round_tokens == 1 else 1
        self.max_batch_size = max(batch_size, self._min_batch_size)

        # These are the inputs of a round. The three rows of ``_state`` hold each sequence's last
        # token, its cached length and its batch slot.
        self._state = torch.zeros(3, self.max_batch_size, dtype=torch.long, device=device)
        self._page_table = self._state.new_zeros(self.max_batch_size, max_pages)
        self._uniforms = torch.zeros(
            self.max_batch_size, self.round_uniforms, dtype=torch.float64, device=device
        )
        # For each batch size, a graph and the tensor that it writes its result to.
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}

    def prefill(self, inputs: Sequence[SequenceInput]) -> Tensor:
        """Read all the sequences' new tokens in one pass, and choose the token after each."""
        batch = _prefill_metadata(inputs, self.device)
        all_tokens = list(chain.from_iterable(each.tokens for each in inputs))
        tokens = to_device(np.array(all_tokens), self.device)
        slots = to_device(np.array([each.slot for each in inputs]), self.device)
        uniforms = to_device(np.array([each.uniforms[0] for each in inputs]), self.device)

        context = ForwardContext(self.cache, "target", batch, slots)
        last_tokens = batch.query_starts[1:] - 1
        logits, target_states = self._target(tokens, context, last_tokens)
        if self._drafter:
            self._drafter.extend_context(self.cache, batch, target_states)
        return self._sampling.choose(logits, uniforms)

    def prepare(self, sequences: int) -> int:
        """Return the padded batch size for so many sequences, and capture its graph if need be."""
        if not self.use_cuda_graphs:
            return sequences
        next_power_of_two = 1 << (sequences - 1).bit_length()
        step = min(next_power_of_two, _GRAPH_SIZE_STEP)
        rounded_up = sequences + -sequences % step
        batch_size = min(max(rounded_up, self._min_batch_size), self.max_batch_size)
        if batch_size not in self._graphs:
            self._capture(batch_size)
        return batch_size

    def run_rounds(self, inputs: Sequence[SequenceInput], rounds: int) -> Tensor:
        """Start the rounds, for sequences that each have one new token.

        The result is [sequences, rounds, round_tokens + 1]. Its last dimension holds the draft, the
        number of its tokens that were accepted, and the target's next token.
        """
        sequences = len(inputs)
        batch_size = self.prepare(sequences)
        state = np.zeros((3, batch_size), np.int64)
        state[0, :sequences] = [each.tokens[0] for each in inputs]
        state[1, :sequences] = [each.cached_len for each in inputs]
        state[2, :sequences] = [each.slot for each in inputs]
        page_table = _page_table(inputs, batch_size)
        self._state[:, :batch_size] = to_device(state, self.device)
        self._page_table[:batch_size, : page_table.shape[1]] = to_device(page_table, self.device)
        uniforms = to_device(np.array([each.uniforms for each in inputs]), self.device)

        results = []
        for index in range(rounds):
            if self._sampling.temperature:
                self._uniforms[:sequences] = uniforms.view(sequences, rounds, -1)[:, index]
            if self.use_cuda_graphs:
                graph, result = self._graphs[batch_size]
                graph.replay()
                results.append(result.clone())
            else:
                results.append(self._round(batch_size))
        return torch.stack(results, 1)[:sequences]

    def warm_up(self, batch_size: int) -> None:
        """Run one round on dummy sequences, which write only to the cache's page 0 and slot 0."""
        self._state.zero_()
        self._page_table.zero_()
        self._round(batch_size)

    def obstacle_to_capture(self) -> str | None:
        """Say why a round cannot be a CUDA graph, or return None if it can.

        It finds out without capturing, since a failed capture would leave CUDA in a bad state.
        """
        if self._target.uses_transformers_mixer:
            return "its recurrent layers have no kernel of ours"
        # The first round compiles, and the compiler itself reads tensors on the host.
        self.warm_up(self.max_batch_size)
        try:
            with _forbid_host_sync():
                self.warm_up(self.max_batch_size)
        except RuntimeError as error:
            if "synchroniz" not in reason(error):
                raise
            return "it reads tensors on the host, as dynamic RoPE scaling and experts in fp32 do"
        return None

    def _capture(self, batch_size: int) -> None:
        # Whatever compiles, or is set up on first use, must not do so inside a capture.
        self.warm_up(batch_size)
        graph = torch.cuda.CUDAGraph()
        # All the graphs share the memory pool of the first.
        pool = next((earlier.pool() for earlier, _ in self._graphs.values()), None)
        with torch.cuda.graph(graph, pool=pool):
            self._graphs[batch_size] = (graph, self._round(batch_size))

    def _round(self, batch_size: int) -> Tensor:
        """Run one round, and update the inputs in place for the next."""
        last_tokens, cached_lens, slots = self._state[:, :batch_size]
        page_table = self._page_table[:batch_size]
        uniforms = self._uniforms[:batch_size]
        batch = BatchMetadata.uniform(page_table, cached_lens, self.round_tokens)
        context = ForwardContext(
            self.cache, "target", batch, slots, speculative=self._drafter is not None
        )
        if self._drafter is None:
            logits, _ = self._target(last_tokens, context)
            next_tokens = self._sampling.choose(logits, uniforms[:, 0])
            columns = [torch.zeros_like(next_tokens)[:, None], next_tokens[:, None]]
            cached_lens += 1
        else:
            draft_uniforms, verify_uniforms = uniforms.split(
                [self._drafter.proposed_tokens, self.round_tokens], 1
            )

            def choose(scores: Tensor, positions: int | slice) -> Tensor:
                return self._sampling.choose_draft(scores, draft_uniforms[:, positions].flatten())

            draft, scores = self._drafter.propose(
                self.cache, page_table, cached_lens, last_tokens, choose
            )
            tokens = torch.cat([last_tokens[:, None], draft], 1).flatten()
            logits, target_states = self._target(tokens, context)
            accepted, next_tokens = self._sampling.verify(
                draft, scores, logits.unflatten(0, (batch_size, -1)), verify_uniforms
            )
            self._drafter.extend_context(self.cache, batch, target_states)
            columns = [draft, accepted[:, None], next_tokens[:, None]]
            committed = accepted + 1
            context.commit(committed)
            cached_lens += committed
        # After an overflow the token is ``sampling.NOT_FINITE``, which is negative and must not
        # reach the embedding in the next round.
        torch.clamp(next_tokens, min=0, out=last_tokens)
        return torch.cat(columns, 1)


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
