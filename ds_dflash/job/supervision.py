"""Running the job so that whatever happens to a rank becomes one outcome for all."""

import errno
import re
import traceback
from typing import NoReturn

import torch

from ds_dflash.config.schema import RunConfig
from ds_dflash.errors import UserError
from ds_dflash.job.output_folder import claim
from ds_dflash.pipeline.launch import Launch
from ds_dflash.pipeline.links import PeerGone
from ds_dflash.pipeline.rank import Rank
from ds_dflash.pipeline.verdict import Outcome

_BROKEN_LINK = re.compile(r"gloo|nccl|connection (closed|reset)|broken pipe", re.IGNORECASE)
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|ALLOC_FAILED")
_TARGET_KEYS = "lower data.row_tokens or topology.rows_ahead, raise topology.target_stages, or set target.precision=fp8"
_DRAFTER_KEYS = "lower data.anchors_per_row, data.row_tokens or drafter.num_layers, or raise topology.drafter_ranks"


def run_rank(config: RunConfig, launch: Launch) -> NoReturn:
    """The watchdog ends the process."""
    rank = Rank(config, launch)
    watchdog, log = rank.watchdog, config.output_dir / "logs" / f"rank-{launch.rank}.log"
    try:
        watchdog.waiting("waiting for rank 0 to lock the output folder")
        _lock = claim(config.output_dir, rank.world)
        rank.terminal.divert(log)
        rank.starting("importing libraries")
        from ds_dflash.job.phases import run

        if outcome := run(config, rank):
            watchdog.end(outcome)
    except UserError as error:
        where = (
            "" if launch.single_host else f"\n(Found by rank {launch.rank} on {rank.world.members[launch.rank].host}.)"
        )
        watchdog.end(Outcome("failed", f"{error}{where}"))
    except PeerGone as error:
        watchdog.fail(f"{error}.", secondhand=True)
    except Exception as error:
        _log_traceback()
        if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)):
            keys = {"target": _TARGET_KEYS, "drafter": _DRAFTER_KEYS}.get(
                watchdog.role, f"{_DRAFTER_KEYS}; or {_TARGET_KEYS}"
            )
            watchdog.fail(f"out of memory. To need less, {keys}.", secondhand=False)
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            watchdog.fail("the disk is full. Make room, then run the same command to resume.", secondhand=False)
        secondhand = isinstance(error, torch.distributed.DistError) or bool(_BROKEN_LINK.search(str(error)))
        watchdog.fail(f"{type(error).__name__}: {str(error).strip()[:1500]}\nThe traceback is in {log}.", secondhand)
    watchdog.linger()


def _log_traceback() -> None:
    try:
        traceback.print_exc()
    except OSError:
        # The log is on the disk that has just filled up; the message must still get out.
        return
