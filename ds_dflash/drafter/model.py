"""The drafter: from the target's states and a set of anchors to one hidden state for each predicted token."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ds_dflash.drafter.layers import Layer, Projection, RMSNorm, spread
from ds_dflash.drafter.rotary import Rotary
from ds_dflash.drafter.shape import DrafterShape
from ds_dflash.drafter.variants import variant_class
from ds_dflash.kernels import fp8
from ds_dflash.kernels.attention import Mask, attend
from ds_dflash.kernels.runs import Runs, attend_runs


def _read_context(fc: Projection, norm: RMSNorm, features: Tensor) -> Tensor:
    return norm(fc(features.transpose(0, 1).flatten(1)))


def _attention(query: Tensor, key: Tensor, value: Tensor, mask: Mask) -> Tensor:
    query, key, value = (rows.transpose(0, 1)[None] for rows in (query, key, value))
    return attend(query, key, value, mask)[0].flatten(1)


def _finish_last(layer: Layer, norm: RMSNorm, *arguments: Any) -> Tensor:
    return norm(layer.finish(*arguments))


class Drafter(nn.Module):
    """The trained weights. The embedding and the head are the target's, and are not part of it."""

    def __init__(self, shape: DrafterShape) -> None:
        super().__init__()
        self.shape, self.variant = shape, variant_class(shape.variant)(shape)
        self.fc = Projection(len(shape.target_layer_ids) * shape.hidden_size, shape.hidden_size)
        self.hidden_norm = RMSNorm(shape.hidden_size, shape.rms_norm_eps)
        self.layers: Any = nn.ModuleList(self.variant.layer(shape) for _ in range(shape.num_layers))
        self.norm = RMSNorm(shape.hidden_size, shape.rms_norm_eps)
        self.variant.add_heads(self)
        self.rotary = Rotary(shape)
        # [vocabulary], for decoding with a drafter that was trained elsewhere on a reduced vocabulary.
        self.never_proposed: Tensor | None
        self.register_buffer("never_proposed", None, persistent=False)
        self.compile_parts(lambda function: function)

    def compile_parts(self, compiler: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
        """Compile functions, not modules, so that all layers share their graphs."""
        self._read_context = compiler(_read_context)
        self._project = compiler(self.variant.layer.project)
        self._attention = compiler(_attention)
        self._finish = compiler(self.variant.layer.finish)
        self._finish_last = compiler(_finish_last)
        self._both_layouts = compiler(fp8.both_layouts)

    def cast_to_fp8(self) -> None:
        """Make training use FP8 copies of the present weights. Call it again whenever they change."""
        for module in self.modules():
            if isinstance(module, Projection):
                module.cast = None
                module.cast = self._both_layouts(module.weight.detach())

    def forward(
        self,
        features: Tensor,  # [tapped layers, context, H]
        embeddings: Tensor,  # [blocks + 1, H]: each anchor's, then the mask token's
        positions: Tensor,  # [context + blocks * block_size]
        masks: Sequence[Mask | Runs],  # one for each layer
        keep: Tensor,  # the slots whose states are wanted, counted over all blocks
    ) -> Tensor:
        """The final normed states, [len(keep), H]."""
        cos, sin = self.rotary(positions)
        context = self._read_context(self.fc, self.hidden_norm, features)
        # Asking for a gradient that nobody reads costs little, and lets the first layer share the others' graphs.
        x = (
            spread(embeddings, self.shape.block_size)
            .detach()
            .requires_grad_(torch.is_grad_enabled())
        )
        for index, (layer, mask) in enumerate(zip(self.layers, masks, strict=True)):
            distinct = index == 0 and not layer.mixes_slots
            rows = embeddings if distinct else x
            query, key, value, carried = self._project(layer, rows, context, cos, sin, distinct)
            attention: Callable[..., Tensor] = (
                attend_runs if isinstance(mask, Runs) else self._attention
            )
            attended = attention(query, key, value, mask)
            if layer is not self.layers[-1]:
                x = self._finish(layer, x, attended, carried, None)
        return self._finish_last(layer, self.norm, x, attended, carried, keep)


def blank_drafter(shape: DrafterShape) -> Drafter:
    """Its weights have sizes but no memory."""
    with torch.device("meta"):
        return Drafter(shape)


def count_parameters(shape: DrafterShape) -> int:
    return sum(parameter.numel() for parameter in blank_drafter(shape).parameters())
