"""Whether the pipeline keeps its slower side busy: the real links, schedule and buffers, with sleeping for compute."""

import argparse
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from multiprocessing import get_context

import numpy as np
import torch
import torch.distributed as dist

from ds_dflash.config.schema import TopologyConfig
from ds_dflash.distributed.flow import Endpoint, Flow, Place, serve
from ds_dflash.distributed.launch import Launch
from ds_dflash.distributed.links import connect
from ds_dflash.distributed.rendezvous import World
from ds_dflash.distributed.schedule import Schedule
from ds_dflash.distributed.topology import place
from ds_dflash.planning.throughput import Costs, predict
from ds_dflash.run.through_launcher import free_port

_ROWS_PER_STEP, _UNTIMED_STEPS, _MESSAGE = 30, 1, 2**16
_LAYER_S = 0.01


@dataclass(frozen=True)
class Case:
    """Seconds are a row's, before jitter."""

    pipelines: int
    stage_s: tuple[float, ...]
    drafters: int
    drafter_s: float
    jitter: float
    steps: int

    def times(self) -> np.ndarray:
        """[stages + 1, rows]: each row's seconds in each stage, and last in the drafter."""
        spread = np.random.default_rng(0).uniform(
            -1, 1, (len(self.stage_s) + 1, self.steps * _ROWS_PER_STEP)
        )
        return np.array([*self.stage_s, self.drafter_s])[:, None] * (1 + self.jitter * spread)

    def alone(self) -> float:
        """Rows a second of the slowest stage or role if it never waited for another. Drafters meet at every step."""
        *stages, drafter = self.times()[:, _UNTIMED_STEPS * _ROWS_PER_STEP :]
        drafting = (
            drafter.reshape(-1, _ROWS_PER_STEP // self.drafters, self.drafters).sum(1).max(1).sum()
        )
        return len(drafter) / max(drafting, *(stage.sum() / self.pipelines for stage in stages))


def run_layers(seconds: float, attend: Callable[[], None]) -> None:
    """A target attends to its links between layers. That time comes on top of the layers' own."""
    layers = round(seconds / _LAYER_S)
    due = time.perf_counter()
    for _ in range(layers):
        began = time.perf_counter()
        attend()
        due += time.perf_counter() - began + seconds / layers
        time.sleep(max(due - time.perf_counter(), 0))


def run_rank(case: Case, launch: Launch) -> float:
    """Rows a second, on a drafter."""
    config = TopologyConfig(drafter_ranks=case.drafters, target_stages=len(case.stage_s))
    world, topology, device = (
        World(launch, 300),
        place(config, [0] * launch.ranks),
        torch.device("cpu"),
    )
    end = Endpoint(launch.rank, topology, connect(world, topology, device), lambda _: nullcontext())
    schedule, times, marks = Schedule(0, case.steps, _ROWS_PER_STEP, 0, ()), case.times(), []
    buffers = torch.zeros(config.rows_ahead, 1, _MESSAGE)
    world.gather("connected")
    if launch.rank in topology.drafters:
        place_among = dist.get_rank(), case.drafters
        rows = iter(
            Flow(end, schedule.items(*place_among), [Place(None, list(each)) for each in buffers])
        )
        for step in schedule.remaining:
            for item, _ in zip(schedule.training_items(step, *place_among), rows, strict=False):
                time.sleep(times[-1, item.number])
            dist.barrier()
            marks.append(time.perf_counter())
    else:
        _, stage = topology.stage_of(launch.rank)
        places = [Place(None, list(each) if stage else [], list(each)) for each in buffers]
        serve(
            end,
            schedule,
            places,
            work=lambda item, _, attend: run_layers(times[stage, item.number], attend),
            meet=lambda step: None,
        )
    world.gather("done")
    timed = marks[_UNTIMED_STEPS - 1 :]
    return _ROWS_PER_STEP * (len(timed) - 1) / (timed[-1] - timed[0]) if timed else 0.0


def measure(case: Case) -> float:
    """Rows a second."""
    ranks = case.pipelines * len(case.stage_s) + case.drafters
    port = free_port()
    with ProcessPoolExecutor(ranks, get_context("fork")) as pool:
        launches = [Launch(rank, ranks, 0, rank, ranks, "127.0.0.1", port) for rank in range(ranks)]
        return max(pool.map(run_rank, [case] * ranks, launches))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=12)
    steps = parser.parse_args().steps
    torch.set_num_threads(1)
    layouts: list[tuple[int, tuple[float, ...], int, float]]
    layouts = [(5, (0.2,), 3, 0.1), (5, (0.14,), 3, 0.1), (3, (0.1,), 5, 0.14), (3, (0.1,), 5, 0.2)]
    layouts += [(2, (0.06, 0.08, 0.07), 2, 0.06)]
    print(
        "| Ranks | Target ms | Drafter ms | Jitter | Rows/s | Of the slower side alone | Of the model |\n"
        + "|---" * 7
        + "|"
    )
    for layout in layouts:
        for case in (Case(*layout, jitter, steps) for jitter in (0, 0.2)):
            rate, stages = measure(case), len(case.stage_s)
            model = predict(
                Costs(max(case.stage_s), case.drafter_s),
                case.pipelines * stages,
                case.drafters,
                stages,
                _ROWS_PER_STEP,
            )
            print(
                f"| {model.targets} + {case.drafters} | {', '.join(f'{1000 * each:.0f}' for each in case.stage_s)} "
                f"| {1000 * case.drafter_s:.0f} | {case.jitter:.0%} | {rate:.1f} | {rate / case.alone():.1%} "
                f"| {rate / model.rows_per_s:.1%} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
