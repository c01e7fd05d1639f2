"""The drafter as a decoder runs it: a block for each sequence, with the context's keys and values cached."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ds_dflash.compiler import Compiler
from ds_dflash.decoding.borrowing import borrow, over_any_length
from ds_dflash.decoding.cache import Cache, Pass, attend_cached
from ds_dflash.drafter.model import Drafter
from ds_dflash.drafter.shape import DrafterShape
from ds_dflash.drafter.variants.dflash import Choose
from ds_dflash.errors import UserError
from ds_dflash.kernels.paged import NO_WINDOW, Packing
from ds_dflash.kernels.softmax import widen


def _read_context(
    drafter: Drafter, states: list[Tensor], cos: Tensor, sin: Tensor
) -> list[tuple[Tensor, Tensor]]:
    context = drafter.hidden_norm(drafter.fc(torch.cat(states, 1)))
    return [layer.keys_and_values(layer.kv_proj(context), cos, sin) for layer in drafter.layers]


def _run_layer(
    layer: Any, x: Tensor, cos: Tensor, sin: Tensor, window: int, causal: bool
) -> Tensor:
    query, key, value, carried = layer.project(x, x[:0], cos, sin, False)
    attended = attend_cached(query, key, value, layer.head_dim**-0.5, window, causal, None, None)
    return layer.finish(x, attended.flatten(1), carried, None)


class Drafting:
    """``embedding`` and ``head`` are the target's weights. For fewer ``tokens``, the block is cut, as engines do."""

    def __init__(
        self,
        drafter: Drafter,
        embedding: Tensor,
        head: Tensor,
        compiler: Compiler,
        tokens: int | None = None,
    ) -> None:
        self._drafter, self._embedding, self._head = borrow(drafter).eval(), embedding, head
        self.tokens = check_draft_tokens(drafter.shape, tokens)
        self._block = drafter.shape.first_slot + self.tokens
        module: Any
        for module in self._drafter.modules():
            if hasattr(module, "block_size"):
                module.block_size = self._block
        self._read_context = over_any_length(compiler, _read_context, axis=0)
        self._run_layer = over_any_length(compiler, _run_layer, axis=0)

    def read(self, cache: Cache, packing: Packing, states: Sequence[Tensor]) -> None:
        """Take the tapped ``states`` of a pass of the target into the context."""
        current = Pass(cache, "drafter", packing, packing.ends)
        for key, value in self._read_context(
            self._drafter, states, *self._drafter.rotary(packing.positions)
        ):
            current.store(key, value)

    def propose(
        self, cache: Cache, table: Tensor, lengths: Tensor, anchors: Tensor, choose: Choose
    ) -> tuple[Tensor, Tensor]:
        """The drafts [sequences, k] that follow the ``anchors``, and the scores that each token was chosen from.

        The blocks' keys go where the context's will, once the target has read those positions.
        """
        shape, packing = self._drafter.shape, Packing.even(table, lengths, self._block)
        blocks = F.pad(anchors[:, None], (0, self._block - 1), value=shape.mask_token_id)
        x = F.embedding(blocks.flatten(), self._embedding) * shape.embedding_scale
        cos, sin = self._drafter.rotary(packing.positions)
        with Pass(cache, "drafter", packing, lengths).current():
            for index, layer in enumerate(self._drafter.layers):
                window = shape.sliding_window if index in shape.sliding_layers else None
                x = self._run_layer(
                    layer, x, cos, sin, window or NO_WINDOW, index in shape.causal_layers
                )
        hidden = self._drafter.norm(x.view(len(anchors), self._block, -1)[:, shape.first_slot :])
        return self._drafter.variant.propose(self._logits(hidden), hidden, anchors, choose)

    def _logits(self, hidden: Tensor) -> Tensor:
        shape, logits = self._drafter.shape, F.linear(hidden, self._head)
        if shape.logit_multiplier != 1:
            logits = widen(logits) * shape.logit_multiplier
        if shape.logit_softcap:
            logits = shape.logit_softcap * torch.tanh(widen(logits) / shape.logit_softcap)
        if self._drafter.never_proposed is not None:
            logits.masked_fill_(self._drafter.never_proposed, -torch.inf)
        return logits


def check_draft_tokens(shape: DrafterShape, tokens: int | None) -> int:
    """``tokens``, or by default all that the drafter was trained for."""
    if tokens is not None and not 1 <= tokens <= shape.draft_tokens:
        raise UserError(
            f"--draft-tokens must be from 1 to {shape.draft_tokens}, this drafter's most, not {tokens}."
        )
    return tokens or shape.draft_tokens


def check_fit(shape: DrafterShape, target_config: Any) -> None:
    """Refuse a drafter that was made for a target of other sizes."""
    text = target_config.get_text_config()
    sizes = {
        "hidden size": (shape.hidden_size, text.hidden_size),
        "vocabulary size": (shape.vocab_size, text.vocab_size),
        "number of layers": (
            shape.num_target_layers or text.num_hidden_layers,
            text.num_hidden_layers,
        ),
    }
    clashes = [
        f"{name} {ours}, not {theirs}" for name, (ours, theirs) in sizes.items() if ours != theirs
    ]
    if clashes:
        raise UserError(
            f"The drafter was made for another target, with {'; '.join(clashes)}."
            " Name the target that it was trained for: its README.md should say which."
        )
    if max(shape.target_layer_ids) >= text.num_hidden_layers - 1:
        raise UserError(
            f"The drafter reads target layer {max(shape.target_layer_ids)}, but of this target's"
            f" {text.num_hidden_layers} layers only 0 to {text.num_hidden_layers - 2} can be read, since engines"
            " disagree on the last one's output. Name the target that it was trained for."
        )
