"""A tiny model with random weights, of any type that transformers has."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig

VOCAB = 288
LAYERS = 4
REACH = 40
"""Windows and like limits are ``REACH``: beyond the conversations of the start-up check, as real ones are."""
CONFIG_ONLY = ("gemma3n", "gemma4_assistant", "musicgen", "musicgen_melody")
"""These need another package or have no default that is one text model, so only their config is saved."""
_MOST_PARAMETERS = 100_000_000
_SMALL = {
    VOCAB: "vocab_size vocab_size_per_layer_input decoder_vocab_size",
    64: "hidden_size n_embd d_model embed_dim emb_dim embedding_size word_embed_proj_dim out_hidden_size mamba_d_ssm"
    " lru_width text_hidden_size projection_dim input_embedding_size output_embedding_size embedding_dim"
    " adapter_in_dim adapter_out_dim adapter_input_size backbone_hidden_size",
    32: "intermediate_size moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size n_inner"
    " ffn_dim decoder_ffn_dim encoder_ffn_dim ffn_hidden_size expert_ffn_hidden_size intermediate_size_mlp dff d_ff"
    " dense_intermediate_size moe_shared_expert_intermediate_size prefix_dense_intermediate_size q_lora_rank"
    " kv_lora_rank d_inner dim_ff mlp_dim expert_intermediate_size shared_experts_intermediate_size",
    16: "head_dim d_head dim_head kv_channels v_head_dim qk_nope_head_dim linear_key_head_dim linear_value_head_dim"
    " mamba_d_state state_size ssm_state_size mamba_chunk_size chunk_size hidden_size_per_layer_input swa_head_dim"
    " index_head_dim linear_head_dim",
    8: "qk_rope_head_dim rotary_dim",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads"
    " num_experts num_local_experts n_routed_experts moe_num_experts linear_num_value_heads mamba_n_heads"
    " swa_num_attention_heads index_n_heads linear_num_heads",
    2: "num_key_value_heads num_experts_per_tok top_k_experts moe_topk moe_k num_experts_per_token depth"
    " linear_num_key_heads swa_num_key_value_heads",
    1: "n_group topk_group first_k_dense_replace num_dense_layers mamba_n_groups n_groups n_shared_experts",
    REACH: "sliding_window attention_chunk_size index_topk window_size attention_window_size",
    1024: "max_position_embeddings n_positions",
}
_DEPTHS = "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_decoder_layers num_blocks"
_SIZES = {key: size for size, keys in [*_SMALL.items(), (LAYERS, _DEPTHS)] for key in keys.split()}
_OFTEN_UNSET = ("num_experts_per_tok", "num_key_value_heads", "n_routed_experts", "n_shared_experts")
_MIXED = {"layer_types": ["sliding_attention", "full_attention"] * 2}
_GEMMA4 = {**_MIXED, "global_head_dim": 32, "attention_k_eq_v": True}
_GEMMA4_TEXT = {**_GEMMA4, "hidden_size_per_layer_input": 0}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [2, 3, 3]}}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_compress_ratio": 2, "indexer_head_dim": 16}
_SPECIAL: dict[str, dict[str, Any]] = {
    **{name: {"head_dim": 16} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    **{name: {"layer_types": ["conv", "full_attention"] * 2} for name in ("lfm2", "lfm2_moe")},
    **{name: {"unpadded_vocab_size": VOCAB} for name in ("inkling2_text", "inkling2_loop_text")},
    **{name: {"hidden_size_global": 64} for name in ("blt_local_encoder", "blt_local_decoder")},
    "bamba": {"attn_layer_indices": [1, 3], "mamba_n_heads": 8},
    "blt": {"encoder_hash_byte_group_vocab": 64},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _MROPE["rope_parameters"]}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "emu3": {"vocabulary_map": {"<image>": VOCAB - 1}},
    "emu3_vqgan": {"base_channels": 32, "codebook_size": 16},
    "gemma3n_text": {**_MIXED, "num_kv_shared_layers": 2},
    "gemma4_text": _GEMMA4_TEXT,
    "gemma4_unified_text": _GEMMA4,
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2, "mamba_n_heads": 8},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"kv_source_layers": list(range(LAYERS)), "index_num_heads": 2},
    "mamba2": {"num_heads": 8},
    "qwen2_5_vl_text": _MROPE,
    "qwen2_vl_text": _MROPE,
    "qwen4_exp_text": {**_INDEXER, "indexer_budget": REACH},
    "reformer": {"axial_pos_embds_dim": [32, 32]},
    "zaya": {"num_experts_per_tok": 1},
    "zamba": {"layers_block_type": ["mamba", "hybrid"] * 2},
}
"""Where the sizes above do not fit together, or the default is not the variant that is served most."""


def tiny_config(model_type: str, **changes: Any) -> Any:
    """``changes`` apply to the text model."""
    return _shrink(AutoConfig.for_model(model_type), changes)


def save_tiny(folder: Path, model_type: str, **changes: Any) -> None:
    """Norms and biases are unequal, since fresh ones hide mix-ups."""
    if model_type in CONFIG_ONLY:
        (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
        return
    config = tiny_config(model_type, **changes)
    multimodal = type(config) in AutoModelForImageTextToText._model_mapping
    auto = AutoModelForImageTextToText if multimodal else AutoModelForCausalLM
    with torch.device("meta"):
        count = auto.from_config(config).num_parameters()
    if count > _MOST_PARAMETERS:
        raise ValueError(f"{count:,} parameters are not tiny")
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for parameter in filter(torch.is_floating_point, model.parameters()):
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    model.save_pretrained(folder)


def _shrink(usual: Any, changes: dict[str, Any] | None) -> Any:
    is_text = usual.get_text_config() is usual
    given: dict[str, Any] = {}
    for field in dataclasses.fields(usual):
        key = field.name
        value = vars(usual).get(key)
        if isinstance(value, PreTrainedConfig):
            given[key] = _shrink(value, changes if value is usual.get_text_config() else None)
        elif key in _SIZES and ((type(value) is int and value > 0) or (value is None and key in _OFTEN_UNSET)):
            given[key] = _SIZES[key]
        elif key.endswith("_token_id") and value is not None:
            given[key] = VOCAB - 1
        elif isinstance(value, list) and len(value) == getattr(usual, "num_hidden_layers", None):
            given[key] = _one_of_each(value, vars(usual).get("layer_types") or value)
        elif key == "rope_parameters" and value:
            given[key] = _short_rope(value)
        elif key == "is_decoder" and changes is not None:
            given[key] = True
    if "kv_lora_rank" in given:
        given |= {key: size for key, size in (("num_key_value_heads", 4), ("head_dim", 8)) if key in given}
    return type(usual)(**given | _SPECIAL.get(usual.model_type, {}) | (changes or {} if is_text else {}))


def _one_of_each(values: list[Any], kinds: list[Any]) -> list[Any]:
    """The entries of a few layers, among which is every kind."""
    firsts = {kinds.index(kind) for kind in kinds}
    chosen = [*sorted(firsts), *(index for index in range(len(kinds)) if index not in firsts)]
    return [values[index] for index in sorted((chosen * LAYERS)[:LAYERS])]


def _short_rope(parameters: dict[str, Any]) -> dict[str, Any]:
    short = {key: _short_rope(value) if isinstance(value, dict) else value for key, value in parameters.items()}
    return short | ({"original_max_position_embeddings": REACH} if "original_max_position_embeddings" in short else {})
