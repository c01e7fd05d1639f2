"""Training on several ranks of this host, which are new processes. The caller is not a rank."""

import base64
import json
import os
import socket
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import yaml

from ds_dflash.config.deepspeed import read_deepspeed
from ds_dflash.config.schema import RunConfig
from ds_dflash.distributed.launch import OUTCOME_FILE
from ds_dflash.distributed.verdict import Outcome
from ds_dflash.errors import UserError


@dataclass(frozen=True)
class Nodes:
    """A job's hosts: where their first listens, how many there are, and which one this is."""

    port: int
    count: int = 1
    index: int = 0
    address: str = "127.0.0.1"


def free_port() -> int:
    """A port that nothing on this host listens on."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def run_through_launcher(config: RunConfig, ranks: int) -> Outcome:
    """Run the whole job in new processes, and raise its failure here."""
    with TemporaryDirectory() as folder:
        config_path = Path(folder, "run.yaml")
        outcome_path = Path(folder, "outcome.json")
        config_path.write_text(launched_config(config), "utf-8")
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(sys.path),
            OUTCOME_FILE: str(outcome_path),
        }
        sys.stdout.flush()
        command = launcher_command([f"--config={config_path}"], ranks, Nodes(free_port()))
        with subprocess.Popen(command, env=environment) as launcher:
            try:
                launcher.wait()
            finally:
                # After Ctrl-C, this has the ranks save, and waits for them.
                launcher.terminate()
                launcher.wait()
        if not outcome_path.exists():
            raise RuntimeError(
                f"The ranks ended with status {launcher.returncode}; see {config.folder.logs}."
            )
        outcome = Outcome(**json.loads(outcome_path.read_text()))
    if outcome.state == "failed":
        raise UserError(outcome.message) if outcome.mistake else RuntimeError(outcome.message)
    return outcome


def launched_config(config: RunConfig) -> str:
    """The YAML that the ranks get. Keys that were left out stay out, for the recipe to fill in."""
    given = config.model_dump(mode="json", exclude_unset=True)
    given["deepspeed"] = read_deepspeed(config)
    return yaml.safe_dump(given, sort_keys=False, allow_unicode=True)


def launcher_command(arguments: Sequence[str], ranks: int, nodes: Nodes) -> list[str]:
    """The command line of DeepSpeed's launcher for this host. Each host has so many ``ranks``.

    The ``deepspeed`` command is not used, as it ignores ``CUDA_VISIBLE_DEVICES``.
    """
    all_gpus = ",".join(map(str, range(ranks)))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", all_gpus).split(",")
    gpu_by_rank = (visible + [""] * ranks)[:ranks]
    # Of the other hosts' lists, the launcher uses only the lengths.
    hosts = {f"node-{index}": gpu_by_rank for index in range(nodes.count)}
    world_info = base64.urlsafe_b64encode(json.dumps(hosts).encode()).decode()
    return [
        sys.executable,
        "-m",
        "deepspeed.launcher.launch",
        "--log_level=critical",
        f"--world_info={world_info}",
        f"--node_rank={nodes.index}",
        f"--master_addr={nodes.address}",
        f"--master_port={nodes.port}",
        "--module",
        "ds_dflash.train",
        *arguments,
    ]
