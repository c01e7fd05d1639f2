"""Causal attention of one sequence's newest tokens, over keys that lie in order of position.

On a GPU, the memory that it takes does not grow with the number of keys.
"""

import functools

import torch
from torch import Tensor

from ds_dflash.kernels.attention import attend
from ds_dflash.kernels.paged import PAGE, AttentionOptions, BatchMetadata, paged_attention

_PLAIN_QUERIES = 256
"""The plain twin takes this many queries at a time, to bound the size of their mask."""


def prefill_attention(
    query: Tensor,  # [queries, heads, head_dim]
    keys: Tensor,  # [kv_heads, count or more, head_dim]
    values: Tensor,
    count: int,
    options: AttentionOptions,
) -> Tensor:
    """Return [queries, heads, value_dim]. The queries are the last of the first ``count`` keys."""
    if not query.is_cuda:
        return plain_prefill_attention(query, keys, values, count, options)
    return paged_prefill_attention(query, keys, values, count, options)


def plain_prefill_attention(
    query: Tensor, keys: Tensor, values: Tensor, count: int, options: AttentionOptions
) -> Tensor:
    """Compute ``prefill_attention`` in plain PyTorch."""
    outputs = []
    start = count - len(query)
    for queries in query.split(_PLAIN_QUERIES):
        stop = start + len(queries)
        first_key = max(start - options.window + 1, 0)
        query_positions = torch.arange(start, stop, device=query.device)[:, None]
        key_positions = torch.arange(first_key, stop, device=query.device)
        is_in_window = key_positions > query_positions - options.window
        output = attend(
            queries.transpose(0, 1)[None],
            keys[None, :, first_key:stop],
            values[None, :, first_key:stop],
            is_in_window & (key_positions <= query_positions),
            options.scale,
            options.softcap,
            options.sinks,
        )
        outputs.append(output[0])
        start = stop
    return torch.cat(outputs)


def paged_prefill_attention(
    query: Tensor, keys: Tensor, values: Tensor, count: int, options: AttentionOptions
) -> Tensor:
    """Compute ``prefill_attention`` with the decoding engine's kernel, which has every option."""
    batch = _one_sequence(len(query), count, query.device)
    return paged_attention(query, keys.contiguous(), values.contiguous(), batch, options)


# The cache lets all layers share the metadata of a pass.
@functools.lru_cache(maxsize=128)
def _one_sequence(queries: int, count: int, device: torch.device) -> BatchMetadata:
    page_table = torch.arange(-(-count // PAGE), device=device)[None]
    cached_lens = torch.full((1,), count - queries, device=device)
    return BatchMetadata.uniform(page_table, cached_lens, queries)
