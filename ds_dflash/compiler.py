"""``torch.compile`` under the rules that keep it safe.

Compiled code runs on the main thread only, its shapes are static unless marked otherwise, and
nothing is compiled once training has begun.
"""

import functools
import os
import socket
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from types import CodeType
from typing import Any

import torch

from ds_dflash.config.schema import Backend
from ds_dflash.torch_private import (
    drop_graphs,
    is_fx_tracing,
    keep_compile_workers,
    mark_dynamic,
    tensors_in,
)

# This optimisation would fuse a norm's weight gradient with the transposing FP8 cast, into a kernel
# that is several times slower than the two separate ones.
_INDUCTOR_OPTIONS: Any = {"triton.mix_order_reduction": False}


class CompiledCodeError(RuntimeError):
    """Compiled code was entered where ``torch.compile``'s process-wide state cannot be trusted."""


class Compiler:
    """Compiles functions whole: a graph break is an error, not a silent stretch of eager code."""

    def __init__(
        self, backend: Backend, device: torch.device, cache_dir: Path | None = None
    ) -> None:
        self.backend = backend
        self.sparse = backend == "inductor" and device.type == "cuda"
        """Whether attention can use block masks. Only inductor on a GPU has a kernel for them."""
        self._compiled_code: set[CodeType] = set()
        if backend == "inductor":
            keep_compile_workers()
        if cache_dir is not None:
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache_dir.absolute())
            # Triton's cache is not safe for writers on several hosts. Inductor's own holds copies
            # of a graph's kernels, so the hosts still share those.
            triton_cache = cache_dir.absolute() / "triton" / socket.gethostname()
            os.environ.setdefault("TRITON_CACHE_DIR", str(triton_cache))

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Compile ``function`` for static shapes."""
        if self.backend == "none":
            return function
        self._compiled_code.add(function.__code__)
        options = _INDUCTOR_OPTIONS if self.backend == "inductor" else None
        compiled = torch.compile(
            function, backend=self.backend, fullgraph=True, dynamic=False, options=options
        )

        @functools.wraps(function)
        def guarded(*args: Any) -> Any:
            _check_safe_to_call(function.__qualname__)
            return compiled(*args)

        return guarded

    def with_dynamic_axis(self, function: Callable[..., Any], axis: int) -> Callable[..., Any]:
        """Compile ``function`` into one graph for all sizes of ``axis``, in every tensor passed."""
        if self.backend == "none":
            return function
        compiled = self(function)

        def call(*args: Any) -> Any:
            for tensor in tensors_in(args):
                if tensor.dim() > axis:
                    mark_dynamic(tensor, axis)
            return compiled(*args)

        return call

    def forget(self) -> None:
        """Drop the graphs of the functions that this object has compiled.

        torch allows each function only a few graphs, which would limit the number of runs in one
        process.
        """
        for code in self._compiled_code:
            drop_graphs(code)


def room_for_graphs() -> AbstractContextManager[None]:
    """Lift torch's limit on a function's graphs, which those of earlier phases count towards."""
    return torch.compiler.config.patch(recompile_limit=256)  # type: ignore[attr-defined]


def compiling_allowed() -> AbstractContextManager[None]:
    """A block in which ``forbid_compiling`` holds only from its call to the block's end."""
    return torch.compiler.set_stance("default")


def forbid_compiling() -> None:
    """Make any later call that fits no compiled graph an error, which names the failed guard."""
    torch.compiler.set_stance("fail_on_recompile")


def _check_safe_to_call(name: str) -> None:
    thread = threading.current_thread()
    if thread is not threading.main_thread():
        raise CompiledCodeError(
            f"The compiled function {name} was called from the thread '{thread.name}'. "
            "torch.compile keeps process-wide state, so one thread's FX tracing breaks another's "
            "compiled code. Call it from the main thread, and give concurrent work a process of "
            "its own."
        )
    if is_fx_tracing():
        raise CompiledCodeError(
            f"The compiled function {name} was called while an FX trace is running in this "
            "process, perhaps in another thread. Finish the trace first, or move it to another "
            "process."
        )
