"""Adapts the caller's model for decoding, without changing its results or copying its weights."""

import copy
from itertools import pairwise
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ds_dflash.kernels.fp8 import FrozenLinear

Model = TypeVar("Model", bound=nn.Module)
_FUSABLE = [
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"),
]
"""The names of linear layers that read the same input."""
_PER_OUTPUT_TENSORS = {nn.Linear: ("weight", "bias"), FrozenLinear: ("cast", "scale", "bias")}
"""For each kind of linear layer, its tensors whose first dimension counts the outputs.

``FrozenLinear`` is our FP8 layer, whose ``cast`` is its weight in FP8.
"""


def copy_sharing_weights(model: Model) -> Model:
    """Return a copy of ``model`` whose modules may be changed, but whose tensors are shared."""
    tensors = [*model.parameters(), *model.buffers()]
    for module in model.modules():
        tensors += [value for value in vars(module).values() if isinstance(value, Tensor)]
    return copy.deepcopy(model, memo={id(tensor): tensor for tensor in tensors})


def fuse_linears(layer: nn.Module) -> None:
    """Make one matrix product of the linear layers that read the same input.

    A small product cannot use all of a GPU's memory bandwidth.
    """
    for module in list(layer.modules()):
        for names in _FUSABLE:
            parts = [getattr(module, name, None) for name in names]
            if _can_fuse(parts):
                fused = _FusedLinear(parts)
                for index, name in enumerate(names):
                    setattr(module, name, _FusedPart(fused, index))


def _can_fuse(parts: list[Any]) -> bool:
    types = {type(part) for part in parts}
    if len(types) > 1 or type(parts[0]) not in _PER_OUTPUT_TENSORS:
        return False
    has_bias = [part.bias is not None for part in parts]
    return all(has_bias) or not any(has_bias)


class _FusedLinear(nn.Module):
    """Holds one linear layer with the outputs of all ``parts``, which are the layers to fuse.

    ``pending`` keeps each part's output, by the part's index, until its ``_FusedPart`` is called.
    """

    def __init__(self, parts: list[Any]) -> None:
        super().__init__()
        names = _PER_OUTPUT_TENSORS[type(parts[0])]
        self.linear = parts[0]
        self.sizes = [len(getattr(part, names[0])) for part in parts]
        self.pending: dict[int, Tensor] = {}
        for name in names:
            if getattr(self.linear, name) is not None:
                joined = _concatenate_in_place([getattr(part, name) for part in parts])
                setattr(self.linear, name, nn.Parameter(joined, requires_grad=False))


class _FusedPart(nn.Module):
    """Replaces one of the fused layers. Whichever is called first computes the outputs of all."""

    def __init__(self, fused: _FusedLinear, index: int) -> None:
        super().__init__()
        self.fused = fused
        self.index = index

    def forward(self, x: Tensor) -> Tensor:
        fused = self.fused
        if self.index not in fused.pending:
            fused.pending = dict(enumerate(fused.linear(x).split(fused.sizes, -1)))
        return fused.pending.pop(self.index)


def _concatenate_in_place(tensors: list[Tensor]) -> Tensor:
    """Concatenate the tensors and make them views of the result, so no weight is held twice."""
    first = tensors[0].data
    sizes = [len(tensor) for tensor in tensors]
    storages = {tensor.untyped_storage().data_ptr() for tensor in tensors}
    adjacent = all(a.data_ptr() + a.nbytes == b.data_ptr() for a, b in pairwise(tensors))
    if len(storages) == 1 and adjacent:
        # An earlier engine on the same model has joined them already.
        return first.as_strided((sum(sizes), *first.shape[1:]), first.stride())
    joined = torch.cat([tensor.data for tensor in tensors])
    for tensor, view in zip(tensors, joined.split(sizes), strict=True):
        tensor.data = view
    return joined
