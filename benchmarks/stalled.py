"""A drafter's row and a target's row while the other role is stalled, beside the same work alone.

Two ranks share one GPU, with a real NCCL link and the real flow between them. As a control, the
work is also timed beside a transfer that is posted although its other end is not ready.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import partial
from itertools import count
from pathlib import Path

import torch

from benchmarks.shapes import TARGETS, drafter_role, target_role, write_run
from benchmarks.side_by_side import device_name, print_cells, print_header, processes_context
from ds_dflash.compiler import Compiler
from ds_dflash.config.load import load_config
from ds_dflash.device import check_run_precisions, pick_device
from ds_dflash.distributed.connecting import Connections
from ds_dflash.distributed.flow import Endpoint, Flow, Place
from ds_dflash.distributed.launch import Launch, claim_gpu
from ds_dflash.distributed.rank_state import RankState
from ds_dflash.distributed.rendezvous import World
from ds_dflash.distributed.routing import Item, Task
from ds_dflash.planning.timing import drafter_row, durations, random_payload
from ds_dflash.run.resolve import Run, resolve_run
from ds_dflash.run.through_launcher import free_port

_ROLES = ("drafter", "target")
_PRECISIONS = ("bf16", "fp8")
_UNTIMED_CALLS = 2
_TIMED_CALLS = 6
Poll = Callable[[], None]


def row_work(run: Run, role: str, device: torch.device) -> Callable[[Poll], object]:
    """Return one row of that role's real work, which polls the links as often as in training."""
    compiler = Compiler(run.config.compile.backend, device)
    if role == "drafter":
        drafter = drafter_role(run, device, compiler)
        step = drafter_row(drafter, random_payload(run.resolved, device))

        def train(poll: Poll) -> None:
            poll()
            step()

        return train
    target = target_role(run, device, compiler)
    numbers = count()
    return lambda poll: target.compute(Task(Item(next(numbers))), None, target.payload, poll)


class Pair:
    """One of the two ranks, which both make the same calls.

    In each, the role named ``subject`` works and returns its times. The other waits for it, and
    returns none.
    """

    def __init__(self, run: Run, world: World, device: torch.device) -> None:
        self._world = world
        self._device = device
        self._barriers = count()
        links = Connections(RankState(world, device), device).connect(run.topology)
        self._end = Endpoint(world.rank, run.topology, links, lambda _: nullcontext())
        self._role = run.topology.role(world.rank)
        self._places = []
        for _ in range(run.config.topology.rows_ahead):
            tensors = random_payload(run.resolved, device).tensors()
            if self._role == "drafter":
                self._places.append(Place(None, tensors, ()))
            else:
                self._places.append(Place(None, (), tensors))
        self._work = row_work(run, self._role, device)
        self._work(lambda: None)

    def alone(self, subject: str) -> list[float]:
        """Time the work with nothing on the link."""
        return self._time(subject, lambda: None)

    def stalled(self, subject: str) -> list[float]:
        """Time the work while the other rank stops after passing one row.

        A drafter then has room for more rows, and a target has others to offer.
        """
        ring = len(self._places)
        if self._role != subject:
            first = self._flow(range(1))
            list(first)
            self._time(subject, first.poll)
            list(self._flow(range(1, ring + 1)))
            return []
        times = []
        timed_row = 0 if subject == "drafter" else ring
        flow = self._flow(range(ring + 1))
        for task, _ in flow:
            if task.item.number == timed_row:
                times = self._time(subject, flow.poll)
        return times

    def beside_a_posted_transfer(self, subject: str) -> list[float]:
        """Time the work after posting a transfer whose other end is posted only afterwards."""
        place = self._places[0]
        peer = 1 - self._world.rank
        post = partial(self._end.links.post, peer, [*place.incoming, *place.outgoing])
        early = post() if self._role == subject else None
        times = self._time(subject, lambda: None)
        done = early or post()
        while not done():
            time.sleep(0.001)
        return times

    def _flow(self, numbers: range) -> Flow:
        return Flow(self._end, map(Task, map(Item, numbers)), self._places)

    def _time(self, subject: str, poll: Poll) -> list[float]:
        times = []
        self._world.gather(f"barrier/{next(self._barriers)}")
        if self._role == subject:
            times = durations(lambda: self._work(poll), self._device, _UNTIMED_CALLS + _TIMED_CALLS)
        self._world.gather(f"barrier/{next(self._barriers)}")
        return times[_UNTIMED_CALLS:]


def run_rank(config: Path, overrides: list[str], rounds: int, launch: Launch) -> list[float]:
    """This rank's median seconds: alone, with the other stalled, and beside a posted transfer."""
    claim_gpu(launch, share=True)
    run = resolve_run(load_config(config, overrides), [0, 0])
    device = pick_device()
    check_run_precisions(run.config.train.precision, run.config.target.precision, device)
    world = World(launch, 600)
    pair = Pair(run, world, device)
    alone = []
    stalled = []
    posted = []
    for subject in _ROLES:
        for number in range(rounds):
            # The device heats up and slows down, so the order alternates.
            if number % 2 == 0:
                alone += pair.alone(subject)
                stalled += pair.stalled(subject)
            else:
                stalled += pair.stalled(subject)
                alone += pair.alone(subject)
        posted += pair.beside_a_posted_transfer(subject)
    world.gather("done")
    return [statistics.median(times) for times in (alone, stalled, posted)]


def report(config: Path, precision: str, args: argparse.Namespace) -> None:
    overrides = [f"train.precision={precision}", f"target.precision={precision}", *args.overrides]
    port = free_port()
    launches = [Launch(rank, 2, 0, rank, 2, "127.0.0.1", port) for rank in range(2)]
    with ProcessPoolExecutor(2, processes_context()) as pool:
        results = list(pool.map(partial(run_rank, config, overrides, args.rounds), launches))
    for role, (alone, stalled, posted) in zip(_ROLES, results, strict=True):
        print_cells(
            f"{role.capitalize()}, {precision}",
            f"{1000 * alone:.1f}",
            f"{1000 * stalled:.1f}",
            f"{stalled / alone:.3f}",
            f"{1000 * posted:.1f}",
            f"{posted / alone:.3f}",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=TARGETS, default="qwen3-8b")
    parser.add_argument("--only", nargs="+", default=_PRECISIONS, choices=(*_PRECISIONS, "fp32"))
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("overrides", nargs="*", metavar="section.key=value")
    args = parser.parse_args()
    print_header(
        "", "Alone, ms", "The other role stalled", "Ratio", "Beside a posted transfer", "Ratio"
    )
    with tempfile.TemporaryDirectory() as folder:
        config = write_run(Path(folder), args.shape)
        for precision in args.only:
            report(config, precision, args)
    print(f"{device_name()}, torch {torch.__version__}")


if __name__ == "__main__":
    main()
