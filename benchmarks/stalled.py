"""A drafter step and a target row while the other role is stalled, beside the same work alone.

Two ranks share one GPU, with a real NCCL link and the real flow between them. As a control, the work is also timed
beside a transfer that is posted although its other end is not ready.
"""

import argparse
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import partial
from itertools import count, cycle, islice
from pathlib import Path

import torch

from benchmarks.shapes import TARGETS, drafter_role, target_role, write_run
from benchmarks.side_by_side import device_name, processes_context
from ds_dflash.compiler import Compiler
from ds_dflash.config.load import load_config
from ds_dflash.device import check_run_precisions, pick_device
from ds_dflash.distributed.flow import Endpoint, Flow, Place
from ds_dflash.distributed.launch import Launch, claim_gpu
from ds_dflash.distributed.links import connect
from ds_dflash.distributed.rendezvous import World
from ds_dflash.distributed.schedule import Item
from ds_dflash.planning.timing import drafter_row, durations, random_payload
from ds_dflash.run.resolve import Run, resolve_run
from ds_dflash.run.through_launcher import free_port

_ROLES, _PRECISIONS = ("drafter", "target"), ("bf16", "fp8")
_SETTLING, _REPEATS = 2, 6
Attend = Callable[[], None]


def row_work(run: Run, role: str, device: torch.device) -> Callable[[Attend], object]:
    """One row of that role's real work, attending to the links as often as it does in training."""
    compiler = Compiler(run.config.compile.backend, device)
    if role == "drafter":
        step = drafter_row(
            drafter_role(run, device, compiler), random_payload(run.resolved, device)
        )

        def train(attend: Attend) -> None:
            attend()
            step()

        return train
    target, numbers = target_role(run, device, compiler), count()
    return lambda attend: target.compute(Item(next(numbers)), None, target.payload, attend)


class Pair:
    """Both ranks make the same calls. The ``subject`` works, and the other stands still until it is done."""

    def __init__(self, run: Run, world: World, device: torch.device) -> None:
        self._world, self._device, self._meetings = world, device, count()
        self._end = Endpoint(
            world.rank,
            run.topology,
            connect(world, run.topology, device),
            lambda _: nullcontext(),
        )
        self._role = run.topology.role(world.rank)
        rings = [
            random_payload(run.resolved, device).tensors()
            for _ in range(run.config.topology.rows_ahead)
        ]
        self._places = [
            Place(None, *((each, ()) if self._role == "drafter" else ((), each))) for each in rings
        ]
        self._work = row_work(run, self._role, device)
        self._work(lambda: None)

    def alone(self, subject: str) -> list[float]:
        """With nothing on the link."""
        return self._time(subject, lambda: None)

    def stalled(self, subject: str) -> list[float]:
        """A drafter has had its first row and has room for more. A target has sent one, and has others to offer."""
        ring, times = len(self._places), []
        # The stalled rank has just the first row to pass, and takes up the rest in a second flow.
        runs = [range(ring + 1)] if self._role == subject else [range(1), range(1, ring + 1)]
        flow = Flow(self._end, map(Item, runs[0]), self._places)
        for item, _ in flow:
            if self._role == subject and item.number == (0 if subject == "drafter" else ring):
                times = self._time(subject, flow.attend)
        if self._role != subject:
            self._time(subject, flow.attend)
            list(Flow(self._end, map(Item, runs[1]), self._places))
        return times

    def beside_a_posted_transfer(self, subject: str) -> list[float]:
        """The other end posts its part only afterwards."""
        place = self._places[0]
        post = partial(
            self._end.links.post, 1 - self._world.rank, [*place.incoming, *place.outgoing]
        )
        early = post() if self._role == subject else None
        times = self._time(subject, lambda: None)
        done = early or post()
        while not done():
            time.sleep(0.001)
        return times

    def _time(self, subject: str, attend: Attend) -> list[float]:
        times = []
        self._world.gather(f"meeting/{next(self._meetings)}")
        if self._role == subject:
            times = durations(lambda: self._work(attend), self._device, _SETTLING + _REPEATS)[
                _SETTLING:
            ]
        self._world.gather(f"meeting/{next(self._meetings)}")
        return times


def run_rank(config: Path, overrides: list[str], launch: Launch, rounds: int) -> list[float]:
    """This rank's median seconds: alone, with the other stalled, and beside a posted transfer."""
    claim_gpu(launch, share=True)
    run, device = resolve_run(load_config(config, overrides), [0, 0]), pick_device()
    check_run_precisions(run.config.train.precision, run.config.target.precision, device)
    world = World(launch, 600)
    pair = Pair(run, world, device)
    times: dict[object, list[float]] = defaultdict(list)
    for subject in _ROLES:
        # The device warms up and slows down, so the order alternates.
        for cases in islice(
            cycle([(pair.alone, pair.stalled), (pair.stalled, pair.alone)]), rounds
        ):
            for case in cases:
                times[case] += case(subject)
        times[pair.beside_a_posted_transfer] += pair.beside_a_posted_transfer(subject)
    world.gather("done")
    return [
        statistics.median(times[case])
        for case in (pair.alone, pair.stalled, pair.beside_a_posted_transfer)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=TARGETS, default="qwen3-8b")
    parser.add_argument("--only", nargs="+", default=_PRECISIONS, choices=(*_PRECISIONS, "fp32"))
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("overrides", nargs="*", metavar="section.key=value")
    args = parser.parse_args()
    context = processes_context()
    print(
        "| | Alone, ms | The other role stalled | Ratio | Beside a posted transfer | Ratio |\n"
        + "|---" * 6
        + "|"
    )
    with tempfile.TemporaryDirectory() as folder:
        config = write_run(Path(folder), args.shape)
        for precision in args.only:
            overrides = [
                f"train.precision={precision}",
                f"target.precision={precision}",
                *args.overrides,
            ]
            port = free_port()
            launches = [Launch(rank, 2, 0, rank, 2, "127.0.0.1", port) for rank in range(2)]
            with ProcessPoolExecutor(2, context) as pool:
                results = list(
                    pool.map(partial(run_rank, config, overrides, rounds=args.rounds), launches)
                )
            for role, (alone, *others) in zip(_ROLES, results, strict=True):
                cells = " | ".join(f"{1000 * each:.1f} | {each / alone:.3f}" for each in others)
                print(
                    f"| {role.capitalize()}, {precision} | {1000 * alone:.1f} | {cells} |",
                    flush=True,
                )
    print(f"{device_name()}, torch {torch.__version__}")


if __name__ == "__main__":
    main()
