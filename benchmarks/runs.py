"""Launching real training runs from a benchmark, and reading what they logged."""

import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from ds_dflash.run.through_launcher import free_port


def launch(
    config: Path,
    output: Path,
    overrides: Sequence[str] = (),
    ranks: int = 1,
    module: str = "ds_dflash.train",
) -> Path:
    """Train through the ``deepspeed`` launcher. What it prints goes to a file beside ``output``."""
    port = free_port()
    launcher = [
        sys.executable,
        "-m",
        "deepspeed.launcher.runner",
        f"--num_gpus={ranks}",
        f"--master_port={port}",
    ]
    command = [
        *launcher,
        "--module",
        module,
        "--config",
        str(config),
        f"output_dir={output}",
        *overrides,
    ]
    log = output.with_name(output.name + ".txt")
    with log.open("w") as file:
        status = subprocess.run(command, stdout=file, stderr=file, check=False).returncode
    if status:
        raise RuntimeError(f"The run in {output} failed:\n{log.read_text()[-4000:]}")
    return output


def logged(output: Path, key: str) -> dict[int, float]:
    """A metric's values by step."""
    records = map(json.loads, (output / "metrics.jsonl").read_text().splitlines())
    return {
        record["step"]: record["metrics"][key]
        for record in records
        if key in record.get("metrics", {})
    }
