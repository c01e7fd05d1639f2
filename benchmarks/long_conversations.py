"""Training on conversations of several lengths, on one rank with both roles: speed and memory.

Each length gets a launch of the default recipe on two conversations' worth of steps. The drafter's
own peak is then measured without the target, on a row of that data.
"""

import argparse
import gc
import math
import tempfile
from pathlib import Path

import torch

from benchmarks.runs import launch, logged, logged_times
from benchmarks.shapes import TARGETS, drafter_role, one_rank, write_records, write_run
from benchmarks.side_by_side import device_name, print_cells, print_header
from ds_dflash.compiler import Compiler
from ds_dflash.device import pick_device
from ds_dflash.planning import timing
from ds_dflash.run.resolve import Run

_CONVERSATIONS = 3
_ROWS_PER_STEP = 2
_MIN_STEPS = 4


def drafter_peak_gib(run: Run) -> float:
    """The peak of the drafter's weights, gradients, activations and payload. NaN on a CPU."""
    device = pick_device()
    compiler = Compiler(run.config.compile.backend, device, run.config.compile_cache)
    role = drafter_role(run, device, compiler)
    row = timing.drafter_row(role, timing.random_payload(run.resolved, device))
    row()  # compiles
    if device.type != "cuda":
        return math.nan
    torch.cuda.reset_peak_memory_stats()
    for _ in range(_MIN_STEPS):
        row()
    compiler.forget()
    return torch.cuda.max_memory_allocated() / 2**30


def measure(folder: Path, args: argparse.Namespace, length: int) -> None:
    config = write_run(folder, args.shape, args.row_tokens)
    vocab = TARGETS[args.shape]["vocab_size"]
    records = write_records(folder / "long.jsonl", length, vocab, _CONVERSATIONS)
    steps = max(2 * length // (_ROWS_PER_STEP * args.row_tokens), _MIN_STEPS)
    overrides = [f"data.train={records}", "data.eval_share=0", "recipe=tuned"]
    overrides += [f"train.rows_per_step={_ROWS_PER_STEP}", f"train.max_steps={steps}"]
    overrides += ["train.log_every_steps=1", *args.overrides]
    output = folder / "out"
    launch(config, output, overrides)
    run = one_rank(config, overrides)
    times = logged_times(output, "train/loss")
    epochs_per_s = (steps - 1) * _ROWS_PER_STEP / run.stats.rows / (times[steps] - times[1])
    print_cells(
        f"{length:,}",
        f"{run.resolved.shape.sliding_window}",
        f"{run.stats.rows / _CONVERSATIONS:.1f}",
        f"{epochs_per_s * run.stats.tokens:,.0f}",
        f"{logged(output, 'memory/drafter_peak_gib')[steps]:.1f}",
        f"{drafter_peak_gib(run):.1f}",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=TARGETS, default="qwen3-8b")
    parser.add_argument("--row-tokens", type=int, default=4096)
    parser.add_argument("--lengths", type=int, nargs="+", default=[4096, 131072])
    parser.add_argument("overrides", nargs="*", metavar="section.key=value")
    args = parser.parse_args()
    print(device_name())
    print_header(
        "Tokens", "Window", "Rows each", "Tokens/s", "Peak GiB", "The drafter's peak GiB, alone"
    )
    for length in args.lengths:
        with tempfile.TemporaryDirectory() as folder:
            measure(Path(folder), args, length)
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
