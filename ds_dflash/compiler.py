"""``torch.compile`` under the rules that keep it safe: one thread, static shapes, and no compiling once trained on."""

import functools
import os
import threading
from collections.abc import Callable
from pathlib import Path
from types import CodeType
from typing import Any

import torch

from ds_dflash.config.schema import Backend
from ds_dflash.torch_private import drop_graphs, is_fx_tracing

# It would fuse a norm's weight gradient with the transposing FP8 cast, into a kernel several times slower than the two.
_INDUCTOR_OPTIONS: Any = {"triton.mix_order_reduction": False}


class CompiledCodeError(RuntimeError):
    """Compiled code was entered where ``torch.compile``'s process-wide state cannot be trusted."""


class Compiler:
    """Compiles functions whole: a graph break is an error, not a silent stretch of eager code."""

    def __init__(
        self, backend: Backend, device: torch.device, cache_dir: Path | None = None
    ) -> None:
        self.backend, self._codes = backend, set[CodeType]()
        self.sparse = backend == "inductor" and device.type == "cuda"
        """Whether attention can use block masks: only inductor on a GPU has a kernel for them."""
        if cache_dir is not None:
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache_dir.absolute())
            os.environ["TRITON_CACHE_DIR"] = str(cache_dir.absolute() / "triton")

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if self.backend == "none":
            return function
        self._codes.add(function.__code__)
        options = _INDUCTOR_OPTIONS if self.backend == "inductor" else None
        compiled = torch.compile(
            function, backend=self.backend, fullgraph=True, dynamic=False, options=options
        )

        @functools.wraps(function)
        def guarded(*args: Any) -> Any:
            _check_entry(function.__qualname__)
            return compiled(*args)

        return guarded

    def forget(self) -> None:
        """Drop the graphs. torch allows each function only a few, which would limit the runs in one process."""
        for code in self._codes:
            drop_graphs(code)


def forbid_compiling() -> None:
    """From now on a call that no compiled graph fits raises an error, which names the guard that failed."""
    torch.compiler.set_stance("fail_on_recompile")


def _check_entry(name: str) -> None:
    thread = threading.current_thread()
    if thread is not threading.main_thread():
        raise CompiledCodeError(
            f"The compiled function {name} was called from the thread '{thread.name}'. torch.compile keeps "
            "process-wide state, so one thread's FX tracing breaks another's compiled code. Call it from the main "
            "thread, and give concurrent work a process of its own."
        )
    if is_fx_tracing():
        raise CompiledCodeError(
            f"The compiled function {name} was called while an FX trace is running in this process, perhaps in "
            "another thread. Finish the trace first, or move it to another process."
        )
