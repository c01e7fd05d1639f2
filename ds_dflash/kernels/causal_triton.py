"""The GPU kernel behind ``ds_dflash.kernels.causal``: a softmax that is kept running while keys stream past."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

# The fastest of ten settings on an H100, for long conversations and for uneven ones.
_TILE, _WARPS, _STAGES = 64, 4, 3


@triton.jit
def _causal(
    queries: tl.tensor_descriptor,
    keys: tl.tensor_descriptor,
    values: tl.tensor_descriptor,
    output: tl.tensor_descriptor,
    firsts: tl.tensor,
    scale: tl.tensor,
    TOKENS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    head = tl.program_id(0)
    # Late queries have the most keys, so they start first.
    row = (tl.num_programs(1) - 1 - tl.program_id(1)) * TILE
    rows = tl.minimum(row + tl.arange(0, TILE), TOKENS - 1)
    first = tl.load(firsts + rows)
    query, column = queries.load([row, head * WIDTH]), head // GROUP * WIDTH
    top = tl.full([TILE], -1e30, tl.float32)
    total = tl.zeros([TILE], tl.float32)
    mixed = tl.zeros([TILE, WIDTH], tl.float32)
    # Three runs of key tiles: seen by some of the queries, seen by all, and the diagonal.
    edges = (
        tl.min(first, 0) // TILE * TILE,
        tl.minimum(tl.cdiv(tl.max(first, 0), TILE) * TILE, row),
        row,
        row + TILE,
    )
    for run in tl.static_range(3):
        for start in tl.range(edges[run], edges[run + 1], TILE):
            scores = tl.dot(query, keys.load([start, column]).T)
            if run != 1:
                key = start + tl.arange(0, TILE)[None, :]
                scores = tl.where(
                    (first[:, None] <= key) & (key <= rows[:, None]), scores, float("-inf")
                )
            higher = tl.maximum(top, tl.max(scores, 1) * scale)
            weights, fade = tl.exp2(scores * scale - higher[:, None]), tl.exp2(top - higher)
            total = total * fade + tl.sum(weights, 1)
            mixed = tl.dot(
                weights.to(query.dtype), values.load([start, column]), mixed * fade[:, None]
            )
            top = higher
    output.store([row, head * WIDTH], (mixed / total[:, None]).to(query.dtype))


def attend(query: Tensor, key: Tensor, value: Tensor, first: Tensor, scale: float) -> Tensor:
    """All tensors are contiguous."""
    tokens, heads, width = query.shape
    output = torch.empty_like(query)
    tiles = [
        TensorDescriptor.from_tensor(part.flatten(1), [_TILE, width])
        for part in (query, key, value, output)
    ]
    sizes = tokens, heads // key.shape[1], width, _TILE
    _causal[heads, triton.cdiv(tokens, _TILE)](
        *tiles, first, scale * math.log2(math.e), *sizes, num_warps=_WARPS, num_stages=_STAGES
    )
    return output
