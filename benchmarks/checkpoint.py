"""How long a checkpoint delays training, on one rank that holds the whole state.

The delay is all that the steps lose from the checkpoint's step until it is complete on disk.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

from benchmarks.runs import launch, logged, logged_times
from benchmarks.shapes import TARGETS, write_run
from benchmarks.side_by_side import device_name
from ds_dflash.run_folder import RunFolder
from ds_dflash.training.checkpoints.folder import Checkpoints
from ds_dflash.training.checkpoints.storage import MANIFEST

_ROWS = 2
_TOKENS = 4096
_FIRST_STEADY_STEP = 5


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
    saved_step = args.steps
    last_step = 2 * saved_step - 1
    overrides = [
        f"train.rows_per_step={_ROWS}",
        f"train.max_steps={last_step}",
        f"checkpoint.every_steps={saved_step}",
        "train.log_every_steps=1",
        "data.eval_share=0",
        *args.overrides,
    ]
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        output = Path(folder) / "out"
        launch(write_run(Path(folder), args.shape, _TOKENS), output, overrides)
        checkpoint = Checkpoints(RunFolder(output)).path(saved_step)
        size = sum(file.stat().st_size for file in checkpoint.iterdir())
        written_at = (checkpoint / MANIFEST).stat().st_mtime
        ended_at = logged_times(output, "train/loss")
        rates = logged(output, "perf/tokens_per_s")

    write_s = written_at - ended_at[saved_step]
    if ended_at[last_step] < written_at:
        raise SystemExit(f"The write took {write_s:.0f} s, and outlasted the run. Raise --steps.")
    seconds = {step: _ROWS * _TOKENS / rate for step, rate in rates.items()}
    usual = statistics.median(seconds[step] for step in range(_FIRST_STEADY_STEP, saved_step + 1))
    later_steps = range(saved_step + 1, last_step + 1)
    during_write = [seconds[step] for step in later_steps if ended_at[step - 1] < written_at]
    report = {
        "device": device_name(),
        "checkpoint_gb": size / 1e9,
        "until_on_disk_s": write_s,
        "usual_step_s": usual,
        "steps_meanwhile": len(during_write),
        "first_of_them_lost_s": during_write[0] - usual,
        "all_of_them_lost_s": sum(during_write) - len(during_write) * usual,
    }
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
