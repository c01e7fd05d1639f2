"""The GPU kernels behind ``ds_dflash.kernels.paged``.

The queries of one sequence that share a key head are the rows of one product, so its keys are read once, and only up
to its own length. With too few sequences to fill the GPU, their keys are split among programs and the parts merged.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ds_dflash.kernels.paged import PAGE, Packing, Scoring

_MOST_SPLITS, _PROGRAMS_PER_PROCESSOR = 16, 2
_KEY_TILE_BYTES, _WARPS, _STAGES = 16384, 4, 3


@triton.jit
def _store(
    key: tl.tensor,
    value: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    places: tl.tensor,
    room: tl.tensor,
    key_token: tl.tensor,
    key_head: tl.tensor,
    value_token: tl.tensor,
    value_head: tl.tensor,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    token, head, column = tl.program_id(0), tl.program_id(1), tl.arange(0, PADDED)
    new_key = tl.load(key + token * key_token + head * key_head + column, column < KEY)
    new_value = tl.load(value + token * value_token + head * value_head + column, column < VALUE)
    place = head.to(tl.int64) * room + tl.load(places + token)
    tl.store(keys + place * KEY + column, new_key, column < KEY)
    tl.store(values + place * VALUE + column, new_value, column < VALUE)


@triton.jit(do_not_specialize=["table_row", "splits", "window"])
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    output: tl.tensor,  # [tokens, heads, splits, VALUE]
    lses: tl.tensor,  # [tokens, heads, splits], if there are splits
    sinks: tl.tensor,
    table: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    table_row: tl.tensor,
    room: tl.tensor,
    query_token: tl.tensor,
    query_head: tl.tensor,
    splits: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    SOFTCAP: tl.constexpr,
    CAUSAL: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    PADDED: tl.constexpr,
    PAGE: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    key_head, split, sequence = (
        tl.program_id(0) // splits,
        tl.program_id(0) % splits,
        tl.program_id(2),
    )
    start, end = tl.load(starts + sequence).to(tl.int32), tl.load(ends + sequence).to(tl.int32)
    count, first_row = tl.load(starts + sequence + 1).to(tl.int32) - start, tl.program_id(1) * ROWS
    if first_row >= count * GROUP:
        return
    row, column = first_row + tl.arange(0, ROWS), tl.arange(0, PADDED)[None, :]
    token, head = tl.minimum(row // GROUP, count - 1), key_head * GROUP + row % GROUP
    position = end - count + token
    query = tl.load(
        queries + ((start + token) * query_token + head * query_head)[:, None] + column,
        column < KEY,
        0.0,
    )

    low = tl.maximum(end - count + first_row // GROUP - window + 1, 0) // TILE * TILE
    high = tl.minimum(end - count + (first_row + ROWS - 1) // GROUP + 1, end) if CAUSAL else end
    share = tl.cdiv(high - low, splits * TILE) * TILE
    low += split * share
    high = tl.minimum(high, low + share)

    top, total = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
    if sinks is not None:
        top = tl.where(split == 0, tl.load(sinks + head).to(tl.float32), top)
        total += (split == 0).to(tl.float32)
    mixed = tl.zeros([ROWS, PADDED], tl.float32)
    for tile in range(low, high, TILE):
        at = tile + tl.arange(0, TILE)
        real = at < high
        page = tl.load(table + sequence * table_row + at // PAGE, real, 0)
        place = (key_head.to(tl.int64) * room + page * PAGE + at % PAGE)[:, None]
        key = tl.load(keys + place * KEY + column, real[:, None] & (column < KEY), 0.0)
        value = tl.load(values + place * VALUE + column, real[:, None] & (column < VALUE), 0.0)
        scores = tl.dot(query, key.T, input_precision="ieee") * scale
        if SOFTCAP is not None:
            scores = SOFTCAP * (2 * tl.sigmoid(2 * scores / SOFTCAP) - 1)
        behind = position[:, None] - at[None, :]
        seen = real[None, :] & (behind < window) & (behind >= 0 if CAUSAL else -behind < window)
        scores = tl.where(seen, scores, float("-inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        total = total * fade + tl.sum(weights, 1)
        mixed = tl.dot(
            weights.to(value.dtype), value, mixed * fade[:, None], input_precision="ieee"
        )
        top = higher

    total, wanted = tl.maximum(total, 1e-30), row < count * GROUP
    part = ((start + token) * HEADS + head) * splits + split
    tl.store(
        output + part[:, None] * VALUE + column,
        mixed / total[:, None],
        wanted[:, None] & (column < VALUE),
    )
    if lses is not None:
        tl.store(lses + part, top + tl.log(total), wanted)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts: tl.tensor,
    lses: tl.tensor,
    output: tl.tensor,
    splits: tl.tensor,
    VALUE: tl.constexpr,
    PADDED: tl.constexpr,
    MOST: tl.constexpr,
) -> None:
    row, split, column = tl.program_id(0), tl.arange(0, MOST), tl.arange(0, PADDED)
    part, real = row * splits + split, split < splits
    lse = tl.load(lses + part, real, float("-inf"))
    mixed = tl.load(
        parts + part[:, None] * VALUE + column[None, :],
        real[:, None] & (column < VALUE)[None, :],
        0.0,
    )
    weights = tl.exp(lse - tl.max(lse, 0))
    tl.store(
        output + row * VALUE + column,
        tl.sum(mixed * weights[:, None], 0) / tl.sum(weights, 0),
        column < VALUE,
    )


def store(key: Tensor, value: Tensor, keys: Tensor, values: Tensor, places: Tensor) -> None:
    assert key.stride(2) == value.stride(2) == 1
    strides, widths = (*key.stride()[:2], *value.stride()[:2]), _widths(keys, values)
    _store[key.shape[:2]](
        key, value, keys, values, places, keys.shape[1], *strides, *widths, num_warps=1
    )


def attend(
    query: Tensor, keys: Tensor, values: Tensor, packing: Packing, scoring: Scoring
) -> Tensor:
    assert query.stride(2) == packing.table.stride(1) == 1
    (tokens, heads, _), (key_heads, room, width) = query.shape, values.shape
    group, widths, sequences = heads // key_heads, _widths(keys, values), len(packing.ends)
    tile = min(max(_KEY_TILE_BYTES // (widths[2] * keys.itemsize), 16), 64)
    rows = 16 if packing.longest * group <= 16 else tile
    row_tiles = triton.cdiv(packing.longest * group, rows)
    splits = _splits(key_heads * row_tiles * sequences, query.device)
    output = parts = query.new_empty(tokens, heads, width)
    lses = None
    if splits > 1:
        parts = query.new_empty(tokens, heads, splits, width, dtype=torch.float32)
        lses = parts.new_empty(tokens, heads, splits)
    _attend[key_heads * splits, row_tiles, sequences](
        *(
            query,
            keys,
            values,
            parts,
            lses,
            scoring.sinks,
            packing.table,
            packing.starts,
            packing.ends,
        ),
        *(
            packing.table.stride(0),
            room,
            *query.stride()[:2],
            splits,
            scoring.window,
            scoring.scale,
        ),
        *(scoring.softcap, scoring.causal, heads, group, *widths, PAGE, rows, tile),
        num_warps=_WARPS,
        num_stages=_STAGES,
    )
    if splits > 1:
        _merge[(tokens * heads,)](parts, lses, output, splits, width, widths[2], _MOST_SPLITS)
    return output


def _widths(keys: Tensor, values: Tensor) -> tuple[int, int, int]:
    return (
        keys.shape[2],
        values.shape[2],
        triton.next_power_of_2(max(keys.shape[2], values.shape[2], 16)),
    )


def _splits(programs: int, device: torch.device) -> int:
    processors = torch.cuda.get_device_properties(device).multi_processor_count
    return min(triton.cdiv(_PROGRAMS_PER_PROCESSOR * processors, programs), _MOST_SPLITS)
