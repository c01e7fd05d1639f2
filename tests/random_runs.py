"""Configs of runs whose target has random weights and whose data is random tokens."""

import json
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from transformers import Qwen3Config

from tests import tiny


def write_tiny_run(folder: Path, steps: int, checkpoint_every: int, log_every: int) -> Path:
    """A run for one target rank, whose steps take milliseconds on a CPU."""
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 6, "vocab_size": 288}
    target = Qwen3Config(**sizes, num_attention_heads=2, num_key_value_heads=2, head_dim=16)
    data = {"row_tokens": 64, "anchors_per_row": 16, "max_eval_rows": 1}
    sections = {
        "drafter": {"num_layers": 1, "block_size": 4},
        "train": {"max_steps": steps, "rows_per_step": 2, "precision": "fp32", "log_every_steps": log_every},
        "topology": {"target_ranks": 1},
        "compile": {"backend": "none"},
        "checkpoint": {"every_steps": checkpoint_every},
    }
    return _write_run(folder, target, _write_records(folder, [64], 250), data, sections)


def write_wide_run(folder: Path) -> Path:
    """A run for a GPU, with a hidden size of 1,024 and rows of 8,192 tokens in two conversations."""
    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 8, "vocab_size": 4096}
    target = Qwen3Config(**sizes, num_attention_heads=8, num_key_value_heads=2, head_dim=128)
    data = {"row_tokens": 8192, "anchors_per_row": 1024}
    sections = {"drafter": {"mask_token_id": 4095}}
    return _write_run(folder, target, _write_records(folder, [4096], 4096), data, sections)


def write_mixed_run(folder: Path) -> Path:
    """The wide run in rows of 4,096 tokens, on conversations of 200 tokens and of 7,000."""
    config = write_wide_run(folder)
    _write_records(folder, [200, 200, 7000], 4096)
    settings = yaml.safe_load(config.read_text())
    settings["data"] |= {"row_tokens": 4096, "anchors_per_row": 256}
    config.write_text(yaml.safe_dump(settings))
    return config


def _write_records(folder: Path, lengths: list[int], vocab: int) -> Path:
    """100 conversations, all supervised. Their tokens follow Zipf's law, so that a loss can fall."""
    rng = np.random.default_rng(0)
    path = folder / "records.jsonl"
    with path.open("w") as file:
        for length in islice(cycle(lengths), 100):
            # The last token of the vocabulary is left for the mask.
            tokens = (rng.zipf(1.2, length) - 1) % (vocab - 1)
            file.write(json.dumps({"input_ids": tokens.tolist(), "loss_mask": [1] * length}) + "\n")
    return path


def _write_run(folder: Path, target: Any, records: Path, data: dict[str, int], sections: dict[str, Any]) -> Path:
    target.max_position_embeddings = 65536
    target.save_pretrained(folder / "target")
    tiny.byte_tokenizer().save_pretrained(folder / "target")
    config = {
        "recipe": "paper",
        "proof": {"max_prompts": 0},
        "target": {"model": str(folder / "target"), "random_weights": True},
        "data": {"train": str(records), "cache_dir": str(folder / "data"), **data},
        "mlflow": {"tracking_uri": f"sqlite:///{folder}/mlflow.db"},
        **sections,
    }
    (folder / "run.yaml").write_text(yaml.safe_dump(config))
    return folder / "run.yaml"
