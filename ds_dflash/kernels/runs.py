"""The drafter's attention on a Hopper GPU, forward and backward. ``attention.attend`` is its twin everywhere else.

Each slot sees two runs of keys: one in the context, and one among the slots, whose keys follow the context's.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ds_dflash.kernels.attention import Spans, on_hopper
from ds_dflash.kernels.transfer import to_device


class Tiling(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


# The fastest of a dozen on an H100. By the size of a head: for the output, the queries' gradient, and the keys'
# and values' gradients.
TILINGS = {
    64: (Tiling(64, 64, 4, 2), Tiling(64, 32, 4, 3), Tiling(32, 64, 4, 3)),
    128: (Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 2), Tiling(64, 64, 4, 2)),
}
_LARGEST_TILE = 128


class Runs(NamedTuple):
    """A mask. Both are int32."""

    spans: Tensor
    """As ``Spans``, with the last query repeated to fill the tiles, and with an empty run as (0, 0)."""
    key_tiles: Tensor
    """What ``plan_key_tiles`` returns."""


def is_tuned(head_dim: int, dtype: torch.dtype) -> bool:
    """Whether this GPU and these heads are the kind on which the tilings were measured."""
    return head_dim in TILINGS and dtype == torch.bfloat16 and on_hopper()


def make_runs(spans: Spans, keys: int, head_dim: int, device: torch.device) -> Runs:
    queries = spans.shape[-1]
    spans = np.pad(
        spans * (spans[:, :1] < spans[:, 1:]),
        ((0, 0), (0, 0), (0, -queries % _LARGEST_TILE)),
        mode="edge",
    )
    plan = plan_key_tiles(spans, (0, keys - queries, keys), TILINGS[head_dim][2])
    return Runs(*(to_device(part.astype(np.int32), device) for part in (spans, plan)))


def plan_key_tiles(
    spans: Spans, borders: tuple[int, int, int], tiling: Tiling
) -> NDArray[np.int64]:
    """[tiles of keys, 7], the dearest first. Run r lies between ``borders`` r and r + 1.

    A line has the run, the tile's first key and its end. Four edges follow, in tiles of queries: only those between
    the outer two see any of the keys, and those between the inner two see all.
    """
    plans = []
    for run, (start, stop) in enumerate(spans.reshape(2, 2, -1, tiling.queries)):
        first = np.arange(borders[run], borders[run + 1], tiling.keys)[:, None]
        end = first + tiling.keys
        touched = (np.where(start < stop, start, borders[2]).min(1) < end) & (first < stop.max(1))
        whole = (start.max(1) <= first) & (end <= stop.min(1))
        begin, finish = (
            touched.argmax(1),
            touched.any(1) * (len(start) - touched[:, ::-1].argmax(1)),
        )
        inner = np.where(whole.any(1), whole.argmax(1), finish)
        unbroken = np.logical_and.accumulate(
            whole | (np.arange(len(start)) < inner[:, None]), axis=1
        ).sum(1)
        limits = np.full_like(begin, run), first[:, 0], np.minimum(end[:, 0], borders[run + 1])
        plans.append(np.stack([*limits, begin, inner, unbroken, finish], 1))
    plan = np.concatenate(plans)
    return plan[np.argsort(plan[:, 3] - plan[:, 6], kind="stable")]


def attend_runs(query: Tensor, key: Tensor, value: Tensor, runs: Runs) -> Tensor:
    """From [queries, heads, head_dim] and two of [keys, kv_heads, head_dim], to [queries, heads * head_dim]."""
    return _Attention.apply(query.contiguous(), key.contiguous(), value.contiguous(), runs).flatten(
        1
    )


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, runs: Runs) -> Tensor:
        from ds_dflash.kernels import runs_triton

        output, lse = runs_triton.forward(
            query, key, value, runs.spans, TILINGS[query.shape[-1]][0]
        )
        ctx.save_for_backward(query, key, value, output, lse, *runs)
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        from ds_dflash.kernels import runs_triton

        query, key, value, output, lse, spans, key_tiles = ctx.saved_tensors
        given, tilings = (
            (query, key, value, upstream.contiguous(), lse, spans),
            TILINGS[query.shape[-1]],
        )
        for_query, shifts = runs_triton.query_gradient(*given, output, tilings[1])
        return for_query, *runs_triton.key_gradients(*given, shifts, key_tiles, tilings[2]), None
