"""A run's drafter shape, from the config, a warm start's drafter and the target."""

from typing import Any

import torch

from ds_dflash.config.models import VARIANTS, DrafterConfig
from ds_dflash.config.schema import RunConfig
from ds_dflash.data.rows.window import auto_windows
from ds_dflash.drafter.shape import DrafterShape
from ds_dflash.drafter.variants import variant_class
from ds_dflash.errors import UserError
from ds_dflash.exports.embedding_scale import is_served_unscaled
from ds_dflash.exports.files import read_shape
from ds_dflash.target.facts import TargetFacts
from ds_dflash.training.mask_token import NO_MASK_TOKEN

_FREE_IN_WARM_START = ("variant", "block_size", "sliding_window", "sliding_layers")
"""The keys that may differ from those of the drafter that a warm start begins from."""
# The fields of that drafter's shape that a warm start does not take over.
_NOT_INHERITED = {
    "num_target_layers",
    "causal_layers",
    "logit_multiplier",
    "logit_softcap",
}


def drafter_shape(config: RunConfig, facts: TargetFacts) -> DrafterShape:
    """Each size as the user gave it, else as ``drafter.init_from`` has it, else its default."""
    drafter = config.drafter
    variant = variant_class(drafter.variant)
    given = _given_sizes(drafter)
    sizes = _default_sizes(facts) | variant.default_sizes
    if not is_served_unscaled(facts.model_type):
        # transformers rounds the scale to the model's dtype, and engines must get that same number.
        dtype = torch.float32 if config.train.precision == "fp32" else torch.bfloat16
        sizes["embedding_scale"] = torch.tensor(facts.embedding_scale).to(dtype).item()
    if drafter.init_from is not None:
        sizes |= _inherited_sizes(read_shape(drafter.init_from), drafter.variant, given, facts)
    sizes |= given
    if drafter.sliding_window is None:
        sizes |= {"sliding_window": None, "sliding_layers": drafter.sliding_layers or ()}
    elif drafter.sliding_window == "auto" and not inherits_window(drafter):
        # This stands until the data has been read, which may give a smaller one.
        sizes["sliding_window"] = auto_windows(sizes["block_size"])[-1]
    has_sliding_layers = drafter.sliding_layers is not None or sizes.get("sliding_layers")
    if sizes.get("sliding_window") and not has_sliding_layers:
        sizes["sliding_layers"] = tuple(range(sizes["num_layers"]))
    return DrafterShape.model_validate(sizes | {"sample_from_anchor": variant.sample_from_anchor})


def inherits_window(drafter: DrafterConfig) -> bool:
    """Whether ``auto`` begins from the window of ``drafter.init_from``, or its lack of one."""
    return drafter.init_from is not None and drafter.sliding_layers is None


def _default_sizes(facts: TargetFacts) -> dict[str, Any]:
    last_tap = max(facts.num_layers - 3, 0)
    first_tap = min(1, last_tap)
    taps = {round(first_tap + index * (last_tap - first_tap) / 4) for index in range(5)}
    return {
        "num_layers": 5,
        "block_size": 16,
        "mask_token_id": NO_MASK_TOKEN,
        "target_layer_ids": tuple(sorted(taps)),
        "vocab_size": facts.vocab_size,
        "hidden_size": facts.hidden_size,
        "intermediate_size": facts.intermediate_size,
        "num_heads": facts.num_heads,
        "num_kv_heads": facts.num_kv_heads,
        "head_dim": facts.head_dim,
        "rms_norm_eps": facts.rms_norm_eps,
        "max_positions": facts.max_positions,
        "num_target_layers": facts.num_layers,
        "rope_parameters": {"rope_type": "default", "rope_theta": facts.rope_theta},
    }


def _given_sizes(drafter: DrafterConfig) -> dict[str, Any]:
    """The sizes that the user has set. Those of another variant are refused."""
    given = drafter.model_dump(exclude_none=True, exclude={"init_from", "variant_sizes"})
    if drafter.sliding_window == "auto":
        del given["sliding_window"]
    own = variant_class(drafter.variant).default_sizes.keys()
    for other in VARIANTS:
        foreign = sorted(given.keys() & (variant_class(other).default_sizes.keys() - own))
        if foreign:
            raise UserError(
                f"drafter.{foreign[0]} belongs to drafter.variant={other}; "
                "remove it or set the variant."
            )
    allowed = sorted(own - DrafterConfig.model_fields.keys())
    unknown = sorted(drafter.variant_sizes.keys() - allowed)
    if unknown:
        raise UserError(
            f"drafter.variant_sizes has {unknown[0]}, "
            f"but {drafter.variant} takes {allowed or 'none'} there."
        )
    return given | drafter.variant_sizes


def _inherited_sizes(
    source: DrafterShape, variant: str, given: dict[str, Any], facts: TargetFacts
) -> dict[str, Any]:
    """The sizes of the drafter that a warm start begins from, if they suit the config."""
    if source.variant not in ("dflash", variant):
        raise UserError(
            f"drafter.init_from is a {source.variant} drafter; "
            f"set drafter.variant={source.variant}."
        )
    if (source.hidden_size, source.vocab_size) != (facts.hidden_size, facts.vocab_size):
        raise UserError(
            f"drafter.init_from was made for a target with hidden size {source.hidden_size} and "
            f"{source.vocab_size} tokens, but this one has {facts.hidden_size} and "
            f"{facts.vocab_size}."
        )
    sizes = source.model_dump(exclude_none=True, exclude=_NOT_INHERITED)
    free = {*_FREE_IN_WARM_START, *variant_class(variant).free_sizes}
    if variant_class(source.variant).reads_blocks:
        free.remove("block_size")
    for key, value in given.items():
        if key not in free and sizes.get(key, value) != value:
            raise UserError(
                f"drafter.{key} is {value}, but drafter.init_from has {sizes[key]}. Remove the key."
            )
    return sizes
