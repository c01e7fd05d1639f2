"""The Slurm script, with stand-ins that do what Slurm's commands were seen to do."""

import os
import subprocess

import pytest

from tests.faults import until
from tests.jobs import REPOSITORY

SCRIPT = REPOSITORY / "launch" / "slurm.sbatch"
STAND_INS = {
    "srun": 'echo "$@" > started; until [ -e release ]; do sleep 0.05; done; exit $STATUS',
    "squeue": "echo $STATE",
    "scontrol": 'echo "$@" > scontrol.txt',
}


@pytest.mark.parametrize(
    ("signalled", "state", "status", "requeued"),
    [
        (True, "COMPLETING", 143, False),
        (False, "RUNNING", 143, True),
        (False, "RUNNING", 0, False),
        (False, "RUNNING", 1, False),
    ],
    ids=["scancel or pre-emption", "time limit", "finished", "failed"],
)
def test_the_script_waits_for_the_save_and_requeues_only_what_slurm_does_not_end(
    tmp_path, signalled, state, status, requeued
):
    for name, body in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7", "STATE": state}
    command = ["bash", SCRIPT, "--config", "run.yaml"]
    with subprocess.Popen(command, cwd=tmp_path, env=environment | {"STATUS": str(status)}) as script:
        until((tmp_path / "started").exists)
        if signalled:
            script.terminate()
        (tmp_path / "release").touch()
    assert script.returncode == status
    assert (tmp_path / "started").read_text().endswith(" ds-dflash train --config run.yaml\n")
    assert [path.read_text() for path in tmp_path.glob("scontrol.txt")] == (["requeue 7\n"] if requeued else [])


def test_the_script_asks_for_notice_a_requeue_and_all_memory():
    options = {line.removeprefix("#SBATCH ") for line in SCRIPT.read_text().splitlines()}
    assert {"--signal=TERM@300", "--requeue", "--open-mode=append", "--mem=0"} <= options
