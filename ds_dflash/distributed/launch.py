"""What the launcher tells a rank, and the device that follows from it."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ds_dflash.errors import UserError

_LOOPBACK = "localhost", "127.0.0.1", "::1"
OUTCOME_FILE = "DS_DFLASH_OUTCOME"
"""The environment variable in which ``fit`` names a file for the job's outcome."""


@dataclass(frozen=True)
class Launch:
    """A rank's place in the job, from the launcher. The defaults are for a lone process."""

    rank: int = 0
    ranks: int = 1
    node: int = 0
    local_rank: int = 0
    local_ranks: int = 1
    """The number of ranks on this host."""
    address: str = "127.0.0.1"
    """With ``port``, where rank 0 listens."""
    port: int = 0

    @classmethod
    def from_environment(cls) -> "Launch":
        env = os.environ
        ranks = int(env.get("WORLD_SIZE", 1))
        return cls(
            rank=int(env.get("RANK", 0)),
            ranks=ranks,
            node=int(env.get("CROSS_RANK", 0)),
            local_rank=int(env.get("LOCAL_RANK", 0)),
            local_ranks=int(env.get("LOCAL_SIZE", ranks)),
            address=env.get("MASTER_ADDR", "127.0.0.1"),
            port=int(env.get("MASTER_PORT", 0)),
        )

    @property
    def single_host(self) -> bool:
        return self.local_ranks == self.ranks


@contextmanager
def kept_environment() -> Iterator[None]:
    """Undo what a rank, and the libraries that it imports, write into the environment."""
    before = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


def record_outcome(fields: dict[str, Any]) -> None:
    """Write how the job ended to the file that ``fit`` names. The launcher gives only a status."""
    path = os.environ.get(OUTCOME_FILE)
    if path:
        Path(path).write_text(json.dumps(fields))


def refuse_other_launchers() -> None:
    """Raise ``UserError`` if another launcher has started the ranks in a way that cannot work.

    Only deepspeed says which ranks share a host, and leaves the master port to rank 0.
    """
    env = os.environ
    if "RANK" not in env:
        # Each process would take itself for the whole job.
        if any(
            int(env.get(name, 1)) > 1
            for name in ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
        ):
            raise _not_deepspeed("MPI or srun")
    elif "LOCAL_SIZE" not in env:
        ranks = env.get("WORLD_SIZE", "1")
        if "LOCAL_WORLD_SIZE" in env:
            single_host = env["LOCAL_WORLD_SIZE"] == ranks
        else:
            single_host = ranks == "1" or env.get("MASTER_ADDR", "localhost") in _LOOPBACK
        if not single_host or env.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            raise _not_deepspeed("torchrun or another launcher")


def _not_deepspeed(launcher: str) -> UserError:
    return UserError(
        f"Ranks must be started by deepspeed itself, not by {launcher}: "
        "deepspeed launch/train.py --config RUN.yaml. "
        "For several hosts add --hostfile, and use its pdsh launcher or --no_ssh."
    )


def claim_gpu(launch: Launch, share: bool) -> None:
    """Make this rank's GPU its device 0. It must happen before CUDA starts.

    The device's number is part of the compile cache's key, so ranks can share compiled code only if
    they all call their GPU by the same number. The other GPUs stay visible, for NCCL's direct
    transfers. With ``share``, all of a host's ranks take its first GPU and see no other.
    """
    all_gpus = ",".join(map(str, range(launch.local_ranks)))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", all_gpus).split(",")
    own = visible[:1] if share else visible[launch.local_rank :] + visible[: launch.local_rank]
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(own)
    if share:
        # NCCL refuses two ranks on one GPU unless it takes them to be on different hosts.
        os.environ.update(NCCL_HOSTID=f"rank-{launch.rank}", NCCL_IB_DISABLE="1")
