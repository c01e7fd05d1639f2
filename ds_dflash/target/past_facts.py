"""What can be told without weights about a stage's past: whether it can be kept, and its size."""

import inspect
from typing import Any

import torch
from transformers import MODEL_MAPPING

from ds_dflash.target.architecture import RECURRENT_LAYER, layer_list, layer_types
from ds_dflash.target.location import target_error
from ds_dflash.target.packing import cache_keyword

USE_ONE_ROW = "Set data.context_tokens to data.row_tokens."


def require_past(meta_model: Any) -> None:
    """Refuse a model with recurrent layers that cannot go on from a stored state."""
    for layer in layer_list(meta_model) or ():
        mixer = getattr(layer, "linear_attn", None)
        if mixer is not None and cache_keyword(mixer) is None:
            model_type = meta_model.config.get_text_config().model_type
            raise target_error(
                f"this {model_type} model cannot be run on conversations longer than a row: its "
                f"recurrent layers take no cache. {USE_ONE_ROW}"
            )


def past_bytes(
    hf_config: Any, layers: range, tokens: int, dtype: torch.dtype, branch_points: int = 1
) -> int:
    """Estimate the memory of the past that ``layers`` keep, for ``tokens`` positions.

    Sliding and recurrent layers keep one state for the current position, and one for each of the
    ``branch_points`` that are open at once.
    """
    text_config = hf_config.get_text_config()
    kinds = layer_types(text_config)
    windows = layer_windows(hf_config)
    states = 1 + branch_points
    total = 0
    for index in layers:
        config = _layer_config(text_config, index)
        window = windows[index]
        if kinds[index] == RECURRENT_LAYER:
            total += states * _recurrent_bytes(config, dtype)
        else:
            kept = states * window if window and window < tokens else tokens
            total += kept * _kv_copies(config, kinds[index]) * _kv_width(config) * dtype.itemsize
    return total


def layer_windows(hf_config: Any) -> list[int | None]:
    """The sliding window of each layer, or None for one without."""
    text_config = hf_config.get_text_config()
    # Mistral and its like list no layer types, and have the window in every layer. Other configs
    # give a window that the model's code never reads.
    all_slide = not getattr(text_config, "layer_types", None) and _makes_sliding_masks(text_config)
    windows = []
    for index, kind in enumerate(layer_types(text_config)):
        window = getattr(_layer_config(text_config, index), "sliding_window", None)
        windows.append(window if all_slide or kind == "sliding_attention" else None)
    return windows


def _makes_sliding_masks(text_config: Any) -> bool:
    model_class = MODEL_MAPPING.get(type(text_config), None)
    return hasattr(inspect.getmodule(model_class), "create_sliding_window_causal_mask")


def _layer_config(text_config: Any, index: int) -> Any:
    if getattr(text_config, "is_heterogeneous", False):
        return text_config.per_layer_config[index]
    return text_config


def _kv_copies(config: Any, kind: str) -> int:
    """How many times its config's keys and values a layer hands to attention."""
    if config.model_type == "jetmoe":
        return config.num_experts_per_tok  # once for each expert
    attends_twice = config.model_type == "diffllama"
    doubles_heads = config.model_type == "mimo_v2_flash" and kind == "sliding_attention"
    return 2 if attends_twice or doubles_heads else 1


def _kv_width(config: Any) -> int:
    """The number of values in one token's keys and values."""
    heads = config.num_attention_heads
    if getattr(config, "kv_lora_rank", None):
        # Latent attention hands us whole keys and values for every head.
        return heads * (config.qk_nope_head_dim + config.qk_rope_head_dim + config.v_head_dim)
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    key_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    value_dim = getattr(config, "v_head_dim", None) or key_dim
    return kv_heads * (key_dim + value_dim)


def _recurrent_bytes(config: Any, dtype: torch.dtype) -> int:
    """The size of a Gated DeltaNet's state in fp32, and of the inputs to its convolution."""
    key_width = config.linear_num_key_heads * config.linear_key_head_dim
    value_width = config.linear_num_value_heads * config.linear_value_head_dim
    state = value_width * config.linear_key_head_dim
    convolution = config.linear_conv_kernel_dim * (2 * key_width + value_width)
    return state * torch.float32.itemsize + convolution * dtype.itemsize
