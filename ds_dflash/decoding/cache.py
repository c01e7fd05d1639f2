"""The KV cache of all running sequences, and the operators by which a model's layers reach it.

The operators look up the current ``ForwardContext``. So compiled layers see nothing of the cache,
and all share one graph. Layers are told apart by the order of their calls: the n-th call in a
model's forward pass gets that model's n-th layer of the cache.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from itertools import chain, count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ds_dflash.kernels.delta import DeltaInput, DeltaStates, gated_delta
from ds_dflash.kernels.fp8 import E4M3
from ds_dflash.kernels.paged import (
    PAGE,
    AttentionOptions,
    BatchMetadata,
    paged_attention,
    write_cache,
)

Recurrence = Callable[[Tensor | None], Tensor]
"""Runs a recurrent layer on the current tokens.

Its argument says over how many tokens each sequence's state advances. With None, no state changes.
"""


class TwoWayRuns(NamedTuple):
    """Runs of a pass's tokens that attend to each other in both directions."""

    indices: Tensor
    """Where their tokens are in the pass."""
    batch: BatchMetadata
    """Each run as a sequence that ends with it."""


class KVCache:
    """Holds keys and values in pages, and recurrent states in each sequence's batch slot.

    The dummy sequences that pad a batch write to page 0 and slot 0. A layer's tensors are made when
    it first asks for them, so a forward pass over a small cache tells what a large one would cost.
    """

    def __init__(self, pages: int = 1, slots: int = 1) -> None:
        self.pages = pages
        self.slots = slots
        self.attention_layers: dict[Hashable, tuple[Tensor, Tensor]] = {}
        """Each layer's keys and values, [kv_heads, pages * PAGE, head_dim]."""
        self.scales: dict[Hashable, Tensor] = {}
        """Those of the attention layers that are kept in FP8, as ``kernels.paged`` describes."""
        self.delta_layers: dict[Hashable, DeltaStates] = {}
        """The states of each Gated DeltaNet layer, which is Qwen3.5's kind of recurrent layer."""
        self.transformers_caches: dict[Hashable, Any] = {}
        """transformers' own caches, for the recurrent layers that we have no kernel for."""

    @property
    def page_bytes(self) -> int:
        tensors = chain.from_iterable(self.attention_layers.values())
        return sum(tensor.nbytes for tensor in tensors) // self.pages

    @property
    def slot_bytes(self) -> int:
        tensors = chain.from_iterable(self.delta_layers.values())
        return sum(tensor.nbytes for tensor in tensors) // self.slots

    def resize(self, pages: int, slots: int) -> None:
        """Allocate anew, losing the contents. On a CPU, what is never written takes no memory."""
        self.pages = pages
        self.slots = slots
        for name, (keys, values) in self.attention_layers.items():
            self.attention_layers[name] = (
                keys.new_empty(len(keys), pages * PAGE, keys.shape[2]),
                values.new_empty(len(values), pages * PAGE, values.shape[2]),
            )
        for name, (conv, recurrent) in self.delta_layers.items():
            self.delta_layers[name] = DeltaStates(
                conv=conv.new_empty(slots, *conv.shape[1:]),
                recurrent=recurrent.new_empty(slots, *recurrent.shape[1:]),
            )

    def write(self, layer: Hashable, key: Tensor, value: Tensor, batch: BatchMetadata) -> None:
        """Store a pass's keys and values [tokens, kv_heads, dim]."""
        scales = self.scales.get(layer)
        if layer not in self.attention_layers:
            tokens = self.pages * PAGE
            dtype = key.dtype if scales is None else E4M3
            self.attention_layers[layer] = (
                key.new_empty(key.shape[1], tokens, key.shape[2], dtype=dtype),
                value.new_empty(value.shape[1], tokens, value.shape[2], dtype=dtype),
            )
        write_cache(key, value, *self.attention_layers[layer], batch.cache_indices, scales)

    def attend(
        self, layer: Hashable, query: Tensor, batch: BatchMetadata, options: AttentionOptions
    ) -> Tensor:
        """Attend over the layer's cache, which must have this pass's keys and values."""
        keys, values = self.attention_layers[layer]
        return paged_attention(query, keys, values, batch, options, self.scales.get(layer))


class ForwardContext:
    """What the layers of one forward pass need in order to use the cache.

    A ``speculative`` pass holds draft tokens that may be rejected. It leaves the recurrent states
    as they are, and ``commit`` must follow it.
    """

    def __init__(
        self,
        cache: KVCache,
        model_name: str,  # "target" or "drafter": keeps their layers apart in the cache
        batch: BatchMetadata,
        slots: Tensor | None = None,  # [sequences]: batch slots, for recurrent layers only
        speculative: bool = False,
    ) -> None:
        self.cache = cache
        self.batch = batch
        self.slots = slots
        self.two_way: TwoWayRuns | None = None
        """Is set during a layer in which an image's tokens attend to all of it."""
        self._model_name = model_name
        self._speculative = speculative
        self._layer_indices = count()
        self._uncommitted: list[Recurrence] = []

    @contextmanager
    def active(self) -> Iterator[None]:
        """Make this the context that the operators find."""
        token = FORWARD_CONTEXT.set(self)
        try:
            yield
        finally:
            FORWARD_CONTEXT.reset(token)

    def write_kv(self, key: Tensor, value: Tensor) -> Hashable:
        """Write the next layer's keys and values [tokens, kv_heads, dim], and return its name."""
        layer = self._next_layer()
        self.cache.write(layer, key, value, self.batch)
        return layer

    def run_gated_delta(self, inputs: DeltaInput, state_shape: Sequence[int]) -> Tensor:
        """Run the next layer, a Gated DeltaNet, on its cached states."""
        assert self.slots is not None
        layer = self._next_layer()
        if layer not in self.cache.delta_layers:
            channels, width = inputs.conv_weight.shape
            recurrent = inputs.qkv.new_empty(self.cache.slots, *state_shape, dtype=torch.float32)
            conv = inputs.qkv.new_empty(self.cache.slots, width - 1, channels)
            self.cache.delta_layers[layer] = DeltaStates(conv, recurrent)
        if self._speculative:
            # ``commit`` reads these again, by when compiled code may have reused their buffers.
            inputs = DeltaInput(
                qkv=inputs.qkv.clone(),
                log_decay=inputs.log_decay.clone(),
                beta=inputs.beta.clone(),
                conv_weight=inputs.conv_weight,
            )
        states = self.cache.delta_layers[layer]
        return self.run_recurrence(partial(gated_delta, inputs, states, self.batch, self.slots))

    def run_recurrence(self, recurrence: Recurrence) -> Tensor:
        """Run a recurrent layer, and advance its states now or leave that to ``commit``."""
        if self._speculative:
            self._uncommitted.append(recurrence)
            return recurrence(None)
        return recurrence(self.batch.query_starts.diff())

    def commit(self, counts: Tensor) -> None:
        """Advance each sequence's recurrent states over the first ``counts`` tokens of the pass.

        A recurrent state cannot be rolled back, so each layer goes over the accepted tokens again.
        The keys and values of rejected tokens need nothing, since they will be overwritten.
        """
        for recurrence in self._uncommitted:
            recurrence(counts)

    def _next_layer(self) -> tuple[str, int]:
        return self._model_name, next(self._layer_indices)


FORWARD_CONTEXT: ContextVar[ForwardContext] = ContextVar("FORWARD_CONTEXT")


@torch.library.custom_op("ds_dflash::attend_cached", mutates_args=())
def attend_cached(
    query: Tensor,  # [tokens, heads, head_dim]
    key: Tensor,  # [tokens, kv_heads, head_dim]
    value: Tensor,
    scale: float,
    window: int,
    causal: bool,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Add the keys and values to the cache, and attend over it.

    ``AttentionOptions`` describes the arguments from ``scale`` on.
    """
    context = FORWARD_CONTEXT.get()
    layer = context.write_kv(key, value)
    options = AttentionOptions(scale, window, causal, softcap, sinks)
    output = context.cache.attend(layer, query, context.batch, options)
    if context.two_way:
        indices, runs = context.two_way
        two_way = replace(options, causal=False)
        output[indices] = context.cache.attend(layer, query[indices], runs, two_way)
    return output


@attend_cached.register_fake
def _empty_attention_output(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    return query.new_empty(*query.shape[:2], value.shape[2])


@torch.library.custom_op("ds_dflash::gated_delta_cached", mutates_args=())
def gated_delta_cached(
    qkv: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    conv_weight: Tensor,
    state_shape: Sequence[int],  # value heads, value_dim and key_dim
) -> Tensor:
    """Run a Gated DeltaNet layer on its cached states. ``DeltaInput`` describes the tensors."""
    inputs = DeltaInput(qkv, log_decay, beta, conv_weight)
    return FORWARD_CONTEXT.get().run_gated_delta(inputs, state_shape)


@gated_delta_cached.register_fake
def _empty_delta_output(
    qkv: Tensor, log_decay: Tensor, beta: Tensor, conv_weight: Tensor, state_shape: Sequence[int]
) -> Tensor:
    return qkv.new_empty(qkv.shape[0], *state_shape[:2])
