"""Every private name of torch that we use, because no public one serves. Check these first under a new torch."""

from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch.fx._symbolic_trace import is_fx_symbolic_tracing
from torch.utils._pytree import tree_leaves


def tensors_in(nested: Any) -> list[Tensor]:
    """At any depth of tuples, lists and dicts."""
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, Tensor)]


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def scaled_mm(
    left: Tensor, right: Tensor, left_scale: Tensor, right_scale: Tensor, fast: bool
) -> Tensor:
    """In bf16. In torch 2.11 the public ``scaled_mm`` has no CPU kernel, and inductor does not lower it."""
    return torch._scaled_mm(
        left, right, left_scale, right_scale, out_dtype=torch.bfloat16, use_fast_accum=fast
    )


def is_fx_tracing() -> bool:
    """Before torch 2.14 a trace in any thread counts, and since then only one in this thread."""
    return is_fx_symbolic_tracing()


def mark_dynamic(tensor: Tensor, axis: int) -> None:
    """Have the compiler take this one size as a variable, where it can."""
    torch._dynamo.maybe_mark_dynamic(tensor, axis)


def drop_graphs(code: CodeType) -> None:
    """Those of one function. ``torch.compiler.reset`` would also drop the graphs of a program that calls us."""
    torch._dynamo.reset_code(code)


def compile_counts() -> dict[str, int]:
    """Graphs traced by this process so far, and how often generated code was, or was not, found in the cache."""
    from torch._dynamo.utils import counters

    return {
        "graphs": counters["stats"]["unique_graphs"],
        "cache_hits": counters["inductor"]["fxgraph_cache_hit"],
        "cache_misses": counters["inductor"]["fxgraph_cache_miss"],
    }


def backend_of(group: Any, device: torch.device) -> Any:
    """The part of a process group that serves ``device``, which alone can be asked for its error."""
    return group._get_backend(device)
