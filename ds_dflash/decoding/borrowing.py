"""Making someone's model fast without changing what it computes for them, or holding its weights twice."""

import copy
from collections.abc import Callable
from itertools import chain, pairwise
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ds_dflash.compiler import Compiler
from ds_dflash.kernels.fp8 import FrozenLinear
from ds_dflash.torch_private import mark_dynamic, tensors_in

Model = TypeVar("Model", bound=nn.Module)
_SAME_INPUT = [
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"),
]
_BY_OUTPUT = {nn.Linear: ("weight", "bias"), FrozenLinear: ("cast", "scale", "bias")}
"""For each kind of linear layer, its tensors that have a row for each output."""


def borrow(model: Model) -> Model:
    """A copy of the modules, which may be changed, around the same tensors."""
    loose = (
        value
        for module in model.modules()
        for value in vars(module).values()
        if isinstance(value, Tensor)
    )
    return copy.deepcopy(
        model, {id(tensor): tensor for tensor in chain(model.parameters(), model.buffers(), loose)}
    )


def over_any_length(
    compiler: Compiler, function: Callable[..., Any], axis: int
) -> Callable[..., Any]:
    """One graph serves all numbers of tokens, which count along ``axis`` of every tensor that is passed."""
    if compiler.backend == "none":
        return function
    compiled = compiler(function)

    def call(*args: Any) -> Any:
        for tensor in tensors_in(args):
            if tensor.dim() > axis:
                mark_dynamic(tensor, axis)
        return compiled(*args)

    return call


def join_products(layer: nn.Module) -> None:
    """Where linear layers read one input, one product serves them all. A small one cannot fill a GPU's memory bus."""
    for module in list(layer.modules()):
        for names in _SAME_INPUT:
            parts = [getattr(module, name, None) for name in names]
            kinds = {(type(part), getattr(part, "bias", None) is None) for part in parts}
            if len(kinds) == 1 and type(parts[0]) in _BY_OUTPUT:
                joint = _Joint(parts)
                for index, name in enumerate(names):
                    setattr(module, name, _JointPart(joint, index))


class _Joint(nn.Module):
    def __init__(self, parts: list[Any]) -> None:
        super().__init__()
        names, self.whole = _BY_OUTPUT[type(parts[0])], parts[0]
        self.sizes = [len(getattr(part, names[0])) for part in parts]
        self.pending: dict[int, Tensor] = {}
        for name in names:
            if getattr(self.whole, name) is not None:
                joined = _end_to_end([getattr(part, name) for part in parts])
                setattr(self.whole, name, nn.Parameter(joined, requires_grad=False))


class _JointPart(nn.Module):
    """Whichever part is called first computes them all."""

    def __init__(self, joint: _Joint, index: int) -> None:
        super().__init__()
        self.joint, self.index = joint, index

    def forward(self, x: Tensor) -> Tensor:
        joint = self.joint
        if self.index not in joint.pending:
            joint.pending = dict(enumerate(joint.whole(x).split(joint.sizes, -1)))
        return joint.pending.pop(self.index)


def _end_to_end(tensors: list[Tensor]) -> Tensor:
    """The tensors become views of the result, unless an earlier call has made them that."""
    first, rows = tensors[0].data, [len(tensor) for tensor in tensors]
    storages = {tensor.untyped_storage().data_ptr() for tensor in tensors}
    if len(storages) == 1 and all(
        a.data_ptr() + a.nbytes == b.data_ptr() for a, b in pairwise(tensors)
    ):
        return first.as_strided((sum(rows), *first.shape[1:]), first.stride())
    joined = torch.cat([tensor.data for tensor in tensors])
    for tensor, view in zip(tensors, joined.split(rows), strict=True):
        tensor.data = view
    return joined
