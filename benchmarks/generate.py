"""The engine of `ds-dflash generate` against fixed batches through `model.generate`, on responses of uneven length.

Run as `python -m benchmarks.generate`. The weights are random, so set lengths stand in for stop tokens.
"""

import argparse
import json
import math
import random
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, Qwen3Config

from ds_dflash.generation.engine import Engine

SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "num_hidden_layers",
    "vocab_size",
)
SHAPES = {"qwen3-8b": (4096, 12288, 32, 8, 128, 36, 151936), "tiny": (64, 128, 4, 2, 16, 2, 512)}


def workload(count: int, longest: int, vocabulary: int) -> tuple[list[list[int]], list[int]]:
    """Prompts of 16 to 128 tokens, and log-normal response lengths with a median of a quarter of `longest`."""
    rng = random.Random(0)
    prompts = [rng.choices(range(1, vocabulary), k=rng.randint(16, 128)) for _ in range(count)]
    lengths = [min(longest, math.ceil(rng.lognormvariate(math.log(longest / 4), 0.7))) for _ in range(count)]
    return prompts, lengths


def fixed_batches(model: Any, prompts: list[list[int]], lengths: list[int], batch_size: int) -> list[list[int]]:
    """Each batch runs until its longest response ends, as it would with stop tokens."""
    responses = []
    for start in range(0, len(prompts), batch_size):
        batch, limits = prompts[start : start + batch_size], lengths[start : start + batch_size]
        width = max(map(len, batch))
        ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in batch], device=model.device)
        output = model.generate(
            ids, attention_mask=(ids != 0).long(), max_new_tokens=max(limits), do_sample=False, pad_token_id=0
        )
        responses += [row[:limit] for row, limit in zip(output[:, width:].tolist(), limits, strict=True)]
    return responses


def timed(job: Callable[[], list[list[int]]]) -> tuple[list[list[int]], float]:
    """Both jobs end by reading their tokens on the host, so the device is idle when the clock is read."""
    started = time.perf_counter()
    return job(), time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-8b")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--prompts", type=int, default=256)
    parser.add_argument("--longest", type=int, default=160, help="the longest response, in tokens")
    parser.add_argument("--no-cuda-graphs", action="store_true")
    args = parser.parse_args()

    on_gpu = torch.cuda.is_available()
    if not on_gpu and args.shape != "tiny":
        parser.error("this shape needs a GPU; try --shape tiny")
    # cuDNN attention builds a plan for each new key length, which would slow the baseline for an unrelated reason.
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.manual_seed(0)
    config = Qwen3Config(**dict(zip(SIZES, SHAPES[args.shape], strict=True)), eos_token_id=None)
    with torch.device("cuda" if on_gpu else "cpu"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16 if on_gpu else torch.float32).eval()
    prompts, lengths = workload(args.prompts, args.longest, config.vocab_size)

    def with_engine(limits: list[int]) -> list[list[int]]:
        context = max(map(len, prompts)) + args.longest
        engine = Engine(model, batch_size=args.batch_size, context_tokens=context, cuda_graphs=not args.no_cuda_graphs)
        return engine.generate(prompts[: len(limits)], limits)

    # Both sides load their kernels off the clock. The timed engine is a new one, and pays for its own captures.
    short = [2] * min(args.batch_size, args.prompts)
    with_engine(short)
    fixed_batches(model, prompts[: len(short)], short, args.batch_size)
    ours, engine_s = timed(lambda: with_engine(lengths))
    theirs, fixed_s = timed(lambda: fixed_batches(model, prompts, lengths, args.batch_size))
    assert list(map(len, ours)) == list(map(len, theirs)) == lengths
    report = {
        **vars(args),
        "device": torch.cuda.get_device_name() if on_gpu else "cpu",
        "torch": torch.__version__,
        "transformers": transformers.__version__,
        "tokens": sum(lengths),
        "engine_s": round(engine_s, 2),
        "fixed_batches_s": round(fixed_s, 2),
        "engine_tokens_per_s": round(sum(lengths) / engine_s),
        "fixed_batches_tokens_per_s": round(sum(lengths) / fixed_s),
        "speedup": round(fixed_s / engine_s, 2),
        # Below 1 in bf16, where random weights give near ties that rounding decides.
        "equal_first_tokens": round(sum(a[0] == b[0] for a, b in zip(ours, theirs, strict=True)) / len(ours), 3),
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
