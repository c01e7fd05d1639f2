"""`ds-dflash plan --gpu` beside the real engine and real training steps, on one rank with random weights.

The workload is that of `benchmarks.generate`. Training has `recipe: tuned` and DFlash2, as ds_configs/qwen3-8b.yaml
does, on rows of such conversations. Each ratio is the estimate over the measurement.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import count, islice
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers

import ds_dflash
from benchmarks.decoding_models import random_target
from benchmarks.generate import Stream, requests
from benchmarks.shapes import TARGETS, write_run
from benchmarks.side_by_side import device_name
from ds_dflash.config.load import load_config
from ds_dflash.config.schema import RunConfig
from ds_dflash.decoding.engine import Engine
from ds_dflash.distributed.schedule import Item
from ds_dflash.planning import timing
from ds_dflash.planning.gpus import GPUS

RECIPES = {"tuned": ["recipe=tuned", "drafter.variant=dflash2"], "paper": ["recipe=paper"]}
SIZES = {"conversations": 100_000, "prompt_tokens": 144, "response_tokens": 735}
"""The means of `benchmarks.generate.requests`."""
_STARTED = time.perf_counter()


def report(what: str, measured: float, estimated: float) -> None:
    ratio, clock = estimated / measured, time.perf_counter() - _STARTED
    print(
        f"| {what} | {measured:,.1f} | {estimated:,.1f} | {ratio:.2f} | {clock:.0f} |", flush=True
    )


def write_conversations(path: Path, vocabulary: int) -> Path:
    with path.open("w") as file:
        for prompt, length in islice(requests(vocabulary - 1, False), 400):
            ids, mask = prompt + (prompt * length)[:length], [0] * len(prompt) + [1] * length
            file.write(json.dumps({"input_ids": ids, "loss_mask": mask}) + "\n")
    return path


def generation(shape: str, plan: dict[str, Any], seconds: float) -> None:
    engine, estimate = Engine(random_target(shape), context_tokens=4096), plan["generation"]
    stream = Stream(engine, TARGETS[shape]["vocab_size"], engine.batch_size, engine.cache_tokens)
    report("Responses, tokens/s", stream.run(seconds), estimate["tokens_per_s"])
    report("Responses at a time", len(engine.scheduler.running), estimate["at_once"])


def training(name: str, config: RunConfig, plan: dict[str, Any], steps: int) -> None:
    with ds_dflash.open_trainer(config) as trainer:
        role, engine, times = trainer._role, trainer._engine, []
        device, rows = role.device, trainer.config.train.rows_per_step
        optimizer, advance = list[float](), engine.advance
        wait = torch.get_device_module(device).synchronize
        trainer.step()  # it compiles

        for _ in range(steps):
            wait()
            start = time.perf_counter()
            trainer.step()
            wait()
            times.append(time.perf_counter() - start)
        tokens, applied = rows * config.data.row_tokens, engine.updates
        report(
            f"{name}: steps of {rows} rows, tokens/s",
            tokens / statistics.median(times),
            plan["layout"]["tokens_per_s"],
        )
        if applied != trainer.steps_done:
            print(
                f"Only {applied} of {trainer.steps_done} steps were applied, so that rate is too high.",
                flush=True,
            )
        if device.type == "cuda":
            memory = next(phase["gib"] for phase in plan["phases"] if phase["name"] == "training")
            report(f"{name}: peak GiB", torch.cuda.max_memory_allocated() / 2**30, memory)

        def timed_advance() -> bool:
            wait()
            start, result = time.perf_counter(), advance()
            wait()
            optimizer.append(time.perf_counter() - start)
            return result

        with mock.patch.object(engine, "advance", timed_advance):
            trainer.step()
        numbers = count(1)
        parts = {
            "optimizer_step": optimizer[-1],
            "target_row": timing.seconds(
                lambda: trainer._features.fetch(Item(next(numbers))), device, 4
            ),
            "drafter_row": timing.seconds(
                timing.drafter_row(role, trainer._features.buffer), device, 4
            ),
        }
        for part, seconds in parts.items():
            report(
                f"{name}: {part.replace('_', ' ')}, ms",
                1000 * seconds,
                1000 * plan["seconds"][part],
            )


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
    # Each has a process of its own, so that it finds the GPU empty, and a failure costs only its own figures.
    command = [sys.executable, "-m", "benchmarks.plan_accuracy", *sys.argv[1:], "--only"]
    statuses = [subprocess.run([*command, each], check=False).returncode for each in earlier]
    gpu = args.gpu or ("h200" if "H200" in device_name() else "h100")
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    print(f"{args.shape} on {device_name()}, {versions}, against plan --gpu {gpu} with {SIZES}")
    print(
        "| Figure | Measured | Estimated | Ratio | Seconds so far |\n|---|---|---|---|---|",
        flush=True,
    )
    with tempfile.TemporaryDirectory() as folder:
        data = write_conversations(Path(folder) / "chats.jsonl", TARGETS[args.shape]["vocab_size"])
        common = [
            f"data.train={data}",
            f"train.rows_per_step={args.rows}",
            "train.max_steps=1000",
            *args.overrides,
        ]
        config = load_config(
            write_run(Path(folder), args.shape), [*RECIPES.get(subject, ()), *common]
        )
        plan = ds_dflash.plan(config, ranks=1, gpu=gpu, **SIZES)
        if subject == "responses":
            generation(args.shape, plan, args.seconds)
        else:
            training(subject, config, plan, args.steps)
    sys.exit(any(statuses))


if __name__ == "__main__":
    main()
