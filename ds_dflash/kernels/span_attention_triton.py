"""The GPU kernels behind ``ds_dflash.kernels.span_attention``: flash attention over two spans.

Each query sees two spans of consecutive keys: one in the drafter's context, and one in its own
block. ``spans`` is [2 spans, start and stop, PADDED].

Each kernel goes first over the tiles that need no mask, then over the few that do. No two programs
write to one place, so the gradients are deterministic. Scores and their log-sum-exp (``lse``) are
in base 2. All tensors are contiguous.

``PADDED`` is the number of queries after padding, ``GROUP`` the query heads for each key head, and
``QUERIES`` and ``KEYS`` are the sides of a tile.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ds_dflash.kernels.span_attention import Tiling


@triton.jit
def _find_key_tiles(
    spans: tl.tensor, rows: tl.tensor, PADDED: tl.constexpr, KEYS: tl.constexpr
) -> tl.tuple:
    """Sort the key tiles that the queries in ``rows`` see into four ranges.

    Range 0 is the part of the context that all the queries see. Ranges 1 and 2 are the context
    before and after it, and range 3 is the blocks. Returns the bounds of each query's two spans,
    each range's first key, and each range's number of tiles.
    """
    context_low = tl.load(spans + rows)
    context_high = tl.load(spans + PADDED + rows)
    block_low = tl.load(spans + 2 * PADDED + rows)
    block_high = tl.load(spans + 3 * PADDED + rows)
    context_end = tl.max(context_high, 0)
    block_start = tl.min(block_low, 0)
    early_start = tl.min(tl.where(context_low < context_high, context_low, context_end), 0)
    early_tiles = tl.cdiv(tl.maximum(tl.max(context_low, 0) - early_start, 0), KEYS)
    full_tiles = tl.maximum(tl.min(context_high, 0) - early_start - early_tiles * KEYS, 0) // KEYS
    late_start = early_start + (early_tiles + full_tiles) * KEYS
    late_tiles = tl.cdiv(tl.maximum(context_end - late_start, 0), KEYS)
    block_tiles = tl.cdiv(tl.max(block_high, 0) - block_start, KEYS)
    full_start = early_start + early_tiles * KEYS
    return (
        (context_low, context_high, block_low, block_high),
        (full_start, early_start, late_start, block_start),
        (full_tiles, early_tiles, late_tiles, block_tiles),
    )


@triton.jit
def _masked_tile(
    index: tl.tensor, bounds: tl.tuple, starts: tl.tuple, counts: tl.tuple, KEYS: tl.constexpr
) -> tl.tuple:
    """Return the first key and the mask of tile ``index``, counted through ranges 1, 2 and 3."""
    late_index = index - counts[1]
    block_index = late_index - counts[2]
    in_blocks = block_index >= 0
    start = tl.where(
        in_blocks,
        starts[3] + block_index * KEYS,
        tl.where(late_index >= 0, starts[2] + late_index * KEYS, starts[1] + index * KEYS),
    )
    key_index = start + tl.arange(0, KEYS)[None, :]
    low = tl.where(in_blocks, bounds[2], bounds[0])
    high = tl.where(in_blocks, bounds[3], bounds[1])
    return start, (low[:, None] <= key_index) & (key_index < high[:, None])


@triton.jit
def _forward(
    queries: tl.tensor_descriptor,
    keys: tl.tensor_descriptor,
    values: tl.tensor_descriptor,
    output: tl.tensor_descriptor,
    lse: tl.tensor,
    spans: tl.tensor,
    SCALE: tl.constexpr,
    PADDED: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Attend for one head and one tile of queries, with an online softmax."""
    head = tl.program_id(0)
    first_row = PADDED - (tl.program_id(1) + 1) * QUERIES
    rows = first_row + tl.arange(0, QUERIES)
    kv_column = head // GROUP * HEAD_DIM
    query = queries.load([first_row, head * HEAD_DIM])
    bounds, starts, counts = _find_key_tiles(spans, rows, PADDED, KEYS)
    running_max = tl.full([QUERIES], -1e30, tl.float32)
    running_sum = tl.zeros([QUERIES], tl.float32)
    acc = tl.zeros([QUERIES, HEAD_DIM], tl.float32)
    for masked in tl.static_range(2):
        for index in tl.range(counts[1] + counts[2] + counts[3] if masked else counts[0]):
            if masked:
                start, visible = _masked_tile(index, bounds, starts, counts, KEYS)
            else:
                start = starts[0] + index * KEYS
            scores = tl.dot(query, keys.load([start, kv_column]).T)
            if masked:
                scores = tl.where(visible, scores, float("-inf"))
            new_max = tl.maximum(running_max, tl.max(scores, 1) * SCALE)
            weights = tl.exp2(scores * SCALE - new_max[:, None])
            rescale = tl.exp2(running_max - new_max)
            running_sum = running_sum * rescale + tl.sum(weights, 1)
            acc = tl.dot(
                weights.to(query.dtype), values.load([start, kv_column]), acc * rescale[:, None]
            )
            running_max = new_max
    output.store([first_row, head * HEAD_DIM], (acc / running_sum[:, None]).to(query.dtype))
    tl.store(lse + head * PADDED + rows, running_max + tl.log2(running_sum))


@triton.jit
def _query_gradient(
    queries: tl.tensor_descriptor,
    keys: tl.tensor_descriptor,
    values: tl.tensor_descriptor,
    grad_outputs: tl.tensor_descriptor,
    outputs: tl.tensor_descriptor,
    grad_queries: tl.tensor_descriptor,
    lse: tl.tensor,
    deltas: tl.tensor,
    spans: tl.tensor,
    SCALE: tl.constexpr,
    PADDED: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Compute the gradient of one head and one tile of queries.

    Also store their ``deltas``: each query's dot product of its output and that output's gradient.
    """
    head = tl.program_id(0)
    first_row = PADDED - (tl.program_id(1) + 1) * QUERIES
    rows = first_row + tl.arange(0, QUERIES)
    kv_column = head // GROUP * HEAD_DIM
    query = queries.load([first_row, head * HEAD_DIM])
    grad_output = grad_outputs.load([first_row, head * HEAD_DIM])
    output = outputs.load([first_row, head * HEAD_DIM])
    delta = tl.sum(output.to(tl.float32) * grad_output.to(tl.float32), 1)
    tl.store(deltas + head * PADDED + rows, delta)
    row_lse = tl.load(lse + head * PADDED + rows)
    bounds, starts, counts = _find_key_tiles(spans, rows, PADDED, KEYS)
    acc = tl.zeros([QUERIES, HEAD_DIM], tl.float32)
    for masked in tl.static_range(2):
        for index in tl.range(counts[1] + counts[2] + counts[3] if masked else counts[0]):
            if masked:
                start, visible = _masked_tile(index, bounds, starts, counts, KEYS)
            else:
                start = starts[0] + index * KEYS
            key = keys.load([start, kv_column])
            scores = tl.dot(query, key.T)
            grad_weights = tl.dot(grad_output, values.load([start, kv_column]).T)
            weights = tl.exp2(scores * SCALE - row_lse[:, None])
            if masked:
                weights = tl.where(visible, weights, 0.0)
            grad_scores = weights * (grad_weights - delta[:, None])
            acc = tl.dot(grad_scores.to(query.dtype), key, acc)
    grad_queries.store([first_row, head * HEAD_DIM], (acc * HEAD_DIM**-0.5).to(query.dtype))


@triton.jit
def _key_gradients(
    queries: tl.tensor_descriptor,
    keys: tl.tensor_descriptor,
    values: tl.tensor_descriptor,
    grad_outputs: tl.tensor_descriptor,
    grad_keys: tl.tensor,
    grad_values: tl.tensor,
    lse: tl.tensor,
    deltas: tl.tensor,
    spans: tl.tensor,
    key_tiles: tl.tensor,  # its seven columns are described at ``span_attention._plan_key_tiles``
    SCALE: tl.constexpr,
    PADDED: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Compute the gradients of one key head and one tile of keys and values."""
    kv_head = tl.program_id(0)
    plan = key_tiles + 7 * tl.program_id(1)
    span = spans + 2 * PADDED * tl.load(plan)
    first_key = tl.load(plan + 1)
    begin = tl.load(plan + 3)
    full_begin = tl.load(plan + 4)
    full_end = tl.load(plan + 5)
    end = tl.load(plan + 6)
    key_index = first_key + tl.arange(0, KEYS)[:, None]
    key = keys.load([first_key, kv_head * HEAD_DIM])
    value = values.load([first_key, kv_head * HEAD_DIM])
    grad_key = tl.zeros([KEYS, HEAD_DIM], tl.float32)
    grad_value = tl.zeros([KEYS, HEAD_DIM], tl.float32)
    for masked in tl.static_range(2):
        query_tiles = end - begin - (full_end - full_begin) if masked else full_end - full_begin
        for index in tl.range(GROUP * query_tiles):
            tile = (begin if masked else full_begin) + index // GROUP
            head = kv_head * GROUP + index % GROUP
            if masked:
                # The tiles that see every key were done in the first loop.
                tile = tl.where(tile < full_begin, tile, tile + full_end - full_begin)
            rows = tile * QUERIES + tl.arange(0, QUERIES)
            query = queries.load([tile * QUERIES, head * HEAD_DIM])
            grad_output = grad_outputs.load([tile * QUERIES, head * HEAD_DIM])
            scores = tl.dot(key, query.T)
            grad_weights = tl.dot(value, grad_output.T)
            weights = tl.exp2(scores * SCALE - tl.load(lse + head * PADDED + rows)[None, :])
            if masked:
                from_low = tl.load(span + rows)[None, :] <= key_index
                below_high = key_index < tl.load(span + PADDED + rows)[None, :]
                weights = tl.where(from_low & below_high, weights, 0.0)
            grad_value = tl.dot(weights.to(key.dtype), grad_output, grad_value)
            grad_scores = weights * (grad_weights - tl.load(deltas + head * PADDED + rows)[None, :])
            grad_key = tl.dot(grad_scores.to(key.dtype), query, grad_key)
    offsets = (key_index.to(tl.int64) * tl.num_programs(0) + kv_head) * HEAD_DIM
    offsets = offsets + tl.arange(0, HEAD_DIM)[None, :]
    tl.store(
        grad_keys + offsets,
        (grad_key * HEAD_DIM**-0.5).to(key.dtype),
        mask=key_index < tl.load(plan + 2),
    )
    tl.store(grad_values + offsets, grad_value.to(key.dtype), mask=key_index < tl.load(plan + 2))


def forward(
    query: Tensor, key: Tensor, value: Tensor, spans: Tensor, tiling: Tiling
) -> tuple[Tensor, Tensor]:
    """Return the output, and the scores' log-sum-exp [heads, padded queries]."""
    heads = query.shape[1]
    padded = spans.shape[-1]
    output = torch.empty_like(query)
    lse = query.new_empty(heads, padded, dtype=torch.float32)
    _forward[heads, padded // tiling.queries](
        _descriptor(query, tiling.queries),
        _descriptor(key, tiling.keys),
        _descriptor(value, tiling.keys),
        _descriptor(output, tiling.queries),
        lse,
        spans,
        **_constants(query, key, spans, tiling),
    )
    return output, lse


def query_gradient(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    grad_output: Tensor,
    lse: Tensor,
    spans: Tensor,
    output: Tensor,
    tiling: Tiling,
) -> tuple[Tensor, Tensor]:
    """Return the queries' gradient, and the ``deltas`` [heads, padded queries].

    A delta is the dot product of ``output`` and ``grad_output``, which the softmax's backward pass
    subtracts from the gradient of the attention weights.
    """
    heads, padded = lse.shape
    grad_query = torch.empty_like(query)
    deltas = torch.empty_like(lse)
    _query_gradient[heads, padded // tiling.queries](
        _descriptor(query, tiling.queries),
        _descriptor(key, tiling.keys),
        _descriptor(value, tiling.keys),
        _descriptor(grad_output, tiling.queries),
        _descriptor(output, tiling.queries),
        _descriptor(grad_query, tiling.queries),
        lse,
        deltas,
        spans,
        **_constants(query, key, spans, tiling),
    )
    return grad_query, deltas


def key_gradients(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    grad_output: Tensor,
    lse: Tensor,
    spans: Tensor,
    deltas: Tensor,
    key_tiles: Tensor,
    tiling: Tiling,
) -> tuple[Tensor, Tensor]:
    """Return the gradients of the keys and of the values."""
    grad_key = torch.empty_like(key)
    grad_value = torch.empty_like(value)
    _key_gradients[key.shape[1], len(key_tiles)](
        _descriptor(query, tiling.queries),
        _descriptor(key, tiling.keys),
        _descriptor(value, tiling.keys),
        _descriptor(grad_output, tiling.queries),
        grad_key,
        grad_value,
        lse,
        deltas,
        spans,
        key_tiles,
        **_constants(query, key, spans, tiling),
    )
    return grad_key, grad_value


def _descriptor(tensor: Tensor, tile_rows: int) -> TensorDescriptor:
    """Describe [rows, heads, head_dim] as a matrix whose tiles are ``tile_rows`` of one head."""
    return TensorDescriptor.from_tensor(tensor.flatten(1), [tile_rows, tensor.shape[-1]])


def _constants(query: Tensor, key: Tensor, spans: Tensor, tiling: Tiling) -> dict[str, float]:
    _, heads, head_dim = query.shape
    return {
        "SCALE": math.log2(math.e) * head_dim**-0.5,
        "PADDED": spans.shape[-1],
        "GROUP": heads // key.shape[1],
        "HEAD_DIM": head_dim,
        "QUERIES": tiling.queries,
        "KEYS": tiling.keys,
        "num_warps": tiling.warps,
        "num_stages": tiling.stages,
    }
