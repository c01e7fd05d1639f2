"""The config of a run whose steps take milliseconds on a CPU."""

from pathlib import Path

import yaml

from benchmarks.shapes import write_target, write_token_rows


def write_tiny_run(folder: Path, steps: int, checkpoint_every: int, log_every: int) -> Path:
    """Write a target, data and a config into the folder, and return the config's path."""
    (folder / "target").mkdir()
    write_target(folder / "target", "tiny")
    write_token_rows(folder / "rows.jsonl", 100, 64, 250)
    config = {
        "recipe": "paper",
        "proof": {"max_prompts": 0},
        "target": {"model": str(folder / "target"), "random_weights": True},
        "data": {
            "train": str(folder / "rows.jsonl"),
            "row_tokens": 64,
            "anchors_per_row": 16,
            "max_eval_rows": 1,
            "cache_dir": str(folder / "cache"),
        },
        "drafter": {"num_layers": 1, "block_size": 4},
        "train": {
            "max_steps": steps,
            "rows_per_step": 2,
            "precision": "fp32",
            "log_every_steps": log_every,
        },
        "topology": {"target_ranks": 1},
        "compile": {"backend": "none"},
        "checkpoint": {"every_steps": checkpoint_every},
        "mlflow": {"tracking_uri": f"sqlite:///{folder}/mlflow.db"},
    }
    (folder / "run.yaml").write_text(yaml.safe_dump(config))
    return folder / "run.yaml"
