"""Reading a target's config, without its weights."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from ds_dflash.config.models import TargetConfig
from ds_dflash.errors import UserError

ATTENTION_LAYERS = ("full_attention", "sliding_attention")
RECURRENT_LAYER = "linear_attention"


@dataclass(frozen=True)
class TargetFacts:
    """What the rest of the project needs to know of a target."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    rms_norm_eps: float
    rope_theta: float
    max_positions: int
    embedding_scale: float
    layer_types: tuple[str, ...]
    layer_parameters: tuple[int, ...]
    layer_linear_parameters: tuple[int, ...]
    """Of each layer's parameters, those that ``target.precision: fp8`` stores in one byte."""
    layer_active_parameters: tuple[int, ...]
    """Of each layer's parameters, those that one token meets: fewer than all in a mixture of experts."""
    model_type: str = ""
    """As in the published config, which may be that of a multimodal model."""
    text_model_type: str = ""

    @property
    def num_layers(self) -> int:
        return len(self.layer_types)


def read_config(target: TargetConfig) -> Any:
    try:
        return AutoConfig.from_pretrained(target.model, trust_remote_code=target.trust_remote_code)
    except (OSError, ValueError) as error:
        if "trust_remote_code" in str(error):
            reason = "it comes with code of its own; set target.trust_remote_code=true if you trust that code"
        else:
            reason = f"give a Hub name or a folder with config.json ({str(error).strip().splitlines()[0]})"
        raise UserError(f"target.model: no model config loads from '{target.model}': {reason}") from None


def skeleton(target: TargetConfig, config: Any) -> Any:
    """The causal LM on the meta device."""
    try:
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(config, trust_remote_code=target.trust_remote_code)
    except ValueError:
        raise UserError(
            f"target.model: '{target.model}' is a {config.model_type}, not a causal language model."
        ) from None


def layer_types(text_config: Any) -> tuple[str, ...]:
    uniform = "sliding_attention" if getattr(text_config, "sliding_window", None) else "full_attention"
    return tuple(getattr(text_config, "layer_types", None) or [uniform] * text_config.num_hidden_layers)


def fp8_linears(layer: nn.Module) -> dict[str, nn.Linear]:
    """The linear layers that run in FP8 when asked: not routers, which are narrow, nor those of recurrent mixers."""
    return {
        name: module
        for name, module in layer.named_modules()
        if type(module) is nn.Linear
        and not name.startswith("linear_attn.")
        and name.rpartition(".")[2] not in ("gate", "router")
        and module.in_features % 16 == module.out_features % 16 == 0
    }


def read_facts(target: TargetConfig) -> TargetFacts:
    """Refuses a target whose rows could not be packed, or whose head the drafter could not share."""
    config = read_config(target)
    model = skeleton(target, config)
    text = model.config.get_text_config()
    layers = getattr(model.get_decoder(), "layers", None)
    refusal = _refusal(model, text, layers)
    if refusal or layers is None:
        raise UserError(f"target.model: {text.model_type} models are not supported: {refusal}. See docs/targets.md.")
    embedding = model.get_input_embeddings()
    mixture = any(".experts." in name for name, _ in layers.named_parameters())
    return TargetFacts(
        vocab_size=embedding.num_embeddings,
        hidden_size=text.hidden_size,
        intermediate_size=3 * text.hidden_size if mixture else text.intermediate_size,
        num_heads=text.num_attention_heads,
        num_kv_heads=getattr(text, "num_key_value_heads", None) or text.num_attention_heads,
        head_dim=getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads,
        rms_norm_eps=getattr(text, "rms_norm_eps", 1e-6),
        rope_theta=_rope_theta(text),
        max_positions=text.max_position_embeddings,
        embedding_scale=float(getattr(embedding, "scalar_embed_scale", 1.0)),
        layer_types=layer_types(text),
        layer_parameters=tuple(sum(weight.numel() for weight in layer.parameters()) for layer in layers),
        layer_linear_parameters=tuple(sum(m.weight.numel() for m in fp8_linears(layer).values()) for layer in layers),
        layer_active_parameters=tuple(_active_parameters(layer, text) for layer in layers),
        model_type=config.model_type,
        text_model_type=text.model_type,
    )


def _refusal(model: Any, text: Any, layers: Any) -> str | None:
    if layers is None or not model._can_set_attn_implementation():
        return "their attention cannot be replaced by one that keeps packed conversations apart"
    for kind, layer in zip(layer_types(text), layers, strict=False):
        if kind not in ATTENTION_LAYERS and not (kind == RECURRENT_LAYER and hasattr(layer, "linear_attn")):
            return f"packed conversations would leak through their {kind} layers"
    if getattr(text, "num_kv_shared_layers", 0) or getattr(text, "hidden_size_per_layer_input", 0):
        return "their layers pass on more than the residual stream"
    if getattr(model.get_output_embeddings(), "bias", None) is not None:
        return "their head has a bias"
    return None


def _rope_theta(text: Any) -> float:
    parameters = getattr(text, "rope_parameters", None) or {}
    # Where the base differs by layer type, the drafter's layers are most like the full ones.
    theta = parameters.get("full_attention", parameters).get("rope_theta")
    if theta is None:
        raise UserError(f"target.model: the {text.model_type} config has no RoPE base for the drafter to follow.")
    return float(theta)


def _active_parameters(layer: nn.Module, text: Any) -> int:
    return sum(
        weight.numel() // len(weight) * text.num_experts_per_tok if ".experts." in name else weight.numel()
        for name, weight in layer.named_parameters()
    )
