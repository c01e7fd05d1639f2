"""Trains a config once for each entry's keys, and prints the accepted lengths on its held-out data.

The runs share the device, so none is timed.
"""

import argparse
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.race_runs import Entrant, curve
from benchmarks.side_by_side import print_cells, print_header, processes_context


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("config", type=Path, help="a run's config; its data.train must have the responses")
    add("overrides", nargs="*", metavar="section.key=value", help="for every entry")
    add("--entry", nargs="+", action="append", required=True, help="a name, then its config keys")
    add("--workers", type=int, default=4, help="runs that share the device")
    args = parser.parse_args()
    runs = []
    # Each entry has its own process and target. In the config's output_dir it would take the
    # settings of the checkpoints there.
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(args.workers, processes_context(), max_tasks_per_child=1) as pool,
    ):
        for name, *keys in args.entry:
            entrant = Entrant(args.config, (*args.overrides, *keys, f"output_dir={folder}"))
            runs.append((name, pool.submit(curve, entrant, [], None, 1)))
    print()
    print_header("Entry", "Steps", "Accepted length")
    for name, run in runs:
        print_cells(name, *run.result().popitem())


if __name__ == "__main__":
    main()
