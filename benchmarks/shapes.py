"""The workload of the speed benchmarks: targets with a config but no weights, and random data."""

import json
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import yaml
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, PreTrainedTokenizerFast
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ds_dflash.compiler import Compiler
from ds_dflash.config.load import load_config
from ds_dflash.config.models import TargetConfig
from ds_dflash.device import pick_device
from ds_dflash.run.resolve import Run, resolve_run
from ds_dflash.target.model import Target
from ds_dflash.training.drafter_role import DrafterRole
from ds_dflash.training.target_role import TargetRole

TARGETS: dict[str, dict[str, Any]] = {
    "tiny": {
        "model_type": "qwen3",
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 6,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "vocab_size": 288,
    },
    "wide": {
        "model_type": "qwen3",
        "hidden_size": 1024,
        "intermediate_size": 2048,
        "num_hidden_layers": 8,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "vocab_size": 4096,
    },
    "smollm2-1.7b": {
        "model_type": "llama",
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 24,
        "num_attention_heads": 32,
        "num_key_value_heads": 32,
        "vocab_size": 49152,
    },
    "qwen3-8b": {
        "model_type": "qwen3",
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": 151936,
    },
    "qwen3-30b-a3b": {
        "model_type": "qwen3_moe",
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "vocab_size": 151936,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
    "qwen3.6-27b": {
        "model_type": "qwen3_5_text",
        "hidden_size": 5120,
        "intermediate_size": 17408,
        "num_hidden_layers": 64,
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "vocab_size": 248320,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 48,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    },
}
_DRAFTERS = {"qwen3.6-27b": {"num_heads": 32, "num_kv_heads": 8, "head_dim": 128}}
_CONVERSATIONS = 100


def write_target(folder: Path, shape: str) -> Path:
    """Write a config and a byte tokenizer, for ``target.random_weights``."""
    config = AutoConfig.for_model(**TARGETS[shape], max_position_embeddings=131072)
    # Without this, vLLM would load it as an embedding model.
    config.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type]]
    config.save_pretrained(folder)
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|end|>").save_pretrained(folder)
    return folder


def random_target(shape: str, fp8: bool = False) -> Any:
    """Load a whole model of that shape with random weights, to decode with."""
    with TemporaryDirectory() as folder:
        config = TargetConfig(model=str(write_target(Path(folder), shape)), random_weights=True)
        return Target(config).load(pick_device(), "fp8" if fp8 else "bf16")


def write_records(path: Path, length: int, vocab: int, count: int = _CONVERSATIONS) -> Path:
    """Write conversations of supervised tokens, which follow Zipf's law so that a loss can fall."""
    rng = np.random.default_rng(0)
    with path.open("w") as file:
        for _ in range(count):
            # The last token of the vocabulary is left for the mask.
            tokens = (rng.zipf(1.2, length) - 1) % (vocab - 1)
            file.write(json.dumps({"input_ids": tokens.tolist(), "loss_mask": [1] * length}) + "\n")
    return path


def write_run(folder: Path, shape: str, tokens: int = 4096) -> Path:
    """Write a run of the paper's recipe, with two conversations a row and an anchor in 8 tokens."""
    vocab = TARGETS[shape]["vocab_size"]
    config = {
        "output_dir": str(folder / "out"),
        "recipe": "paper",
        "proof": {"max_prompts": 0},
        "target": {"model": str(write_target(folder / "target", shape)), "random_weights": True},
        "data": {
            "train": str(write_records(folder / "records.jsonl", tokens // 2, vocab)),
            "row_tokens": tokens,
            "anchors_per_row": tokens // 8,
            "cache_dir": str(folder / "data"),
        },
        "drafter": {"mask_token_id": vocab - 1, **_DRAFTERS.get(shape, {})},
        "mlflow": {"tracking_uri": f"sqlite:///{folder}/mlflow.db"},
    }
    (folder / "run.yaml").write_text(yaml.safe_dump(config))
    return folder / "run.yaml"


def one_rank(config: Path, overrides: Sequence[str] = ()) -> Run:
    """Resolve the run for a job of one rank."""
    return resolve_run(load_config(config, overrides), [0])


def target_role(run: Run, device: torch.device, compiler: Compiler) -> TargetRole:
    """Load the target's first stage."""
    layers = run.stage_layers[0]
    return TargetRole(
        run.resolved, run.target, run.dataset.row, layers, device, compiler, dataset=run.dataset
    )


def drafter_role(run: Run, device: torch.device, compiler: Compiler) -> DrafterRole:
    """Load a new drafter, without an optimizer."""
    return DrafterRole(run.resolved, run.target, run.dataset.row, device, compiler)
