"""Whole training steps on one rank, through the launcher, beside the sum of their parts."""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

from benchmarks.runs import launch, logged
from benchmarks.shapes import TARGETS, one_rank, write_run
from benchmarks.side_by_side import device_name
from ds_dflash.compiler import Compiler
from ds_dflash.device import pick_device
from ds_dflash.planning.timing import measure_costs

_ROWS = 8
_STEPS = 8
_UNTIMED_STEPS = 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=TARGETS, default="qwen3-8b")
    parser.add_argument("overrides", nargs="*", metavar="section.key=value")
    args = parser.parse_args()
    overrides = [
        f"train.rows_per_step={_ROWS}",
        f"train.max_steps={_STEPS}",
        "train.log_every_steps=1",
        *args.overrides,
    ]
    with tempfile.TemporaryDirectory() as folder:
        config = write_run(Path(folder), args.shape)
        output = Path(folder) / "out"
        launch(config, output, overrides)
        rates = logged(output, "perf/tokens_per_s")
        rate = statistics.median(rate for step, rate in rates.items() if step > _UNTIMED_STEPS)
        (warmup,) = json.loads((output / "warmup.json").read_text())

        run = one_rank(config, overrides)
        device = pick_device()
        compiler = Compiler(run.config.compile.backend, device, run.config.compile_cache)
        layouts = run.stats.sample_layouts
        costs = measure_costs(run.resolved, run.target, layouts, 1, device, compiler)
        step_s = _ROWS * run.resolved.row_tokens / rate
        parts_s = _ROWS * (costs.target_row + costs.drafter_row) + costs.optimizer_step
        report = {
            "device": device_name(),
            "tokens_per_s": rate,
            "peak_gib": logged(output, "memory/drafter_peak_gib")[_STEPS],
            "step_s": step_s,
            "parts_s": vars(costs),
            "step_over_parts": step_s / parts_s,
            "warmup_s": warmup["finished"] - warmup["started"],
            "loss": list(logged(output, "train/loss").values()),
        }
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
