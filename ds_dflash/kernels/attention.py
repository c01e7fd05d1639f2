"""Attention in which each query sees a few runs of consecutive keys.

That covers the target's packed causal attention (one run) and the drafter's (its context, then its own block).
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from ds_dflash.kernels.transfer import to_device

TILE = 128
Spans = NDArray[np.int64]
"""[runs, 2, queries]: where each run of visible keys starts, and where it stops (exclusive)."""
Mask = BlockMask | Tensor

# Measured on these masks, whose runs of keys are shorter than those that inductor's own choice suits.
_HOPPER_OPTIONS = {
    "fwd_BLOCK_M": 64,
    "fwd_BLOCK_N": 64,
    "fwd_num_stages": 3,
    "fwd_num_warps": 4,
    "bwd_BLOCK_M1": 32,
    "bwd_BLOCK_N1": 64,
    "bwd_BLOCK_M2": 64,
    "bwd_BLOCK_N2": 32,
    "bwd_num_stages": 3,
    "bwd_num_warps": 4,
}
# Heads of 512, as in Gemma 4's full layers, leave little room in shared memory.
_WIDE_OPTIONS = {"fwd_BLOCK_M": 32, "fwd_BLOCK_N": 32, "fwd_num_stages": 1, "fwd_num_warps": 4}


@torch.compiler.assume_constant_result
def on_hopper() -> bool:
    return torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)


def is_tuned(query: Tensor) -> bool:
    """Whether these heads and this GPU are the kind on which tile sizes were measured."""
    return query.shape[-1] == 128 and query.dtype == torch.bfloat16 and on_hopper()


def _kernel_options(query: Tensor) -> Any:
    # Without the backend, fewer than 128 queries would go to a decoding kernel.
    tiles = _HOPPER_OPTIONS if is_tuned(query) else _WIDE_OPTIONS if query.shape[-1] > 256 else {}
    return {"BACKEND": "TRITON", **tiles}


def make_mask(spans: Spans, keys: int, device: torch.device, sparse: bool) -> Mask:
    """A block mask for compiled ``flex_attention`` if ``sparse``, else its plain twin: booleans [queries, keys]."""
    bounds = to_device(spans.astype(np.int32), device)
    if not sparse:
        key = torch.arange(keys, device=device)
        return ((bounds[:, 0, :, None] <= key) & (key < bounds[:, 1, :, None])).any(0)

    runs = len(spans)

    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        seen = (bounds[0, 0, query] <= key) & (key < bounds[0, 1, query])
        for run in range(1, runs):
            seen = seen | ((bounds[run, 0, query] <= key) & (key < bounds[run, 1, query]))
        return seen

    partial, full = classify_tiles(spans, keys)
    lists: dict[str, Any] = {}
    for name, tiles in (("kv", partial), ("full_kv", full), ("q", partial.T), ("full_q", full.T)):
        first = np.argsort(~tiles, axis=1, kind="stable")
        lists[f"{name}_num_blocks"] = to_device(tiles.sum(1).astype(np.int32), device)[None, None]
        lists[f"{name}_indices"] = to_device(first.astype(np.int32), device)[None, None]
    extent: Any = {
        "seq_lengths": (spans.shape[-1], keys),
        "BLOCK_SIZE": (TILE, TILE),
        "mask_mod": visible,
    }
    return BlockMask(**extent, **lists)


def classify_tiles(spans: Spans, keys: int) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Which [query tile, key tile] pairs need the mask applied, and which are wholly visible."""
    padded = np.pad(spans, ((0, 0), (0, 0), (0, -spans.shape[-1] % TILE)), mode="edge")
    start, stop = padded.reshape(len(spans), 2, -1, TILE).transpose(1, 0, 2, 3)
    edge = np.arange(0, keys, TILE)
    empty = start >= stop
    lowest = np.where(empty, keys, start).min(-1, keepdims=True)
    highest = np.where(empty, 0, stop).max(-1, keepdims=True)
    touched = ((lowest < edge + TILE) & (edge < highest)).any(0)
    full = (
        (start.max(-1, keepdims=True) <= edge) & (edge + TILE <= stop.min(-1, keepdims=True))
    ).any(0)
    return touched & ~full, full


def attend(
    query: Tensor,  # [1, heads, queries, head_dim]
    key: Tensor,  # [1, kv_heads, keys, head_dim]
    value: Tensor,
    mask: Mask,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,  # [heads]: the score of one more key, whose value is zero
) -> Tensor:
    """Returns [1, queries, heads, head_dim]. Every query must see at least one key."""

    def capped(score: Tensor, *_: Tensor) -> Tensor:
        return score if softcap is None else softcap * torch.tanh(score / softcap)

    lse: Any
    if isinstance(mask, BlockMask):
        output, extra = flex_attention(
            query,
            key,
            value,
            score_mod=None if softcap is None else capped,
            block_mask=mask,
            scale=scale,
            enable_gqa=True,
            kernel_options=_kernel_options(query),
            return_aux=AuxRequest(lse=sinks is not None),
        )
        lse = extra.lse
    elif softcap is None and sinks is None:
        output = F.scaled_dot_product_attention(
            query, key, value, attn_mask=mask, scale=scale, enable_gqa=True
        )
    else:
        key, value = (
            part.repeat_interleave(query.shape[1] // part.shape[1], dim=1) for part in (key, value)
        )
        scores = capped(query.float() @ key.float().mT * (scale or query.shape[-1] ** -0.5))
        scores = scores.masked_fill(~mask, -torch.inf)
        output, lse = scores.softmax(-1).to(value.dtype) @ value, scores.logsumexp(-1)
    if sinks is not None:
        output = (output * torch.sigmoid(lse - sinks[:, None].float())[..., None]).to(value.dtype)
    return output.transpose(1, 2)
