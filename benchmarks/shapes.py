"""Targets that have a config but no weights, and random rows for them: the workload of the speed benchmarks."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, PreTrainedTokenizerFast

from ds_dflash.compiler import Compiler
from ds_dflash.config.load import load_config
from ds_dflash.run.resolve import Run, resolve_run
from ds_dflash.training.drafter_role import DrafterRole
from ds_dflash.training.target_role import TargetRole

_KEYS = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim vocab_size"


def _config(model_type: str, *sizes: int, **more: Any) -> dict[str, Any]:
    return {"model_type": model_type, **dict(zip(_KEYS.split(), sizes, strict=True)), **more}


TARGETS = {
    "tiny": _config("qwen3", 32, 64, 6, 2, 2, 16, 288),
    "wide": _config("qwen3", 1024, 2048, 8, 8, 2, 128, 4096),
    "qwen3-8b": _config("qwen3", 4096, 12288, 36, 32, 8, 128, 151936),
    "qwen3-30b-a3b": _config(
        "qwen3_moe",
        *(2048, 6144, 48, 32, 4, 128, 151936),
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
        norm_topk_prob=True,
    ),
    "qwen3.6-27b": _config(
        "qwen3_5_text",
        *(5120, 17408, 64, 24, 4, 256, 248320),
        linear_num_key_heads=16,
        linear_num_value_heads=48,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
    ),
}
_DRAFTERS = {"qwen3.6-27b": {"num_heads": 32, "num_kv_heads": 8, "head_dim": 128}}


def write_target(folder: Path, name: str) -> Path:
    """A config and a byte tokenizer, for ``target.random_weights``."""
    AutoConfig.for_model(**TARGETS[name], max_position_embeddings=65536).save_pretrained(folder)
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|end|>").save_pretrained(folder)
    return folder


def write_token_rows(path: Path, count: int, length: int, vocab: int) -> Path:
    """Conversations of random tokens, all supervised. Their frequencies follow Zipf's law, so a loss can fall."""
    rng = np.random.default_rng(0)
    with path.open("w") as file:
        for _ in range(count):
            # The last row of the embedding is left for the mask token.
            tokens = (rng.zipf(1.2, length) - 1) % (vocab - 1)
            file.write(json.dumps({"input_ids": tokens.tolist(), "loss_mask": [1] * length}) + "\n")
    return path


def write_run(folder: Path, name: str, tokens: int = 4096) -> Path:
    """A run of the paper's recipe whose rows hold two conversations, with an anchor for every eight tokens."""
    vocab = TARGETS[name]["vocab_size"]
    config = {
        "output_dir": str(folder / "out"),
        "recipe": "paper",
        "proof": {"max_prompts": 0},
        "target": {"model": str(write_target(folder / "target", name)), "random_weights": True},
        "data": {
            "train": str(write_token_rows(folder / "rows.jsonl", 100, tokens // 2, vocab)),
            "row_tokens": tokens,
            "anchors_per_row": tokens // 8,
            "cache_dir": str(folder / "data"),
        },
        "drafter": {"mask_token_id": vocab - 1, **_DRAFTERS.get(name, {})},
        "mlflow": {"tracking_uri": f"sqlite:///{folder}/mlflow.db"},
    }
    (folder / "run.yaml").write_text(yaml.safe_dump(config))
    return folder / "run.yaml"


def one_rank(config: Path, overrides: Sequence[str] = ()) -> Run:
    """The run as one rank would see it."""
    return resolve_run(load_config(config, overrides), [0])


def target_role(run: Run, device: torch.device, compiler: Compiler) -> TargetRole:
    """The target's first stage."""
    layers = run.stage_layers[0]
    return TargetRole(run.resolved, run.target, run.dataset.row, layers, device, compiler)


def drafter_role(run: Run, device: torch.device, compiler: Compiler) -> DrafterRole:
    return DrafterRole(run.resolved, run.target, run.dataset.row, device, compiler)
