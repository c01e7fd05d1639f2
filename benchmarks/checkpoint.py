"""How long a checkpoint holds training up: one rank, and so the whole state, through the launcher.

Counted is all that the steps lose from the checkpoint's step until it is whole on the disk.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

from benchmarks.runs import launch, logged
from benchmarks.shapes import TARGETS, write_run
from benchmarks.side_by_side import device_name
from ds_dflash.run_folder import RunFolder
from ds_dflash.training.checkpoints.folder import Checkpoints
from ds_dflash.training.checkpoints.storage import MANIFEST

_ROWS, _TOKENS, _SETTLING = 2, 4096, 5


def logged_times(output: Path) -> dict[int, float]:
    """When each step was logged, in Unix seconds."""
    records = map(json.loads, (output / "metrics.jsonl").read_text().splitlines())
    return {
        each["step"]: each["time_ms"] / 1000
        for each in records
        if "train/loss" in each.get("metrics", {})
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=TARGETS, default="qwen3-8b")
    parser.add_argument(
        "--steps", type=int, default=60, help="before the checkpoint; one fewer follow it"
    )
    parser.add_argument(
        "--folder", type=Path, help="on the disk to write to (default: the temporary folder)"
    )
    parser.add_argument("overrides", nargs="*", metavar="section.key=value")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        config, output, last = (
            write_run(Path(folder), args.shape, _TOKENS),
            Path(folder) / "out",
            2 * args.steps - 1,
        )
        overrides = [
            f"train.rows_per_step={_ROWS}",
            f"train.max_steps={last}",
            f"checkpoint.every_steps={args.steps}",
        ]
        launch(
            config,
            output,
            [*overrides, "train.log_every_steps=1", "data.eval_share=0", *args.overrides],
        )
        saved, times = Checkpoints(RunFolder(output)).path(args.steps), logged_times(output)
        size, whole = (
            sum(file.stat().st_size for file in saved.iterdir()),
            (saved / MANIFEST).stat().st_mtime,
        )
        seconds = {
            step: _ROWS * _TOKENS / rate
            for step, rate in logged(output, "perf/tokens_per_s").items()
        }
    if times[last] < whole:
        raise SystemExit(
            f"The write took {whole - times[args.steps]:.0f} s, and outlasted the run. Raise --steps."
        )
    usual = statistics.median(seconds[step] for step in range(_SETTLING, args.steps + 1))
    beside = [seconds[step] for step in range(args.steps + 1, last + 1) if times[step - 1] < whole]
    report = {
        "device": device_name(),
        "checkpoint_gb": size / 1e9,
        "until_on_disk_s": whole - times[args.steps],
        "usual_step_s": usual,
        "steps_meanwhile": len(beside),
        "first_of_them_lost_s": beside[0] - usual,
        "all_of_them_lost_s": sum(beside) - len(beside) * usual,
    }
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
