"""A target's config, and the model that it describes, without its weights."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from ds_dflash.config.models import TargetConfig
from ds_dflash.errors import UserError, explained, reason
from ds_dflash.target.location import ADAPTER_CONFIG, ADAPTER_WEIGHTS, locate, quietly
from ds_dflash.target.lora import Adapter

ATTENTION_LAYERS = ("full_attention", "sliding_attention")
RECURRENT_LAYER = "linear_attention"
USE_A_SERVER = "Serve it with another engine, and for generate set generate.endpoint."
_MIXER_NAMES = "linear_attn", "mamba", "mixer"
_OTHER_TASKS = ("Classification", "ForQuestionAnswering", "RewardModel")


class Absent(nn.Module):
    """Stands in for a part that is not held."""

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return hidden_states


def read_config(target: TargetConfig) -> Any:
    """For an adapter, its base's, with the tokens that were added."""
    origin = locate(target)
    try:
        config = AutoConfig.from_pretrained(
            origin.base.name,
            revision=origin.base.revision,
            trust_remote_code=target.trust_remote_code,
        )
        # It raises for a config with several text models.
        config.get_text_config()
    except Exception as error:
        if "trust_remote_code" in str(error):
            cause = "it comes with code of its own; set target.trust_remote_code=true if you trust that code"
        elif (origin.base.folder / "config.json").is_file():
            cause = " ".join(str(error).split())[:300] or reason(error)
        elif (origin.base.folder / ADAPTER_WEIGHTS).is_file():
            cause = f"it has an adapter's weights, but no {ADAPTER_CONFIG}"
        else:
            cause = "give a Hub name or a folder with config.json"
        raise UserError(
            f"target.model: no model config loads from '{origin.base.name}': {cause}"
        ) from None
    if origin.adapter and (size := Adapter.read(origin.adapter).vocab_size):
        config.get_text_config().vocab_size = size
    return config


def skeleton(target: TargetConfig, config: Any) -> Any:
    """The causal LM on the meta device. Of a multimodal model, it has only the parts that text goes through."""
    brings_its_own = "AutoModelForCausalLM" in getattr(config, "auto_map", ())
    causal = brings_its_own or type(config) in AutoModelForCausalLM._model_mapping
    auto = AutoModelForCausalLM if causal else AutoModelForImageTextToText
    if getattr(config, "is_encoder_decoder", False) or not (
        causal or type(config) in auto._model_mapping
    ):
        raise UserError(
            f"target.model: '{target.model}' is a {config.model_type}, not a causal language model."
        )
    if other := [name for name in config.architectures or () if name.endswith(_OTHER_TASKS)]:
        raise UserError(
            f"target.model: '{target.model}' is a {other[0]}, not a causal language model."
        )
    problem = f"target.model: transformers builds no model from the config of '{target.model}'"
    with explained(problem, Exception), quietly(), torch.device("meta"):
        model = auto.from_config(copy.deepcopy(config), trust_remote_code=target.trust_remote_code)
    keep_text_path(model)
    return model


def keep_text_path(model: Any) -> None:
    """Drop the towers for images and sound."""
    if model.config.get_text_config() is model.config:
        return
    kept = {model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings()}

    def prune(parent: nn.Module) -> None:
        for name, child in parent.named_children():
            if kept.isdisjoint(child.modules()):
                setattr(parent, name, Absent())
            elif child not in kept:
                prune(child)

    if model not in kept:
        prune(model)


def layer_list(model: Any) -> Any:
    """The decoder's layers under whatever name, or None."""
    count, modules = (
        getattr(model.config.get_text_config(), "num_hidden_layers", None),
        model.get_decoder().modules(),
    )
    return next(
        (
            module
            for module in modules
            if isinstance(module, nn.ModuleList) and len(module) == count
        ),
        None,
    )


def layer_types(text_config: Any) -> tuple[str, ...]:
    """Whether an attention layer slides is not to be told from this: some configs have a window that nothing reads."""
    return tuple(
        getattr(text_config, "layer_types", None)
        or ["full_attention"] * text_config.num_hidden_layers
    )


def first_layer_config(text_config: Any) -> Any:
    """Where sizes differ by layer, the config itself refuses to give one."""
    return (
        text_config.per_layer_config[0]
        if getattr(text_config, "is_heterogeneous", False)
        else text_config
    )


def rope_switch(text_config: Any) -> int | None:
    """The length beyond which all of a sequence's rotary angles change, if there is one."""
    parameters = getattr(first_layer_config(text_config), "rope_parameters", None) or {}
    for each in (parameters, *(value for value in parameters.values() if isinstance(value, dict))):
        if each.get("rope_type") == "longrope":
            return int(each["original_max_position_embeddings"])
        if "dynamic" in str(each.get("rope_type")):
            return int(text_config.max_position_embeddings)
    return None


def decodable_tokens(config: Any, served: bool = False) -> int | None:
    """The longest context. Unless it is ``served`` by another engine, cached keys must keep their angles."""
    text = config.get_text_config()
    return (None if served else rope_switch(text)) or getattr(text, "max_position_embeddings", None)


def require_decodable(model: Any) -> None:
    """What can be told without weights."""
    config, layers = model.config.get_text_config(), layer_list(model)
    problem = f"target.model: this {config.model_type} model cannot be decoded here"
    if layers is None or not model._can_set_attn_implementation():
        raise UserError(
            f"{problem}: it is no stack of layers on transformers' attention interface. {USE_A_SERVER}"
        )
    for kind, layer in zip(layer_types(config), layers, strict=False):
        if kind not in ATTENTION_LAYERS and not (kind == RECURRENT_LAYER and mixer_name(layer)):
            raise UserError(f"{problem}: we keep no cache for its {kind} layers. {USE_A_SERVER}")
    if not set(layer_types(config)) & set(ATTENTION_LAYERS):
        raise UserError(f"{problem}: it has no attention layers. {USE_A_SERVER}")


def mixer_name(layer: nn.Module) -> str:
    return next((name for name in _MIXER_NAMES if getattr(layer, name, None) is not None), "")
