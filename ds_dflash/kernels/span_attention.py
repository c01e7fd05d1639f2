"""The drafter's attention on a Hopper GPU, forward and backward.

The queries are the slots of the drafter's blocks, and the keys are the context's followed by the
slots' own. Each query sees two spans of consecutive keys: one in the context, and one in its block.
The plain twin, which also serves other devices, is ``attention.attend``.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ds_dflash.device import to_device
from ds_dflash.kernels.attention import Spans
from ds_dflash.kernels.tiles import on_hopper


class Tiling(NamedTuple):
    """One kernel's launch settings: a tile's sides, and Triton's warps and pipelining stages."""

    queries: int
    keys: int
    warps: int
    stages: int


class Tilings(NamedTuple):
    """The launch settings of the three kernels."""

    forward: Tiling
    query_gradient: Tiling
    key_gradients: Tiling


# By head_dim. These were the fastest of a dozen on an H100.
TILINGS = {
    64: Tilings(Tiling(64, 64, 4, 2), Tiling(64, 32, 4, 3), Tiling(32, 64, 4, 3)),
    128: Tilings(Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 2), Tiling(64, 64, 4, 2)),
}
_LARGEST_TILE = 128


class SpanMask(NamedTuple):
    """An attention mask in the form that these kernels read. Both tensors are int32."""

    spans: Tensor
    """[2 spans, start and stop, queries]: the keys that each query sees.

    The last query is repeated to fill the tiles, and an empty span is (0, 0).
    """
    key_tiles: Tensor
    """For the backward pass, which queries see each tile of keys; see ``_plan_key_tiles``."""


def is_tuned(head_dim: int, dtype: torch.dtype) -> bool:
    """Return whether ``TILINGS`` was measured for this head size, dtype and GPU."""
    return head_dim in TILINGS and dtype == torch.bfloat16 and on_hopper()


def make_span_mask(spans: Spans, keys: int, head_dim: int, device: torch.device) -> SpanMask:
    queries = spans.shape[-1]
    spans = np.where(spans[:, :1] < spans[:, 1:], spans, 0)
    spans = np.pad(spans, ((0, 0), (0, 0), (0, -queries % _LARGEST_TILE)), mode="edge")
    key_tiles = _plan_key_tiles(spans, keys - queries, keys, TILINGS[head_dim].key_gradients)
    return SpanMask(
        spans=to_device(spans.astype(np.int32), device),
        key_tiles=to_device(key_tiles.astype(np.int32), device),
    )


def _plan_key_tiles(spans: Spans, context_len: int, keys: int, tiling: Tiling) -> NDArray[np.int64]:
    """List, for the backward pass, which tiles of queries see each tile of keys.

    The result is [key tiles, 7], with the tiles that take the most work first. Its columns are:

    - 0: the span that the keys lie in, which is 0 for the context and 1 for the blocks;
    - 1 and 2: the tile's first key, and its end;
    - 3 to 6: ``begin``, ``full_begin``, ``full_end`` and ``end``, counted in tiles of queries. Only
      the tiles from ``begin`` to ``end`` see any of these keys. Those from ``full_begin`` to
      ``full_end`` see all of them, and so need no mask.
    """
    borders = (0, context_len, keys)
    plans = []
    for span, (start, stop) in enumerate(spans.reshape(2, 2, -1, tiling.queries)):
        query_tiles = len(start)
        first_key = np.arange(borders[span], borders[span + 1], tiling.keys)[:, None]
        end_key = first_key + tiling.keys
        earliest_start = np.where(start < stop, start, keys).min(1)
        # Both are [key tiles, query tiles].
        sees_any = (earliest_start < end_key) & (first_key < stop.max(1))
        sees_all = (start.max(1) <= first_key) & (end_key <= stop.min(1))

        begin = sees_any.argmax(1)
        end = np.where(sees_any.any(1), query_tiles - sees_any[:, ::-1].argmax(1), 0)
        full_begin = np.where(sees_all.any(1), sees_all.argmax(1), end)
        before_full = np.arange(query_tiles) < full_begin[:, None]
        full_end = np.logical_and.accumulate(sees_all | before_full, axis=1).sum(1)
        columns = [
            np.full_like(begin, span),
            first_key[:, 0],
            np.minimum(end_key[:, 0], borders[span + 1]),
            begin,
            full_begin,
            full_end,
            end,
        ]
        plans.append(np.stack(columns, 1))
    plan = np.concatenate(plans)
    work = plan[:, 6] - plan[:, 3]
    return plan[np.argsort(-work, kind="stable")]


def attend_spans(
    query: Tensor,  # [queries, heads, head_dim]
    key: Tensor,  # [keys, kv_heads, head_dim]
    value: Tensor,
    mask: SpanMask,
) -> Tensor:
    """Return [queries, heads * head_dim]."""
    output = _SpanAttention.apply(query.contiguous(), key.contiguous(), value.contiguous(), mask)
    return output.flatten(1)


class _SpanAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: SpanMask) -> Tensor:
        from ds_dflash.kernels import span_attention_triton as kernels

        tilings = TILINGS[query.shape[-1]]
        output, lse = kernels.forward(query, key, value, mask.spans, tilings.forward)
        ctx.save_for_backward(query, key, value, output, lse, mask.spans, mask.key_tiles)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        from ds_dflash.kernels import span_attention_triton as kernels

        query, key, value, output, lse, spans, key_tiles = ctx.saved_tensors
        grad_output = grad_output.contiguous()
        tilings = TILINGS[query.shape[-1]]
        grad_query, deltas = kernels.query_gradient(
            query, key, value, grad_output, lse, spans, output, tilings.query_gradient
        )
        grad_key, grad_value = kernels.key_gradients(
            query, key, value, grad_output, lse, spans, deltas, key_tiles, tilings.key_gradients
        )
        return grad_query, grad_key, grad_value, None
