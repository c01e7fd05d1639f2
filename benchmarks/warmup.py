"""How long a warm-up turn takes: for a role's first rank, with an empty cache, and for a later one."""

import argparse
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import torch

from benchmarks.shapes import TARGETS, drafter_role, one_rank, target_role, write_run
from benchmarks.side_by_side import device_name, processes_context
from ds_dflash.compiler import Compiler
from ds_dflash.device import pick_device
from ds_dflash.torch_private import compile_counts
from ds_dflash.training.payload import new_payload
from ds_dflash.training.target_role import TargetRole


def turn(config: Path, overrides: list[str], role: str) -> str:
    """Load a role, then time what it does in its turn."""
    run, device = one_rank(config, overrides), pick_device()
    compiler = Compiler(run.config.compile.backend, device, run.config.compile_cache)
    loaded = (
        target_role(run, device, compiler)
        if role == "target"
        else drafter_role(run, device, compiler)
    )
    start = time.perf_counter()
    if isinstance(loaded, TargetRole):
        loaded.warm_up()
    else:
        loaded.warm_up(new_payload(run.resolved, device), evaluates=len(run.dataset.held_out) > 0)
    torch.get_device_module(device).synchronize()
    return f"{time.perf_counter() - start:.1f} s, {compile_counts()}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=TARGETS, default="qwen3-8b")
    parser.add_argument("overrides", nargs="*", metavar="section.key=value")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as threads:
        config = write_run(Path(folder), args.shape)

        def two_ranks(role: str) -> None:
            for rank in ("first", "later"):
                with ProcessPoolExecutor(1, processes_context()) as process:
                    print(
                        f"{role}, {rank} rank: {process.submit(turn, config, args.overrides, role).result()}",
                        flush=True,
                    )

        list(threads.map(two_ranks, ("target", "drafter")))
    print(device_name())


if __name__ == "__main__":
    main()
