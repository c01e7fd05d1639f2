"""Compiling before training, in turns, so that a role's first rank fills the cache for the rest."""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch

from ds_dflash.compiler import forbid_compiling, room_for_graphs
from ds_dflash.distributed.rank_state import RankState
from ds_dflash.terminal import Terminal
from ds_dflash.torch_private import compile_counts


def warm_up(
    turns: Sequence[Sequence[int]],
    compiles: Sequence[Callable[[], None]],
    state: RankState,
    device: torch.device,
    terminal: Terminal,
    log: Callable[[Mapping[str, float]], None],
    record_path: Path,
) -> None:
    """Call ``compiles`` in this rank's turn, and forbid compiling once all ranks have had theirs.

    The ranks of one turn work at the same time. ``compiles`` must use no collective.

    Rank 0 writes each rank's times and counts of compiled graphs to ``record_path``.
    """
    world = state.world
    records = {}
    for turn in turns:
        ranks = ", ".join(map(str, turn))
        terminal.say(f"start-up  warming up {'ranks' if len(turn) > 1 else 'rank'} {ranks}")
        if world.rank in turn:
            _take_turn(compiles, state, device)
        for rank in turn:
            state.waiting(f"waiting for rank {rank} to warm up")
            record = world.get(f"warmup/{rank}")
            records[rank] = record
            seconds = record["finished"] - record["started"]
            terminal.say(
                f"warm-up   rank {rank} ({record['role']}): {seconds:.1f} s, "
                f"{record['graphs']} graphs, {record['cache_hits']} cache hits"
            )
            log({f"warmup/rank_{rank}_s": seconds})
    forbid_compiling()
    if world.rank == 0:
        record_path.write_text(json.dumps([records[rank] for rank in sorted(records)], indent=1))


def _take_turn(
    compiles: Sequence[Callable[[], None]], state: RankState, device: torch.device
) -> None:
    state.working("taking its warm-up turn", "warmup.timeout_s")
    started = time.time()
    counts_before = compile_counts()
    with room_for_graphs():
        for compile_role in compiles:
            compile_role()
    torch.get_device_module(device).synchronize()
    state.update_usage()
    rank = state.world.rank
    record = {"rank": rank, "role": state.role, "started": started, "finished": time.time()}
    counts = {key: count - counts_before[key] for key, count in compile_counts().items()}
    state.world.put(f"warmup/{rank}", record | counts)
