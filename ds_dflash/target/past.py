"""What a stage keeps of a conversation between the passes that go through it.

A conversation is a tree whose branches share their start. It is walked depth first, in *chunks*
that are cut at branch points, and a *pass* is a row's worth of chunks end to end.

Layers reach the past through operators that look up the current ``ChunkedPass``. So compiled layers
see neither the chunks nor the depth, and all share one graph.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ds_dflash.kernels.paged import NO_WINDOW, AttentionOptions
from ds_dflash.kernels.prefill import prefill_attention


class Chunk(NamedTuple):
    """Consecutive tokens of one branch of a conversation."""

    start: int
    """The position of its first token. 0 begins a new conversation, and forgets all that was kept.
    Any other is where the previous chunk ended, or a start that an earlier chunk has kept."""
    length: int
    keeps_start: bool
    """Whether a later chunk, of this pass or another, will start at the same position."""
    conversation_tokens: int
    """The length by which LongRoPE and its like choose their frequencies. It is the same for all
    chunks of a conversation."""


class PlacedChunk(NamedTuple):
    """A chunk's place in its pass, and what must be kept of it."""

    tokens: slice
    """Its part of the row."""
    start: int
    stop: int
    conversation_tokens: int
    branch_points: tuple[int, ...]
    """The positions up to ``start`` that later chunks will come back to."""
    is_continued: bool
    """Whether the next chunk may start where this one stops."""

    @property
    def is_whole(self) -> bool:
        """Whether it is a conversation by itself, which neither has a past nor leaves one."""
        return self.start == 0 and not self.is_continued


class ChunkMask(NamedTuple):
    """What a layer gets in place of an attention mask, in a pass of chunks."""

    offsets: Tensor
    """For each token [tokens], how many come before it in its chunk."""


@dataclass
class Memory:
    """What one operator of one layer keeps."""

    snapshots: dict[int, Any] = field(default_factory=dict)
    """A state of bounded size, by the position that it leads up to."""
    kv_cache: tuple[Tensor, Tensor] | None = None
    """For full attention, the keys and values [kv_heads, capacity, dim] of the current branch."""


class Past:
    """The memory of a stage's layers, for conversations of up to ``capacity`` positions.

    A layer's KV cache is allocated in the first pass, which tells its shape.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.layers: dict[int, dict[tuple[str, int], Memory]] = defaultdict(dict)
        """By layer, then by an operator's name and the number of its call within the layer."""
        self._branch_points: tuple[int, ...] = ()
        self._position = 0

    def begin_pass(self, chunks: Sequence[tuple[int, int, bool, int]]) -> "ChunkedPass":
        """Move on by these chunks. Every layer must then run once, within the returned pass."""
        placed = []
        first_token = 0
        next_starts = [chunk[0] for chunk in chunks[1:]]
        for chunk, next_start in zip(map(Chunk._make, chunks), [*next_starts, None], strict=True):
            start = int(chunk.start)
            length = int(chunk.length)
            stop = start + length
            assert start < stop <= self.capacity, f"{chunk} does not fit {self.capacity} positions"
            assert start in (0, self._position, *self._branch_points), f"{chunk} has no past"
            self._branch_points = tuple(point for point in self._branch_points if point < start)
            if chunk.keeps_start and start > 0:
                self._branch_points += (start,)
            self._position = stop
            placed.append(
                PlacedChunk(
                    tokens=slice(first_token, first_token + length),
                    start=start,
                    stop=stop,
                    conversation_tokens=int(chunk.conversation_tokens),
                    branch_points=self._branch_points,
                    is_continued=next_start in (stop, None),
                )
            )
            first_token += length
        return ChunkedPass(self, placed)

    def free_layers(self, first: int) -> None:
        """Free what is kept for the layers from ``first`` on."""
        for index in [index for index in self.layers if index >= first]:
            del self.layers[index]


class ChunkedPass:
    """What the layers of one pass need in order to use the past."""

    def __init__(self, past: Past, chunks: Sequence[PlacedChunk]) -> None:
        self.chunks = chunks
        self.offsets = np.concatenate([np.arange(chunk.stop - chunk.start) for chunk in chunks])
        """For each token, how many come before it in its chunk."""
        self._past = past
        self._layer = -1
        self._window: int | None = None
        self._calls: Counter[str] = Counter()

    @contextmanager
    def active(self) -> Iterator[None]:
        """Make this the pass that the operators find."""
        token = CHUNKED_PASS.set(self)
        try:
            yield
        finally:
            CHUNKED_PASS.reset(token)

    def enter_layer(self, index: int, window: int | None) -> None:
        """Say which layer runs next, and its sliding window, if it has one."""
        self._layer = index
        self._window = window
        self._calls.clear()

    def scan(self, name: str, step: Callable[[PlacedChunk, Any], Any]) -> None:
        """Call ``step`` for each chunk with the state at its start, which is None at position 0.

        It returns the state at the chunk's stop, and must not change that of a branch point.
        ``name`` tells apart the operators of one layer.
        """
        memory = self._memory(name)
        for chunk in self.chunks:
            state = memory.snapshots[chunk.start] if chunk.start else None
            memory.snapshots = {point: memory.snapshots[point] for point in chunk.branch_points}
            state = step(chunk, state)
            if chunk.is_continued:
                memory.snapshots[chunk.stop] = state

    def attend(
        self,
        query: Tensor,  # [tokens, heads, head_dim]
        key: Tensor,  # [kv_heads, tokens, head_dim]
        value: Tensor,
        scale: float,
        softcap: float | None,
        sinks: Tensor | None,
    ) -> Tensor:
        """Run the current layer's attention, and return [tokens, heads, value_dim]."""
        output = query.new_empty(*query.shape[:2], value.shape[2])
        window = self._window
        if window is None or window >= self._past.capacity:
            options = AttentionOptions(scale, NO_WINDOW, softcap=softcap, sinks=sinks)
            self._attend_fully(query, key, value, options, output)
        else:
            options = AttentionOptions(scale, window, softcap=softcap, sinks=sinks)
            self._attend_in_window(query, key, value, options, output)
        return output

    def _attend_fully(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions, output: Tensor
    ) -> None:
        memory = self._memory("attention")
        if memory.kv_cache is None:
            memory.kv_cache = (
                key.new_empty(len(key), self._past.capacity, key.shape[2]),
                value.new_empty(len(value), self._past.capacity, value.shape[2]),
            )
        key_cache, value_cache = memory.kv_cache
        for chunk in self.chunks:
            keys = key[:, chunk.tokens]
            values = value[:, chunk.tokens]
            if not chunk.is_whole:
                # This overwrites a branch that has ended.
                key_cache[:, chunk.start : chunk.stop] = keys
                value_cache[:, chunk.start : chunk.stop] = values
                keys = key_cache
                values = value_cache
            queries = query[chunk.tokens]
            output[chunk.tokens] = prefill_attention(queries, keys, values, chunk.stop, options)

    def _attend_in_window(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions, output: Tensor
    ) -> None:
        def step(chunk: PlacedChunk, earlier: tuple[Tensor, Tensor] | None) -> Any:
            keys = key[:, chunk.tokens]
            values = value[:, chunk.tokens]
            if earlier is not None:
                keys = torch.cat([earlier[0], keys], 1)
                values = torch.cat([earlier[1], values], 1)
            count = keys.shape[1]
            queries = query[chunk.tokens]
            output[chunk.tokens] = prefill_attention(queries, keys, values, count, options)
            if not chunk.is_continued:
                return None
            first_kept = max(count - options.window + 1, 0)
            # Copies, since compiled code reuses the buffers that it gave us.
            return keys[:, first_kept:].clone(), values[:, first_kept:].clone()

        self.scan("attention", step)

    def _memory(self, name: str) -> Memory:
        # Differential attention, for one, attends twice in a layer.
        self._calls[name] += 1
        return self._past.layers[self._layer].setdefault((name, self._calls[name]), Memory())


CHUNKED_PASS: ContextVar[ChunkedPass] = ContextVar("CHUNKED_PASS")


@torch.library.custom_op("ds_dflash::attend_with_past", mutates_args=())
def attend_with_past(
    query: Tensor,  # [tokens, heads, head_dim]
    key: Tensor,  # [kv_heads, tokens, head_dim]
    value: Tensor,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Let each chunk attend to itself and its past, and add it to that past."""
    return CHUNKED_PASS.get().attend(query, key, value, scale, softcap, sinks)


@attend_with_past.register_fake
def _empty_attention_output(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    return query.new_empty(*query.shape[:2], value.shape[2])
