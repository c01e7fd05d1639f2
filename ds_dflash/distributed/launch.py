"""What the launcher tells a rank, and the device that follows from it."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ds_dflash.distributed import slurm
from ds_dflash.errors import UserError

_LOOPBACK = "localhost", "127.0.0.1", "::1"
OUTCOME_FILE = "DS_DFLASH_OUTCOME"
"""The environment variable in which ``fit`` or ``ds-dflash train`` names a file for the outcome."""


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
    launcher: Literal["deepspeed", "torchrun", "srun"] = "deepspeed"
    port_is_agents: bool = False
    """torchrun's agent holds ``port``, with a key-value store that outlasts its restarts."""

    @classmethod
    def from_environment(cls) -> "Launch":
        env = os.environ
        if "RANK" not in env and slurm.started_by_srun():
            return cls._from_srun()
        ranks = int(env.get("WORLD_SIZE", 1))
        is_torchrun = "LOCAL_WORLD_SIZE" in env and "LOCAL_SIZE" not in env
        return cls(
            rank=int(env.get("RANK", 0)),
            ranks=ranks,
            node=int(env.get("GROUP_RANK" if is_torchrun else "CROSS_RANK", 0)),
            local_rank=int(env.get("LOCAL_RANK", 0)),
            local_ranks=int(env.get("LOCAL_WORLD_SIZE" if is_torchrun else "LOCAL_SIZE", ranks)),
            address=env.get("MASTER_ADDR", "127.0.0.1"),
            port=int(env.get("MASTER_PORT", 0)),
            launcher="torchrun" if is_torchrun else "deepspeed",
            port_is_agents=is_torchrun and env.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
        )

    @classmethod
    def _from_srun(cls) -> "Launch":
        env = os.environ
        node = int(env["SLURM_NODEID"])
        return cls(
            rank=int(env["SLURM_PROCID"]),
            ranks=int(env["SLURM_STEP_NUM_TASKS"]),
            node=node,
            local_rank=int(env["SLURM_LOCALID"]),
            local_ranks=slurm.tasks_by_node(env["SLURM_STEP_TASKS_PER_NODE"])[node],
            address=env.get("MASTER_ADDR") or slurm.first_host(env["SLURM_STEP_NODELIST"]),
            port=int(env.get("MASTER_PORT") or slurm.step_port()),
            launcher="srun",
        )

    @property
    def single_host(self) -> bool:
        return self.local_ranks == self.ranks

    @property
    def sees_only_own_gpu(self) -> bool:
        """As with ``srun --gpus-per-task=1``."""
        return self.launcher == "srun" and "," not in os.environ.get("CUDA_VISIBLE_DEVICES", ",")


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
    """Write how the job ended to the file that is named for it. A launcher gives only a status."""
    path = os.environ.get(OUTCOME_FILE)
    if path:
        Path(path).write_text(json.dumps(fields))


def refuse_other_launchers() -> None:
    """Raise ``UserError`` if the launcher does not say which ranks share a host."""
    env = os.environ
    if "RANK" not in env:
        # Each process would take itself for the whole job.
        is_mpi = any(int(env.get(name, 1)) > 1 for name in ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE"))
        if is_mpi and not slurm.started_by_srun():
            raise _unknown_launcher("MPI")
        return
    knows_hosts = "LOCAL_SIZE" in env or {"LOCAL_WORLD_SIZE", "GROUP_RANK"} <= env.keys()
    ranks = env.get("WORLD_SIZE", "1")
    if "LOCAL_WORLD_SIZE" in env:
        single_host = env["LOCAL_WORLD_SIZE"] == ranks
    else:
        single_host = ranks == "1" or env.get("MASTER_ADDR", "localhost") in _LOOPBACK
    if not knows_hosts and not single_host:
        raise _unknown_launcher("This launcher")


def _unknown_launcher(launcher: str) -> UserError:
    return UserError(
        f"{launcher} does not say which ranks share a host. "
        "Start them with deepspeed, ds-dflash train, torchrun or srun."
    )


def undo_torchrun_defaults(launch: Launch) -> None:
    """Leave a failed NCCL transfer to our watchdog, as under the other launchers.

    torchrun would have torch abort the communicator, which breaks the healthy ranks' links too.
    """
    if launch.launcher == "torchrun" and os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING") == "1":
        del os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"]


def claim_gpu(launch: Launch, share: bool) -> None:
    """Make this rank's GPU its device 0. It must happen before CUDA starts.

    The device's number is part of the compile cache's key, so ranks can share compiled code only if
    they all call their GPU by the same number. The other GPUs stay visible, for NCCL's direct
    transfers. With ``share``, all of a host's ranks take its first GPU and see no other.
    """
    all_gpus = ",".join(map(str, range(launch.local_ranks)))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", all_gpus).split(",")
    if share or launch.sees_only_own_gpu:
        own = visible[:1]
    elif launch.local_rank < len(visible):
        own = visible[launch.local_rank :] + visible[: launch.local_rank]
    else:
        own = []
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(own)
    if share:
        # NCCL refuses two ranks on one GPU unless it takes them to be on different hosts.
        os.environ.update(NCCL_HOSTID=f"rank-{launch.rank}", NCCL_IB_DISABLE="1")
