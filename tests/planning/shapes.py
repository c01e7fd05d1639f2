"""Real models' shapes, as configs without weights."""

import functools

from ds_dflash.config.models import TargetConfig
from ds_dflash.target.model import Target


def hf_config(model_type, hidden, intermediate, layers, heads, kv_heads, vocab, **more):
    sizes = {"hidden_size": hidden, "intermediate_size": intermediate, "num_hidden_layers": layers, "vocab_size": vocab}
    return {"model_type": model_type, "num_attention_heads": heads, "num_key_value_heads": kv_heads, **sizes, **more}


EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
RECURRENT = {
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
SHAPES = {
    "smollm": hf_config("llama", 576, 1536, 30, 9, 3, 49152, tie_word_embeddings=True),
    "smollm-1.7b": hf_config("llama", 2048, 8192, 24, 32, 32, 49152, tie_word_embeddings=True),
    "qwen3-8b": hf_config("qwen3", 4096, 12288, 36, 32, 8, 151936, head_dim=128),
    "qwen3-30b-a3b": hf_config("qwen3_moe", 2048, 6144, 48, 32, 4, 151936, head_dim=128, **EXPERTS),
    "qwen3.6-27b": hf_config("qwen3_5_text", 5120, 17408, 64, 24, 4, 248320, head_dim=256, **RECURRENT),
}
DRAFTERS = {"qwen3.6-27b": {"num_heads": 32, "num_kv_heads": 8, "head_dim": 128}}


@functools.cache
def target_named(model):
    return Target(TargetConfig(model=model))
