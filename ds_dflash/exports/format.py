"""The format that serving engines read: a drafter's ``config.json``, and the names of its tensors.

The *standard* format is a Qwen3 config with a ``dflash_config`` section, and tensors named as in
transformers' Qwen3. We write that, and read both it and the format of the speculators library.
Reading refuses whatever ``Drafter`` would compute differently from an engine. *Served* names are
those of the standard format, as opposed to those of ``Drafter``, which fuses some projections.
"""

import re
from collections.abc import Mapping
from typing import Any

import torch
from pydantic import ValidationError
from torch import Tensor

from ds_dflash.config.models import VARIANTS
from ds_dflash.config.section import SMALL_LIMIT
from ds_dflash.drafter.layers import Rotary
from ds_dflash.drafter.model import blank_drafter
from ds_dflash.drafter.shape import DrafterShape
from ds_dflash.drafter.variants import variant_class
from ds_dflash.drafter.variants.lilicorr import FIXED_KEYS
from ds_dflash.errors import UserError

Config = dict[str, Any]

_FULL = "full_attention"
_SLIDING = "sliding_attention"
# Sizes that every config must give: the field of ``DrafterShape``, with its key in the config.
_SIZES = {
    "vocab_size": "vocab_size",
    "hidden_size": "hidden_size",
    "intermediate_size": "intermediate_size",
    "num_layers": "num_hidden_layers",
    "num_heads": "num_attention_heads",
    "max_positions": "max_position_embeddings",
}
_TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")
# Keys that some engine reads, each with the one value that ``Drafter`` implements. A key may be
# absent. With any other value, the engine would compute different outputs from ours.
_SUPPORTED_VALUES = {
    "hidden_act": "silu",
    "markov_head_type": "vanilla",
    "context_kv": "shared",
    "layer_fusion_tap_norm": "none",
    "mlp_bias": False,
    "attention_sink_bias": False,
    "add_swa_attention_sink_bias": False,
    "use_gemma_norm": False,
    "use_hc": False,
    "mtp_t1_residual": False,
    "use_fope": False,
    "is_neox_style": True,
    "rope_is_neox_style": True,
    "use_aux_hidden_state": True,
    "apply_yarn_scaling": True,
    "attention_value_scale": 1,
    "partial_rotary_factor": 1,
    "logit_scale": 1,
    "extrapolation_factor": 1,
    "attn_factor": 1,
    "mrope_section": None,
    "dspark_draft_topk": None,
    "quantization_config": None,
    "layer_fusion": None,
    **FIXED_KEYS,
}
# Each key that names the tapped layers, with the number that it gives the first layer's output.
_TAP_KEYS = {
    "target_layer_ids": 0,
    "dspark_target_layer_ids": 0,
    "layer_ids": 0,
    "eagle_aux_hidden_state_layer_ids": 1,
}

# Writing config.json


def to_config(shape: DrafterShape, dtype: str) -> Config:
    """Return the content of a drafter's ``config.json``.

    Engines differ in where they look for a key, so some are both at the top and in
    ``dflash_config``.
    """
    assert shape.num_target_layers is not None, "the dflash package needs it to load a drafter"
    variant = variant_class(shape.variant)(shape)
    variant_keys, nested_variant_keys = variant.served_keys()
    in_both = shape.model_dump(
        mode="json", include={"block_size", "mask_token_id", "target_layer_ids"}
    )
    nested = in_both | nested_variant_keys
    # A scale of 1 is written too: without the key, llama.cpp takes the target's scale.
    nested["input_embedding_scale"] = shape.embedding_scale
    is_causal = _is_causal(shape)
    if is_causal is not None:
        # vLLM 0.26 reads only this spelling, and SGLang and the dflash package only the other.
        nested["causal"] = is_causal
    if shape.logit_multiplier != 1:
        nested["output_multiplier"] = shape.logit_multiplier
    if shape.logit_softcap:
        nested["final_logit_softcapping"] = shape.logit_softcap
    layers = range(shape.num_layers)
    config: Config = {
        "architectures": [variant.architectures[0]],
        "model_type": "qwen3",
        "dtype": dtype,
        **{key: getattr(shape, field) for field, key in _SIZES.items()},
        "num_key_value_heads": shape.num_kv_heads,
        "head_dim": shape.head_dim,
        "hidden_act": "silu",
        "attention_bias": shape.attention_bias,
        "attention_dropout": 0.0,
        "rms_norm_eps": shape.rms_norm_eps,
        "tie_word_embeddings": False,
        **{key: getattr(shape, key) for key in _TOKEN_KEYS},
        "rope_theta": shape.rope_parameters["rope_theta"],
        "rope_parameters": shape.rope_parameters,
        "layer_types": [_SLIDING if layer in shape.sliding_layers else _FULL for layer in layers],
        "use_sliding_window": bool(shape.sliding_layers),
        # transformers' class for drafters rejects a null window even if no layer uses it.
        "sliding_window": shape.sliding_window or shape.max_positions,
        **({} if is_causal is None else {"is_causal": is_causal}),
        "num_target_layers": shape.num_target_layers,
        **in_both,
        "dflash_config": nested,
        **variant_keys,
    }
    if shape.sample_from_anchor and "sample_from_anchor" not in variant_keys:
        config["sample_from_anchor"] = True
        nested["sample_from_anchor"] = True
    return config


def _is_causal(shape: DrafterShape) -> bool | None:
    """Say whether all layers attend causally within a block, or none does.

    None leaves it to the engines, which then take the sliding-window layers to be the causal ones.
    """
    causal = set(shape.causal_layers)
    if not causal:
        return False if shape.sliding_layers else None
    if len(causal) == shape.num_layers:
        return True
    if causal != set(shape.sliding_layers):
        raise UserError(
            "Engines serve a drafter whose causal layers are none, all or the sliding ones, and no"
            " other."
        )
    return None


# Reading config.json


def from_config(config: Config) -> DrafterShape:
    """Return the shape that a drafter's ``config.json`` describes."""
    flatten = _flatten_speculators if "speculators_model_type" in config else _flatten_standard
    try:
        variant, keys = flatten(config)
        shape = _shape(variant, keys)
        _check_shape(shape)
    except KeyError as error:
        raise UserError(
            f"config.json has no {error}; add the value that the drafter was trained with"
        ) from None
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(
            f"config.json gives {first['loc'][0]} as {first['input']!r}: {first['msg']}"
        ) from None
    except (TypeError, AttributeError) as error:
        raise UserError(f"config.json holds a value of the wrong type: {error}") from None
    return shape


def _merged(*configs: Config | None) -> Config:
    """Merge configs. Later ones win, and a null counts as absent."""
    merged: Config = {}
    for config in filter(None, configs):
        merged |= {key: value for key, value in config.items() if value is not None}
    return merged


def _flatten_standard(config: Config) -> tuple[str, Config]:
    """Return the variant, and the config's top-level and nested keys in one mapping."""
    variant = _variant_of(config.get("architectures") or [])
    sections = [config.get(name) for name in ("eagle_config", "dflash_config", "dspark_config")]
    keys = _merged(config, *sections)
    if keys.get("projector_type", variant) != variant:
        raise UserError(f"projector_type = {keys['projector_type']!r} is not supported")
    return variant, keys


def _variant_of(architectures: list[str]) -> str:
    for architecture in architectures:
        for variant in VARIANTS:
            if architecture in variant_class(variant).architectures:
                return variant
    known = ", ".join(variant_class(variant).architectures[0] for variant in VARIANTS)
    raise UserError(f"its architectures are {architectures}, but a drafter's is one of {known}")


def _flatten_speculators(config: Config) -> tuple[str, Config]:
    """Return the variant, and a speculators config's keys as the standard format has them."""
    variant = config["speculators_model_type"]
    if variant not in VARIANTS:
        raise UserError(f"it is a speculators '{variant}' model, not one of {', '.join(VARIANTS)}")
    keys = _merged(config["transformer_layer_config"], config | {"model_type": None})
    # speculators counts the embedding as state 0.
    keys["target_layer_ids"] = [index - 1 for index in keys["aux_hidden_state_layer_ids"]]
    keys.setdefault("sample_from_anchor", False)
    keys.pop("causal", None)
    keys.pop("is_causal", None)
    if keys.get("sliding_window_non_causal", True):
        keys["is_causal"] = False
    return variant, keys


def _shape(variant: str, keys: Config) -> DrafterShape:
    """Build the shape from ``keys``, a config that has been flattened into one mapping."""
    rope = _rope_parameters(keys)
    layers = keys["num_hidden_layers"]
    heads = keys["num_attention_heads"]
    if isinstance(layers, int) and layers > SMALL_LIMIT:
        raise UserError(f"num_hidden_layers = {layers} is over the limit of {SMALL_LIMIT:,}")
    sliding_layers = _sliding_layers(keys)
    is_qwen3 = keys.get("model_type") == "qwen3"
    head_dim = keys.get("head_dim", 128 if is_qwen3 else keys["hidden_size"] // (heads or 1))

    supported_values = _SUPPORTED_VALUES | {
        "rope_dim": head_dim,
        "target_hidden_size": keys["hidden_size"],
    }
    _refuse_other_values(supported_values, rope, keys)
    _refuse_other_attention(keys)

    window = None
    if sliding_layers:
        window = keys.get("swa_window_size") or keys["sliding_window"]
    defaults = variant_class(variant)
    return DrafterShape(
        variant=variant,
        **{field: keys[key] for field, key in _SIZES.items()},
        **_variant_sizes(variant, keys),
        **{key: _first_token(keys.get(key)) for key in _TOKEN_KEYS},
        num_kv_heads=keys.get("num_key_value_heads") or heads,
        head_dim=head_dim,
        block_size=keys["block_size"],
        mask_token_id=keys["mask_token_id"],
        target_layer_ids=_tapped_layers(keys),
        num_target_layers=keys.get("num_target_layers"),
        rms_norm_eps=keys.get("rms_norm_eps", 1e-6),
        attention_bias=keys.get("attention_bias", False),
        rope_parameters={key: value for key, value in rope.items() if key not in supported_values},
        embedding_scale=keys.get("input_embedding_scale", 1.0),
        logit_multiplier=keys.get("output_multiplier", 1.0),
        logit_softcap=keys.get("final_logit_softcapping") or None,
        sliding_window=window,
        sliding_layers=sliding_layers,
        causal_layers=_causal_layers(keys, sliding_layers),
        sample_from_anchor=keys.get("sample_from_anchor", defaults.sample_from_anchor),
    )


def _variant_sizes(variant: str, keys: Config) -> Config:
    """Return the variant's own sizes. Its optional ones must all be there, or none."""
    defaults = variant_class(variant)
    has_optional = any(keys.get(key) for key in defaults.optional_sizes)
    left_out = () if has_optional else defaults.optional_sizes
    return {key: keys[key] for key in defaults.default_sizes if key not in left_out}


def _refuse_other_values(supported_values: Mapping[str, Any], *configs: Config) -> None:
    for key, supported in supported_values.items():
        for config in configs:
            if config.get(key, supported) != supported:
                raise UserError(
                    f"{key} = {config[key]!r} is not supported: this program would compute another"
                    " function"
                )


def _refuse_other_attention(keys: Config) -> None:
    modes = keys.get("attention_modes") or [keys.get("attention_mode", "gqa")]
    others = set(modes) - {"gqa", "mha"}
    if others:
        raise UserError(f"attention_mode = {others.pop()!r} is not supported: only gqa and mha are")


def _first_token(token: Any) -> Any:
    return next(iter(token), None) if isinstance(token, list) else token


def _rope_parameters(keys: Config) -> Config:
    """Read the RoPE settings as transformers does for every engine.

    If ``rope_scaling`` is given, it replaces ``rope_parameters`` whole.
    """
    rope = _merged(keys.get("rope_scaling") or keys.get("rope_parameters"))
    by_layer_type = [rope[kind] for kind in (_FULL, _SLIDING) if kind in rope]
    if by_layer_type:
        if by_layer_type[0] != by_layer_type[-1]:
            raise UserError("rope_parameters that differ by layer type are not supported")
        rope = _merged(by_layer_type[0])
    kind = rope.pop("type", rope.get("rope_type", "default"))
    if rope.setdefault("rope_type", kind) != kind:
        raise UserError(
            f"its RoPE has type = {kind!r} but rope_type = {rope['rope_type']!r}; remove the wrong"
            " one"
        )
    if kind in ("yarn", "llama3") and "original_max_position_embeddings" in keys:
        rope["original_max_position_embeddings"] = keys["original_max_position_embeddings"]
    # There is no default: with a wrong base a drafter loads, and its drafts are never accepted.
    rope["rope_theta"] = rope.get("rope_theta") or keys["rope_theta"]
    if not isinstance(rope["rope_theta"], int | float) or rope["rope_theta"] <= 0:
        raise UserError(f"rope_theta = {rope['rope_theta']!r} is not a positive number")
    return rope


def _sliding_layers(keys: Config) -> tuple[int, ...]:
    layers = range(keys["num_hidden_layers"])
    first = keys.get("max_window_layers", 28) if keys.get("use_sliding_window") else len(layers)
    kinds = keys.get("layer_types") or [_SLIDING if layer >= first else _FULL for layer in layers]
    if len(kinds) != len(layers) or set(kinds) - {_FULL, _SLIDING}:
        raise UserError(
            f"layer_types must name {_FULL} or {_SLIDING} for each of {len(layers)} layers, but is"
            f" {kinds}"
        )
    sliding = tuple(layer for layer in layers if kinds[layer] == _SLIDING)
    if keys.get("use_swa") and not sliding:
        raise UserError(
            "use_swa is not supported, as only vLLM reads it; name the sliding layers in"
            " layer_types"
        )
    has_window = keys.get("use_sliding_window") or "swa_window_size" in keys
    if sliding and keys.get("model_type") == "qwen3" and not has_window:
        raise UserError(
            "layer_types has sliding layers, but engines drop their window without"
            " use_sliding_window"
        )
    return sliding


def _causal_layers(keys: Config, sliding_layers: tuple[int, ...]) -> tuple[int, ...]:
    is_causal = keys.get("is_causal", keys.get("causal"))
    if is_causal is None:
        return sliding_layers
    return tuple(range(keys["num_hidden_layers"])) if is_causal else ()


def _tapped_layers(keys: Config) -> tuple[int, ...]:
    """Return the layers of the target whose outputs the drafter reads."""
    named = {}
    for key, first in _TAP_KEYS.items():
        if keys.get(key):
            named[key] = tuple(index - first for index in keys[key])
    if len(set(named.values())) > 1:
        raise UserError(
            f"{' and '.join(named)} name different layers of the target, and engines differ in"
            " which wins"
        )
    if named:
        return next(iter(named.values()))
    # The first published drafters name no layers. Engines then tap one for each drafter layer,
    # evenly spaced.
    target_layers = keys["num_target_layers"]
    layers = keys["num_hidden_layers"]
    if layers == 1:
        return (target_layers // 2,)
    return tuple(round(1 + index * (target_layers - 4) / (layers - 1)) for index in range(layers))


def _check_shape(shape: DrafterShape) -> None:
    variant_sizes = variant_class(shape.variant).default_sizes
    for field in (*_SIZES, "num_kv_heads", "head_dim", "sliding_window", *variant_sizes):
        size = getattr(shape, field)
        if size is not None and size < 1:
            raise UserError(
                f"{_SIZES.get(field, field)} = {size} is not supported: it must be at least 1"
            )
    if shape.draft_tokens < 1:
        raise UserError(f"block_size = {shape.block_size} leaves no slot for a draft token")
    if not 0 <= shape.mask_token_id < shape.vocab_size:
        raise UserError(
            f"mask_token_id = {shape.mask_token_id} is outside its vocabulary of {shape.vocab_size}"
        )
    ids = list(shape.target_layer_ids)
    if ids[0] < 0 or ids != sorted(set(ids)):
        raise UserError(
            f"it taps target layers {ids}; only ascending outputs of decoder layers are supported"
        )
    # Built only as a check: ``Rotary`` raises for RoPE settings that it does not support.
    Rotary(shape)


# Tensors

# Each module in a layer of ``Drafter``, with the served modules that it is made of.
_SERVED_MODULES = {
    "kv_proj": ("self_attn.k_proj", "self_attn.v_proj"),
    "gate_up_proj": ("mlp.gate_proj", "mlp.up_proj"),
    "down_proj": ("mlp.down_proj",),
    **{name: (f"self_attn.{name}",) for name in ("q_proj", "o_proj", "q_norm", "k_norm")},
}
# ModelOpt numbers the modules of LiLiCorr's MLPs, which vLLM reads by name.
_NUMBERED_MODULES = {
    "feature_mlp.0": "feature_norm",
    "feature_mlp.1": "feature_mlp.up_proj",
    "feature_mlp.3": "feature_mlp.down_proj",
    "mlp.0": "mlp.up_proj",
    "mlp.2": "mlp.down_proj",
}
TARGET_COPIES = ("embed_tokens.weight", "lm_head.weight")
"""Some trainers store the target's frozen embedding and head beside the drafter."""
# Stored tensors that ``Drafter`` has no parameter for. The "verifier" is speculators' word for the
# target. ``t2d`` and ``d2t`` map between the target's vocabulary and a smaller draft vocabulary.
_NOT_PARAMETERS = (*TARGET_COPIES, "verifier_lm_head.weight", "verifier_norm.weight", "t2d", "d2t")


def to_served(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return views of ``Drafter``'s state dict under the standard names, with none fused."""
    served: dict[str, Tensor] = {}
    for name, tensor in weights.items():
        names = _served_names(name)
        served.update(zip(names, tensor.chunk(len(names)), strict=True))
    return served


def from_served(shape: DrafterShape, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return a state dict for ``Drafter(shape)``. Each stored parameter must fit into it."""
    blank = blank_drafter(shape).state_dict()
    expected = to_served(blank)
    found = {name: tensor for name, tensor in stored.items() if name not in _NOT_PARAMETERS}
    extra = found.keys() - expected.keys()
    if extra:
        raise UserError(
            f"it has tensors that a {shape.variant} drafter does not compute with, such as"
            f" {min(extra)}"
        )
    # The variant adds to ``found`` whatever another trainer's export may leave out.
    variant_class(shape.variant)(shape).complete(found, draft_vocabulary(stored, shape.vocab_size))
    for name, blank_tensor in expected.items():
        _check_tensor(name, found.get(name), blank_tensor.shape)
    return {name: torch.cat([found[part] for part in _served_names(name)]) for name in blank}


def standard_name(stored: str) -> str:
    """Undo ModelOpt's numbering, and what saving through a transformers class adds to a name."""
    name = stored.removeprefix("model.").replace("_codebook.weight", "_codebook")
    if name.startswith("lilicorr."):
        return re.sub(r"\w*mlp\.\d", lambda found: _NUMBERED_MODULES.get(found[0], found[0]), name)
    return name


def draft_vocabulary(stored: Mapping[str, Tensor], vocab_size: int) -> Tensor | None:
    """Return the target's ids [draft vocabulary] that the drafter can propose, or None for all."""
    if "d2t" not in stored:
        return None
    # The draft-to-target table holds each id's offset, not the id.
    ids = stored["d2t"].long() + torch.arange(len(stored["d2t"]))
    if not 0 <= ids.min() <= ids.max() < vocab_size:
        raise UserError(f"its d2t table points outside the vocabulary of {vocab_size}")
    return ids if len(ids) < vocab_size else None


def _served_names(name: str) -> list[str]:
    path = name.split(".")
    if path[0] == "lilicorr":
        # Its attention is stored as torch's ``MultiheadAttention`` has it.
        return [name.replace(".in_proj.", ".in_proj_")]
    if path[0] != "layers" or path[2] not in _SERVED_MODULES:
        return [name]
    return [f"layers.{path[1]}.{module}.{path[3]}" for module in _SERVED_MODULES[path[2]]]


def _check_tensor(name: str, tensor: Tensor | None, size: torch.Size) -> None:
    if tensor is None:
        raise UserError(f"the tensor {name} is missing; download or export it again")
    if tensor.shape != size:
        raise UserError(
            f"{name} has size {list(tensor.shape)}, but config.json implies {list(size)}"
        )
    if not tensor.is_floating_point() or tensor.itemsize < 2:
        raise UserError(
            f"{name} is quantised as {tensor.dtype}; name the drafter's unquantised release"
        )
    if not tensor.isfinite().all():
        raise UserError(f"{name} holds NaN or infinity; export an earlier checkpoint")
