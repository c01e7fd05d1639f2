"""Watch each rank's memory and open files over a long run of a tiny model.

    python -m benchmarks.soak [--steps 5000]

The job is one target and two drafter ranks on CPUs, under the real launcher, with 50 checkpoints and evaluations.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.launches import Launched
from benchmarks.tiny_run import write_tiny_run

_POINTS = 5
_MOST_GROWTH, _PASSING_FILES = 0.02, 4
"""A sample may catch a checkpoint or an upload with its files open."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5000, help="a multiple of 500")
    steps = parser.parse_args().steps
    samples: dict[int, list[tuple[float, int, int]]] = {}
    with tempfile.TemporaryDirectory() as name:
        # The run goes on a little, so that the ranks are still there for the last sample.
        config = write_tiny_run(Path(name), steps + 100, checkpoint_every=steps // 50, log_every=10)
        with Launched(config, Path(name, "run"), [3]) as job:
            for step in (steps // 10, *range(steps // _POINTS, steps + 1, steps // _POINTS)):
                job.until(lambda line=f"step {step}/": line in job.output(), 0.2)  # type: ignore[misc]
                ranks = [process for _, process in sorted(job.ranks().items())]
                samples[step] = [
                    (each.memory_info().rss / 2**20, each.num_fds(), each.num_threads())
                    for each in ranks
                ]
            if any(job.wait()):
                sys.exit(job.output())
    table = Table(
        "Step", "Rank 0 (drafter)", "Rank 1 (drafter)", "Rank 2 (target)", box=box.MARKDOWN
    )
    for step, sample in samples.items():
        table.add_row(
            str(step), *("{:.1f} MiB, {} files, {} threads".format(*figures) for figures in sample)
        )
    Console(width=140).print(table)
    flat = all(
        last[0] < first[0] * (1 + _MOST_GROWTH) and last[1] <= first[1] + _PASSING_FILES
        for first, last in zip(samples[steps // 10], samples[steps], strict=True)
    )
    print(f"Memory and open files stay flat: {flat}.")
    sys.exit(0 if flat else 1)


if __name__ == "__main__":
    main()
