"""Keeping the conversations of a packed row apart inside a transformers model.

A *conversation* here is one sequence of the row, which the glossary calls a segment. A row's
``positions`` [tokens] start again from 0 with each one.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig

from ds_dflash.device import to_device
from ds_dflash.kernels.attention import Mask, attend, attend_causally, is_tuned, make_mask

PACKED_ATTENTION = "packed_rows"
"""The name under which transformers knows our attention.

transformers builds no mask of its own, as no mask function has this name. A name with "flash" in
it would count as FlashAttention, for which some models change their code.
"""


class RowMask(NamedTuple):
    """What a row's tokens may attend to, in the form that each attention kernel takes."""

    general: Mask
    """For the kernel that takes any mask."""
    first: Tensor | None
    """Each token's first visible key [tokens], for the causal kernel. None to run plain torch."""


def row_mask(
    positions: NDArray[np.int64], window: int | None, device: torch.device, sparse: bool
) -> RowMask:
    """Make what an attention layer gets in place of transformers' attention mask.

    ``window`` is the layer's sliding window, if any. ``sparse`` says whether the block-sparse GPU
    kernels will be used, and not plain torch with a dense mask.
    """
    first = None
    if sparse:
        first = to_device(_first_visible(positions, window).astype(np.int32), device)
    return RowMask(causal_mask(positions, window, device, sparse), first)


def causal_mask(
    positions: NDArray[np.int64], window: int | None, device: torch.device, sparse: bool
) -> Mask:
    """Let each token see its own conversation up to itself, within a sliding ``window``."""
    starts = _first_visible(positions, window)
    stops = np.arange(len(positions)) + 1
    return make_mask(np.array([[starts, stops]]), len(positions), device, sparse)


def _first_visible(positions: NDArray[np.int64], window: int | None) -> NDArray[np.int64]:
    earlier_tokens = positions if window is None else np.minimum(positions, window - 1)
    return np.arange(len(positions)) - earlier_tokens


def conversation_lengths(positions: NDArray[np.int64]) -> list[int]:
    """The length of each conversation, in the row's order."""
    starts = np.flatnonzero(positions == 0)
    return np.diff(starts, append=len(positions)).tolist()


def _packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: RowMask,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    scale = kwargs.get("scaling")
    softcap = kwargs.get("softcap")
    sinks = kwargs.get("s_aux")  # transformers' name for the logits of attention sinks.
    is_standard = softcap is None and sinks is None and value.shape[-1] == query.shape[-1]
    # is_tuned: the causal kernel's tile sizes were measured for such heads on such a GPU.
    if attention_mask.first is not None and is_standard and is_tuned(query):
        return attend_causally(query, key, value, attention_mask.first, scale), None
    return attend(query, key, value, attention_mask.general, scale, softcap, sinks), None


AttentionInterface.register(PACKED_ATTENTION, _packed_attention)


def use_attention(model: nn.Module, name: str) -> None:
    """Set the attention implementation in every config of the model. A layer may have its own."""
    configs = {}
    for module in model.modules():
        config = getattr(module, "config", None)
        if isinstance(config, PreTrainedConfig):
            configs[id(config)] = config
    for config in configs.values():
        config._attn_implementation = name


class MixerPerConversation(nn.Module):
    """Runs a recurrent layer's mixer on each conversation alone, since no mask resets its state.

    The *mixer* is the module in attention's place. The conversations' lengths arrive in place of
    the attention mask.
    """

    def __init__(self, mixer: nn.Module) -> None:
        super().__init__()
        self.mixer = mixer

    def forward(self, hidden_states: Tensor, attention_mask: Sequence[int], **_: Any) -> Tensor:
        conversations = hidden_states.split(list(attention_mask), 1)
        return torch.cat([self.mixer(hidden_states=each) for each in conversations], 1)


class RotaryPerConversation(nn.Module):
    """Runs a rotary embedding on each conversation alone.

    Some, such as LongRoPE, pick their frequencies by the largest position that they are given.
    """

    def __init__(self, rotary: nn.Module) -> None:
        super().__init__()
        self.rotary = rotary

    def forward(
        self, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, ...]:
        # A multimodal model has several axes of positions, which are equal for text.
        positions = position_ids.flatten(0, -2)[0].cpu().numpy()
        angles = []
        for ids in position_ids.split(conversation_lengths(positions), -1):
            # Dynamic scaling keeps the frequencies of the longest sequence so far, until it meets a
            # short one. This call on one token resets them.
            self.rotary(x, ids[..., :1], *args, **kwargs)
            angles.append(self.rotary(x, ids, *args, **kwargs))
        return tuple(torch.cat(parts, -2) for parts in zip(*angles, strict=True))
