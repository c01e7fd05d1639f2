"""Which parts of a target's layer run in FP8 under ``target.precision: fp8``.

A *delta mixer* is the Gated DeltaNet module of a recurrent layer; see linear_attention.py.
"""

from torch import nn

from ds_dflash.kernels.experts import FrozenExperts
from ds_dflash.kernels.fp8 import ALIGNMENT, FrozenLinear
from ds_dflash.target.linear_attention import is_delta_mixer

_LARGE_DELTA_PROJECTIONS = ("in_proj_qkv", "in_proj_z", "out_proj")
_KEPT_IN_BF16 = {"linear_attn", "gate", "router"}
"""Linear modules under these names stay in bf16, except ``_LARGE_DELTA_PROJECTIONS``. The routers
of experts are narrow, and a mixer's small projections decide how its state decays."""


def cast_to_fp8(layer: nn.Module) -> None:
    """Replace the layer's large linear modules and its experts with FP8 ones."""
    for name, linear in _fp8_linears(layer).items():
        layer.set_submodule(name, FrozenLinear(linear))
    for name, experts in _fp8_experts(layer).items():
        layer.set_submodule(name, FrozenExperts(experts))


def count_fp8_parameters(layer: nn.Module) -> int:
    """How many of the layer's parameters ``cast_to_fp8`` would store in one byte."""
    count = sum(linear.weight.numel() for linear in _fp8_linears(layer).values())
    for experts in _fp8_experts(layer).values():
        count += sum(weight.numel() for weight in experts.parameters() if weight.dim() == 3)
    return count


def _fp8_linears(layer: nn.Module) -> dict[str, nn.Linear]:
    mixer = getattr(layer, "linear_attn", None)
    large_in_mixer = set()
    if is_delta_mixer(mixer):
        large_in_mixer = {getattr(mixer, name) for name in _LARGE_DELTA_PROJECTIONS}
    linears = {}
    for name, module in layer.named_modules():
        if type(module) is not nn.Linear:
            continue
        is_wanted = module in large_in_mixer or _KEPT_IN_BF16.isdisjoint(name.split("."))
        is_aligned = module.in_features % ALIGNMENT == 0 and module.out_features % ALIGNMENT == 0
        if is_wanted and is_aligned:
            linears[name] = module
    return linears


def _fp8_experts(layer: nn.Module) -> dict[str, nn.Module]:
    return {name: module for name, module in layer.named_modules() if FrozenExperts.suits(module)}
