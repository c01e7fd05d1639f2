"""Keeping the conversations of a packed row apart inside a transformers model.

A *conversation* here is one sequence of the row, which the glossary calls a segment. A row's
``positions`` [tokens] start again from 0 with each one. In a pass of chunks (see past.py), the same
modules also give each chunk its past.
"""

import copy
import inspect
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import AttentionInterface, DynamicCache, PreTrainedConfig

from ds_dflash.device import to_device
from ds_dflash.kernels.attention import Mask, attend, attend_causally, make_mask
from ds_dflash.kernels.tiles import is_tuned
from ds_dflash.target.past import CHUNKED_PASS, ChunkMask, PlacedChunk, attend_with_past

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
    """Each token's first visible key [tokens], for the causal kernel. None not to use that."""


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


def two_way_mask(
    positions: NDArray[np.int64],
    window: int | None,
    runs: Iterable[tuple[int, int]],
    device: torch.device,
    sparse: bool,
) -> RowMask:
    """Like ``row_mask``, but the tokens of each run, a start and a stop, also see all of that."""
    stops = np.arange(len(positions)) + 1
    for start, stop in runs:
        stops[start:stop] = stop
    spans = np.array([[_first_visible(positions, window), stops]])
    return RowMask(make_mask(spans, len(positions), device, sparse), None)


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
    attention_mask: RowMask | ChunkMask,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    scale = kwargs.get("scaling")
    softcap = kwargs.get("softcap")
    sinks = kwargs.get("s_aux")  # transformers' name for the logits of attention sinks.
    if isinstance(attention_mask, ChunkMask):
        scale = scale or query.shape[-1] ** -0.5
        query = query[0].transpose(0, 1).contiguous()
        return attend_with_past(query, key[0], value[0], scale, softcap, sinks)[None], None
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


def cache_keyword(mixer: nn.Module) -> str | None:
    """The name of the argument by which a mixer takes transformers' cache, if it takes one."""
    # transformers renamed it within the versions that we support.
    parameters = inspect.signature(mixer.forward).parameters
    return next((name for name in ("cache", "cache_params") if name in parameters), None)


class MixerCache(DynamicCache):
    """A transformers cache that only one mixer fills."""

    def __init__(self, config: Any, own_layer: int | None) -> None:
        super().__init__(config=config)
        self._own_layer = own_layer

    def has_previous_state(
        self, layer_idx: int | None = None, state_idx: int | None = None
    ) -> bool:
        # Before transformers 5.21, OLMo Hybrid's mixer names no layer, which would mean the last.
        if layer_idx is None:
            layer_idx = self._own_layer
        return super().has_previous_state(layer_idx, state_idx)


class MixerPerConversation(nn.Module):
    """Runs a recurrent layer's mixer on each conversation alone, since no mask resets its state.

    The *mixer* is the module in attention's place. The conversations' lengths arrive in place of
    the attention mask.
    """

    def __init__(self, mixer: nn.Module, text_config: Any) -> None:
        super().__init__()
        self.mixer = mixer
        self._text_config = text_config

    def forward(
        self, hidden_states: Tensor, attention_mask: list[int] | ChunkMask, **_: Any
    ) -> Tensor:
        if isinstance(attention_mask, ChunkMask):
            return self._run_chunks(hidden_states)
        conversations = hidden_states.split(attention_mask, 1)
        return torch.cat([self.mixer(hidden_states=each) for each in conversations], 1)

    def _run_chunks(self, hidden_states: Tensor) -> Tensor:
        keyword = cache_keyword(self.mixer)
        assert keyword, "its recurrent layers take no cache"
        outputs = []

        def step(chunk: PlacedChunk, cache: MixerCache | None) -> MixerCache | None:
            if chunk.start in chunk.branch_points:
                # The mixer changes its cache in place.
                cache = copy.deepcopy(cache)
            elif chunk.start == 0 and chunk.is_continued:
                cache = MixerCache(self._text_config, getattr(self.mixer, "layer_idx", None))
            x = hidden_states[:, chunk.tokens]
            outputs.append(self.mixer(hidden_states=x, **{keyword: cache}))
            return cache

        CHUNKED_PASS.get().scan("mixer", step)
        return torch.cat(outputs, 1)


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
        def angles_of(ids: Tensor) -> tuple[Tensor, ...]:
            # Dynamic scaling keeps the frequencies of the longest sequence so far, until it meets a
            # short one. This call on one token resets them.
            self.rotary(x, torch.zeros_like(ids[..., :1]), *args, **kwargs)
            return self.rotary(x, ids, *args, **kwargs)

        chunked_pass = CHUNKED_PASS.get(None)
        if chunked_pass is None:
            # A multimodal model has several axes of positions, which are equal for text.
            positions = position_ids.flatten(0, -2)[0].cpu().numpy()
            angles = list(map(angles_of, position_ids.split(conversation_lengths(positions), -1)))
        else:
            angles = []
            for chunk in chunked_pass.chunks:
                # One more position, the conversation's last, selects the frequencies.
                ids = F.pad(
                    position_ids[..., chunk.tokens], (0, 1), value=chunk.conversation_tokens - 1
                )
                angles.append(tuple(part[..., :-1, :] for part in angles_of(ids)))
        return tuple(torch.cat(parts, -2) for parts in zip(*angles, strict=True))
