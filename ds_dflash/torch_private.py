"""Wrappers for every private torch API that we use, where no public one serves.

Check these first when torch is upgraded.
"""

from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch.fx._symbolic_trace import is_fx_symbolic_tracing
from torch.utils._pytree import tree_leaves


def tensors_in(nested: Any) -> list[Tensor]:
    """Return the tensors at any depth of nested tuples, lists and dicts."""
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, Tensor)]


def base_of(tensor: Tensor) -> Tensor:
    """Return the tensor that this one is a view of, or the tensor itself if it is no view."""
    return tensor if tensor._base is None else tensor._base


def scaled_mm(
    left: Tensor, right: Tensor, left_scale: Tensor, right_scale: Tensor, fast: bool
) -> Tensor:
    """Multiply two scaled FP8 matrices into a bf16 one.

    In torch 2.11 the public ``scaled_mm`` has no CPU kernel, and inductor does not lower it.
    """
    return torch._scaled_mm(
        left, right, left_scale, right_scale, out_dtype=torch.bfloat16, use_fast_accum=fast
    )


def cudnn_attention(
    query: Tensor, key: Tensor, value: Tensor, scale: float, causal: bool
) -> tuple[Tensor, Tensor]:
    """Run cuDNN's attention on [1, heads, tokens, dim], and return the scores' log-sum-exp too.

    The public ``scaled_dot_product_attention`` does not return it.
    """
    results = torch.ops.aten._scaled_dot_product_cudnn_attention(
        query, key, value, None, True, is_causal=causal, scale=scale
    )
    return results[0], results[1]


def keep_compile_workers() -> None:
    """Stop inductor from ending its idle worker processes. Call it before the first compile.

    It ends them after a minute, and forks new ones for the next graph. In torch 2.11 that hangs for
    ever if the two come close together, as they may in a job that compiles in several phases.
    """
    from torch._inductor import config

    config.quiesce_async_compile_pool = False


def is_fx_tracing() -> bool:
    """Whether an FX trace is running: in any thread before torch 2.14, in this one since then."""
    return is_fx_symbolic_tracing()


def mark_dynamic(tensor: Tensor, axis: int) -> None:
    """Have the compiler treat the size of ``axis`` as a variable, where it can."""
    torch._dynamo.maybe_mark_dynamic(tensor, axis)


def drop_graphs(code: CodeType) -> None:
    """Drop the compiled graphs of one function.

    ``torch.compiler.reset`` would also drop the graphs of a program that calls us.
    """
    torch._dynamo.reset_code(code)


def compile_counts() -> dict[str, int]:
    """Count the graphs that this process has traced, and inductor's cache hits and misses."""
    from torch._dynamo.utils import counters

    return {
        "graphs": counters["stats"]["unique_graphs"],
        "cache_hits": counters["inductor"]["fxgraph_cache_hit"],
        "cache_misses": counters["inductor"]["fxgraph_cache_miss"],
    }


def backend_of(group: Any, device: torch.device) -> Any:
    """Return a process group's backend for ``device``. Only a backend reports its error state."""
    return group._get_backend(device)
