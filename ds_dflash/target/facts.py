"""What a target's config tells of it, and whether a drafter can be trained for it."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ds_dflash.config.models import TargetConfig
from ds_dflash.errors import UserError
from ds_dflash.target.fp8_layers import fp8_values
from ds_dflash.target.location import Origin, locate
from ds_dflash.target.outline import (
    ATTENTION_LAYERS,
    RECURRENT_LAYER,
    first_layer_config,
    layer_list,
    layer_types,
    read_config,
    skeleton,
)
from ds_dflash.target.recorder import obstacle_to_stages

_CHOSEN_EXPERTS = (
    "num_experts_per_tok",
    "top_k_experts",
    "moe_topk",
    "moe_k",
    "num_experts_per_token",
)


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
    adapter_base: str | None = None
    """The base's name, if the target is an adapter."""

    @property
    def num_layers(self) -> int:
        return len(self.layer_types)


def active_values(name: str, weight: Tensor, text_config: Any) -> int:
    """How many of a weight's values one token meets: of a stack of experts, only the chosen ones'."""
    settings = (getattr(first_layer_config(text_config), key, None) for key in _CHOSEN_EXPERTS)
    if "experts" in name.split(".") and weight.dim() == 3:
        return (
            weight.numel()
            // len(weight)
            * next((each for each in settings if isinstance(each, int)), len(weight))
        )
    return weight.numel()


def read_facts(target: TargetConfig) -> TargetFacts:
    """Refuses a target whose rows could not be packed, or whose head the drafter could not share."""
    config = read_config(target)
    model = skeleton(target, config)
    text, layers = model.config.get_text_config(), layer_list(model)
    if not (refusal := _refusal(model, text, layers)):
        facts = _facts(config.model_type, locate(target), model, layers)
        if not (refusal := obstacle_to_stages(model, layers)):
            return facts
    raise UserError(
        f"target.model: this {text.model_type} model is not supported: {refusal}. See docs/targets.md."
    )


def _facts(model_type: str, origin: Origin, model: Any, layers: Any) -> TargetFacts:
    text, embedding = model.config.get_text_config(), model.get_input_embeddings()
    first = first_layer_config(text)
    mixture = any(".experts." in name for name, _ in layers.named_parameters())
    width = None if mixture else getattr(first, "intermediate_size", None)
    return TargetFacts(
        vocab_size=embedding.num_embeddings,
        hidden_size=text.hidden_size,
        intermediate_size=width if isinstance(width, int) else 3 * text.hidden_size,
        num_heads=first.num_attention_heads,
        num_kv_heads=getattr(first, "num_key_value_heads", None) or first.num_attention_heads,
        head_dim=getattr(first, "head_dim", None) or text.hidden_size // first.num_attention_heads,
        rms_norm_eps=getattr(first, "rms_norm_eps", None) or 1e-6,
        rope_theta=float(_rope_theta(first)),
        max_positions=text.max_position_embeddings,
        embedding_scale=float(getattr(embedding, "scalar_embed_scale", 1.0)),
        layer_types=layer_types(text),
        layer_parameters=tuple(
            sum(weight.numel() for weight in layer.parameters()) for layer in layers
        ),
        layer_linear_parameters=tuple(map(fp8_values, layers)),
        layer_active_parameters=tuple(_active_parameters(layer, first) for layer in layers),
        model_type=model_type,
        adapter_base=origin.base.name if origin.adapter else None,
    )


def _refusal(model: Any, text: Any, layers: Any) -> str | None:
    if layers is None:
        return "its decoder is not one stack of layers"
    if not model._can_set_attn_implementation():
        return "its attention cannot be replaced by one that keeps packed conversations apart"
    for kind, layer in zip(layer_types(text), layers, strict=False):
        if kind not in ATTENTION_LAYERS and not (
            kind == RECURRENT_LAYER and hasattr(layer, "linear_attn")
        ):
            return f"packed conversations would leak through its {kind} layers"
    for key in ("num_kv_shared_layers", "hidden_size_per_layer_input"):
        if getattr(text, key, 0):
            return f"with {key}, its layers pass on more than the residual stream"
    if not getattr(text, "is_causal", True) or getattr(
        text, "use_bidirectional_attention", None
    ) in (True, "all"):
        return "it attends in both directions"
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    if getattr(head, "bias", None) is not None:
        return "its head has a bias"
    if not isinstance(head, nn.Linear) or not isinstance(embedding, nn.Embedding):
        return "its embedding or head is not one matrix"
    if (
        not head.weight.shape
        == embedding.weight.shape
        == (embedding.num_embeddings, text.hidden_size)
    ):
        return "its embedding and head are not both the vocabulary by the hidden size"
    if _rope_theta(first_layer_config(text)) is None:
        return "its config has no RoPE base for the drafter to follow"
    return None


def _rope_theta(text: Any) -> Any:
    parameters = getattr(text, "rope_parameters", None) or {}
    # Where the base differs by layer type, the drafter's layers are most like the full ones.
    by_type = parameters.get("full_attention") or parameters.get("sliding_attention")
    return (by_type or parameters).get("rope_theta")


def _active_parameters(layer: nn.Module, text: Any) -> int:
    return sum(active_values(name, weight, text) for name, weight in layer.named_parameters())
