"""Keeping GPU kernels away from CPU tensors, which transformers does by itself only from release 5.25."""

import functools
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import transformers
from torch import Tensor, nn

_CHOOSES_BY_DEVICE = tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 25)
_REPLACED = (
    "torch_chunk_gated_delta_rule",
    "torch_recurrent_gated_delta_rule",
    "causal_conv1d_fn",
    "causal_conv1d_update",
)
"""transformers sends every call of these to fla-core or causal-conv1d, if that is installed."""


def allow_cpu(model: nn.Module) -> None:
    """Let the model's recurrent mixers run on CPU tensors, whatever is installed."""
    for name in {type(part).__module__ for part in model.modules()}:
        if name.startswith("transformers.models."):
            allow_cpu_in(sys.modules[name])


@functools.cache
def allow_cpu_in(modeling: ModuleType) -> None:
    """The same for one of transformers' modeling files."""
    if _CHOOSES_BY_DEVICE:
        return
    for name in _REPLACED:
        if function := getattr(modeling, name, None):
            setattr(modeling, name, _by_device(function))


def _by_device(installed: Callable[..., Any]) -> Callable[..., Any]:
    wrapped = installed
    if isinstance(installed, nn.Module):
        # The kernels package has made a module of it.
        wrapped = inspect.getclosurevars(type(installed).forward).nonlocals["func"]
    plain = inspect.unwrap(wrapped)
    parameters = inspect.signature(plain).parameters

    def call(*args: Any, **kwargs: Any) -> Any:
        first = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        if first.device.type != "cpu":
            return installed(*args, **kwargs)
        return plain(*args, **{key: value for key, value in kwargs.items() if key in parameters})

    return call
