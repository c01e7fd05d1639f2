"""The drafter: from the target's states and the anchors to a hidden state for each draft token."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ds_dflash.drafter.layers import Layer, Projection, RMSNorm, Rotary, expand_blocks
from ds_dflash.drafter.shape import DrafterShape
from ds_dflash.drafter.variants import variant_class
from ds_dflash.kernels import fp8
from ds_dflash.kernels.attention import Mask, attend
from ds_dflash.kernels.span_attention import SpanMask, attend_spans


def _read_context(fc: Projection, norm: RMSNorm, features: Tensor) -> Tensor:
    """Merge the tapped layers' states into the context, [tokens, hidden], that slots attend to."""
    return norm(fc(features.transpose(0, 1).flatten(1)))


def _attention(query: Tensor, key: Tensor, value: Tensor, mask: Mask) -> Tensor:
    query, key, value = (part.transpose(0, 1)[None] for part in (query, key, value))
    return attend(query, key, value, mask)[0].flatten(1)


def _finish_last(layer: Layer, norm: RMSNorm, *arguments: Any) -> Tensor:
    return norm(layer.finish(*arguments))


def with_context(hidden: Tensor, context: Tensor) -> Tensor:
    """Append each block's ``context`` [blocks, hidden] to its states [blocks, slots, hidden]."""
    return torch.cat([hidden, context[:, None].expand_as(hidden)], 2)


class Drafter(nn.Module):
    """The trained weights. The embedding and the LM head are the target's, and not part of it."""

    def __init__(self, shape: DrafterShape) -> None:
        super().__init__()
        self.shape = shape
        self.variant = variant_class(shape.variant)(shape)
        self.fc = Projection(len(shape.target_layer_ids) * shape.hidden_size, shape.hidden_size)
        self.hidden_norm = RMSNorm(shape.hidden_size, shape.rms_norm_eps)
        self.layers: Any = nn.ModuleList(self.variant.layer(shape) for _ in range(shape.num_layers))
        self.norm = RMSNorm(shape.hidden_size, shape.rms_norm_eps)
        self.variant.add_heads(self)
        self.rotary = Rotary(shape)
        # [vocabulary], booleans: the tokens that a drafter lacks if another training tool gave it a
        # reduced vocabulary. Only decoding reads it.
        self.never_proposed: Tensor | None
        self.register_buffer("never_proposed", None, persistent=False)
        self.compile_parts(lambda function: function)  # uncompiled, until a caller asks otherwise

    def compile_parts(self, compiler: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
        """Make the forward pass use ``compiler``'s versions of its parts.

        The parts are functions, not modules, so that all layers share their graphs.
        """
        self._read_context = compiler(_read_context)
        self._project = compiler(self.variant.layer.project)
        self._attention = compiler(_attention)
        self._finish = compiler(self.variant.layer.finish)
        self._finish_last = compiler(_finish_last)
        self._both_layouts = compiler(fp8.both_layouts)
        self.variant.compile_parts(compiler)

    def cast_to_fp8(self) -> None:
        """Make training use FP8 copies of the weights. Call it again whenever they change."""
        for module in self.modules():
            if isinstance(module, Projection):
                module.cast = None  # frees the old copy before the new one is made
                module.cast = self._both_layouts(module.weight.detach())

    def forward(
        self,
        features: Tensor,  # [tapped layers, row tokens, hidden]: the target's hidden states
        embeddings: Tensor,  # [blocks + 1, hidden]: each anchor's, then the mask token's
        positions: Tensor,  # [row tokens + blocks * block_size]
        masks: Sequence[Mask | SpanMask],  # one for each layer
        keep: Tensor,  # the slots whose states are wanted, counted over all blocks
        before_anchors: Tensor | None = None,  # as in ``Batch``
    ) -> Tensor:
        """Return the states after the final norm, [len(keep), hidden].

        With ``before_anchors`` they are twice as wide, as ``DFlash.reads_blocks`` describes.
        """
        cos, sin = self.rotary(positions)
        context = self._read_context(self.fc, self.hidden_norm, features)
        x = expand_blocks(embeddings, self.shape.block_size).detach()
        # Nobody reads this gradient. It costs little, and lets the first layer share the compiled
        # graphs of the others.
        x.requires_grad_(torch.is_grad_enabled())
        for index, (layer, mask) in enumerate(zip(self.layers, masks, strict=True)):
            # All mask tokens enter the first layer alike, so it can project one for all of them.
            compact = index == 0 and not layer.mixes_slots
            inputs = embeddings if compact else x
            query, key, value, carried = self._project(layer, inputs, context, cos, sin, compact)
            if isinstance(mask, SpanMask):
                attended = attend_spans(query, key, value, mask)
            else:
                attended = self._attention(query, key, value, mask)
            if layer is not self.layers[-1]:
                x = self._finish(layer, x, attended, carried, None)
        hidden = self._finish_last(layer, self.norm, x, attended, carried, keep)
        if before_anchors is None:
            return hidden
        last_context = context.index_select(0, before_anchors.clamp_min(0))
        last_context = last_context.masked_fill(before_anchors[:, None] < 0, 0)
        blocks = hidden.unflatten(0, (len(before_anchors), self.shape.draft_tokens))
        return with_context(blocks, last_context).flatten(0, 1)


def blank_drafter(shape: DrafterShape) -> Drafter:
    """Make a drafter on the meta device, where weights have sizes but no memory."""
    with torch.device("meta"):
        return Drafter(shape)


def count_parameters(shape: DrafterShape) -> int:
    return sum(parameter.numel() for parameter in blank_drafter(shape).parameters())
