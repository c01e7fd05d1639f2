"""`ds-dflash plan --gpu` beside the real engine and training steps, on one rank.

The weights are random, and the workload is that of `benchmarks.generate`. Training has
`recipe: tuned` and DFlash2, as ds_configs/qwen3-8b.yaml does, on rows of such conversations.
Each ratio is the estimate over the measurement.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import count, islice
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers

import ds_dflash
from benchmarks.generate import Ours
from benchmarks.response_stream import WORKLOADS, Stream, requests
from benchmarks.shapes import TARGETS, random_target, write_run
from benchmarks.side_by_side import device_name, print_cells, print_header
from ds_dflash.config.load import load_config
from ds_dflash.config.schema import RunConfig
from ds_dflash.decoding.engine import Engine
from ds_dflash.distributed.routing import Item
from ds_dflash.planning import timing
from ds_dflash.planning.gpus import GPUS
from ds_dflash.training.trainer import Trainer

RECIPES = {"tuned": ["recipe=tuned", "drafter.variant=dflash2"], "paper": ["recipe=paper"]}
SIZES = {"conversations": 100_000, "prompt_tokens": 144, "response_tokens": 735}
"""The means of the short workload."""
_STARTED = time.perf_counter()


def report(what: str, measured: float, estimated: float) -> None:
    ratio = estimated / measured
    elapsed = time.perf_counter() - _STARTED
    print_cells(what, f"{measured:,.1f}", f"{estimated:,.1f}", f"{ratio:.2f}", f"{elapsed:.0f}")


def write_conversations(path: Path, vocab: int) -> Path:
    with path.open("w") as file:
        for prompt, length in islice(requests(vocab - 1, WORKLOADS["short"], under_way=False), 400):
            response = (prompt * length)[:length]
            mask = [0] * len(prompt) + [1] * length
            file.write(json.dumps({"input_ids": prompt + response, "loss_mask": mask}) + "\n")
    return path


def compare_generation(shape: str, plan: dict[str, Any], seconds: float) -> None:
    engine = Engine(random_target(shape), context_tokens=4096)
    stream = Stream(Ours(engine), TARGETS[shape]["vocab_size"], WORKLOADS["short"])
    estimate = plan["generation"]
    report("Responses, tokens/s", stream.run(seconds), estimate["tokens_per_s"])
    report("Responses at a time", len(engine.scheduler.running), estimate["at_once"])


def recording_time(
    call: Callable[[], Any], device: torch.device, times: list[float]
) -> Callable[[], Any]:
    """Wrap the call so that its seconds, with the device's work, are added to ``times``."""
    synchronize = torch.get_device_module(device).synchronize

    def timed() -> Any:
        synchronize()
        start = time.perf_counter()
        result = call()
        synchronize()
        times.append(time.perf_counter() - start)
        return result

    return timed


def part_seconds(trainer: Trainer) -> dict[str, float]:
    """Time the optimizer's step and each role's row, under the names that a plan gives them."""
    device = trainer._role.device
    features = trainer._features
    optimizer_s: list[float] = []
    timed_advance = recording_time(trainer._engine.advance, device, optimizer_s)
    with mock.patch.object(trainer._engine, "advance", timed_advance):
        trainer.step()
    numbers = count(1)
    target_s = timing.seconds(lambda: features.fetch(Item(next(numbers))), device, 4)
    drafter_s = timing.seconds(timing.drafter_row(trainer._role, features.buffer), device, 4)
    return {"optimizer_step": optimizer_s[-1], "target_row": target_s, "drafter_row": drafter_s}


def compare_training(name: str, config: RunConfig, plan: dict[str, Any], steps: int) -> None:
    with ds_dflash.open_trainer(config) as trainer:
        device = trainer._role.device
        trainer.step()  # The first one compiles.
        step_s: list[float] = []
        timed_step = recording_time(trainer.step, device, step_s)
        for _ in range(steps):
            timed_step()
        rows = trainer.config.train.rows_per_step
        rate = rows * config.data.row_tokens / statistics.median(step_s)
        report(f"{name}: steps of {rows} rows, tokens/s", rate, plan["layout"]["tokens_per_s"])
        if trainer._engine.updates != trainer.steps_done:
            applied = f"{trainer._engine.updates} of {trainer.steps_done}"
            print(f"Only {applied} steps were applied, so that rate is too high.", flush=True)
        if device.type == "cuda":
            memory = next(phase["gib"] for phase in plan["phases"] if phase["name"] == "training")
            report(f"{name}: peak GiB", torch.cuda.max_memory_allocated() / 2**30, memory)
        for part, seconds in part_seconds(trainer).items():
            label = f"{name}: {part.replace('_', ' ')}, ms"
            report(label, 1000 * seconds, 1000 * plan["seconds"][part])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=TARGETS, default="qwen3-8b")
    parser.add_argument(
        "--gpu", choices=GPUS, help="the one to estimate for (default: h200 on an H200, else h100)"
    )
    parser.add_argument(
        "--only", nargs="+", choices=["responses", *RECIPES], default=["tuned", "responses"]
    )
    parser.add_argument("--rows", type=int, default=8, help="in a step")
    parser.add_argument("--steps", type=int, default=3, help="timed")
    parser.add_argument("--seconds", type=float, default=6, help="of generation, timed")
    parser.add_argument("overrides", nargs="*", metavar="section.key=value")
    args = parser.parse_args()
    *earlier, subject = args.only
    # Each subject has a process of its own, so that it finds the GPU empty, and a failure costs
    # only its own figures.
    command = [sys.executable, "-m", "benchmarks.plan_accuracy", *sys.argv[1:], "--only"]
    statuses = [subprocess.run([*command, each], check=False).returncode for each in earlier]

    gpu = args.gpu or ("h200" if "H200" in device_name() else "h100")
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    print(f"{args.shape} on {device_name()}, {versions}, against plan --gpu {gpu} with {SIZES}")
    print_header("Figure", "Measured", "Estimated", "Ratio", "Seconds so far")
    with tempfile.TemporaryDirectory() as folder:
        data = write_conversations(Path(folder) / "chats.jsonl", TARGETS[args.shape]["vocab_size"])
        overrides = [
            *RECIPES.get(subject, ()),
            f"data.train={data}",
            f"train.rows_per_step={args.rows}",
            "train.max_steps=1000",
            *args.overrides,
        ]
        config = load_config(write_run(Path(folder), args.shape), overrides)
        plan = ds_dflash.plan(config, ranks=1, gpu=gpu, **SIZES)
        if subject == "responses":
            compare_generation(args.shape, plan, args.seconds)
        else:
            compare_training(subject, config, plan, args.steps)
    sys.exit(any(statuses))


if __name__ == "__main__":
    main()
