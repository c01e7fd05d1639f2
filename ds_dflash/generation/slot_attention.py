"""Attention over key and value buffers with one fixed row, a slot, for each response under way."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface

IMPLEMENTATION = "ds_dflash_slots"
PADDING = -1
_QUERY_CHUNK = 512


class SlotBuffers:
    """Each layer's keys and values, [slots, heads, tokens, head size], made when the layer first runs."""

    def __init__(self, slots: int, tokens: int) -> None:
        self.layers: dict[int, list[Tensor]] = {}
        self._slots, self._tokens = slots, tokens
        self._cleared = 0

    def clear_up_to(self, width: int) -> None:
        """Zero the columns that come into use, since a masked NaN would still spread.

        Columns that are never reached stay untouched, so on a CPU they cost no memory.
        """
        if width > self._cleared:
            for pair in self.layers.values():
                for buffer in pair:
                    buffer[:, :, self._cleared : width] = 0
            self._cleared = width

    def of(self, layer: int, key: Tensor, value: Tensor) -> list[Tensor]:
        """The layer's two buffers, which take their sizes from `key` and `value`."""
        if layer not in self.layers:
            pair = [new.new_empty(self._slots, new.shape[1], self._tokens, new.shape[3]) for new in (key, value)]
            for buffer in pair:
                buffer[:, :, : self._cleared] = 0
            self.layers[layer] = pair
        return self.layers[layer]


@dataclass
class SlotPass:
    """Where the tokens of one forward pass belong."""

    buffers: SlotBuffers
    slots: Tensor  # [rows, 1]
    positions: Tensor  # [rows, tokens], PADDING to the left of a short prompt
    width: int | None = None  # Buffer columns that a decode step reads. Prompts read only themselves.
    _biases: dict[int | None, Tensor] = field(default_factory=dict)

    def bias(self, window: int | None, dtype: torch.dtype) -> Tensor:
        """The additive mask [rows, 1, tokens, keys], shared by the layers with this window."""
        if window not in self._biases:
            queries = self.positions[:, None, :, None]
            if self.width is None:
                keys = self.positions[:, None, None, :]
            else:
                keys = torch.arange(self.width, device=queries.device)
            # Padding attends to padding, so that no row of the softmax is empty.
            hidden = (keys > queries) | ((keys == PADDING) & (queries != PADDING))
            if window is not None:
                hidden |= keys <= queries - window
            self._biases[window] = hidden.new_zeros(hidden.shape, dtype=dtype).masked_fill_(hidden, -torch.inf)
        return self._biases[window]


def _slot_attention(
    module: Any,
    query: Tensor,  # [rows, heads, tokens, head size]
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    slot_pass: SlotPass,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    rows, heads, tokens, size = query.shape
    keys, values = slot_pass.buffers.of(module.layer_idx, key, value)
    # Padding lands in the last column, which no prompt reaches and a decode step writes before it reads.
    keys[slot_pass.slots, :, slot_pass.positions] = key.transpose(1, 2)
    values[slot_pass.slots, :, slot_pass.positions] = value.transpose(1, 2)
    groups = heads // key.shape[1]
    if slot_pass.width is None:
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    else:
        # Heads that share keys pose as several queries of one head, so the buffers are read once and never copied.
        query = query.reshape(rows, -1, groups, size)
        key, value = keys[:, :, : slot_pass.width], values[:, :, : slot_pass.width]
    bias = slot_pass.bias(sliding_window, query.dtype)
    scale = size**-0.5 if scaling is None else scaling
    if softcap is None and s_aux is None:
        output = functional.scaled_dot_product_attention(query, key, value, bias, scale=scale)
    else:
        chunks = zip(query.split(_QUERY_CHUNK, 2), bias.split(_QUERY_CHUNK, 2), strict=True)
        output = torch.cat([_by_hand(part, key, value, mask, scale, softcap, s_aux) for part, mask in chunks], 2)
    return output.reshape(rows, heads, tokens, -1).transpose(1, 2).contiguous(), None


def _by_hand(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float, softcap: float | None, sinks: Tensor | None
) -> Tensor:
    """Attention with a soft cap or sinks, which SDPA does not have."""
    scores = (query @ key.mT).float() * scale
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    scores = scores + bias
    if sinks is not None:
        scores = torch.cat([scores, sinks.float().view(1, query.shape[1], -1, 1).expand(*scores.shape[:3], 1)], -1)
    return scores.softmax(-1)[..., : key.shape[2]].to(value.dtype) @ value


AttentionInterface.register(IMPLEMENTATION, _slot_attention)
