"""Tokens a second of `ds-dflash generate`'s engine in its steady state, prefill included.

Prompts have 32 to 256 tokens. Response lengths are log-normal, with a median of 600 and at most
2,048. The weights are random, so each response ends at its set length and not at a stop token.
Reaching the steady state would take minutes, so the engine starts in it: its first responses are
already as far along as those under way at a random moment would be.
"""

import argparse
import gc
import math
import random
import time
from collections.abc import Iterator
from itertools import count, islice
from typing import Any

import torch
import transformers

from benchmarks.shapes import TARGETS, random_target
from benchmarks.side_by_side import device_name, print_cells, print_kernel_shares
from ds_dflash.decoding.engine import Engine
from ds_dflash.decoding.sampling import Sampling

SUBJECTS = ("generate_batch", "bf16", "sampled", "fp8")
_MAX_RESPONSE_TOKENS = 2048
_WARM_UP_S = 1.5
_HEADROOM_TOKENS = 72
"""KV cache that is left for each of the first responses to grow into."""


def requests(vocab: int, under_way: bool) -> Iterator[tuple[list[int], int]]:
    """Yield prompts, each with the number of tokens still to write.

    For a response that is ``under_way``, the part already written is added to its prompt.
    """
    rng = random.Random(under_way)
    while True:
        length = min(_MAX_RESPONSE_TOKENS, math.ceil(rng.lognormvariate(math.log(600), 0.7)))
        written = rng.randrange(_MAX_RESPONSE_TOKENS) if under_way else 0
        if written < length:
            prompt = rng.choices(range(vocab), k=rng.randint(32, 256) + written)
            yield prompt, length - written


class Stream:
    """Keeps an engine's queue full, and counts the tokens that it writes."""

    def __init__(self, engine: Engine, vocab: int) -> None:
        self._engine = engine
        self._keys = count()
        self._new_requests = requests(vocab, under_way=False)
        self._finished_tokens = 0
        free_tokens = engine.cache_tokens
        for prompt, limit in islice(requests(vocab, under_way=True), engine.batch_size):
            free_tokens -= len(prompt) + _HEADROOM_TOKENS
            if free_tokens > 0:
                engine.submit(next(self._keys), prompt, limit)
        for _ in range(engine.batch_size):
            self._submit_new()
        self.run(0)
        self.run(_WARM_UP_S)

    def run(self, seconds: float) -> float:
        """Decode for at least that long, and return the tokens a second."""
        before = self._tokens()
        started = time.perf_counter()
        while True:
            for response in self._engine.advance().values():
                self._finished_tokens += len(response)
                self._submit_new()
            elapsed = time.perf_counter() - started
            if elapsed >= seconds:
                return (self._tokens() - before) / elapsed

    def _submit_new(self) -> None:
        prompt, limit = next(self._new_requests)
        self._engine.submit(next(self._keys), prompt, limit)

    def _tokens(self) -> int:
        unfinished = [*self._engine.scheduler.running, *self._engine.scheduler.waiting]
        return self._finished_tokens + sum(len(response.tokens) for response in unfinished)


def measure_transformers(model: Any, vocab: int) -> tuple[float, str]:
    """Return the tokens a second of transformers' ``generate_batch``, and a remark.

    It cannot start in a steady state, and is given short responses, which favours it.
    """
    prompts = [prompt for prompt, _ in islice(requests(vocab, under_way=False), 256)]
    settings = transformers.GenerationConfig(
        max_new_tokens=40, do_sample=False, eos_token_id=-1, pad_token_id=0
    )
    started = time.perf_counter()
    outputs = model.generate_batch(prompts, settings, progress_bar=False)
    tokens = sum(len(output.generated_tokens) for output in outputs.values())
    return tokens / (time.perf_counter() - started), "256 responses of 40 tokens, with its start"


def measure(subject: str, args: argparse.Namespace) -> tuple[float, str]:
    """Return the subject's tokens a second, and a remark."""
    model = random_target(args.shape, fp8=subject == "fp8")
    vocab = TARGETS[args.shape]["vocab_size"]
    if subject == "generate_batch":
        return measure_transformers(model, vocab)
    sampling = Sampling(0.7, 0.95) if subject == "sampled" else Sampling()
    started = time.perf_counter()
    engine = Engine(model, context_tokens=4096, sampling=sampling)
    ready_s = time.perf_counter() - started
    stream = Stream(engine, vocab)
    rate = stream.run(args.seconds)
    batch_size = len(engine.scheduler.running)
    if args.profile:
        print_kernel_shares(lambda: stream.run(1))
    remark = (
        f"{batch_size} at a time, {engine.cache_tokens:,} tokens of KV cache, "
        f"{engine.counts.preemptions} preemptions, ready in {ready_s:.0f} s"
    )
    return rate, " ".join([remark, *engine.notes])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=TARGETS, default="qwen3-8b")
    parser.add_argument("--only", nargs="+", choices=SUBJECTS, default=SUBJECTS)
    parser.add_argument("--seconds", type=float, default=8, help="timed for each")
    parser.add_argument("--profile", action="store_true", help="list our engine's kernels")
    args = parser.parse_args()
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    print(f"{args.shape} on {device_name()}, {versions}")
    for subject in args.only:
        rate, remark = measure(subject, args)
        print_cells(subject, f"{rate:,.0f}", remark)
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
