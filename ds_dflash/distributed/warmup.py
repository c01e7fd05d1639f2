"""Compiling before training, one turn at a time, so that the first rank of a role fills the cache for the others."""

import json
import time
from collections.abc import Callable, Sequence

import torch

from ds_dflash.compiler import forbid_compiling
from ds_dflash.distributed.rank import Rank
from ds_dflash.torch_private import compile_counts


def warm_up(
    rank: Rank, turns: Sequence[Sequence[int]], rehearsals: Sequence[Callable[[], None]], step: int
) -> None:
    """Call the ``rehearsals`` in this rank's turn; they must use no collective. The times are logged at ``step``."""
    world, records = rank.world, {}
    # Loading is over everywhere before the first turn, so that a turn has the machine to itself.
    rank.starting("waiting for the other ranks to load", limit=None)
    world.gather("loaded")
    for turn in turns:
        rank.announce(f"warming up rank{'s' * (len(turn) > 1)} {', '.join(map(str, turn))}")
        if world.rank in turn:
            _take_turn(rank, rehearsals)
        for other in turn:
            rank.waiting(f"waiting for rank {other} to warm up")
            record = records[other] = world.get(f"warmup/{other}")
            seconds, counts = (
                record["finished"] - record["started"],
                "{graphs} graphs, {cache_hits} cache hits",
            )
            rank.terminal.say(
                f"warm-up   rank {other} ({record['role']}): {seconds:.1f} s, {counts.format(**record)}"
            )
            rank.log(step, {f"warmup/rank_{other}_s": seconds})
    forbid_compiling()
    if rank.leads:
        by_rank = [records[other] for other in sorted(records)]
        (rank.config.output_dir / "warmup.json").write_text(json.dumps(by_rank, indent=1))


def _take_turn(rank: Rank, rehearsals: Sequence[Callable[[], None]]) -> None:
    rank.working("taking its warm-up turn", "warmup.timeout_s")
    started, before = time.time(), compile_counts()
    for rehearse in rehearsals:
        rehearse()
    torch.get_device_module(rank.device).synchronize()
    rank.publish()
    record = {
        "rank": rank.world.rank,
        "role": rank.role,
        "started": started,
        "finished": time.time(),
    }
    counts = {key: count - before[key] for key, count in compile_counts().items()}
    rank.world.put(f"warmup/{rank.world.rank}", record | counts)
