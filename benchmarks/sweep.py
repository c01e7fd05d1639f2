"""Trains a config once for each entry's keys, and prints the accepted lengths on its held-out data.

The runs share the device, so none is timed.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.race_runs import Entrant, curve
from benchmarks.side_by_side import print_cells, print_header, processes_context


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("config", type=Path, help="a run's config, for data that has its responses")
    add("overrides", nargs="*", metavar="section.key=value", help="for every entry")
    add("--entry", nargs="+", action="append", required=True, help="a name, then its config keys")
    add("--workers", type=int, default=4, help="runs that share the device")
    args = parser.parse_args()
    entrant = Entrant(args.config, tuple(args.overrides))
    with ProcessPoolExecutor(args.workers, processes_context()) as pool:
        runs = [(name, pool.submit(curve, entrant, keys, None, 1)) for name, *keys in args.entry]
    print()
    print_header("Entry", "Steps", "Accepted length")
    for name, run in runs:
        print_cells(name, *run.result().popitem())


if __name__ == "__main__":
    main()
