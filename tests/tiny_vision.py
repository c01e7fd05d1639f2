"""Tiny vision-language targets with random weights and their families' own processors, and pictures for them."""

import io
import json
import sys
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText

from ds_dflash.data.conversations.conversation import image_part, text_part
from ds_dflash.images.urls import to_url
from tests import tiny

VOCAB = 320
TEXT = tiny.SIZES | {"vocab_size": VOCAB, "num_hidden_layers": 4}
_TEMPLATE = tiny.TEMPLATE.replace(
    "{{ m.content }}",
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else 'MARK' }}{% endfor %}{% endif %}",
)
_ENCODER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_SLIDING = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"] * 2}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_QWEN_ENCODER = {"depth": 2, "num_heads": 2, "patch_size": 4, "hidden_size": 16, "intermediate_size": 16}
_QWEN3_ENCODER = _QWEN_ENCODER | {"out_hidden_size": 32, "num_position_embeddings": 16}
_DEEPSTACK = _QWEN3_ENCODER | {"deepstack_visual_indexes": [0, 1]}
_HYBRID = tiny.HYBRID | {"layer_types": ["linear_attention", "full_attention"] * 2}


def _qwen(text, vision):
    return {
        "tokens": {"image_token": "<|image_pad|>", "start": "<|vision_start|>", "end": "<|vision_end|>"},
        "mark": "<|vision_start|><|image_pad|><|vision_end|>",
        "config": {"text_config": TEXT | text, "vision_config": vision},
        "pixels": ("Qwen2VL", {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 2048}}),
        "processor": {},
    }


def _smolvlm(name):
    tokens = {"image_token": "<image>", "fake": "<fake_token_around_image>", "end": "<end_of_utterance>"}
    tiles = {f"tile_{row}{column}": f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)}
    encoder = _ENCODER | {"image_size": 16, "patch_size": 4}
    return {
        "tokens": tokens | tiles | {"whole": "<global-img>"},
        "mark": "<image>",
        "config": {"text_config": TEXT | {"model_type": "llama"}, "vision_config": encoder, "pad_token_id": 257},
        "pixels": (name, {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}),
        "processor": {"image_seq_len": 4},
    }


FAMILIES = {
    "idefics3": _smolvlm("Idefics3"),
    "smolvlm": _smolvlm("SmolVLM"),
    "qwen2_vl": _qwen(_MROPE | {"hidden_size": 64}, _QWEN_ENCODER | {"embed_dim": 16, "hidden_size": 64}),
    "qwen2_5_vl": _qwen(
        _MROPE | {"hidden_size": 64},
        _QWEN_ENCODER | {"out_hidden_size": 64, "window_size": 16, "fullatt_block_indexes": [1]},
    ),
    "qwen3_vl": _qwen(_MROPE, _DEEPSTACK),
    "qwen3_vl_moe": _qwen(_MROPE | _EXPERTS, _DEEPSTACK),
    "qwen3_5": _qwen(_HYBRID, _QWEN3_ENCODER),
    "qwen3_5_moe": _qwen(_HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 16}, _QWEN3_ENCODER),
    "gemma3": {
        "tokens": {"image_token": "<soft>", "boi_token": "<boi>", "eoi_token": "<eoi>"},
        "mark": "<boi>",
        "config": {
            "text_config": TEXT | _SLIDING,
            "vision_config": _ENCODER | {"image_size": 24, "patch_size": 4},
            "mm_tokens_per_image": 9,
        },
        "pixels": ("Gemma3", {"size": {"height": 24, "width": 24}}),
        "processor": {"image_seq_length": 9},
    },
    "gemma4": {
        "tokens": {"image_token": "<soft>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
        | {"audio_token": "<audio>", "boa_token": "<boa>", "eoa_token": "<eoa>"},
        "mark": "<soft>",
        "config": {
            "text_config": TEXT
            | _SLIDING
            | {"sliding_window": 72, "hidden_size_per_layer_input": 0, "global_head_dim": 16}
            | {"use_bidirectional_attention": "vision"},
            "vision_config": _ENCODER
            | {"head_dim": 8, "num_key_value_heads": 2, "patch_size": 2, "pooling_kernel_size": 2}
            | {"position_embedding_size": 64, "default_output_length": 70},
        },
        "pixels": ("Gemma4", {"patch_size": 2, "pooling_kernel_size": 2, "max_soft_tokens": 70}),
        "processor": {},
    },
    "mistral3": {
        "tokens": {"image_token": "[IMG]", "row": "[IMG_BREAK]", "end": "[IMG_END]"},
        "mark": "[IMG]",
        "config": {
            "text_config": TEXT | {"model_type": "mistral", "sliding_window": None},
            "vision_config": _ENCODER | {"image_size": 48, "patch_size": 4, "head_dim": 8},
        },
        "pixels": ("Pixtral", {"size": {"longest_edge": 48}, "patch_size": 4}),
        "processor": {"patch_size": 4, "spatial_merge_size": 2},
    },
}


def _pixtral_without_torchvision():
    """Its processor imports one function beside torchvision, which its Pillow twin has too."""
    package = "transformers.models.pixtral"
    sys.modules[f"{package}.image_processing_pixtral"] = import_module(f"{package}.image_processing_pil_pixtral")
    processor = import_module(f"{package}.processing_pixtral").PixtralProcessor
    transformers.PROCESSOR_MAPPING._extra_content[transformers.Mistral3Config] = processor


def save_target(folder, family, **text_changes):
    if family == "smolvlm":
        pytest.importorskip("num2words")
    if family == "mistral3" and not find_spec("torchvision"):
        _pixtral_without_torchvision()
    parts = FAMILIES[family]
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": list(parts["tokens"].values())})
    tokenizer.chat_template = _TEMPLATE.replace("MARK", parts["mark"])
    tokenizer.save_pretrained(folder)
    named = {name: token for name, token in parts["tokens"].items() if name.endswith("_token")}
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | named))

    name, sizes = parts["pixels"]
    getattr(transformers, f"{name}ImageProcessorPil")(**sizes).save_pretrained(folder)
    (folder / "processor_config.json").write_text(json.dumps(parts["processor"]))

    config = AutoConfig.for_model(
        family, **parts["config"] | {"text_config": parts["config"]["text_config"] | text_changes}
    )
    for name, token in named.items():
        setattr(config, f"{name}_id", tokenizer.convert_tokens_to_ids(token))
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    model.save_pretrained(folder)
    return folder


def png(width, height, seed=0):
    file = io.BytesIO()
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)).save(file, "PNG")
    return file.getvalue()


def picture(width, height, seed=0):
    return to_url(png(width, height, seed))


def user(*items):
    """A message as the readers make it, of texts and of images' URLs."""
    parts = [image_part(item) if item.startswith("data:") else text_part(item) for item in items]
    texts = [part["text"] for part in parts if "text" in part]
    message = {"role": "user", "content": "\n".join(texts)}
    return message if len(texts) == len(parts) else message | {"parts": parts}
