"""Compiling before training, one turn at a time, so that the first rank of a role fills the cache for the others."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from ds_dflash.pipeline.compiler import compile_counts, forbid_compiling
from ds_dflash.pipeline.rendezvous import World
from ds_dflash.pipeline.watchdog import Watchdog


def warm_up(
    world: World,
    watchdog: Watchdog,
    turns: Sequence[Sequence[int]],
    rehearse: Callable[[], None],
    announce: Callable[[Sequence[int]], None],
    report: Callable[[dict[str, Any]], None],
) -> list[dict[str, Any]]:
    """Call ``rehearse`` in this rank's turn; it must use no collective. Returns every rank's record, by rank."""
    records = {}
    for turn in turns:
        announce(turn)
        if world.rank in turn:
            watchdog.working("taking its warm-up turn", "warmup.timeout_s")
            started = time.time()
            rehearse()
            record = {"rank": world.rank, "role": watchdog.role, "started": started, "finished": time.time()}
            world.put(f"warmup/{world.rank}", record | compile_counts())
        for rank in turn:
            watchdog.waiting(f"waiting for rank {rank} to warm up")
            records[rank] = world.get(f"warmup/{rank}")
            report(records[rank])
    forbid_compiling()
    return [records[rank] for rank in sorted(records)]
