"""A target's transformers config, and the model that it describes, without weights.

``hf_config`` is the whole transformers config, and ``text_config`` its part for the language model.
A *tower* is a multimodal model's vision or audio encoder. A *mixer* is the module that takes
attention's place in a recurrent layer. *Our engine* is the decoding engine in decoding/.
"""

import copy
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from ds_dflash.config.models import TargetConfig
from ds_dflash.errors import reason, setting_name
from ds_dflash.target.location import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    TargetFiles,
    as_target_error,
    quiet_transformers,
    target_error,
)
from ds_dflash.target.lora import Adapter

ATTENTION_LAYERS = ("full_attention", "sliding_attention")
RECURRENT_LAYER = "linear_attention"
USE_A_SERVER = "Serve it with another engine, and for generate set generate.endpoint."
_MIXER_NAMES = ("linear_attn", "mamba", "mixer")
_OTHER_TASKS = ("Classification", "ForQuestionAnswering", "RewardModel")
"""How transformers' class names end for models that do not generate text."""


class Placeholder(nn.Module):
    """Replaces a module that is not loaded, and passes its input on."""

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return hidden_states


class LayerPlaceholder(Placeholder):
    """Replaces a decoder layer, and keeps the arguments that the model's own code passes to it.

    That gives us a layer's rotary angles and other inputs without knowing how a family makes them.
    """

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        # Some models ask a layer what kind it is.
        for name, value in vars(layer).items():
            if isinstance(value, str | int):
                vars(self)[name] = value
        # The parameters after ``self`` and the hidden states.
        self._names = list(inspect.signature(type(layer).forward).parameters)[2:]
        self.hidden_states: Any = None
        self.arguments: dict[str, Any] = {}
        """All other arguments of the last call, by name."""
        self.output: Tensor | None = None
        """If set, it is returned in place of the input."""

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self.hidden_states = hidden_states
        self.arguments = dict(zip(self._names, args, strict=False)) | kwargs
        return hidden_states if self.output is None else self.output


def read_hf_config(files: TargetFiles, trust_remote_code: bool) -> Any:
    """Read the model's config, or for a LoRA adapter that of its base model.

    If an adapter added tokens, the vocabulary size includes them.
    """
    base = files.base
    try:
        hf_config = AutoConfig.from_pretrained(
            base.pretrained_name, revision=base.revision, trust_remote_code=trust_remote_code
        )
        # This raises for a config with several text models.
        text_config = hf_config.get_text_config()
    except Exception as error:
        # transformers raises a plain ValueError for this, so only its text tells.
        if "trust_remote_code" in str(error):
            switch = setting_name("target.trust_remote_code=true")
            cause = f"it comes with code of its own; set {switch} if you trust that code"
        elif base.has("config.json"):
            cause = " ".join(str(error).split())[:300] or reason(error)
        elif base.has(ADAPTER_WEIGHTS):
            cause = f"it has an adapter's weights, but no {ADAPTER_CONFIG}"
        else:
            cause = "give a Hub name or a folder with config.json"
        raise target_error(f"no model config loads from '{base.name}': {cause}") from None
    if files.adapter:
        vocab_size = Adapter.read(files.adapter).vocab_size
        if vocab_size:
            text_config.vocab_size = vocab_size
    return hf_config


def build_meta_model(config: TargetConfig, hf_config: Any) -> Any:
    """Build the causal LM on the meta device, without any vision or audio tower.

    The model gets its own copy of ``hf_config``.
    """
    has_own_code = "AutoModelForCausalLM" in getattr(hf_config, "auto_map", ())
    is_causal_lm = has_own_code or type(hf_config) in AutoModelForCausalLM._model_mapping
    auto_class = AutoModelForCausalLM if is_causal_lm else AutoModelForImageTextToText
    is_known = is_causal_lm or type(hf_config) in auto_class._model_mapping
    if getattr(hf_config, "is_encoder_decoder", False) or not is_known:
        raise target_error(
            f"'{config.model}' is a {hf_config.model_type}, not a causal language model."
        )
    for name in hf_config.architectures or ():
        if name.endswith(_OTHER_TASKS):
            raise target_error(f"'{config.model}' is a {name}, not a causal language model.")
    problem = f"transformers builds no model from the config of '{config.model}'"
    with as_target_error(problem, Exception), quiet_transformers(), torch.device("meta"):
        model = auto_class.from_config(
            copy.deepcopy(hf_config), trust_remote_code=config.trust_remote_code
        )
    drop_towers(model)
    return model


def drop_towers(model: Any) -> None:
    """Replace each part of a multimodal model that text does not go through with a placeholder."""
    if model.config.get_text_config() is model.config:
        return
    text_parts = {model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings()}

    def prune(parent: nn.Module) -> None:
        for name, child in parent.named_children():
            if text_parts.isdisjoint(child.modules()):
                setattr(parent, name, Placeholder())
            elif child not in text_parts:
                prune(child)

    if model not in text_parts:
        prune(model)


def layer_list(model: Any) -> Any:
    """The ``ModuleList`` of decoder layers, whatever its name, or None if there is none."""
    count = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    for module in model.get_decoder().modules():
        if isinstance(module, nn.ModuleList) and len(module) == count:
            return module
    return None


def widest_head_dim(model: Any) -> int:
    """The size of the widest head in any layer. 0 if no module of theirs names one."""
    names = ("head_dim", "head_size", "qk_head_dim", "v_head_dim")
    sizes = [getattr(module, name, 0) for module in layer_list(model).modules() for name in names]
    return max(size for size in sizes if isinstance(size, int))


def layer_types(text_config: Any) -> tuple[str, ...]:
    """The type of each layer, as transformers names it.

    This does not tell whether an attention layer has a sliding window: some configs give a window
    that the model's code never reads. self_check.py finds the real windows.
    """
    listed = getattr(text_config, "layer_types", None)
    return tuple(listed or ["full_attention"] * text_config.num_hidden_layers)


def first_layer_config(text_config: Any) -> Any:
    """The config to read a layer's sizes from: the first layer's, if layers have their own."""
    if getattr(text_config, "is_heterogeneous", False):
        return text_config.per_layer_config[0]
    return text_config


def mixer_name(layer: nn.Module) -> str:
    """The name of the layer's attribute that holds its mixer. Empty if it has none."""
    return next((name for name in _MIXER_NAMES if getattr(layer, name, None) is not None), "")


def rope_switch(text_config: Any) -> int | None:
    """The sequence length beyond which all of a sequence's rotary angles change.

    LongRoPE and dynamic RoPE scaling have such a length. For other models it is None.
    """
    for rope in _rope_settings(text_config):
        if rope.get("rope_type") == "longrope":
            return int(rope["original_max_position_embeddings"])
        if "dynamic" in str(rope.get("rope_type")):
            return int(text_config.max_position_embeddings)
    return None


def max_positions(text_config: Any) -> int:
    """The model's longest context, with what its RoPE scaling adds.

    ``max_position_embeddings`` often stays as it was before the scaling. This is the longest that
    any version of vLLM derives from such a config.
    """
    stated = text_config.max_position_embeddings
    # Gemma 3 has linear scaling, and states the length that results.
    if "gemma3" in text_config.model_type:
        return stated
    longest = stated
    for rope in _rope_settings(text_config):
        factor = rope.get("factor") or 1
        if rope.get("rope_type") == "yarn":
            longest = max(longest, factor * rope.get("original_max_position_embeddings", stated))
        elif rope.get("rope_type") in ("linear", "dynamic"):
            longest = max(longest, factor * stated)
    return int(longest)


def _rope_settings(text_config: Any) -> list[dict[str, Any]]:
    """The config's RoPE parameters, and those of each layer type that has its own."""
    parameters = getattr(first_layer_config(text_config), "rope_parameters", None) or {}
    return [parameters, *(value for value in parameters.values() if isinstance(value, dict))]


def decodable_tokens(hf_config: Any, served: bool = False) -> int | None:
    """The longest context that our engine can decode, or a server if ``served``."""
    text_config = hf_config.get_text_config()
    if getattr(text_config, "max_position_embeddings", None) is None:
        return None
    # The keys in our KV cache keep their rotary angles, so we stop where those would change.
    switch = None if served else rope_switch(text_config)
    return switch or max_positions(text_config)


def require_decodable(model: Any) -> None:
    """Refuse a model whose structure our engine cannot decode. It may be on the meta device."""
    text_config = model.config.get_text_config()
    problem = _why_not_decodable(model, text_config)
    if problem:
        raise target_error(
            f"this {text_config.model_type} model cannot be decoded here: {problem}. {USE_A_SERVER}"
        )


def _why_not_decodable(model: Any, text_config: Any) -> str | None:
    layers = layer_list(model)
    if layers is None or not model._can_set_attn_implementation():
        return "it is no stack of layers on transformers' attention interface"
    kinds = layer_types(text_config)
    for kind, layer in zip(kinds, layers, strict=False):
        is_known_mixer = kind == RECURRENT_LAYER and mixer_name(layer)
        if kind not in ATTENTION_LAYERS and not is_known_mixer:
            return f"we keep no cache for its {kind} layers"
    if set(kinds).isdisjoint(ATTENTION_LAYERS):
        return "it has no attention layers"
    return None
