"""Which parts of a target's layer run in FP8 when asked."""

from torch import nn

from ds_dflash.kernels.experts import FrozenExperts
from ds_dflash.kernels.fp8 import ALIGNMENT, FrozenLinear
from ds_dflash.target.packed_delta import is_delta_mixer

_WIDE_IN_DELTA = "in_proj_qkv", "in_proj_z", "out_proj"


def fp8_linears(layer: nn.Module) -> dict[str, nn.Linear]:
    """Not routers, which are narrow, nor what decides how a recurrent mixer forgets."""
    mixer = getattr(layer, "linear_attn", None)
    wide = {getattr(mixer, name) for name in _WIDE_IN_DELTA if is_delta_mixer(mixer)}
    return {
        name: module
        for name, module in layer.named_modules()
        if type(module) is nn.Linear
        and (module in wide or {"linear_attn", "gate", "router"}.isdisjoint(name.split(".")))
        and module.in_features % ALIGNMENT == module.out_features % ALIGNMENT == 0
    }


def fp8_values(layer: nn.Module) -> int:
    """How many of the layer's parameters are stored in one byte."""
    stacks = (
        weight
        for experts in _experts(layer).values()
        for weight in experts.parameters()
        if weight.dim() == 3
    )
    return sum(
        weight.numel()
        for weight in (*stacks, *(linear.weight for linear in fp8_linears(layer).values()))
    )


def cast_to_fp8(layer: nn.Module) -> None:
    for name, linear in fp8_linears(layer).items():
        layer.set_submodule(name, FrozenLinear(linear))
    for name, experts in _experts(layer).items():
        layer.set_submodule(name, FrozenExperts(experts))


def _experts(layer: nn.Module) -> dict[str, nn.Module]:
    return {name: module for name, module in layer.named_modules() if FrozenExperts.suits(module)}
