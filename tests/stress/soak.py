"""Watch each rank's memory and open files over a long run of a tiny model.

    python -m tests.stress.soak [--steps 5000]

The job is one target and two drafter ranks on CPUs, under the real launcher, with 50 checkpoints and evaluations.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import psutil
from rich import box
from rich.console import Console
from rich.table import Table

from tests.launches import Launched
from tests.random_runs import write_tiny_run

_SAMPLES = 5
_MAX_GROWTH = 0.02
_TRANSIENT_FILES = 4
"""A sample may catch a checkpoint or an upload with its files open."""


class Usage(NamedTuple):
    """What one rank holds at one moment."""

    mib: float
    files: int
    threads: int

    def __str__(self) -> str:
        return f"{self.mib:.1f} MiB, {self.files} files, {self.threads} threads"


def usage_of(process: psutil.Process) -> Usage:
    return Usage(process.memory_info().rss / 2**20, process.num_fds(), process.num_threads())


def is_flat(first: Usage, last: Usage) -> bool:
    return last.mib < first.mib * (1 + _MAX_GROWTH) and last.files <= first.files + _TRANSIENT_FILES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5000, help="a multiple of 500")
    steps = parser.parse_args().steps
    first_step = steps // 10
    interval = steps // _SAMPLES
    samples: dict[int, list[Usage]] = {}
    with tempfile.TemporaryDirectory() as name:
        # The run goes on a little, so that the ranks are still there for the last sample.
        config = write_tiny_run(Path(name), steps + 100, checkpoint_every=steps // 50, log_every=10)
        with Launched(config, Path(name, "run"), [3]) as job:
            for step in (first_step, *range(interval, steps + 1, interval)):
                job.until_printed(f"step {step}/", 0.2)
                samples[step] = [usage_of(process) for _, process in sorted(job.ranks().items())]
            if any(job.wait()):
                sys.exit(job.output())
    table = Table("Step", "Rank 0 (drafter)", "Rank 1 (drafter)", "Rank 2 (target)", box=box.MARKDOWN)
    for step, sample in samples.items():
        table.add_row(str(step), *map(str, sample))
    Console(width=140).print(table)
    flat = all(is_flat(first, last) for first, last in zip(samples[first_step], samples[steps], strict=True))
    print(f"Memory and open files stay flat: {flat}.")
    sys.exit(0 if flat else 1)


if __name__ == "__main__":
    main()
