"""The GPU kernel behind ``attention.attend_causally``: flash attention over a packed row."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

# These were the fastest of ten settings on an H100, for long conversations and for uneven ones.
_TILE = 64
_WARPS = 4
_STAGES = 3


@triton.jit
def _causal(
    queries: tl.tensor_descriptor,
    keys: tl.tensor_descriptor,
    values: tl.tensor_descriptor,
    output: tl.tensor_descriptor,
    first_keys: tl.tensor,  # [tokens]: each query sees the keys from this one up to its own
    scale: tl.tensor,  # includes log2(e), since the softmax is in base 2
    TOKENS: tl.constexpr,
    GROUP: tl.constexpr,  # query heads for each key head
    HEAD_DIM: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Attend for one head and one tile of queries, with an online softmax."""
    head = tl.program_id(0)
    # Late queries have the most keys, so they start first.
    query_start = (tl.num_programs(1) - 1 - tl.program_id(1)) * TILE
    query_index = tl.minimum(query_start + tl.arange(0, TILE), TOKENS - 1)
    first_key = tl.load(first_keys + query_index)
    query = queries.load([query_start, head * HEAD_DIM])
    kv_column = head // GROUP * HEAD_DIM
    running_max = tl.full([TILE], -1e30, tl.float32)
    running_sum = tl.zeros([TILE], tl.float32)
    acc = tl.zeros([TILE, HEAD_DIM], tl.float32)
    # The key tiles fall into three ranges: seen by some of the queries, seen by all of them, and
    # the diagonal. The second needs no mask.
    edges = (
        tl.min(first_key, 0) // TILE * TILE,
        tl.minimum(tl.cdiv(tl.max(first_key, 0), TILE) * TILE, query_start),
        query_start,
        query_start + TILE,
    )
    for part in tl.static_range(3):
        for key_start in tl.range(edges[part], edges[part + 1], TILE):
            scores = tl.dot(query, keys.load([key_start, kv_column]).T)
            if part != 1:
                key_index = key_start + tl.arange(0, TILE)[None, :]
                visible = (first_key[:, None] <= key_index) & (key_index <= query_index[:, None])
                scores = tl.where(visible, scores, float("-inf"))
            new_max = tl.maximum(running_max, tl.max(scores, 1) * scale)
            weights = tl.exp2(scores * scale - new_max[:, None])
            rescale = tl.exp2(running_max - new_max)
            running_sum = running_sum * rescale + tl.sum(weights, 1)
            acc = tl.dot(
                weights.to(query.dtype), values.load([key_start, kv_column]), acc * rescale[:, None]
            )
            running_max = new_max
    output.store([query_start, head * HEAD_DIM], (acc / running_sum[:, None]).to(query.dtype))


def attend(query: Tensor, key: Tensor, value: Tensor, first_keys: Tensor, scale: float) -> Tensor:
    """Launch the kernel on contiguous tensors [tokens, heads, head_dim]."""
    tokens, heads, head_dim = query.shape
    output = torch.empty_like(query)
    descriptors = [
        TensorDescriptor.from_tensor(part.flatten(1), [_TILE, head_dim])
        for part in (query, key, value, output)
    ]
    _causal[heads, triton.cdiv(tokens, _TILE)](
        *descriptors,
        first_keys,
        scale * math.log2(math.e),
        TOKENS=tokens,
        GROUP=heads // key.shape[1],
        HEAD_DIM=head_dim,
        TILE=_TILE,
        num_warps=_WARPS,
        num_stages=_STAGES,
    )
    return output
