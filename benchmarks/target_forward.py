"""Our target's forward pass beside transformers', on 4 x 2,048 tokens, without the LM head."""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModel

from benchmarks.shapes import TARGETS, one_rank, target_role, write_run
from benchmarks.side_by_side import Subject, compare, exit_if_failed, show
from ds_dflash.compiler import Compiler
from ds_dflash.device import check_run_precisions
from ds_dflash.planning.timing import Workload, target_row


def ours(config: Path, precision: str, device: torch.device) -> Workload:
    """Return the code that a target rank runs, for two rows."""
    run = one_rank(config, [f"target.precision={precision}"])
    check_run_precisions(run.config.train.precision, run.config.target.precision, device)
    row = target_row(target_role(run, device, Compiler(run.config.compile.backend, device)))
    return lambda: (row(), row())


def _transformers(config: Path, device: torch.device) -> Workload:
    hf_config = AutoConfig.from_pretrained(config.parent / "target")
    with device:
        model = AutoModel.from_config(hf_config, dtype=torch.bfloat16, attn_implementation="sdpa")
        tokens = torch.randint(hf_config.vocab_size, (4, 2048))
    model.eval()
    return torch.no_grad()(partial(model, tokens, output_hidden_states=True, use_cache=False))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=TARGETS, default="qwen3-8b")
    parser.add_argument(
        "--one-at-a-time",
        action="store_true",
        help="for a target of which the GPU holds only one copy",
    )
    parser.add_argument("--profile", action="store_true", help="list each subject's kernels")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        config = write_run(Path(folder), args.shape)
        subjects: dict[str, Subject] = {"transformers": partial(_transformers, config)}
        subjects |= {precision: partial(ours, config, precision) for precision in ("bf16", "fp8")}
        groups = [subjects]
        if args.one_at_a_time:
            groups = [{name: subject} for name, subject in subjects.items()]
        results: dict[str, dict[str, Any]] = {}
        for group in groups:
            results |= compare(group, args.profile)
            show({name: results[name] for name in group})
    exit_if_failed(results)


if __name__ == "__main__":
    main()
