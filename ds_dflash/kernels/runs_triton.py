"""The GPU kernels behind ``ds_dflash.kernels.runs``.

Each walks first over the tiles that need no mask, then over the few that do. No two programs write to one place, so
the gradients are the same in every run. Scores and their log-sum-exp are in base 2. All tensors are contiguous.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ds_dflash.kernels.runs import Tiling


@triton.jit
def _survey(
    spans: tl.tensor, rows: tl.tensor, PADDED: tl.constexpr, KEYS: tl.constexpr
) -> tl.tuple:
    """The bounds of these queries' runs, and four stretches of key tiles, each as its first key and its count.

    The stretches are: seen by all of the queries; before that; after that; and the slots.
    """
    low, high = tl.load(spans + rows), tl.load(spans + PADDED + rows)
    own_low, own_high = tl.load(spans + 2 * PADDED + rows), tl.load(spans + 3 * PADDED + rows)
    last, own = tl.max(high, 0), tl.min(own_low, 0)
    first = tl.min(tl.where(low < high, low, last), 0)
    early = tl.cdiv(tl.maximum(tl.max(low, 0) - first, 0), KEYS)
    whole = tl.maximum(tl.min(high, 0) - first - early * KEYS, 0) // KEYS
    rest = first + (early + whole) * KEYS
    late, slots = (
        tl.cdiv(tl.maximum(last - rest, 0), KEYS),
        tl.cdiv(tl.max(own_high, 0) - own, KEYS),
    )
    return (
        (low, high, own_low, own_high),
        (first + early * KEYS, first, rest, own),
        (whole, early, late, slots),
    )


@triton.jit
def _masked_tile(
    index: tl.tensor, bounds: tl.tuple, firsts: tl.tuple, counts: tl.tuple, KEYS: tl.constexpr
) -> tl.tuple:
    """Of the last three stretches taken as one: a tile's first key, and which of its keys each query sees."""
    late, own = index - counts[1], index - counts[1] - counts[2]
    start = tl.where(
        own >= 0,
        firsts[3] + own * KEYS,
        tl.where(late >= 0, firsts[2] + late * KEYS, firsts[1] + index * KEYS),
    )
    key = start + tl.arange(0, KEYS)[None, :]
    low, high = tl.where(own >= 0, bounds[2], bounds[0]), tl.where(own >= 0, bounds[3], bounds[1])
    return start, (low[:, None] <= key) & (key < high[:, None])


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
    WIDTH: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    head, row = tl.program_id(0), PADDED - (tl.program_id(1) + 1) * QUERIES
    rows, column = row + tl.arange(0, QUERIES), head // GROUP * WIDTH
    query = queries.load([row, head * WIDTH])
    bounds, firsts, counts = _survey(spans, rows, PADDED, KEYS)
    top = tl.full([QUERIES], -1e30, tl.float32)
    total = tl.zeros([QUERIES], tl.float32)
    mixed = tl.zeros([QUERIES, WIDTH], tl.float32)
    for masked in tl.static_range(2):
        for index in tl.range(counts[1] + counts[2] + counts[3] if masked else counts[0]):
            if masked:
                start, seen = _masked_tile(index, bounds, firsts, counts, KEYS)
            else:
                start = firsts[0] + index * KEYS
            scores = tl.dot(query, keys.load([start, column]).T)
            if masked:
                scores = tl.where(seen, scores, float("-inf"))
            higher = tl.maximum(top, tl.max(scores, 1) * SCALE)
            weights, fade = tl.exp2(scores * SCALE - higher[:, None]), tl.exp2(top - higher)
            total = total * fade + tl.sum(weights, 1)
            mixed = tl.dot(
                weights.to(query.dtype), values.load([start, column]), mixed * fade[:, None]
            )
            top = higher
    output.store([row, head * WIDTH], (mixed / total[:, None]).to(query.dtype))
    tl.store(lse + head * PADDED + rows, top + tl.log2(total))


@triton.jit
def _query_gradient(
    queries: tl.tensor_descriptor,
    keys: tl.tensor_descriptor,
    values: tl.tensor_descriptor,
    upstreams: tl.tensor_descriptor,
    output: tl.tensor_descriptor,
    result: tl.tensor_descriptor,
    lse: tl.tensor,
    shifts: tl.tensor,
    spans: tl.tensor,
    SCALE: tl.constexpr,
    PADDED: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    head, row = tl.program_id(0), PADDED - (tl.program_id(1) + 1) * QUERIES
    rows, column = row + tl.arange(0, QUERIES), head // GROUP * WIDTH
    query, upstream = queries.load([row, head * WIDTH]), upstreams.load([row, head * WIDTH])
    shift = tl.sum(output.load([row, head * WIDTH]).to(tl.float32) * upstream.to(tl.float32), 1)
    tl.store(shifts + head * PADDED + rows, shift)
    level = tl.load(lse + head * PADDED + rows)
    bounds, firsts, counts = _survey(spans, rows, PADDED, KEYS)
    total = tl.zeros([QUERIES, WIDTH], tl.float32)
    for masked in tl.static_range(2):
        for index in tl.range(counts[1] + counts[2] + counts[3] if masked else counts[0]):
            if masked:
                start, seen = _masked_tile(index, bounds, firsts, counts, KEYS)
            else:
                start = firsts[0] + index * KEYS
            key = keys.load([start, column])
            scores, for_weights = (
                tl.dot(query, key.T),
                tl.dot(upstream, values.load([start, column]).T),
            )
            weights = tl.exp2(scores * SCALE - level[:, None])
            if masked:
                weights = tl.where(seen, weights, 0.0)
            total = tl.dot((weights * (for_weights - shift[:, None])).to(query.dtype), key, total)
    result.store([row, head * WIDTH], (total * WIDTH**-0.5).to(query.dtype))


@triton.jit
def _key_gradients(
    queries: tl.tensor_descriptor,
    keys: tl.tensor_descriptor,
    values: tl.tensor_descriptor,
    upstreams: tl.tensor_descriptor,
    for_keys: tl.tensor,
    for_values: tl.tensor,
    lse: tl.tensor,
    shifts: tl.tensor,
    spans: tl.tensor,
    plan: tl.tensor,
    SCALE: tl.constexpr,
    PADDED: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    kv_head, line = tl.program_id(0), plan + 7 * tl.program_id(1)
    lows, start = spans + 2 * PADDED * tl.load(line), tl.load(line + 1)
    begin, inner, outer, finish = (
        tl.load(line + 3),
        tl.load(line + 4),
        tl.load(line + 5),
        tl.load(line + 6),
    )
    own = start + tl.arange(0, KEYS)[:, None]
    key, value = keys.load([start, kv_head * WIDTH]), values.load([start, kv_head * WIDTH])
    for_key, for_value = tl.zeros([KEYS, WIDTH], tl.float32), tl.zeros([KEYS, WIDTH], tl.float32)
    for masked in tl.static_range(2):
        for index in tl.range(
            GROUP * (finish - begin - (outer - inner) if masked else outer - inner)
        ):
            tile, head = (
                (begin if masked else inner) + index // GROUP,
                kv_head * GROUP + index % GROUP,
            )
            if masked:
                tile = tl.where(tile < inner, tile, tile + outer - inner)
            rows = tile * QUERIES + tl.arange(0, QUERIES)
            query = queries.load([tile * QUERIES, head * WIDTH])
            upstream = upstreams.load([tile * QUERIES, head * WIDTH])
            scores, for_weights = tl.dot(key, query.T), tl.dot(value, upstream.T)
            weights = tl.exp2(scores * SCALE - tl.load(lse + head * PADDED + rows)[None, :])
            if masked:
                seen = (tl.load(lows + rows)[None, :] <= own) & (
                    own < tl.load(lows + PADDED + rows)[None, :]
                )
                weights = tl.where(seen, weights, 0.0)
            for_value = tl.dot(weights.to(key.dtype), upstream, for_value)
            for_scores = weights * (for_weights - tl.load(shifts + head * PADDED + rows)[None, :])
            for_key = tl.dot(for_scores.to(key.dtype), query, for_key)
    places = (own.to(tl.int64) * tl.num_programs(0) + kv_head) * WIDTH + tl.arange(0, WIDTH)[
        None, :
    ]
    tl.store(for_keys + places, (for_key * WIDTH**-0.5).to(key.dtype), mask=own < tl.load(line + 2))
    tl.store(for_values + places, for_value.to(key.dtype), mask=own < tl.load(line + 2))


def forward(
    query: Tensor, key: Tensor, value: Tensor, spans: Tensor, tiling: Tiling
) -> tuple[Tensor, Tensor]:
    """The output, and each head's and query's log-sum-exp."""
    heads, padded = query.shape[1], spans.shape[-1]
    output, lse = torch.empty_like(query), query.new_empty(heads, padded, dtype=torch.float32)
    tiles = _tiles(tiling, query, key, value, output)
    _forward[heads, padded // tiling.queries](
        *tiles, lse, spans, **_constants(query, key, spans, tiling)
    )
    return output, lse


def query_gradient(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    upstream: Tensor,
    lse: Tensor,
    spans: Tensor,
    output: Tensor,
    tiling: Tiling,
) -> tuple[Tensor, Tensor]:
    """With each head's and query's ``output @ upstream``, by which the softmax shifts the weights' gradient."""
    result, shifts = torch.empty_like(query), torch.empty_like(lse)
    tiles, grid = (
        _tiles(tiling, query, key, value, upstream, output, result),
        (len(lse), lse.shape[1] // tiling.queries),
    )
    _query_gradient[grid](*tiles, lse, shifts, spans, **_constants(query, key, spans, tiling))
    return result, shifts


def key_gradients(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    upstream: Tensor,
    lse: Tensor,
    spans: Tensor,
    shifts: Tensor,
    plan: Tensor,
    tiling: Tiling,
) -> tuple[Tensor, Tensor]:
    """For the keys and for the values."""
    results, tiles = (
        (torch.empty_like(key), torch.empty_like(value)),
        _tiles(tiling, query, key, value, upstream),
    )
    constants = _constants(query, key, spans, tiling)
    _key_gradients[key.shape[1], len(plan)](*tiles, *results, lse, shifts, spans, plan, **constants)
    return results


def _tiles(
    tiling: Tiling, query: Tensor, key: Tensor, value: Tensor, *like_query: Tensor
) -> list[TensorDescriptor]:
    heights = tiling.queries, tiling.keys, tiling.keys, *[tiling.queries] * len(like_query)
    parts = zip((query, key, value, *like_query), heights, strict=True)
    return [
        TensorDescriptor.from_tensor(part.flatten(1), [height, part.shape[-1]])
        for part, height in parts
    ]


def _constants(query: Tensor, key: Tensor, spans: Tensor, tiling: Tiling) -> dict[str, float]:
    _, heads, width = query.shape
    return {
        "SCALE": math.log2(math.e) * width**-0.5,
        "PADDED": spans.shape[-1],
        "GROUP": heads // key.shape[1],
        "WIDTH": width,
        "QUERIES": tiling.queries,
        "KEYS": tiling.keys,
        "num_warps": tiling.warps,
        "num_stages": tiling.stages,
    }
