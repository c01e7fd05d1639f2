"""What more prompts, epochs and layers bring to a tuned DFlash2, on `benchmarks.race`'s data."""

import argparse
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.race import RECIPES, add_workload, write_workload
from benchmarks.race_runs import Entrant, curve
from benchmarks.side_by_side import print_cells, print_header, processes_context

# What the number of prompts is divided by, the epochs, and the layers. The longest runs come first.
_RUNS = [(2, 6, 3), (4, 12, 3), (4, 6, 5), (4, 6, 3), (4, 6, 1), (8, 6, 3), (4, 2, 3)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_workload(parser)
    parser.add_argument("--workers", type=int, default=4, help="runs that share the device")
    args = parser.parse_args()
    entrant = Entrant(write_workload(args), (*args.overrides, *RECIPES["tuned-dflash2"]))
    chats = (args.out / "train.jsonl").read_bytes().splitlines(keepends=True)
    runs = {}
    with (
        TemporaryDirectory() as scratch,
        ProcessPoolExecutor(args.workers, processes_context()) as pool,
    ):
        for divisor, epochs, layers in _RUNS:
            prompts = len(chats) // divisor
            data = Path(scratch, f"{prompts}.jsonl")
            if not data.exists():
                data.write_bytes(b"".join(chats[:prompts]))
            settings = [
                f"data.train={data}",
                f"train.epochs={epochs}",
                f"drafter.num_layers={layers}",
            ]
            runs[prompts, epochs, layers] = pool.submit(curve, entrant, settings, Path(scratch), 1)
    print()
    print_header("Prompts", "Epochs", "Layers", "Steps", "Accepted length")
    for sizes, run in sorted(runs.items()):
        steps, accepted_length = run.result().popitem()
        print_cells(*sizes, steps, accepted_length)


if __name__ == "__main__":
    main()
