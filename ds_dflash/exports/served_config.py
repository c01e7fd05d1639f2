"""Translating a drafter's shape to and from the ``config.json`` that serving engines read."""

from typing import Any

from pydantic import ValidationError

from ds_dflash.config.models import VARIANTS
from ds_dflash.config.section import SMALL_LIMIT
from ds_dflash.drafter.layers import Rotary
from ds_dflash.drafter.shape import DrafterShape
from ds_dflash.drafter.variants import variant_class
from ds_dflash.errors import UserError

Config = dict[str, Any]

ARCHITECTURES = {name: variant_class(name).architectures[0] for name in VARIANTS}
_FULL, _SLIDING = "full_attention", "sliding_attention"
_SIZES = {
    "vocab_size": "vocab_size",
    "hidden_size": "hidden_size",
    "intermediate_size": "intermediate_size",
    "num_layers": "num_hidden_layers",
    "num_heads": "num_attention_heads",
    "max_positions": "max_position_embeddings",
}
_TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")
# Each of these keys makes some engine compute another function, unless it is absent or has the value before it.
_FIXED = [
    ("silu", ["hidden_act"]),
    ("vanilla", ["markov_head_type"]),
    ("shared", ["context_kv"]),
    ("none", ["layer_fusion_tap_norm"]),
    (False, ["mlp_bias", "attention_sink_bias", "add_swa_attention_sink_bias", "use_gemma_norm"]),
    (False, ["use_hc", "mtp_t1_residual", "use_fope"]),
    (True, ["is_neox_style", "rope_is_neox_style", "use_aux_hidden_state", "apply_yarn_scaling"]),
    (
        1,
        [
            "attention_value_scale",
            "partial_rotary_factor",
            "logit_scale",
            "extrapolation_factor",
            "attn_factor",
        ],
    ),
    (None, ["mrope_section", "dspark_draft_topk", "quantization_config", "layer_fusion"]),
]
# The keys that name the tapped layers, each with the number that it gives to the first layer's output.
_TAP_KEYS = {
    "target_layer_ids": 0,
    "dspark_target_layer_ids": 0,
    "layer_ids": 0,
    "eagle_aux_hidden_state_layer_ids": 1,
}


def to_config(shape: DrafterShape, dtype: str) -> Config:
    """Engines differ in where they look for a key, so some stand both at the top and in ``dflash_config``."""
    assert shape.num_target_layers is not None, (
        "the dflash package cannot load a drafter without it"
    )
    variant = variant_class(shape.variant)(shape)
    own, nested = variant.served_keys()
    shared = shape.model_dump(
        mode="json", include={"block_size", "mask_token_id", "target_layer_ids"}
    )
    nested = shared | nested
    if shape.embedding_scale != 1:
        nested["input_embedding_scale"] = shape.embedding_scale
    if shape.logit_multiplier != 1:
        nested["output_multiplier"] = shape.logit_multiplier
    if shape.logit_softcap:
        nested["final_logit_softcapping"] = shape.logit_softcap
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
        "layer_types": [
            _SLIDING if layer in shape.sliding_layers else _FULL
            for layer in range(shape.num_layers)
        ],
        "use_sliding_window": bool(shape.sliding_layers),
        # transformers' assistant rejects a null window even if no layer uses it.
        "sliding_window": shape.sliding_window or shape.max_positions,
        **_causality(shape),
        "num_target_layers": shape.num_target_layers,
        **shared,
        "dflash_config": nested,
        **own,
    }
    if shape.sample_from_anchor and "sample_from_anchor" not in own:
        config["sample_from_anchor"] = nested["sample_from_anchor"] = True
    return config


def _causality(shape: DrafterShape) -> Config:
    causal = set(shape.causal_layers)
    if not causal:
        return {"is_causal": False} if shape.sliding_layers else {}
    if len(causal) == shape.num_layers:
        return {"is_causal": True}
    if causal != set(shape.sliding_layers):
        raise UserError(
            "Engines serve a drafter whose causal layers are none, all or the sliding ones, and no other."
        )
    return {}


def from_config(config: Config) -> DrafterShape:
    """Reads the standard format, old or new, and speculators'. Refuses what ``Drafter`` would compute differently."""
    try:
        read = _from_speculators if "speculators_model_type" in config else _from_standard
        return _checked(_shape(*read(config)))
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


def _given(*layers: Config | None) -> Config:
    """Later layers win, and a null counts as absent."""
    return {
        key: value for layer in layers for key, value in (layer or {}).items() if value is not None
    }


def _from_standard(config: Config) -> tuple[str, Config]:
    names = config.get("architectures") or []
    variant = next(
        (each for name in names for each in VARIANTS if name in variant_class(each).architectures),
        None,
    )
    if variant is None:
        raise UserError(
            f"its architectures are {names}, but a drafter's is one of {', '.join(ARCHITECTURES.values())}"
        )
    keys = _given(
        config, config.get("eagle_config"), config.get("dflash_config"), config.get("dspark_config")
    )
    if keys.get("projector_type", variant) != variant:
        raise UserError(f"projector_type = {keys['projector_type']!r} is not supported")
    return variant, keys


def _from_speculators(config: Config) -> tuple[str, Config]:
    variant = config["speculators_model_type"]
    if variant not in VARIANTS:
        raise UserError(f"it is a speculators '{variant}' model, not one of {', '.join(VARIANTS)}")
    keys = _given(config["transformer_layer_config"], config | {"model_type": None})
    # speculators counts the embedding as state 0.
    keys["target_layer_ids"] = [index - 1 for index in keys["aux_hidden_state_layer_ids"]]
    keys.setdefault("sample_from_anchor", False)
    keys.pop("causal", None)
    keys.pop("is_causal", None)
    if keys.get("sliding_window_non_causal", True):
        keys["is_causal"] = False
    return variant, keys


def _shape(variant: str, keys: Config) -> DrafterShape:
    rope = _rope(keys)
    layers, heads = keys["num_hidden_layers"], keys["num_attention_heads"]
    if isinstance(layers, int) and layers > SMALL_LIMIT:
        raise UserError(f"num_hidden_layers = {layers} is over the limit of {SMALL_LIMIT:,}")
    sliding = _sliding_layers(keys)
    implied_head_dim = (
        128 if keys.get("model_type") == "qwen3" else keys["hidden_size"] // (heads or 1)
    )
    head_dim = keys.get("head_dim", implied_head_dim)
    for only, names in [
        *_FIXED,
        (head_dim, ["rope_dim"]),
        (keys["hidden_size"], ["target_hidden_size"]),
    ]:
        for key in names:
            for value in (rope.pop(key, only), keys.get(key, only)):
                if value != only:
                    raise UserError(
                        f"{key} = {value!r} is not supported: this program would compute another function"
                    )
    if modes := set(keys.get("attention_modes") or [keys.get("attention_mode", "gqa")]) - {
        "gqa",
        "mha",
    }:
        raise UserError(f"attention_mode = {modes.pop()!r} is not supported: only gqa and mha are")
    causal = keys.get("is_causal", keys.get("causal"))
    return DrafterShape(
        variant=variant,
        **{field: keys[key] for field, key in _SIZES.items()},
        **{key: keys[key] for key in variant_class(variant).default_sizes},
        **{key: _first(keys.get(key)) for key in _TOKEN_KEYS},
        num_kv_heads=keys.get("num_key_value_heads") or heads,
        head_dim=head_dim,
        block_size=keys["block_size"],
        mask_token_id=keys["mask_token_id"],
        target_layer_ids=_named_layer_ids(keys)
        or tuple(_implied_layer_ids(keys["num_target_layers"], layers)),
        num_target_layers=keys.get("num_target_layers"),
        rms_norm_eps=keys.get("rms_norm_eps", 1e-6),
        attention_bias=keys.get("attention_bias", False),
        rope_parameters=rope,
        embedding_scale=keys.get("input_embedding_scale", 1.0),
        logit_multiplier=keys.get("output_multiplier", 1.0),
        logit_softcap=keys.get("final_logit_softcapping") or None,
        sliding_window=keys.get("swa_window_size") or keys["sliding_window"] if sliding else None,
        sliding_layers=sliding,
        causal_layers=sliding if causal is None else tuple(range(layers if causal else 0)),
        sample_from_anchor=keys.get(
            "sample_from_anchor", variant_class(variant).sample_from_anchor
        ),
    )


def _first(token: Any) -> Any:
    return next(iter(token), None) if isinstance(token, list) else token


def _rope(keys: Config) -> Config:
    """As transformers reads it for every engine: ``rope_scaling`` takes the place of ``rope_parameters``, whole."""
    rope = _given(keys.get("rope_scaling") or keys.get("rope_parameters"))
    if by_type := [rope[kind] for kind in (_FULL, _SLIDING) if kind in rope]:
        if by_type[0] != by_type[-1]:
            raise UserError("rope_parameters that differ by layer type are not supported")
        rope = _given(by_type[0])
    kind = rope.pop("type", rope.get("rope_type", "default"))
    if rope.setdefault("rope_type", kind) != kind:
        raise UserError(
            f"its RoPE has type = {kind!r} but rope_type = {rope['rope_type']!r}; remove the wrong one"
        )
    if kind in ("yarn", "llama3") and "original_max_position_embeddings" in keys:
        rope["original_max_position_embeddings"] = keys["original_max_position_embeddings"]
    # No default: a base that falls back to 10,000 gives a drafter that loads and is never accepted.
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
            f"layer_types must name {_FULL} or {_SLIDING} for each of {len(layers)} layers, but is {kinds}"
        )
    sliding = tuple(layer for layer in layers if kinds[layer] == _SLIDING)
    if keys.get("use_swa") and not sliding:
        raise UserError(
            "use_swa is not supported, as only vLLM reads it; name the sliding layers in layer_types"
        )
    has_window = keys.get("use_sliding_window") or "swa_window_size" in keys
    if sliding and keys.get("model_type") == "qwen3" and not has_window:
        raise UserError(
            "layer_types has sliding layers, but engines drop their window without use_sliding_window"
        )
    return sliding


def _named_layer_ids(keys: Config) -> tuple[int, ...]:
    named = {
        key: tuple(index - first for index in keys[key])
        for key, first in _TAP_KEYS.items()
        if keys.get(key)
    }
    if len(set(named.values())) > 1:
        raise UserError(
            f"{' and '.join(named)} name different layers of the target, and engines differ in which wins"
        )
    return next(iter(named.values()), ())


def _implied_layer_ids(target_layers: int, layers: int) -> list[int]:
    """The first published drafters name no layers. Engines then tap one for each drafter layer, evenly spaced."""
    if layers == 1:
        return [target_layers // 2]
    return [round(1 + index * (target_layers - 4) / (layers - 1)) for index in range(layers)]


def _checked(shape: DrafterShape) -> DrafterShape:
    for field in (
        *_SIZES,
        "num_kv_heads",
        "head_dim",
        "sliding_window",
        *variant_class(shape.variant).default_sizes,
    ):
        if (size := getattr(shape, field)) is not None and size < 1:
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
    Rotary(shape)
    return shape
