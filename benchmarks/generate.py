"""Tokens a second of `ds-dflash generate`'s engine in its steady state, prompts included.

Prompts have 32 to 256 tokens. Responses are log-normal, with a median of 600 and at most 2,048; the weights are
random, so set lengths stand in for stop tokens. Reaching the steady state would take minutes, so the engine starts in
it: its first responses are already as far along as those under way at a random moment would be.
"""

import argparse
import gc
import math
import random
import time
from collections.abc import Iterator
from itertools import count
from typing import Any

import torch
import transformers

from benchmarks.decoding_models import print_profile, random_target
from benchmarks.shapes import TARGETS
from benchmarks.side_by_side import device_name
from ds_dflash.decoding.engine import Engine
from ds_dflash.decoding.sampling import Sampling

_LONGEST, _SETTLING_S = 2048, 1.5
SUBJECTS = "generate_batch", "bf16", "sampled", "fp8"


def requests(vocabulary: int, under_way: bool) -> Iterator[tuple[list[int], int]]:
    """Prompts and their responses' lengths. What has been written of one that is ``under_way`` joins its prompt."""
    rng = random.Random(under_way)
    while True:
        length = min(_LONGEST, math.ceil(rng.lognormvariate(math.log(600), 0.7)))
        written = rng.randrange(_LONGEST) if under_way else 0
        if written < length:
            yield rng.choices(range(vocabulary), k=rng.randint(32, 256) + written), length - written


class Stream:
    """Keeps an engine supplied, and counts its tokens."""

    def __init__(self, engine: Any, vocabulary: int, batch_size: int, cache_tokens: float) -> None:
        self._engine, self._keys, self._new, self._ended = (
            engine,
            count(),
            requests(vocabulary, False),
            0,
        )
        for _, (prompt, limit) in zip(range(batch_size), requests(vocabulary, True), strict=False):
            if (cache_tokens := cache_tokens - len(prompt) - 72) > 0:
                engine.submit(next(self._keys), prompt, limit)
        for _ in range(batch_size):
            engine.submit(next(self._keys), *next(self._new))
        self.run(0)
        self.run(_SETTLING_S)

    def run(self, seconds: float) -> float:
        """Tokens a second, over at least that time."""
        before, started = self._tokens(), time.perf_counter()
        while True:
            for response in self._engine.advance().values():
                self._ended += len(response)
                self._engine.submit(next(self._keys), *next(self._new))
            if (taken := time.perf_counter() - started) >= seconds:
                return (self._tokens() - before) / taken

    def _tokens(self) -> int:
        unfinished = [*self._engine.scheduler.running, *self._engine.scheduler.waiting]
        return self._ended + sum(len(response.tokens) for response in unfinished)


def generate_batch(model: Any, vocabulary: int) -> str:
    """It cannot start in a steady state, and is given short responses, which favours it."""
    prompts = [
        prompt for (prompt, _), _ in zip(requests(vocabulary, False), range(256), strict=False)
    ]
    settings = transformers.GenerationConfig(
        max_new_tokens=40, do_sample=False, eos_token_id=-1, pad_token_id=0
    )
    started = time.perf_counter()
    outputs = model.generate_batch(prompts, settings, progress_bar=False)
    tokens = sum(len(output.generated_tokens) for output in outputs.values())
    return f"{tokens / (time.perf_counter() - started):,.0f} | 256 responses of 40 tokens, with its start"


def measure(subject: str, model: Any, args: argparse.Namespace) -> str:
    vocabulary, started = TARGETS[args.shape]["vocab_size"], time.perf_counter()
    if subject == "generate_batch":
        return generate_batch(model, vocabulary)
    engine = Engine(
        model,
        context_tokens=4096,
        sampling=Sampling(0.7, 0.95) if subject == "sampled" else Sampling(),
    )
    ready = time.perf_counter() - started
    stream = Stream(engine, vocabulary, engine.batch_size, engine.cache_tokens)
    rate, at_once = stream.run(args.seconds), len(engine.scheduler.running)
    if args.profile:
        print_profile(lambda: stream.run(1))
    cache = f"{engine.cache_tokens:,} tokens of cache, {engine.counts.preemptions} restarts"
    return f"{rate:,.0f} | {at_once} at a time, {cache}, ready in {ready:.0f} s {' '.join(engine.notes)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=TARGETS, default="qwen3-8b")
    parser.add_argument("--only", nargs="+", choices=SUBJECTS, default=SUBJECTS)
    parser.add_argument("--seconds", type=float, default=8, help="timed for each")
    parser.add_argument("--profile", action="store_true", help="list our engine's kernels")
    args = parser.parse_args()
    print(
        f"{args.shape} on {device_name()}, torch {torch.__version__}, transformers {transformers.__version__}"
    )
    for subject in args.only:
        print(
            f"| {subject} | {measure(subject, random_target(args.shape, subject == 'fp8'), args)} |",
            flush=True,
        )
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
