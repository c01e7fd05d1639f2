"""What can be told without weights about a stage's past: whether it can be kept, and its size."""

from typing import Any

import torch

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
    ``branch_points`` that are open at once. A window counts only if the config lists its layers.
    """
    text_config = hf_config.get_text_config()
    kinds = layer_types(text_config)
    states = 1 + branch_points
    total = 0
    for index in layers:
        config = text_config
        if getattr(text_config, "is_heterogeneous", False):
            config = text_config.per_layer_config[index]
        window = getattr(config, "sliding_window", None) or tokens
        if kinds[index] == RECURRENT_LAYER:
            total += states * _recurrent_bytes(config, dtype)
        elif kinds[index] == "sliding_attention" and window < tokens:
            total += states * window * _kv_width(config) * dtype.itemsize
        else:
            total += tokens * _kv_width(config) * dtype.itemsize
    return total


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
