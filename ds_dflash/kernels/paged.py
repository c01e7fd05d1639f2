"""Paged attention for decoding, over sequences of any lengths that are packed end to end.

A layer's key cache and its value cache are each [kv_heads, pages * PAGE, head_dim]. An FP8
cache also has ``scales`` [2, kv_heads] in fp32, for its keys and for its values: multiplying what
is stored by its head's scale restores it.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ds_dflash.kernels.attention import attend
from ds_dflash.kernels.fp8 import E4M3

PAGE = 16
"""The number of tokens in a page of the KV cache."""
NO_WINDOW = 2**30
"""A sliding window that is longer than any sequence."""


@dataclass(frozen=True)
class BatchMetadata:
    """Says which tokens of a forward pass belong to which sequence, and where their pages are."""

    page_table: Tensor  # [sequences, pages]
    query_starts: Tensor  # [sequences + 1]: each one's first token in the pass
    seq_lens: Tensor  # [sequences]: each one's length, this pass included
    positions: Tensor  # [tokens]: in the token's own sequence
    cache_indices: Tensor  # [tokens]: where the token's key and value go in the cache
    max_query_len: int  # the most tokens that one sequence has in the pass

    @classmethod
    def uniform(cls, page_table: Tensor, cached_lens: Tensor, query_len: int) -> "BatchMetadata":
        """Describe a pass of ``query_len`` new tokens for each sequence, with no host sync."""
        device = page_table.device
        positions = cached_lens[:, None] + torch.arange(query_len, device=device)
        query_starts = torch.arange(0, (len(page_table) + 1) * query_len, query_len, device=device)
        return cls(
            page_table=page_table,
            query_starts=query_starts,
            seq_lens=cached_lens + query_len,
            positions=positions.flatten(),
            cache_indices=_cache_indices(page_table, positions).flatten(),
            max_query_len=query_len,
        )


@dataclass(frozen=True)
class AttentionOptions:
    """Says which keys a query sees, and how its scores are computed."""

    scale: float
    window: int = NO_WINDOW  # a query sees the keys that are fewer than this many positions away
    causal: bool = True
    softcap: float | None = None  # if set, a score s becomes softcap * tanh(s / softcap)
    sinks: Tensor | None = None  # [heads]: the score of one more key, whose value is zero


def write_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    cache_indices: Tensor,
    scales: Tensor | None = None,
) -> None:
    """Write ``key`` and ``value`` [tokens, kv_heads, head_dim] into the caches."""
    if key.is_cuda:
        from ds_dflash.kernels import paged_triton

        paged_triton.write_cache(key, value, key_cache, value_cache, cache_indices, scales)
        return
    key = key.transpose(0, 1)
    value = value.transpose(0, 1)
    if scales is not None:
        key = to_fp8(key, scales[0])
        value = to_fp8(value, scales[1])
    key_cache[:, cache_indices] = key
    value_cache[:, cache_indices] = value


def to_fp8(values: Tensor, scale: Tensor) -> Tensor:
    """Cast [kv_heads, tokens, head_dim] by each head's ``scale``. What is too large saturates."""
    limit = torch.finfo(E4M3).max
    return (values.float() / scale[:, None, None]).clamp(-limit, limit).to(E4M3)


def paged_attention(
    query: Tensor,  # [tokens, heads, head_dim]
    key_cache: Tensor,
    value_cache: Tensor,
    batch: BatchMetadata,
    options: AttentionOptions,
    scales: Tensor | None = None,
) -> Tensor:
    """Return [tokens, heads, head_dim]. The keys of this pass must already be in the cache."""
    if query.is_cuda:
        from ds_dflash.kernels import paged_triton

        return paged_triton.paged_attention(query, key_cache, value_cache, batch, options, scales)
    return plain_paged_attention(query, key_cache, value_cache, batch, options, scales)


def plain_paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    batch: BatchMetadata,
    options: AttentionOptions,
    scales: Tensor | None = None,
) -> Tensor:
    """Compute ``paged_attention`` in plain PyTorch, on keys and values gathered from their pages.

    The sequences are computed together if they have equally many queries, and else one by one.
    """
    sequences = len(batch.seq_lens)
    group_size = sequences if len(query) == sequences * batch.max_query_len else 1
    query_starts = batch.query_starts.tolist()
    outputs = []
    for first in range(0, sequences, group_size):
        group = slice(first, first + group_size)
        tokens = slice(query_starts[group.start], query_starts[group.stop])
        seq_lens = batch.seq_lens[group, None]
        key_positions = torch.arange(int(seq_lens.max()), device=query.device)
        # Past a sequence's end the cache may hold NaN, which a mask would not stop.
        indices = _cache_indices(batch.page_table[group], key_positions.minimum(seq_lens - 1))

        distance = batch.positions[tokens].view(group_size, -1, 1) - key_positions
        visible = distance >= 0 if options.causal else key_positions < seq_lens[:, None]
        mask = (distance.abs() < options.window) & visible  # [group, queries, keys]
        keys = _gather(key_cache, indices)
        values = _gather(value_cache, indices)
        if scales is not None:
            keys = (keys.float() * scales[0, :, None, None]).to(query.dtype)
            values = (values.float() * scales[1, :, None, None]).to(query.dtype)
        output = attend(
            query[tokens].unflatten(0, (group_size, -1)).transpose(1, 2),
            keys,
            values,
            mask[:, None],
            options.scale,
            options.softcap,
            options.sinks,
        )
        outputs.append(output.flatten(0, 1))
    return torch.cat(outputs).contiguous()


def _gather(cache: Tensor, indices: Tensor) -> Tensor:
    """Read ``indices`` [sequences, keys] into [sequences, kv_heads, keys, head_dim]."""
    return cache.index_select(1, indices.flatten()).unflatten(1, indices.shape).transpose(0, 1)


def _cache_indices(page_table: Tensor, positions: Tensor) -> Tensor:
    return torch.add(positions % PAGE, page_table.gather(1, positions // PAGE), alpha=PAGE)
