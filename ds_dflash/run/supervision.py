"""Running a launched rank so that whatever happens to it becomes one outcome for all."""

import contextlib
import errno
import re
import traceback
from typing import NoReturn

import torch

from ds_dflash.config.schema import RunConfig
from ds_dflash.distributed.launch import Launch
from ds_dflash.distributed.links import PeerGone
from ds_dflash.distributed.rank import Rank
from ds_dflash.distributed.verdict import Outcome
from ds_dflash.distributed.watchdog import Watchdog
from ds_dflash.errors import UserError
from ds_dflash.run.output_folder import claim

_BROKEN_LINK = re.compile(r"gloo|nccl|connection (closed|reset)|broken pipe", re.IGNORECASE)
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|ALLOC_FAILED")
_LESS_MEMORY = {
    "drafter": "lower data.anchors_per_row, data.row_tokens or drafter.num_layers, or raise topology.drafter_ranks",
    "target": "lower data.row_tokens or topology.rows_ahead, raise topology.target_stages, or set target.precision=fp8",
}


def run_rank(config: RunConfig, launch: Launch, began: float | None = None) -> NoReturn:
    """The watchdog ends the process. It ``began`` at that monotonic time."""
    rank, log = Rank(config, launch), config.output_dir / "logs" / f"rank-{launch.rank}.log"
    watchdog, held_to_the_end = Watchdog(rank), contextlib.ExitStack()
    try:
        rank.waiting("waiting for rank 0 to lock the output folder")
        claim(config.output_dir, rank.world, held_to_the_end)
        rank.terminal.divert(log)
        rank.starting("importing libraries")
        from ds_dflash.run.phases import run

        watchdog.end(run(config, rank, began))
    except UserError as error:
        finder = f"\n(Found by rank {launch.rank} on {rank.world.members[launch.rank].host}.)"
        watchdog.end(
            Outcome("failed", f"{error}{'' if launch.single_host else finder}", mistake=True)
        )
    except PeerGone as error:
        watchdog.fail(f"{error}.", secondhand=True)
    except Exception as error:
        # The log may be on a disk that has just filled up; the message must still get out.
        with contextlib.suppress(OSError):
            traceback.print_exc()
        if lack := shortage(error, rank.role):
            watchdog.fail(lack, secondhand=False)
        secondhand = isinstance(error, torch.distributed.DistError) or bool(
            _BROKEN_LINK.search(str(error))
        )
        watchdog.fail(
            f"{type(error).__name__}: {str(error).strip()[:1500]}\nThe traceback is in {log}.",
            secondhand,
        )


def shortage(error: BaseException, role: str) -> str | None:
    """What to do, if the error is a lack of memory or of disk space."""
    if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)):
        return f"out of memory. To need less, {_LESS_MEMORY.get(role) or '; or '.join(_LESS_MEMORY.values())}."
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return "the disk is full. Make room, then run the same command to resume."
    return None
