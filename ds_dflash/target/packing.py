"""Keeping the conversations of a packed row apart inside a transformers model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import AttentionInterface

from ds_dflash.kernels.attention import Mask, attend, make_mask

ATTENTION = "ds_dflash_packed"
"""transformers builds no mask for an implementation that it has no mask function for."""


def causal_mask(positions: NDArray[np.int64], window: int | None, device: torch.device, sparse: bool) -> Mask:
    """Each token sees its own conversation up to itself."""
    index = np.arange(len(positions))
    back = positions if window is None else np.minimum(positions, window - 1)
    return make_mask(np.array([[index - back, index + 1]]), len(positions), device, sparse)


def conversation_lengths(positions: NDArray[np.int64]) -> list[int]:
    """In the row's order."""
    return np.diff(np.flatnonzero(positions == 0), append=len(positions)).tolist()


def _packed_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Mask, **kwargs: Any
) -> tuple[Tensor, None]:
    output = attend(
        query, key, value, attention_mask, kwargs.get("scaling"), kwargs.get("softcap"), kwargs.get("s_aux")
    )
    return output, None


AttentionInterface.register(ATTENTION, _packed_attention)


class PerConversation(nn.Module):
    """Runs a recurrent mixer on each conversation alone, since no mask can stop its state.

    The conversations' lengths arrive in place of the attention mask.
    """

    def __init__(self, mixer: nn.Module) -> None:
        super().__init__()
        self.mixer = mixer

    def forward(self, hidden_states: Tensor, attention_mask: Sequence[int], **_: Any) -> Tensor:
        return torch.cat([self.mixer(hidden_states=part) for part in hidden_states.split(list(attention_mask), 1)], 1)
