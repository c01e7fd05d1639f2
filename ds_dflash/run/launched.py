"""Running a rank that the launcher started.

However its work ends, the watchdog turns that into one ``Outcome`` for all ranks of the job.
"""

import contextlib
import errno
import re
import traceback
from typing import NoReturn

import torch

from ds_dflash.config.load import flatten
from ds_dflash.config.places import use_own_copy
from ds_dflash.config.schema import RunConfig
from ds_dflash.distributed.launch import Launch
from ds_dflash.distributed.links import PeerGone
from ds_dflash.distributed.verdict import Outcome
from ds_dflash.distributed.watchdog import Watchdog
from ds_dflash.errors import UserError
from ds_dflash.run.rank import Rank

# gloo, NCCL and the CPU allocator raise plain RuntimeErrors, so only their text tells them apart.
_BROKEN_LINK = re.compile(r"gloo|nccl|connection (closed|reset)|broken pipe", re.IGNORECASE)
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|ALLOC_FAILED")
_LESS_MEMORY = {
    "drafter": "lower data.anchors_per_row, data.row_tokens or drafter.num_layers, "
    "or raise topology.drafter_ranks",
    "target": "lower data.row_tokens or topology.rows_ahead, raise topology.target_stages, "
    "set target.precision=fp8, or cut long conversations with data.context_tokens",
}


def run_rank(config: RunConfig, launch: Launch, started: float | None = None) -> NoReturn:
    """Run this rank's part of the job, until the watchdog ends the process."""
    if launch.node:
        use_own_copy(launch.node)
    rank = Rank(config, launch)
    log = config.folder.rank_log(launch.rank)
    timeouts = {key: value for key, value in flatten(config).items() if key.endswith("timeout_s")}
    watchdog = Watchdog(rank.state, timeouts, rank.link_error, rank.shut_down)
    try:
        rank.files.open()
        rank.terminal.divert(log)
        rank.starting("importing libraries")
        from ds_dflash.run.phases import run_phases

        watchdog.end(run_phases(config, rank, started))
    except UserError as error:
        message = config.folder.explain_copy(str(error))
        if not launch.single_host:
            message += f"\n(Found by rank {launch.rank} on {rank.world.members[launch.rank].host}.)"
        watchdog.end(Outcome("failed", message, mistake=True))
    except PeerGone as error:
        watchdog.fail(f"{error}.", is_link_error=True)
    except Exception as error:
        # The log may be on a disk that has just filled up; the message must still get out.
        with contextlib.suppress(OSError):
            traceback.print_exc()
        # ``watchdog.fail`` never returns, so only one of the two calls below is made.
        advice = shortage_advice(error, rank.state.role)
        if advice:
            watchdog.fail(advice, is_link_error=False)
        text = str(error).strip()
        is_link_error = isinstance(error, torch.distributed.DistError) or _BROKEN_LINK.search(text)
        problem = f"{type(error).__name__}: {text[:1500]}\nThe traceback is in {log}."
        watchdog.fail(problem, bool(is_link_error))


def shortage_advice(error: BaseException, role: str) -> str | None:
    """What to do, if the error is a lack of memory or of disk space."""
    if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)):
        remedy = _LESS_MEMORY.get(role) or "; or ".join(_LESS_MEMORY.values())
        return f"out of memory. To need less, {remedy}."
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return "the disk is full. Make room, then run the same command to resume."
    return None
