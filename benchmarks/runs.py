"""Launching a real training run from a benchmark, and reading what it logged."""

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ds_dflash.run.through_launcher import free_port
from ds_dflash.run_folder import RunFolder
from ds_dflash.tracking.tracker import read_records


def launch(config: Path, output: Path, overrides: Sequence[str]) -> None:
    """Train on one rank through the ``deepspeed`` launcher, with its output in a file."""
    command = [sys.executable, "-m", "deepspeed.launcher.runner"]
    command += ["--num_gpus=1", f"--master_port={free_port()}", "--module", "ds_dflash.train"]
    command += ["--config", str(config), f"output_dir={output}", *overrides]
    log = log_of(output)
    with log.open("w") as file:
        status = subprocess.run(command, stdout=file, stderr=file, check=False).returncode
    if status:
        raise RuntimeError(f"The run in {output} failed:\n{log.read_text()[-4000:]}")


def log_of(output: Path) -> Path:
    """The file with what the launch into ``output`` printed."""
    return output.with_name(output.name + ".txt")


def logged(output: Path, key: str) -> dict[int, float]:
    """A metric's values by step."""
    return {record["step"]: record["metrics"][key] for record in _records_with(output, key)}


def logged_times(output: Path, key: str) -> dict[int, float]:
    """When a metric was logged for each step, in Unix seconds."""
    return {record["step"]: record["time_ms"] / 1000 for record in _records_with(output, key)}


def _records_with(output: Path, key: str) -> list[dict[str, Any]]:
    records = read_records(RunFolder(output))
    return [record for record in records if key in record.get("metrics", {})]
