"""Training on several ranks of this host, for a caller that stays outside them."""

import base64
import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from ds_dflash.config.deepspeed import read_deepspeed
from ds_dflash.config.load import dump_config
from ds_dflash.config.schema import RunConfig
from ds_dflash.distributed.launch import OUTCOME_FILE
from ds_dflash.distributed.verdict import Outcome
from ds_dflash.errors import UserError


def free_port() -> int:
    """One that nothing on this host listens on."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def run_launched(config: RunConfig, ranks: int) -> Outcome:
    """The whole job. It is DeepSpeed's launcher for one host, as its front end would ignore CUDA_VISIBLE_DEVICES."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(ranks)))).split(",")
    slots = base64.urlsafe_b64encode(
        json.dumps({"localhost": (visible + [""] * ranks)[:ranks]}).encode()
    ).decode()
    with TemporaryDirectory() as folder:
        path, ending = Path(folder, "run.yaml"), Path(folder, "outcome.json")
        inline = config.model_copy(update={"deepspeed": read_deepspeed(config)})
        path.write_text(dump_config(inline, only_given=True), "utf-8")
        command = [
            sys.executable,
            "-m",
            "deepspeed.launcher.launch",
            "--log_level=critical",
            f"--world_info={slots}",
        ]
        command += [
            f"--master_port={free_port()}",
            "--module",
            "ds_dflash.train",
            f"--config={path}",
        ]
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(sys.path),
            OUTCOME_FILE: str(ending),
        }
        sys.stdout.flush()
        with subprocess.Popen(command, env=environment) as launcher:
            try:
                launcher.wait()
            finally:
                # After Ctrl-C, this has the ranks save, and waits for them.
                launcher.terminate()
                launcher.wait()
        if not ending.exists():
            raise RuntimeError(
                f"The ranks ended with status {launcher.returncode}; see {config.output_dir / 'logs'}."
            )
        outcome = Outcome(**json.loads(ending.read_text()))
    if outcome.state == "failed":
        raise (UserError if outcome.mistake else RuntimeError)(outcome.message)
    return outcome
