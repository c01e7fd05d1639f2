"""The GPU kernels behind ``ds_dflash.kernels.paged``.

The queries of one sequence that share a key head are the rows of one matrix product, so the
sequence's keys are read once, and only up to its own length. With too few sequences to fill the
GPU, each one's keys are split among several programs, whose results are then merged. Here a
*split* is one program's part of the keys.

An FP8 cache is widened to fp16 in registers, so the queries and the softmax keep 16 bits.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ds_dflash.kernels.paged import PAGE, AttentionOptions, BatchMetadata

_MAX_SPLITS = 16
_WARPS_PER_PROCESSOR = 8
"""The GPU counts as full with this many warps for each streaming multiprocessor."""
_KEY_TILE_BYTES = 16384
_LOG2_E = tl.constexpr(1.4426950408889634)
"""Scores and their log-sum-exps are kept in base 2, whose powers take one instruction."""
_FEWEST_ROWS = 16
"""A matrix product has at least so many."""


class _Tiling(NamedTuple):
    rows: int
    keys: int
    warps: int = 4
    stages: int = 3
    """Triton's ``num_stages``: how many iterations of a loop have their loads in flight."""


@triton.jit
def _write_cache(
    key: tl.tensor,
    value: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    cache_indices: tl.tensor,
    scales: tl.tensor,  # [2, kv_heads] for an FP8 cache, else None
    cache_tokens: tl.tensor,
    key_token_stride: tl.tensor,
    key_head_stride: tl.tensor,
    value_token_stride: tl.tensor,
    value_head_stride: tl.tensor,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    head = tl.program_id(1)
    column = tl.arange(0, PADDED_DIM)
    key_ptr = key + token * key_token_stride + head * key_head_stride + column
    new_key = tl.load(key_ptr, column < KEY_DIM)
    value_ptr = value + token * value_token_stride + head * value_head_stride + column
    new_value = tl.load(value_ptr, column < VALUE_DIM)
    if scales is not None:
        # The conversion to FP8 saturates.
        new_key = new_key.to(tl.float32) / tl.load(scales + head)
        new_value = new_value.to(tl.float32) / tl.load(scales + tl.num_programs(1) + head)
    index = head.to(tl.int64) * cache_tokens + tl.load(cache_indices + token)
    tl.store(key_cache + index * KEY_DIM + column, new_key, column < KEY_DIM)
    tl.store(value_cache + index * VALUE_DIM + column, new_value, column < VALUE_DIM)


@triton.jit
def _widen_pairs(pairs: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Convert 16-bit words of two FP8 numbers each to fp16: the first numbers, and the second."""
    return tl.inline_asm_elementwise(
        """{
        .reg .b16 first, second;
        .reg .b32 sorted;
        prmt.b32 sorted, $2, 0, 0x3120;
        mov.b32 {first, second}, sorted;
        cvt.rn.f16x2.e4m3x2 $0, first;
        cvt.rn.f16x2.e4m3x2 $1, second;
        }""",
        "=r,=r,r",
        [pairs],
        dtype=(tl.float16, tl.float16),
        is_pure=True,
        pack=2,
    )


@triton.jit(do_not_specialize=["table_stride", "splits", "window"])
def _attend(
    queries: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    output: tl.tensor,  # [tokens, heads, splits, VALUE_DIM]
    lses: tl.tensor,  # [tokens, heads, splits]: each split's log-sum-exp; None for a single split
    sinks: tl.tensor,  # [heads] or None: the score of one more key, whose value is zero
    scales: tl.tensor,  # [2, kv_heads] for an FP8 cache, else None
    page_table: tl.tensor,
    query_starts: tl.tensor,
    seq_lens: tl.tensor,
    table_stride: tl.tensor,
    cache_tokens: tl.tensor,
    query_token_stride: tl.tensor,
    query_head_stride: tl.tensor,
    splits: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    SOFTCAP: tl.constexpr,
    CAUSAL: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,  # query heads for each key head
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    PAGE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> None:
    """Attend for one tile of rows over one split of the keys. A row is a token's query head."""
    kv_head = tl.program_id(0) // splits
    split = tl.program_id(0) % splits
    sequence = tl.program_id(2)
    start = tl.load(query_starts + sequence).to(tl.int32)
    seq_len = tl.load(seq_lens + sequence).to(tl.int32)
    query_len = tl.load(query_starts + sequence + 1).to(tl.int32) - start
    first_row = tl.program_id(1) * TILE_ROWS
    if first_row >= query_len * GROUP:
        return
    row = first_row + tl.arange(0, TILE_ROWS)
    column = tl.arange(0, PADDED_DIM)[None, :]
    token = tl.minimum(row // GROUP, query_len - 1)
    head = kv_head * GROUP + row % GROUP
    cached_len = seq_len - query_len
    position = cached_len + token
    query_offset = (start + token) * query_token_stride + head * query_head_stride
    query = tl.load(queries + query_offset[:, None] + column, column < KEY_DIM, 0.0)
    if scales is not None:
        query = query.to(tl.float16)
        scale *= tl.load(scales + kv_head)

    # Find the keys that any of these rows sees, and then this split's part of them.
    low = tl.maximum(cached_len + first_row // GROUP - window + 1, 0) // TILE_KEYS * TILE_KEYS
    if CAUSAL:
        high = tl.minimum(cached_len + (first_row + TILE_ROWS - 1) // GROUP + 1, seq_len)
    else:
        high = seq_len
    split_len = tl.cdiv(high - low, splits * TILE_KEYS) * TILE_KEYS
    low += split * split_len
    high = tl.minimum(high, low + split_len)

    running_max = tl.full([TILE_ROWS], -1e30, tl.float32)
    running_sum = tl.zeros([TILE_ROWS], tl.float32)
    if sinks is not None:
        sink_scores = tl.load(sinks + head).to(tl.float32) * _LOG2_E
        running_max = tl.where(split == 0, sink_scores, running_max)
        running_sum += (split == 0).to(tl.float32)
    acc = tl.zeros([TILE_ROWS, PADDED_DIM], tl.float32)
    # The product needs the values transposed, which the GPU does quickly only for 16-bit words. So
    # FP8 values are read in pairs, and the even and the odd columns are summed apart.
    value_pairs = value_cache.to(tl.pointer_type(tl.int16))
    pair = tl.arange(0, PADDED_DIM // 2)[None, :]
    even_acc = tl.zeros([TILE_ROWS, PADDED_DIM // 2], tl.float32)
    odd_acc = tl.zeros([TILE_ROWS, PADDED_DIM // 2], tl.float32)
    for key_start in range(low, high, TILE_KEYS):
        key_position = key_start + tl.arange(0, TILE_KEYS)
        valid = key_position < high
        page = tl.load(page_table + sequence * table_stride + key_position // PAGE, valid, 0)
        index = (kv_head.to(tl.int64) * cache_tokens + page * PAGE + key_position % PAGE)[:, None]
        key_ptr = key_cache + index * KEY_DIM + column
        key = tl.load(key_ptr, valid[:, None] & (column < KEY_DIM), 0.0).to(query.dtype)
        if scales is None:
            value_ptr = value_cache + index * VALUE_DIM + column
            value = tl.load(value_ptr, valid[:, None] & (column < VALUE_DIM), 0.0)
        else:
            pairs_ptr = value_pairs + index * (VALUE_DIM // 2) + pair
            pairs = tl.load(pairs_ptr, valid[:, None] & (pair < VALUE_DIM // 2), 0)

        scores = tl.dot(query, key.T, input_precision="ieee")
        if SOFTCAP is None:
            scores *= scale * _LOG2_E
        else:
            tanh = 2 * tl.sigmoid(scores * (2 * scale / SOFTCAP)) - 1
            scores = tanh * (SOFTCAP * _LOG2_E)
        distance = position[:, None] - key_position[None, :]
        if CAUSAL:
            # Unsigned, a later key's distance is larger than any window.
            visible = distance.to(tl.uint32) < window.to(tl.uint32)
        else:
            visible = valid[None, :] & (tl.abs(distance) < window)
        scores = tl.where(visible, scores, float("-inf"))

        new_max = tl.maximum(running_max, tl.max(scores, 1))
        weights = tl.exp2(scores - new_max[:, None])
        rescale = tl.exp2(running_max - new_max)
        running_sum = running_sum * rescale + tl.sum(weights, 1)
        running_max = new_max
        weights = weights.to(query.dtype)
        if scales is None:
            acc = tl.dot(weights, value, acc * rescale[:, None], input_precision="ieee")
        else:
            even, odd = _widen_pairs(pairs)
            even_acc = tl.dot(weights, even, even_acc * rescale[:, None])
            odd_acc = tl.dot(weights, odd, odd_acc * rescale[:, None])
    if scales is not None:
        acc = tl.interleave(even_acc, odd_acc) * tl.load(scales + HEADS // GROUP + kv_head)

    running_sum = tl.maximum(running_sum, 1e-30)
    valid_row = row < query_len * GROUP
    part = ((start + token) * HEADS + head) * splits + split
    output_ptr = output + part[:, None] * VALUE_DIM + column
    tl.store(output_ptr, acc / running_sum[:, None], valid_row[:, None] & (column < VALUE_DIM))
    if lses is not None:
        tl.store(lses + part, running_max + tl.log2(running_sum), valid_row)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts: tl.tensor,
    lses: tl.tensor,
    output: tl.tensor,
    splits: tl.tensor,
    VALUE_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:
    """Average the splits of one token's head, weighted by their shares of the softmax."""
    row = tl.program_id(0)
    split = tl.arange(0, MAX_SPLITS)
    column = tl.arange(0, PADDED_DIM)
    part = row * splits + split
    valid = split < splits
    lse = tl.load(lses + part, valid, float("-inf"))
    parts_ptr = parts + part[:, None] * VALUE_DIM + column[None, :]
    values = tl.load(parts_ptr, valid[:, None] & (column < VALUE_DIM)[None, :], 0.0)
    weights = tl.exp2(lse - tl.max(lse, 0))
    output_ptr = output + row * VALUE_DIM + column
    merged = tl.sum(values * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(output_ptr, merged, column < VALUE_DIM)


def write_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    cache_indices: Tensor,
    scales: Tensor | None,
) -> None:
    assert key.stride(2) == value.stride(2) == 1
    tokens, kv_heads, _ = key.shape
    _write_cache[tokens, kv_heads](
        key,
        value,
        key_cache,
        value_cache,
        cache_indices,
        scales,
        cache_tokens=key_cache.shape[1],
        key_token_stride=key.stride(0),
        key_head_stride=key.stride(1),
        value_token_stride=value.stride(0),
        value_head_stride=value.stride(1),
        KEY_DIM=key_cache.shape[2],
        VALUE_DIM=value_cache.shape[2],
        PADDED_DIM=_padded_dim(key_cache, value_cache),
        num_warps=1,
    )


def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    batch: BatchMetadata,
    options: AttentionOptions,
    scales: Tensor | None,
) -> Tensor:
    assert query.stride(2) == batch.page_table.stride(1) == 1
    tokens, heads, _ = query.shape
    kv_heads, cache_tokens, value_dim = value_cache.shape
    sequences = len(batch.seq_lens)
    group = heads // kv_heads
    padded_dim = _padded_dim(key_cache, value_cache)

    max_rows = batch.max_query_len * group
    tiling = _tiling(max_rows, padded_dim, key_cache.itemsize)
    row_tiles = triton.cdiv(max_rows, tiling.rows)
    splits = _count_splits(kv_heads * row_tiles * sequences * tiling.warps, query.device)

    output = query.new_empty(tokens, heads, value_dim)
    parts = output
    lses = None
    if splits > 1:
        parts = query.new_empty(tokens, heads, splits, value_dim, dtype=torch.float32)
        lses = parts.new_empty(tokens, heads, splits)
    _attend[kv_heads * splits, row_tiles, sequences](
        query,
        key_cache,
        value_cache,
        parts,
        lses,
        options.sinks,
        scales,
        batch.page_table,
        batch.query_starts,
        batch.seq_lens,
        table_stride=batch.page_table.stride(0),
        cache_tokens=cache_tokens,
        query_token_stride=query.stride(0),
        query_head_stride=query.stride(1),
        splits=splits,
        window=options.window,
        scale=options.scale,
        SOFTCAP=options.softcap,
        CAUSAL=options.causal,
        HEADS=heads,
        GROUP=group,
        KEY_DIM=key_cache.shape[2],
        VALUE_DIM=value_dim,
        PADDED_DIM=padded_dim,
        PAGE=PAGE,
        TILE_ROWS=tiling.rows,
        TILE_KEYS=tiling.keys,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    if splits > 1:
        _merge[(tokens * heads,)](parts, lses, output, splits, value_dim, padded_dim, _MAX_SPLITS)
    return output


def _padded_dim(key_cache: Tensor, value_cache: Tensor) -> int:
    # A product's side is at least 16, and those of an FP8 cache have half of the columns each.
    least = 32 if key_cache.itemsize == 1 else 16
    return triton.next_power_of_2(max(key_cache.shape[2], value_cache.shape[2], least))


def _tiling(rows: int, padded_dim: int, itemsize: int) -> _Tiling:
    """Choose the tiles for up to so many ``rows`` of one sequence."""
    keys = min(max(_KEY_TILE_BYTES // (padded_dim * max(itemsize, 2)), 16), 64)
    if itemsize > 1:
        return _Tiling(_FEWEST_ROWS if rows <= _FEWEST_ROWS else keys, keys)
    # With 64 rows, Triton 3.6 gives wrong results on Hopper for narrow heads in FP8.
    tile_rows = _FEWEST_ROWS if rows <= _FEWEST_ROWS else 2 * _FEWEST_ROWS
    # With so few bytes for each key, warps that wait for each other would leave the memory idle.
    return _Tiling(tile_rows, keys, warps=1 if padded_dim <= 64 else 2, stages=5)


def _count_splits(warps: int, device: torch.device) -> int:
    """Return how many splits of the keys it takes to fill the GPU."""
    processors = torch.cuda.get_device_properties(device).multi_processor_count
    return min(triton.cdiv(_WARPS_PER_PROCESSOR * processors, warps), _MAX_SPLITS)
