"""Causal attention of one sequence's newest tokens, over keys that lie in order of position.

On a GPU, the memory that it takes does not grow with the number of keys.
"""

import functools
import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_cudnn_attention, can_use_flash_attention
from torch.nn.attention.varlen import AuxRequest, varlen_attn

from ds_dflash.kernels.attention import attend
from ds_dflash.kernels.paged import (
    NO_WINDOW,
    PAGE,
    AttentionOptions,
    BatchMetadata,
    paged_attention,
)
from ds_dflash.torch_private import cudnn_attention

_PLAIN_QUERIES = 256
"""The plain twin takes this many queries at a time, to bound the size of their mask."""
_CUDNN_BLOCK = 512
"""cuDNN builds a kernel for each shape. So it gets multiples of this many queries, and this many
keys times a power of 2."""
_ALLOW_GQA: dict[str, Any] = {}
"""torch 2.11 takes fewer key heads than query heads as they come. Later versions must be told."""
if "enable_gqa" in inspect.signature(varlen_attn).parameters:
    _ALLOW_GQA["enable_gqa"] = True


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
    if not suits_flash(query, keys, values, options):
        return paged_prefill_attention(query, keys, values, count, options)
    if len(query) >= _CUDNN_BLOCK and can_use_cudnn_attention(_sdpa_params(query, keys, values)):
        return cudnn_prefill_attention(query, keys, values, count, options)
    return flash_prefill_attention(query, keys, values, count, options)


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


def suits_flash(query: Tensor, keys: Tensor, values: Tensor, options: AttentionOptions) -> bool:
    """Whether torch's FlashAttention has these options, and takes these heads on this GPU."""
    if options.window != NO_WINDOW or options.softcap is not None or options.sinks is not None:
        return False
    return query.shape[2] % 8 == 0 and can_use_flash_attention(_sdpa_params(query, keys, values))


def _sdpa_params(query: Tensor, keys: Tensor, values: Tensor) -> SDPAParams:
    # No mask, no dropout, not causal, and grouped queries.
    return SDPAParams(query[None].transpose(1, 2), keys[None], values[None], None, 0, False, True)


def cudnn_prefill_attention(
    query: Tensor, keys: Tensor, values: Tensor, count: int, options: AttentionOptions
) -> Tensor:
    """Compute ``prefill_attention`` over parts of the keys, and merge by their log-sum-exps.

    torch gives cuDNN no causal mask that ends at the last key. So cuDNN takes the keys that all
    queries see, and FlashAttention the rest, unless that is a square of whole blocks.
    """
    from ds_dflash.kernels import merge_triton

    queries = len(query)
    padding = -queries % _CUDNN_BLOCK
    padded = F.pad(query, (0, 0, 0, 0, 0, padding)) if padding else query
    heads_first = padded[None].transpose(1, 2)

    def attend_part(part: slice, causal: bool) -> tuple[Tensor, Tensor]:
        inputs = (heads_first, keys[None, :, part], values[None, :, part])
        output, lse = cudnn_attention(*inputs, options.scale, causal)
        output = output[0, :, :queries].transpose(0, 1)
        return output.contiguous(), lse.flatten(2)[0, :, :queries].contiguous()

    earlier = (count - queries) // _CUDNN_BLOCK * _CUDNN_BLOCK
    if count - earlier == queries and not padding:
        output, lse = attend_part(slice(earlier, count), causal=True)
    else:
        output, lse = _flash(query, keys[:, earlier:count], values[:, earlier:count], options.scale)
    while earlier:
        size = earlier & -earlier  # its lowest bit
        part_output, part_lse = attend_part(slice(earlier - size, earlier), causal=False)
        merge_triton.merge(output, lse, part_output, part_lse)
        lse = torch.logaddexp(lse, part_lse)
        earlier -= size
    return output


def flash_prefill_attention(
    query: Tensor, keys: Tensor, values: Tensor, count: int, options: AttentionOptions
) -> Tensor:
    """Compute ``prefill_attention`` with FlashAttention, where ``suits_flash`` holds."""
    return _flash(query, keys[:, :count], values[:, :count], options.scale)[0]


def _flash(query: Tensor, keys: Tensor, values: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Return the output, and the log-sum-exp [heads, queries] of the scores."""
    count = keys.shape[1]
    # SDPA's ``causal_lower_right`` leads to the same kernel, but allocates queries x keys floats.
    output, lse = varlen_attn(
        query,
        keys.transpose(0, 1),
        values.transpose(0, 1),
        _bounds(len(query), query.device),
        _bounds(count, query.device),
        len(query),
        count,
        return_aux=AuxRequest(lse=True),
        scale=scale,
        window_size=(-1, 0),  # causal, with the last query at the last key
        **_ALLOW_GQA,
    )
    return output, lse


def paged_prefill_attention(
    query: Tensor, keys: Tensor, values: Tensor, count: int, options: AttentionOptions
) -> Tensor:
    """Compute ``prefill_attention`` with the decoding engine's kernel, which has every option."""
    batch = _one_sequence(len(query), count, query.device)
    return paged_attention(query, keys.contiguous(), values.contiguous(), batch, options)


# These caches let all layers share the metadata of a pass.
@functools.lru_cache(maxsize=256)
def _bounds(length: int, device: torch.device) -> Tensor:
    """[0, length], made on the device, since a copy from the host would wait for it."""
    return torch.arange(0, length + 1, length, dtype=torch.int32, device=device)


@functools.lru_cache(maxsize=128)
def _one_sequence(queries: int, count: int, device: torch.device) -> BatchMetadata:
    page_table = torch.arange(-(-count // PAGE), device=device)[None]
    cached_lens = torch.full((1,), count - queries, device=device)
    return BatchMetadata.uniform(page_table, cached_lens, queries)
