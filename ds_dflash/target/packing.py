"""Keeping the conversations of a packed row apart inside a transformers model."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig

from ds_dflash.device import to_device
from ds_dflash.kernels.attention import Mask, attend, attend_causally, is_tuned, make_mask

ATTENTION = "packed_rows"
"""transformers builds no mask for a name that it has no mask function for. One with "flash" in it would count as
FlashAttention, for which some models change their code."""


class RowMask(NamedTuple):
    """What a row's tokens see, in the form that each attention kernel takes."""

    general: Mask
    first: Tensor | None
    """Each token's first visible key; None where only plain torch is to run."""


def row_mask(
    positions: NDArray[np.int64], window: int | None, device: torch.device, sparse: bool
) -> RowMask:
    """What a layer gets in place of transformers' attention mask."""
    first = (
        to_device(_first_visible(positions, window).astype(np.int32), device) if sparse else None
    )
    return RowMask(causal_mask(positions, window, device, sparse), first)


def causal_mask(
    positions: NDArray[np.int64], window: int | None, device: torch.device, sparse: bool
) -> Mask:
    """Each token sees its own conversation up to itself."""
    spans = np.array([[_first_visible(positions, window), np.arange(len(positions)) + 1]])
    return make_mask(spans, len(positions), device, sparse)


def _first_visible(positions: NDArray[np.int64], window: int | None) -> NDArray[np.int64]:
    return np.arange(len(positions)) - (
        positions if window is None else np.minimum(positions, window - 1)
    )


def conversation_lengths(positions: NDArray[np.int64]) -> list[int]:
    """In the row's order."""
    return np.diff(np.flatnonzero(positions == 0), append=len(positions)).tolist()


def _packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: RowMask,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    scale, softcap, sinks = kwargs.get("scaling"), kwargs.get("softcap"), kwargs.get("s_aux")
    plain = softcap is None and sinks is None and value.shape[-1] == query.shape[-1]
    if attention_mask.first is not None and plain and is_tuned(query):
        return attend_causally(query, key, value, attention_mask.first, scale), None
    return attend(query, key, value, attention_mask.general, scale, softcap, sinks), None


AttentionInterface.register(ATTENTION, _packed_attention)


def use_attention(model: nn.Module, name: str) -> None:
    """A layer may have a config of its own."""
    found = (getattr(part, "config", None) for part in model.modules())
    for config in {id(each): each for each in found if isinstance(each, PreTrainedConfig)}.values():
        config._attn_implementation = name


class PerConversation(nn.Module):
    """Runs a recurrent mixer on each conversation alone, since no mask can stop its state.

    The conversations' lengths arrive in place of the attention mask.
    """

    def __init__(self, mixer: nn.Module) -> None:
        super().__init__()
        self.mixer = mixer

    def forward(self, hidden_states: Tensor, attention_mask: Sequence[int], **_: Any) -> Tensor:
        return torch.cat(
            [
                self.mixer(hidden_states=part)
                for part in hidden_states.split(list(attention_mask), 1)
            ],
            1,
        )


class AnglesPerConversation(nn.Module):
    """For a rotary embedding that picks its angles by the largest position that it is given, as LongRoPE does."""

    def __init__(self, rotary: nn.Module) -> None:
        super().__init__()
        self.rotary = rotary

    def forward(
        self, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, ...]:
        angles = []
        for own in position_ids.split(
            conversation_lengths(position_ids.flatten(0, -2)[0].cpu().numpy()), -1
        ):
            # Dynamic scaling keeps the angles of the longest sequence so far, until it meets a short one.
            self.rotary(x, own[..., :1], *args, **kwargs)
            angles.append(self.rotary(x, own, *args, **kwargs))
        return tuple(torch.cat(parts, -2) for parts in zip(*angles, strict=True))
