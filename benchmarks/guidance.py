"""What more prompts, epochs and layers bring: DFlash2 with the tuned recipe, on the race's workload."""

import argparse
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.race import RECIPES, add_workload, write_workload
from benchmarks.race_runs import Entrant, curve
from benchmarks.side_by_side import processes_context

# One part in so many of the prompts, epochs, and layers. The longest runs come first.
_RUNS = [(2, 6, 3), (4, 12, 3), (4, 6, 5), (4, 6, 3), (4, 6, 1), (8, 6, 3), (4, 2, 3)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_workload(parser)
    parser.add_argument("--workers", type=int, default=4, help="runs that share the device")
    args = parser.parse_args()
    entrant = Entrant(write_workload(args), (*args.overrides, *RECIPES["tuned-dflash2"]))
    chats, runs = (args.out / "train.jsonl").read_bytes().splitlines(keepends=True), {}
    with (
        TemporaryDirectory() as kept,
        ProcessPoolExecutor(args.workers, processes_context()) as pool,
    ):
        for part, epochs, layers in _RUNS:
            prompts = len(chats) // part
            if not (data := Path(kept, f"{prompts}.jsonl")).exists():
                data.write_bytes(b"".join(chats[:prompts]))
            settings = (
                f"data.train={data}",
                f"train.epochs={epochs}",
                f"drafter.num_layers={layers}",
            )
            runs[prompts, epochs, layers] = pool.submit(curve, entrant, settings, Path(kept), 1)
    print("\n| Prompts | Epochs | Layers | Steps | Accepted length |\n|---|---|---|---|---|")
    for sizes, run in sorted(runs.items()):
        print(f"| {' | '.join(map(str, (*sizes, *run.result().popitem())))} |")


if __name__ == "__main__":
    main()
