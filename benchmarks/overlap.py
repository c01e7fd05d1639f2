"""Whether a job keeps its slower role busy.

The links, the schedule and the buffers are the real ones. Sleeps replace the compute.
"""

import argparse
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from multiprocessing import get_context

import numpy as np
import torch
import torch.distributed as dist

from benchmarks.side_by_side import print_cells, print_header
from ds_dflash.config.schema import TopologyConfig
from ds_dflash.data.rows.chains import Branch, Chain
from ds_dflash.data.rows.packing import pack, room_in_row
from ds_dflash.data.rows.pieces import ChainLayout
from ds_dflash.data.rows.row import epoch_order
from ds_dflash.distributed.connecting import Connections
from ds_dflash.distributed.flow import Endpoint, Flow, Place, serve
from ds_dflash.distributed.launch import Launch
from ds_dflash.distributed.rank_state import RankState
from ds_dflash.distributed.rendezvous import World
from ds_dflash.distributed.routing import (
    ChainCost,
    Routing,
    RowOrder,
    Task,
    count_tasks,
    last_stage_ring,
)
from ds_dflash.distributed.schedule import Schedule
from ds_dflash.distributed.topology import place
from ds_dflash.garbage import avoid_full_collections
from ds_dflash.planning.throughput import Costs, predict
from ds_dflash.run.through_launcher import free_port

_ROWS_PER_STEP = 30
_UNTIMED_STEPS = 1
_MESSAGE_FLOATS = 2**16
_LAYER_S = 0.01
_ROW_TOKENS = 4096
_WINDOW = 1024
_BLOCK_SIZE = 16
_SHORT_TOKENS = 200
_PARITY_TOKENS = 23_500
"""The depth at which Qwen3-8B's attention takes as many operations as its other products."""
# The first four fields of a Case.
_LAYOUTS: list[tuple[int, tuple[float, ...], int, float]] = [
    (5, (0.2,), 3, 0.1),
    (5, (0.14,), 3, 0.1),
    (3, (0.1,), 5, 0.14),
    (3, (0.1,), 5, 0.2),
    (2, (0.06, 0.08, 0.07), 2, 0.06),
]


@dataclass(frozen=True)
class Case:
    """A layout of ranks, with the seconds that a row takes in each before jitter."""

    pipelines: int
    stage_s: tuple[float, ...]
    drafters: int
    drafter_s: float
    jitter: float
    steps: int
    long_tokens: int | None = None
    """With it, half of the tokens are in conversations this long, and the rest in short ones."""

    @cached_property
    def data(self) -> tuple[int, list[ChainLayout]]:
        """The number of packed rows and the chains, of about one epoch for the whole case."""
        if self.long_tokens is None:
            return 1, []
        half = self.steps * _ROWS_PER_STEP * _ROW_TOKENS // 2
        lengths = np.repeat(
            [self.long_tokens, _SHORT_TOKENS], [half // self.long_tokens, half // _SHORT_TOKENS]
        )
        np.random.default_rng(0).shuffle(lengths)
        packed = 0
        chains = []
        for row in pack(room_in_row(lengths, _ROW_TOKENS), _ROW_TOKENS):
            if lengths[row].max() <= _ROW_TOKENS:
                packed += 1
                continue
            branches = [Branch(0, length, [(length // 4, length)]) for length in lengths[row]]
            chains.append(ChainLayout(Chain(branches, _ROW_TOKENS), _WINDOW, _BLOCK_SIZE))
        return packed, chains

    def pass_cost(self, chain: int | None, forward: int | None) -> float:
        """The time of a target's pass, where a packed row takes 1."""
        if forward is None:
            return 0
        if chain is None:
            return 1
        return 1 + self.data[1][chain].chain.positions(forward).mean() / _PARITY_TOKENS

    def schedule(self) -> Schedule:
        packed, chains = self.data
        costs = []
        for number, layout in enumerate(chains):
            cost = sum(self.pass_cost(number, forward) for forward in range(layout.chain.passes))
            costs.append(ChainCost(layout.last_passes, cost))
        order = RowOrder(packed, costs, partial(epoch_order, 0, packed + len(chains)))
        return Schedule(0, self.steps, _ROWS_PER_STEP, 0, (), routing=Routing(order))

    @property
    def targets(self) -> int:
        return self.pipelines * len(self.stage_s)

    def times(self) -> np.ndarray:
        """Each row's seconds in each stage, and last in the drafter: [stages + 1, rows]."""
        means = np.array([*self.stage_s, self.drafter_s])
        rows = self.steps * _ROWS_PER_STEP
        noise = np.random.default_rng(0).uniform(-1, 1, (len(means), rows))
        return means[:, None] * (1 + self.jitter * noise)

    def ideal_rows_per_s(self) -> float:
        """The rate of the slowest stage or role, if it never waited for another."""
        *stages, drafter = self.times()[:, _UNTIMED_STEPS * _ROWS_PER_STEP :]
        # [steps, drafters]. They wait for each other at every step, so the slowest counts.
        by_step = drafter.reshape(-1, _ROWS_PER_STEP // self.drafters, self.drafters).sum(1)
        drafter_s = by_step.max(1).sum()
        costs = np.zeros(self.steps * _ROWS_PER_STEP)
        ((_, tasks),) = self.schedule().intervals(0, 1)
        for task in tasks:
            costs[task.item.number] += self.pass_cost(task.chain, task.forward)
        target_s = max(stage @ costs[-len(stage) :] for stage in stages) / self.pipelines
        return len(drafter) / max(drafter_s, target_s)


def run_layers(seconds: float, poll: Callable[[], None]) -> None:
    """Sleep as a target computes. It polls its links between layers, which takes extra time."""
    layers = round(seconds / _LAYER_S)
    due = time.perf_counter()
    for _ in range(layers):
        began = time.perf_counter()
        poll()
        due += time.perf_counter() - began + seconds / layers
        time.sleep(max(due - time.perf_counter(), 0))


def run_drafter(case: Case, end: Endpoint, schedule: Schedule, buffers: torch.Tensor) -> float:
    """Receive this rank's rows, and return the job's rows a second."""
    times = case.times()
    index = dist.get_rank()
    places = [Place(None, list(buffer)) for buffer in buffers]
    rows = iter(Flow(end, schedule.arrivals(index, case.drafters, case.pipelines), places))
    step_ends = []
    for step in schedule.remaining:
        items = schedule.training_items(step, index, case.drafters)
        for item, _ in zip(items, rows, strict=False):
            time.sleep(times[-1, item.number])
        dist.barrier()
        step_ends.append(time.perf_counter())
    timed = step_ends[_UNTIMED_STEPS - 1 :]
    return _ROWS_PER_STEP * (len(timed) - 1) / (timed[-1] - timed[0])


def run_target(
    case: Case, end: Endpoint, schedule: Schedule, buffers: torch.Tensor, stage: int
) -> None:
    """Pass this stage's rows on."""
    times = case.times()
    places = [Place(None, list(buffer) if stage else [], list(buffer)) for buffer in buffers]

    def work(task: Task, buffer: None, poll: Callable[[], None]) -> None:
        run_layers(times[stage, task.item.number] * case.pass_cost(task.chain, task.forward), poll)

    serve(end, schedule, places, work, barrier=lambda step: None)


def run_rank(case: Case, launch: Launch) -> float:
    """Return the job's rows a second on a drafter rank, and 0 on a target rank."""
    config = TopologyConfig(drafter_ranks=case.drafters, target_stages=len(case.stage_s))
    world = World(launch, 300)
    topology = replace(place(config, [0] * launch.ranks), has_chains=bool(case.long_tokens))
    cpu = torch.device("cpu")
    links = Connections(RankState(world, cpu), cpu).connect(topology)
    end = Endpoint(launch.rank, topology, links, lambda _: nullcontext())
    schedule = case.schedule()
    ring = config.rows_ahead
    if launch.rank in (ranks[-1] for ranks in topology.pipelines):
        tasks = max((count_tasks(each.last_passes) for each in case.data[1]), default=0)
        ring = last_stage_ring(ring, case.pipelines, tasks)
    buffers = torch.zeros(ring, 1, _MESSAGE_FLOATS)
    world.gather("connected")
    rate = 0.0
    if launch.rank in topology.drafters:
        rate = run_drafter(case, end, schedule, buffers)
    else:
        _, stage = topology.stage_of(launch.rank)
        run_target(case, end, schedule, buffers, stage)
    world.gather("done")
    return rate


def measure(case: Case) -> float:
    """Run the case's ranks, and return their rows a second."""
    ranks = case.targets + case.drafters
    port = free_port()
    launches = [Launch(rank, ranks, 0, rank, ranks, "127.0.0.1", port) for rank in range(ranks)]
    with ProcessPoolExecutor(ranks, get_context("fork")) as pool:
        return max(pool.map(run_rank, [case] * ranks, launches))


def report(case: Case) -> None:
    rate = measure(case)
    costs = Costs(max(case.stage_s), case.drafter_s)
    predicted = predict(costs, case.targets, case.drafters, len(case.stage_s), _ROWS_PER_STEP)
    print_cells(
        f"{case.targets} + {case.drafters}",
        ", ".join(f"{1000 * seconds:.0f}" for seconds in case.stage_s),
        f"{1000 * case.drafter_s:.0f}",
        f"{case.jitter:.0%}",
        f"{rate:.1f}",
        f"{rate / case.ideal_rows_per_s():.1%}",
        "" if case.long_tokens else f"{rate / predicted.rows_per_s:.1%}",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument(
        "--long-tokens",
        type=int,
        help=f"mix conversations this long with ones of {_SHORT_TOKENS}, half of the tokens each",
    )
    args = parser.parse_args()
    torch.set_num_threads(1)
    # As in a real rank. Forked ranks would all make their full collection in the same step.
    avoid_full_collections()
    print_header(
        "Ranks",
        "Target ms",
        "Drafter ms",
        "Jitter",
        "Rows/s",
        "Of the slower role alone",
        "Of plan's prediction",
    )
    for layout in _LAYOUTS:
        for jitter in (0, 0.2):
            report(Case(*layout, jitter, args.steps, args.long_tokens))


if __name__ == "__main__":
    main()
