"""How long a role warms up: on its first rank, with an empty compile cache, and on a later one."""

import argparse
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch

from benchmarks.shapes import TARGETS, drafter_role, one_rank, target_role, write_run
from benchmarks.side_by_side import device_name, processes_context
from ds_dflash.compiler import Compiler
from ds_dflash.device import pick_device
from ds_dflash.torch_private import compile_counts
from ds_dflash.training.payload import new_payload


def time_warm_up(config: Path, overrides: list[str], role: str) -> str:
    """Load a role, and describe how long its warm-up took and what it compiled."""
    run = one_rank(config, overrides)
    device = pick_device()
    compiler = Compiler(run.config.compile.backend, device, run.config.compile_cache)
    if role == "target":
        target = target_role(run, device, compiler)
        start = time.perf_counter()
        target.warm_up()
    else:
        drafter = drafter_role(run, device, compiler)
        start = time.perf_counter()
        drafter.warm_up(new_payload(run.resolved, device), evaluates=len(run.dataset.held_out) > 0)
    torch.get_device_module(device).synchronize()
    return f"{time.perf_counter() - start:.1f} s, {compile_counts()}"


def time_two_ranks(config: Path, overrides: list[str], role: str) -> None:
    """Warm the role up in one new process, and then in another."""
    for rank in ("first", "later"):
        with ProcessPoolExecutor(1, processes_context()) as process:
            result = process.submit(time_warm_up, config, overrides, role).result()
        print(f"{role}, {rank} rank: {result}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=TARGETS, default="qwen3-8b")
    parser.add_argument("overrides", nargs="*", metavar="section.key=value")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as threads:
        config = write_run(Path(folder), args.shape)
        list(threads.map(partial(time_two_ranks, config, args.overrides), ("target", "drafter")))
    print(device_name())


if __name__ == "__main__":
    main()
