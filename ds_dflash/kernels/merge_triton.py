"""The Triton kernel that joins attention over two sets of keys into attention over both."""

import triton
import triton.language as tl
from torch import Tensor

_HEADS = 16
"""A program takes this many (query, head) pairs."""


@triton.jit(do_not_specialize=["queries"])
def _merge_kernel(
    output: tl.tensor,
    lse: tl.tensor,
    other_output: tl.tensor,
    other_lse: tl.tensor,
    queries: tl.int32,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    pairs = tl.program_id(0) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    exists = pairs < queries * HEADS
    lse_offsets = pairs % HEADS * queries + pairs // HEADS
    own = tl.load(lse + lse_offsets, exists)
    other = tl.load(other_lse + lse_offsets, exists)
    share = tl.sigmoid(other - own)

    dims = tl.arange(0, BLOCK_DIM)[None]
    offsets = pairs[:, None].to(tl.int64) * DIM + dims
    mask = exists[:, None] & (dims < DIM)
    values = tl.load(output + offsets, mask).to(tl.float32)
    other_values = tl.load(other_output + offsets, mask).to(tl.float32)
    tl.store(output + offsets, values + share[:, None] * (other_values - values), mask)


def merge(output: Tensor, lse: Tensor, other_output: Tensor, other_lse: Tensor) -> None:
    """Add the other keys' share to ``output`` [queries, heads, dim]. All four are contiguous.

    Each ``lse`` [heads, queries] is the log-sum-exp of the scores behind its output.
    """
    queries, heads, dim = output.shape
    _merge_kernel[(triton.cdiv(queries * heads, _HEADS),)](
        output,
        lse,
        other_output,
        other_lse,
        queries,
        heads,
        dim,
        _HEADS,
        triton.next_power_of_2(dim),
    )
