"""Attention in which each query sees a few spans of consecutive keys.

That covers the target's causal attention over a packed row (one span), and the drafter's (two
spans: its context, then its own block).
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from ds_dflash.device import to_device
from ds_dflash.kernels.tiles import flex_tiles

TILE = 128
"""A block mask describes the attention matrix in square tiles of this side."""
Spans = NDArray[np.int64]
"""[spans, 2, queries]: where each span of visible keys starts, and where it stops (exclusive)."""
Mask = BlockMask | Tensor
"""``flex_attention``'s block mask, or booleans [queries, keys] that are true for visible keys."""


def make_mask(spans: Spans, keys: int, device: torch.device, sparse: bool) -> Mask:
    """Make a block mask for compiled ``flex_attention`` if ``sparse``, else a boolean mask."""
    bounds = to_device(spans.astype(np.int32), device)
    if not sparse:
        key = torch.arange(keys, device=device)
        return ((bounds[:, 0, :, None] <= key) & (key < bounds[:, 1, :, None])).any(0)

    num_spans = len(spans)

    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        seen = (bounds[0, 0, query] <= key) & (key < bounds[0, 1, query])
        for span in range(1, num_spans):
            seen = seen | ((bounds[span, 0, query] <= key) & (key < bounds[span, 1, query]))
        return seen

    partial, full = classify_tiles(spans, keys)
    fields: dict[str, Any] = {
        "seq_lengths": (spans.shape[-1], keys),
        "BLOCK_SIZE": (TILE, TILE),
        "mask_mod": visible,
    }
    # ``BlockMask`` takes each row of tiles as a count, and indices that begin with so many tiles.
    for name, tiles in (("kv", partial), ("full_kv", full), ("q", partial.T), ("full_q", full.T)):
        counts = tiles.sum(1).astype(np.int32)
        visible_first = np.argsort(~tiles, axis=1, kind="stable").astype(np.int32)
        fields[f"{name}_num_blocks"] = to_device(counts, device)[None, None]
        fields[f"{name}_indices"] = to_device(visible_first, device)[None, None]
    return BlockMask(**fields)


def classify_tiles(spans: Spans, keys: int) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Mark the tiles [query tiles, key tiles] that are partly visible, and those wholly visible."""
    padded = np.pad(spans, ((0, 0), (0, 0), (0, -spans.shape[-1] % TILE)), mode="edge")
    # Each is [spans, query tiles, TILE].
    start, stop = padded.reshape(len(spans), 2, -1, TILE).transpose(1, 0, 2, 3)
    tile_start = np.arange(0, keys, TILE)
    tile_stop = tile_start + TILE

    empty = start >= stop
    earliest_start = np.where(empty, keys, start).min(-1, keepdims=True)
    latest_stop = np.where(empty, 0, stop).max(-1, keepdims=True)
    touched = ((earliest_start < tile_stop) & (tile_start < latest_stop)).any(0)

    latest_start = start.max(-1, keepdims=True)
    earliest_stop = stop.min(-1, keepdims=True)
    full = ((latest_start <= tile_start) & (tile_stop <= earliest_stop)).any(0)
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
    """Return [1, queries, heads, head_dim]. Every query must see at least one key.

    With a boolean mask, this is the plain twin of all our attention kernels.
    """

    def capped(score: Tensor, *_: Tensor) -> Tensor:
        return score if softcap is None else softcap * torch.tanh(score / softcap)

    lse: Any  # the log-sum-exp of each query's scores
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
        key = key.repeat_interleave(query.shape[1] // key.shape[1], dim=1)
        value = value.repeat_interleave(query.shape[1] // value.shape[1], dim=1)
        scale = scale or query.shape[-1] ** -0.5
        scores = capped(query.float() @ key.float().mT * scale)
        scores = scores.masked_fill(~mask, -torch.inf)
        output = scores.softmax(-1).to(value.dtype) @ value
        lse = scores.logsumexp(-1)
    if sinks is not None:
        share_of_real_keys = torch.sigmoid(lse - sinks[:, None].float())
        output = (output * share_of_real_keys[..., None]).to(value.dtype)
    return output.transpose(1, 2)


def _kernel_options(query: Tensor) -> Any:
    # Unless BACKEND is set, ``flex_attention`` gives fewer than 128 queries to its decoding kernel.
    return {"BACKEND": "TRITON", **flex_tiles(query)}


def attend_causally(
    query: Tensor,  # [1, heads, tokens, head_dim]
    key: Tensor,  # [1, kv_heads, tokens, head_dim]
    value: Tensor,
    first_keys: Tensor,  # [tokens], int32: each token sees the keys from this one up to its own
    scale: float | None = None,
) -> Tensor:
    """Run causal attention over a packed row, and return [1, tokens, heads, head_dim].

    This kernel has no backward pass, and is for the cases in which ``tiles.is_tuned`` holds.
    """
    # The compiler folds these copies into the kernels that make the three tensors.
    query, key, value = (part[0].transpose(0, 1).contiguous() for part in (query, key, value))
    return _causal_op(query, key, value, first_keys, scale or query.shape[-1] ** -0.5)[None]


@torch.library.custom_op("ds_dflash::attend_causally", mutates_args=())
def _causal_op(
    query: Tensor, key: Tensor, value: Tensor, first_keys: Tensor, scale: float
) -> Tensor:
    from ds_dflash.kernels import causal_triton

    return causal_triton.attend(
        query.contiguous(), key.contiguous(), value.contiguous(), first_keys, scale
    )


_causal_op.register_fake(lambda query, *_: query.new_empty(query.shape))
