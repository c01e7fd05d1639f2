"""The tiles of ``flex_attention`` for each GPU, and the widest heads that any tiles hold.

A kernel keeps its tiles in shared memory, of which one program can have 227 KB on an H100 or B200,
163 KB on an A100, and 99 KB on the other GPUs since Ampere. ``tests/stress/other_gpus.py`` compiles
the kernels for each of those.
"""

from typing import Any

import torch
from torch import Tensor, cuda

_A100_SHARED_BYTES = 163 * 1024
_H100_SHARED_BYTES = 227 * 1024
NARROWEST_HEAD = 16
"""``flex_attention`` takes no narrower heads."""


def _forward(queries: int, keys: int, stages: int) -> dict[str, int]:
    return {
        "fwd_BLOCK_M": queries,
        "fwd_BLOCK_N": keys,
        "fwd_num_stages": stages,
        "fwd_num_warps": 4,
    }


def _backward(stepped: int, held: int, stages: int) -> dict[str, int]:
    """A program holds a tile of keys and steps through the queries, or the other way round."""
    return {
        "bwd_BLOCK_M1": stepped,
        "bwd_BLOCK_N1": held,
        "bwd_BLOCK_M2": held,
        "bwd_BLOCK_N2": stepped,
        "bwd_num_stages": stages,
        "bwd_num_warps": 4,
    }


# These were measured on our masks, whose spans are too short for the tiles that inductor would
# choose.
_TUNED_ON_HOPPER = {**_forward(64, 64, stages=3), **_backward(32, 64, stages=3)}


@torch.compiler.assume_constant_result
def on_hopper() -> bool:
    return cuda.is_available() and cuda.get_device_capability() == (9, 0)


@torch.compiler.assume_constant_result
def shared_memory_bytes() -> int:
    """The most shared memory that one program can have on this process's GPU. 0 without one."""
    if not cuda.is_available():
        return 0
    properties: Any = cuda.get_device_properties(cuda.current_device())
    return properties.shared_memory_per_block_optin


def is_tuned(query: Tensor) -> bool:
    """Return whether our tile sizes were measured for this head size, dtype and GPU."""
    return query.shape[-1] == 128 and query.dtype == torch.bfloat16 and on_hopper()


def widest_head(dtype: torch.dtype, shared_bytes: int) -> int:
    """The widest head whose smallest tiles fit, in training and in decoding."""
    head_bytes = 2048 if shared_bytes >= _A100_SHARED_BYTES else 1024
    return head_bytes // dtype.itemsize


def flex_tiles(query: Tensor) -> dict[str, int]:
    """Return the ``kernel_options`` that set the tiles. Inductor chooses those that are missing."""
    if is_tuned(query):
        return _TUNED_ON_HOPPER
    head_dim = query.shape[-1]
    head_bytes = head_dim * query.element_size()
    if _inductors_tiles_fit(head_dim, head_bytes):
        return {}

    # These fit 99 KB. For fp32, and for heads over 256, inductor's backward tiles are the smallest.
    if head_bytes > 512:
        return _forward(32, 32, stages=1)
    if query.dtype == torch.float32:
        return _forward(32, 32, stages=2)
    if head_bytes > 256:
        return {**_forward(32, 32, stages=2), **_backward(32, 32, stages=1)}
    return {**_forward(64, 64, stages=2), **_backward(32, 64, stages=2)}


def _inductors_tiles_fit(head_dim: int, head_bytes: int) -> bool:
    shared_bytes = shared_memory_bytes()
    if shared_bytes < _A100_SHARED_BYTES or head_dim > 256:
        return False
    if head_dim in (64, 128, 256):
        return True
    # It has tiles of their own for those three sizes only. For the others it takes 64 by 64.
    return head_bytes <= (512 if shared_bytes >= _H100_SHARED_BYTES else 256)
