"""The mixer of Qwen3.5's and Qwen3.6's recurrent layers on a whole packed row, so that its layer compiles as one."""

from functools import lru_cache
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ds_dflash.device import to_device
from ds_dflash.target.cpu_mixers import allow_cpu_in
from ds_dflash.target.packing import conversation_lengths

_TUNING_TOKENS = 4096


class RowPositions(NamedTuple):
    """What the layer gets in place of an attention mask. Its shapes are the same for every row."""

    on_device: Tensor
    on_host: Tensor


def is_delta_mixer(mixer: Any) -> bool:
    return (
        type(mixer).__name__ in ("Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet")
        and mixer.activation == "silu"
    )


def gates(mixer: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    """For each token and value head: the log of what is kept of the state, and how strongly the token is written."""
    decay = -mixer.A_log.float().exp() * F.softplus(mixer.in_proj_a(x).float() + mixer.dt_bias)
    return decay, mixer.in_proj_b(x).sigmoid()


class PackedDelta(nn.Module):
    """Takes the ``mixer``'s place."""

    def __init__(self, mixer: Any) -> None:
        super().__init__()
        self.mixer = mixer

    def forward(self, hidden_states: Tensor, attention_mask: RowPositions, **_: Any) -> Tensor:
        mixer, x = self.mixer, hidden_states[0]
        sizes, heads = [mixer.key_dim, mixer.key_dim, mixer.value_dim], mixer.num_v_heads
        query, key, value = (
            _convolve(part, kernel, attention_mask.on_device)
            for part, kernel in zip(
                mixer.in_proj_qkv(x).split(sizes, 1), mixer.conv1d.weight.split(sizes), strict=True
            )
        )
        query, key = (
            part.unflatten(1, (mixer.num_k_heads, -1)).repeat_interleave(
                heads // mixer.num_k_heads, 1
            )
            for part in (query, key)
        )
        output = delta_rule(
            query, key, value.unflatten(1, (heads, -1)), *gates(mixer, x), attention_mask.on_host
        )
        return mixer.out_proj(
            mixer.norm(output, mixer.in_proj_z(x).unflatten(1, (heads, -1))).flatten(1)
        )[None]


def tune_kernels(mixer: Any) -> None:
    """flash-linear-attention keeps the tile sizes that suit its first input, which must not be the check's."""
    weight = mixer.conv1d.weight
    if _uses_fla(weight):
        positions = torch.arange(_TUNING_TOKENS)
        stream = weight.new_ones(1, _TUNING_TOKENS, mixer.hidden_size)
        PackedDelta(mixer)(stream, RowPositions(positions.to(weight.device), positions))


@torch.library.custom_op("ds_dflash::delta_rule", mutates_args=())
def delta_rule(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, positions: Tensor
) -> Tensor:
    """[tokens, heads, size] to the same. Each conversation starts from nothing. ``positions`` are on the host."""
    lengths, given = (
        conversation_lengths(positions.numpy()),
        [part[None] for part in (query, key, value, decay, beta)],
    )
    if _uses_fla(query):
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule

        return chunk_gated_delta_rule(
            *given, use_qk_l2norm_in_kernel=True, **_bounds(query.device, *lengths)
        )[0][0]
    from transformers.models.qwen3_5 import modeling_qwen3_5

    allow_cpu_in(modeling_qwen3_5)
    plain_rule = modeling_qwen3_5.torch_chunk_gated_delta_rule
    conversations = zip(*(part.split(lengths, 1) for part in given), strict=True)
    return torch.cat(
        [plain_rule(*own, use_qk_l2norm_in_kernel=True)[0][0] for own in conversations]
    )


delta_rule.register_fake(lambda query, key, value, *_: value.new_empty(value.shape))


@lru_cache(maxsize=1)
def _bounds(device: torch.device, *lengths: int) -> dict[str, Tensor]:
    """flash-linear-attention waits for the GPU whenever these are new tensors, so a row's layers share them."""
    starts = np.cumsum([0, *lengths])
    return {"cu_seqlens": to_device(starts, device), "cu_seqlens_cpu": torch.from_numpy(starts)}


def _uses_fla(tensor: Tensor) -> bool:
    return tensor.is_cuda and find_spec("fla") is not None


def _convolve(x: Tensor, kernel: Tensor, positions: Tensor) -> Tensor:
    """``x`` is [tokens, channels] and ``kernel`` [channels, 1, width]. No token sees another conversation's."""
    total = x.float() * kernel[:, 0, -1]
    for lag in range(1, kernel.shape[2]):
        earlier = torch.where(positions[:, None] >= lag, F.pad(x, (0, 0, lag, 0))[: len(x)], 0)
        total = total + earlier.float() * kernel[:, 0, -1 - lag]
    return F.silu(total).to(x.dtype)
