"""Tokens a second of `ds-dflash generate`'s engine and of vLLM in the steady state, with prefill.

response_stream.py has the workloads. Random weights accept no draft, so the subject `drafter` has
its acceptance set: 2.8 tokens for three drafted, and none beyond the third.
"""

import argparse
import gc
import subprocess
import sys
import time
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
import transformers
from torch import Tensor

from benchmarks.one_sequence import default_drafter
from benchmarks.response_stream import CONTEXT_TOKENS, WORKLOADS, Request, Stream
from benchmarks.shapes import TARGETS, random_target, write_target
from benchmarks.side_by_side import device_name, print_kernel_shares
from ds_dflash.decoding.engine import Engine
from ds_dflash.decoding.sampling import Sampling

OURS = ("bf16", "fp8", "sampled", "drafter")
"""The last two are in FP8 too."""
VLLMS = ("vllm-bf16", "vllm-fp8")
_ACCEPTANCE = (0.766, 0.586, 0.448)
"""The chance that a draft's first one, two and three tokens are accepted."""


class SetAcceptance(Sampling):
    """Does the work of verifying a draft, and then accepts tokens by chance."""

    def match(self, draft: Tensor, logits: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
        _, next_token = super().match(draft, logits, uniforms)
        chance = torch.rand(len(draft), device=draft.device)
        return torch.stack([chance < each for each in _ACCEPTANCE]).sum(0), next_token


class Ours:
    """An ``Engine`` as a ``Stream`` needs it."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._keys = count()
        self._finished_tokens = 0
        self.batch_size = engine.batch_size
        self.cache_tokens = engine.cache_tokens

    @property
    def written(self) -> int:
        scheduler = self._engine.scheduler
        unfinished = [*scheduler.running, *scheduler.waiting]
        return self._finished_tokens + sum(
            len(request.all_tokens) - request.prompt_tokens for request in unfinished
        )

    def start(self, under_way: list[Request]) -> None:
        """Random keys and values stand for the contexts, whose prefill is not timed anyway."""
        for keys_and_values in self._engine._runner.cache.attention_layers.values():
            for tensor in keys_and_values:
                for head in tensor:
                    head.copy_(torch.randn(head.shape, device=head.device, dtype=torch.bfloat16))
        for request in under_way:
            self.submit(request)
        scheduler = self._engine.scheduler
        admitted = [(request, len(request.all_tokens) - 1) for request, _ in scheduler.admit()]
        with patch.object(scheduler, "admit", return_value=admitted):
            self.step()

    def submit(self, request: Request) -> None:
        self._engine.submit(next(self._keys), *request)

    def step(self) -> int:
        ended = self._engine.advance().values()
        self._finished_tokens += sum(map(len, ended))
        return len(ended)


def make_engine(subject: str, model: Any, args: argparse.Namespace) -> Engine:
    samplings = {"sampled": Sampling(0.6, 0.95, 20), "drafter": SetAcceptance()}
    return Engine(
        model,
        batch_size=args.batch_size,
        context_tokens=CONTEXT_TOKENS,
        sampling=samplings.get(subject, Sampling()),
        drafter=default_drafter(args.shape, "dflash", model) if subject == "drafter" else None,
        adaptive=True,
        fp8_cache=subject != "bf16",
    )


def measure(subject: str, workload: str, model: Any, args: argparse.Namespace) -> None:
    started = time.perf_counter()
    engine = make_engine(subject, model, args)
    ready_s = time.perf_counter() - started
    stream = Stream(Ours(engine), TARGETS[args.shape]["vocab_size"], WORKLOADS[workload])
    counts = engine.counts
    counts.produced_by_length.clear()
    counts.preemptions = 0
    rate = stream.run(args.seconds)
    shares = [
        f"{tokens / counts.produced_by_length.total():.0%} with drafts of {length}"
        for length, tokens in sorted(counts.produced_by_length.items())
        if length
    ]
    remarks = [
        f"{len(engine.scheduler.running)} at a time",
        f"{engine.cache_tokens:,} tokens of KV cache",
        f"{counts.preemptions} preemptions",
        *shares,
        f"ready in {ready_s:.0f} s",
        *engine.notes,
    ]
    print(f"{subject}, {workload}: {rate:,.0f} tokens/s; {', '.join(remarks)}", flush=True)
    if args.profile:
        print_kernel_shares(lambda: stream.run(1))


def measure_vllm(subject: str, args: argparse.Namespace) -> None:
    with TemporaryDirectory() as folder:
        command = [args.vllm_python, "-m", "benchmarks.generate_vllm"]
        command += [str(write_target(Path(folder), args.shape)), "--seconds", str(args.seconds)]
        command += ["--workloads", *args.workloads]
        if subject == "vllm-fp8":
            command.append("--fp8")
        subprocess.run(command, check=True)


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=TARGETS, default="qwen3-8b")
    parser.add_argument("--only", nargs="+", choices=OURS + VLLMS, default=OURS + VLLMS)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--batch-size", type=int, help="the most for our engine")
    parser.add_argument("--seconds", type=float, default=8, help="timed for each")
    parser.add_argument("--profile", action="store_true", help="list our engine's kernels")
    parser.add_argument("--vllm-python", default=sys.executable, help="of vLLM's environment")
    args = parser.parse_args()
    # vLLM goes first, since this process never gives all of its memory back.
    for subject in VLLMS:
        if subject in args.only:
            measure_vllm(subject, args)
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    print(f"{args.shape} on {device_name()}, {versions}")
    for subject in OURS:
        if subject not in args.only:
            continue
        model = random_target(args.shape, fp8=subject != "bf16")
        for workload in args.workloads:
            measure(subject, workload, model, args)
            release_memory()
        del model
        release_memory()


if __name__ == "__main__":
    main()
