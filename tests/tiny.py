"""Tiny targets with random weights, one for each supported family, and chat data for them."""

import json
import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB = 288
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 6,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 1024,
    "initializer_range": 0.15,
    "bos_token_id": 256,
    "eos_token_id": 257,
    "pad_token_id": 257,
}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"] * 3,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.5,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
}
SLIDING = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"] * 3}
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "qwen2": {"use_sliding_window": True, **SLIDING},
    "qwen3": {"tie_word_embeddings": False},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "qwen3_5": HYBRID,
    "gemma2": {"final_logit_softcapping": 3.0, "attn_logit_softcapping": 0.5, **SLIDING},
    "gemma3_text": SLIDING,
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "max_position_embeddings": 131072, **SLIDING},
}


def byte_tokenizer():
    """One token for each byte, then <|start|> (256) and <|end|> (257)."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<|start|>", "<|end|>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<|start|>", eos_token="<|end|>", pad_token="<|end|>", chat_template=TEMPLATE
    )


def save_target(folder, family="qwen3", **changes):
    """Write a sharded checkpoint with unequal norm weights, since fresh ones hide mix-ups."""
    torch.manual_seed(0)
    sizes = {**SIZES, **FAMILIES[family], **changes}
    if family == "qwen3_5":
        vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
        config = AutoConfig.for_model(family, text_config=sizes, vision_config=vision)
        model = AutoModelForImageTextToText.from_config(config)
    else:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "norm" in name:
                parameter.add_(0.3 * torch.randn_like(parameter))
    model.save_pretrained(folder, max_shard_size=max(100_000, model.num_parameters()))
    byte_tokenizer().save_pretrained(folder)
    return folder


def save_chats(path, count=40, seed=0):
    """Write short chats of uneven length whose answers are easy to learn."""
    rng = random.Random(seed)
    with path.open("w") as file:
        for _ in range(count):
            start = rng.randrange(10)
            answer = "".join(chr(97 + (start + index) % 10) for index in range(rng.randrange(4, 30)))
            messages = [
                {"role": "user", "content": f"q{rng.randrange(1000)}"},
                {"role": "assistant", "content": answer},
            ]
            file.write(json.dumps({"messages": messages}) + "\n")
    return path


def branching_requests(rng, conversations):
    """Requests as ids, in conversations of up to a few hundred tokens that branch anywhere after their first reply."""

    def tokens(most):
        return rng.choices(range(6), k=rng.randint(2, most))

    records = []
    for number in range(conversations):
        opening = [10 + number, *tokens(10)]
        first = opening + tokens(10)
        requests = [(opening, first)]
        for _ in range(rng.choice([0, 2, 6])):
            earlier = rng.choice(requests[-2:])[1]
            prompt = earlier[: rng.choice([len(earlier), rng.randint(len(first), len(earlier))])] + tokens(
                rng.choice([3, 90])
            )
            requests += [(prompt, prompt + tokens(rng.choice([4, 100]))) for _ in range(rng.choice([1, 1, 2]))]
        records += [
            {"input_ids": ids, "loss_mask": [int(at >= len(prompt)) for at in range(len(ids))]}
            for prompt, ids in requests
        ]
    return records
