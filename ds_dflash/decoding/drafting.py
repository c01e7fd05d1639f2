"""Runs the drafter for decoding: one block for each sequence, with its context in the KV cache."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ds_dflash.compiler import Compiler
from ds_dflash.decoding.cache import ForwardContext, KVCache, attend_cached
from ds_dflash.decoding.shared_weights import copy_sharing_weights
from ds_dflash.drafter.model import Drafter, with_context
from ds_dflash.drafter.shape import DrafterShape
from ds_dflash.drafter.variants.dflash import Choose
from ds_dflash.errors import UserError
from ds_dflash.kernels.paged import NO_WINDOW, PAGE, BatchMetadata
from ds_dflash.kernels.softmax import widen

_CONTEXT_LAYER = ("drafter", "context")


def _context_keys_and_values(
    drafter: Drafter, target_states: list[Tensor], cos: Tensor, sin: Tensor
) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
    context = drafter.hidden_norm(drafter.fc(torch.cat(target_states, 1)))
    layers = drafter.layers
    return context, [layer.keys_and_values(layer.kv_proj(context), cos, sin) for layer in layers]


def _run_layer(
    layer: Any, x: Tensor, cos: Tensor, sin: Tensor, window: int, causal: bool
) -> Tensor:
    no_context = x[:0]  # its keys and values are in the cache already
    # ``carried`` is whatever a variant's layer hands from before its attention to after it.
    query, key, value, carried = layer.project(x, no_context, cos, sin, False)
    attended = attend_cached(query, key, value, layer.head_dim**-0.5, window, causal, None, None)
    return layer.finish(x, attended.flatten(1), carried, None)


class DraftRunner:
    """Proposes drafts. ``embedding`` and ``head`` are the target's embedding and LM head weights.

    For fewer ``draft_tokens`` than the drafter was trained on, the block is made shorter, as the
    serving engines do. With ``proposed_tokens`` the block has that many, and the draft is only its
    start, as in one of vLLM's ranges of batch sizes.
    """

    def __init__(
        self,
        drafter: Drafter,
        embedding: Tensor,
        head: Tensor,
        compiler: Compiler,
        draft_tokens: int | None = None,
        proposed_tokens: int | None = None,
    ) -> None:
        self._drafter = copy_sharing_weights(drafter).eval()
        self._embedding = embedding
        self._head = head
        self._reads_blocks = drafter.variant.reads_blocks
        if self._reads_blocks:
            self._drafter.variant.use_embedding(embedding)
        self.draft_tokens = check_draft_tokens(drafter.shape, draft_tokens)
        self.proposed_tokens = proposed_tokens or self.draft_tokens
        assert self.draft_tokens <= self.proposed_tokens <= drafter.shape.draft_tokens
        self._block_size = drafter.shape.first_slot + self.proposed_tokens
        layer: Any
        for layer in self._drafter.layers:
            layer.use_block_size(self._block_size)
        self._context_keys_and_values = compiler.with_dynamic_axis(_context_keys_and_values, axis=0)
        self._run_layer = compiler.with_dynamic_axis(_run_layer, axis=0)

    def extend_context(
        self, cache: KVCache, batch: BatchMetadata, target_states: Sequence[Tensor]
    ) -> None:
        """Cache the drafter's keys and values for the tapped states of a pass of the target."""
        forward = ForwardContext(cache, "drafter", batch)
        cos, sin = self._drafter.rotary(batch.positions)
        context, layers = self._context_keys_and_values(self._drafter, target_states, cos, sin)
        for key, value in layers:
            forward.write_kv(key, value)
        if self._reads_blocks:
            self._cached_context(cache).index_copy_(0, batch.cache_indices, context)

    def propose(
        self,
        cache: KVCache,
        page_table: Tensor,
        cached_lens: Tensor,  # [sequences]
        anchors: Tensor,  # [sequences]: each one's last token, which is not cached yet
        choose: Choose,  # the sampler that picks draft tokens from scores
    ) -> tuple[Tensor, Tensor]:
        """Return the drafts [sequences, draft tokens], and the scores that they were chosen from.

        The blocks' keys are cached right after the context's. ``extend_context`` overwrites them
        once the target has read those positions.
        """
        shape = self._drafter.shape
        batch = BatchMetadata.uniform(page_table, cached_lens, self._block_size)
        blocks = F.pad(anchors[:, None], (0, self._block_size - 1), value=shape.mask_token_id)
        x = F.embedding(blocks.flatten(), self._embedding) * shape.embedding_scale
        cos, sin = self._drafter.rotary(batch.positions)
        with ForwardContext(cache, "drafter", batch).active():
            for index, layer in enumerate(self._drafter.layers):
                window = shape.window_of(index) or NO_WINDOW
                x = self._run_layer(layer, x, cos, sin, window, index in shape.causal_layers)
        x = x.view(len(anchors), self._block_size, -1)
        hidden = self._drafter.norm(x[:, shape.first_slot :])
        logits = self._logits(hidden)
        if self._reads_blocks:
            hidden = with_context(hidden, self._last_context(cache, page_table, cached_lens))
        draft, scores = self._drafter.variant.propose(logits, hidden, anchors, choose)
        return draft[:, : self.draft_tokens], scores[:, : self.draft_tokens]

    def _cached_context(self, cache: KVCache) -> Tensor:
        """Return every cached token's context, [pages * PAGE, hidden].

        It is kept as the keys of one more layer, whose values are empty. So it is sized, shared and
        evicted with the pages, and any token may turn out to be the last one accepted.
        """
        if _CONTEXT_LAYER not in cache.attention_layers:
            keys = self._head.new_empty(1, cache.pages * PAGE, self._drafter.shape.hidden_size)
            cache.attention_layers[_CONTEXT_LAYER] = (keys, keys.new_empty(*keys.shape[:2], 0))
        return cache.attention_layers[_CONTEXT_LAYER][0][0]

    def _last_context(self, cache: KVCache, page_table: Tensor, cached_lens: Tensor) -> Tensor:
        """Return the context of each sequence's last cached token, [sequences, hidden]."""
        last = BatchMetadata.uniform(page_table, (cached_lens - 1).clamp_min(0), 1)
        context = self._cached_context(cache).index_select(0, last.cache_indices)
        # The dummy sequences that pad a batch have no token, and would read unwritten memory.
        return context.masked_fill(cached_lens[:, None] == 0, 0)

    def _logits(self, hidden: Tensor) -> Tensor:
        shape = self._drafter.shape
        logits = F.linear(hidden, self._head)
        if shape.logit_multiplier != 1:
            logits = widen(logits) * shape.logit_multiplier
        if shape.logit_softcap:
            logits = shape.logit_softcap * torch.tanh(widen(logits) / shape.logit_softcap)
        # A drafter from another training tool may know only a part of the vocabulary.
        if self._drafter.never_proposed is not None:
            logits.masked_fill_(self._drafter.never_proposed, -torch.inf)
        return logits


def draft_runner(
    model: Any,
    drafter: Drafter,
    compiler: Compiler,
    draft_tokens: int | None,
    proposed_tokens: int | None = None,
) -> DraftRunner:
    """Return a runner of the drafter beside the target ``model``, which it must suit."""
    check_fit(drafter.shape, model.config)
    embedding = model.get_input_embeddings().weight
    head = model.get_output_embeddings().weight
    return DraftRunner(drafter, embedding, head, compiler, draft_tokens, proposed_tokens)


def check_draft_tokens(shape: DrafterShape, tokens: int | None) -> int:
    """Return ``tokens`` unless the drafter cannot draft so many. None means as many as it can."""
    if tokens is None:
        return shape.draft_tokens
    if not 1 <= tokens <= shape.draft_tokens:
        raise UserError(
            f"--draft-tokens must be from 1 to {shape.draft_tokens}, this drafter's most, "
            f"not {tokens}."
        )
    return tokens


def check_fit(shape: DrafterShape, target_config: Any) -> None:
    """Refuse a drafter that was made for a target of other sizes."""
    config = target_config.get_text_config()
    layers = config.num_hidden_layers
    sizes = [
        ("hidden size", shape.hidden_size, config.hidden_size),
        ("vocabulary size", shape.vocab_size, config.vocab_size),
        ("number of layers", shape.num_target_layers or layers, layers),
    ]
    mismatches = [
        f"{name} {expected}, not {actual}" for name, expected, actual in sizes if expected != actual
    ]
    if mismatches:
        raise UserError(
            f"The drafter was made for another target, with {'; '.join(mismatches)}. "
            "Name the target that it was trained for: its README.md should say which."
        )
    deepest = max(shape.target_layer_ids)
    if deepest >= layers - 1:
        raise UserError(
            f"The drafter reads target layer {deepest}, but of this target's {layers} layers only "
            f"0 to {layers - 2} can be read, since engines disagree on the last one's output. "
            "Name the target that it was trained for."
        )
