"""Translating between ``Drafter``'s tensors, some of which are fused, and those of the served file."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ds_dflash.drafter.model import blank_drafter
from ds_dflash.drafter.shape import DrafterShape
from ds_dflash.drafter.variants import variant_class
from ds_dflash.errors import UserError

_PARTS = {
    "kv_proj": ("self_attn.k_proj", "self_attn.v_proj"),
    "gate_up_proj": ("mlp.gate_proj", "mlp.up_proj"),
    "down_proj": ("mlp.down_proj",),
    **{name: (f"self_attn.{name}",) for name in ("q_proj", "o_proj", "q_norm", "k_norm")},
}
TARGET_COPIES = ("embed_tokens.weight", "lm_head.weight")
"""Some trainers store the target's frozen ends beside the drafter."""
_NOT_THE_DRAFTERS = (
    *TARGET_COPIES,
    "verifier_lm_head.weight",
    "verifier_norm.weight",
    "t2d",
    "d2t",
)


def _served_names(name: str) -> list[str]:
    path = name.split(".")
    if path[0] != "layers" or path[2] not in _PARTS:
        return [name]
    return [f"layers.{path[1]}.{part}.{path[3]}" for part in _PARTS[path[2]]]


def to_served(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Views of ``weights`` under the standard names."""
    served: dict[str, Tensor] = {}
    for name, tensor in weights.items():
        names = _served_names(name)
        served.update(zip(names, tensor.chunk(len(names)), strict=True))
    return served


def blank_weights(shape: DrafterShape) -> dict[str, Tensor]:
    return blank_drafter(shape).state_dict()


def standard_name(stored: str) -> str:
    """Undo the prefix and the suffix that saving through a transformers class can add."""
    return stored.removeprefix("model.").replace("_codebook.weight", "_codebook")


def draft_vocabulary(stored: Mapping[str, Tensor], vocab_size: int) -> Tensor | None:
    """The target's ids that a drafter with a reduced vocabulary can propose."""
    if "d2t" not in stored:
        return None
    ids = stored["d2t"].long() + torch.arange(len(stored["d2t"]))
    if not 0 <= ids.min() <= ids.max() < vocab_size:
        raise UserError(f"its d2t table points outside the vocabulary of {vocab_size}")
    return ids if len(ids) < vocab_size else None


def from_served(shape: DrafterShape, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A state dict for ``Drafter(shape)``. Every stored tensor must have a place in it."""
    blank = blank_weights(shape)
    expected = to_served(blank)
    found = {name: tensor for name, tensor in stored.items() if name not in _NOT_THE_DRAFTERS}
    if extra := sorted(found.keys() - expected.keys()):
        raise UserError(
            f"it has tensors that a {shape.variant} drafter does not compute with, such as {extra[0]}"
        )
    variant_class(shape.variant)(shape).complete(found, draft_vocabulary(stored, shape.vocab_size))
    for name, like in expected.items():
        if name not in found:
            raise UserError(f"the tensor {name} is missing; download or export it again")
        if found[name].shape != like.shape:
            raise UserError(
                f"{name} has size {list(found[name].shape)}, but config.json implies {list(like.shape)}"
            )
        if not found[name].is_floating_point() or found[name].itemsize < 2:
            raise UserError(
                f"{name} is quantised as {found[name].dtype}; name the drafter's unquantised release"
            )
        if not found[name].isfinite().all():
            raise UserError(f"{name} holds NaN or infinity; export an earlier checkpoint")
    return {name: torch.cat([found[part] for part in _served_names(name)]) for name in blank}
