"""What the launcher tells a rank, and the device that follows from it."""

import os
from dataclasses import dataclass

from ds_dflash.errors import UserError

_LOOPBACK = "localhost", "127.0.0.1", "::1"


@dataclass(frozen=True)
class Launch:
    """Without a launcher, this is the only rank."""

    rank: int
    ranks: int
    node: int
    local_rank: int
    local_ranks: int
    address: str
    port: int

    @classmethod
    def from_environment(cls) -> "Launch":
        """Read the variables that ``deepspeed`` sets."""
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
        """Whether all ranks are on this host."""
        return self.local_ranks == self.ranks


def refuse_other_launchers() -> None:
    """Only deepspeed says which ranks share a host, and leaves the master port to rank 0."""
    env = os.environ
    if "RANK" not in env:
        # Each process would take itself for the whole job.
        if any(int(env.get(name, 1)) > 1 for name in ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")):
            raise _not_deepspeed("MPI or srun")
    elif "LOCAL_SIZE" not in env:
        ranks = env.get("WORLD_SIZE", "1")
        local = ranks if ranks == "1" or env.get("MASTER_ADDR", "localhost") in _LOOPBACK else None
        if env.get("LOCAL_WORLD_SIZE", local) != ranks or env.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            raise _not_deepspeed("torchrun or another launcher")


def _not_deepspeed(launcher: str) -> UserError:
    return UserError(
        f"Ranks must be started by deepspeed itself, not by {launcher}: deepspeed launch/train.py --config RUN.yaml. "
        "For several hosts add --hostfile, and use its pdsh launcher or --no_ssh."
    )


def claim_gpu(launch: Launch, share: bool) -> None:
    """Make this rank's GPU its device 0. It must happen before CUDA starts.

    The device's number is part of the compile cache's key, so ranks can share compiled code only if they all call
    their GPU by the same number. The others stay visible, for NCCL's direct transfers.
    """
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(launch.local_ranks)))).split(",")
    own = visible[:1] if share else visible[launch.local_rank :] + visible[: launch.local_rank]
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(own)
    if share:
        # NCCL refuses two ranks on one GPU unless it takes them to be on different hosts.
        os.environ.update(NCCL_HOSTID=f"rank-{launch.rank}", NCCL_IB_DISABLE="1")
