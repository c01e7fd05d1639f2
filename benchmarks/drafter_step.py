"""Our drafter's pass beside those of other libraries, and beside a large matmul.

What is timed is sampling the anchors, building the masks, and forward and backward on one row.
"""

import argparse
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch

from benchmarks.peers import INSTALL, PEERS, peer_step
from benchmarks.shapes import TARGETS, drafter_role, one_rank, write_run
from benchmarks.side_by_side import Subject, compare, exit_if_failed, show
from ds_dflash.compiler import Compiler
from ds_dflash.device import check_run_precisions
from ds_dflash.planning.timing import Workload, drafter_row, random_payload

_KINDS = {
    "bf16": (),
    "fp8": ("train.precision=fp8",),
    "dflash2": ("drafter.variant=dflash2",),
    "dflash2-fp8": ("drafter.variant=dflash2", "train.precision=fp8"),
    "dspark": ("drafter.variant=dspark",),
}
OURS: dict[str, tuple[str, ...]] = {
    name: (*overrides, "loss.slot_sampling=false") for name, overrides in _KINDS.items()
}
OURS |= {f"{name}-sampled": overrides for name, overrides in _KINDS.items()}
_SIDE = 8192
_PRODUCTS = 50


def ours(config: Path, overrides: Sequence[str], device: torch.device) -> Workload:
    """Return the code that a drafter rank runs for a row."""
    run = one_rank(config, overrides)
    check_run_precisions(run.config.train.precision, run.config.target.precision, device)
    role = drafter_role(run, device, Compiler(run.config.compile.backend, device))
    return drafter_row(role, random_payload(run.resolved, device))


def _peer(config: Path, name: str, device: torch.device) -> Workload:
    resolved = one_rank(config).resolved
    return peer_step(name, resolved.shape, resolved.row_tokens, resolved.anchors_per_row, device)


def _product(device: torch.device) -> Workload:
    left, right, result = torch.randn(3, _SIDE, _SIDE, device=device, dtype=torch.bfloat16)
    return lambda: [torch.mm(left, right, out=result) for _ in range(_PRODUCTS)]


def main() -> None:
    names = [*OURS, *PEERS, "product"]
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=f"For the other libraries: {INSTALL}"
    )
    parser.add_argument("--shape", choices=TARGETS, default="qwen3-8b")
    parser.add_argument(
        "--tokens", type=int, default=4096, help="in a row; one in eight is an anchor"
    )
    parser.add_argument(
        "--only", nargs="+", choices=names, default=["bf16", "fp8", "nemo", "speculators"]
    )
    parser.add_argument("--profile", action="store_true", help="list each subject's kernels")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        config = write_run(Path(folder), args.shape, args.tokens)
        subjects: dict[str, Subject] = {
            name: partial(ours, config, overrides) for name, overrides in OURS.items()
        }
        subjects |= {name: partial(_peer, config, name) for name in PEERS}
        subjects["product"] = _product
        results = compare({name: subjects[name] for name in args.only}, args.profile)
    show(results)
    product_ms = results.get("product", {}).get("ms")
    if product_ms:
        tflops = _PRODUCTS * 2 * _SIDE**3 / product_ms / 1e9
        print(f"The {_PRODUCTS} bf16 matmuls of side {_SIDE} ran at {tflops:.0f} TFLOP/s.")
    exit_if_failed(results)


if __name__ == "__main__":
    main()
