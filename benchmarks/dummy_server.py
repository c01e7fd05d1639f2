"""vLLM with dummy weights, which accepts drafts at set rates, and ``plan``'s model of it."""

import json
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.shapes import write_target
from ds_dflash.config.load import validate_config
from ds_dflash.decoding.sampling import Sampling
from ds_dflash.drafter.shape import DrafterShape
from ds_dflash.drafter.variants import variant_class
from ds_dflash.exports.format import to_config
from ds_dflash.planning.gpus import GPUS, Gpu, gpu_of_device
from ds_dflash.planning.serving_cost import ServingCost
from ds_dflash.target.model import Target
from ds_dflash.training.resolved import Resolver

_ROWS = 10_000
"""The size of the data that the default drafter is chosen for."""


def known_gpu(name: str) -> Gpu:
    gpu = GPUS.get(name) or gpu_of_device(name)
    if gpu is None:
        sys.exit(f"plan does not know the GPU {name}. Give --gpu.")
    return gpu


@cache
def serving_cost(
    gpu: str, shape: str, overrides: tuple[str, ...], temperature: float, context: int
) -> ServingCost:
    """For a target of that ``shape``, and the drafter that the config's ``overrides`` give it."""
    with TemporaryDirectory() as folder:
        model = write_target(Path(folder, "target"), shape)
        tree = {"target": {"model": model}, "output_dir": Path(folder, "out")}
        config = validate_config(tree, overrides)
        target = Target(config.target)
        drafter = Resolver(config, target).resolve(_ROWS, drafters=1).shape
        return ServingCost(config, target, drafter, Sampling(temperature), known_gpu(gpu), context)


def serve_words(target: Path, requests: int, max_model_len: int, cache_bytes: int) -> list[str]:
    """The arguments of ``vllm`` for a server without a drafter."""
    words = ["serve", str(target), "--load-format=dummy", "--dtype=bfloat16"]
    words += ["--skip-tokenizer-init", "--no-enable-prefix-caching", "--disable-uvicorn-access-log"]
    words += [f"--max-num-seqs={requests}", f"--max-model-len={max_model_len}"]
    # With a cache of a given size, the share only has to be free when the server starts.
    return [*words, "--gpu-memory-utilization=0.02", f"--kv-cache-memory-bytes={cache_bytes}"]


def write_drafter(folder: Path, shape: DrafterShape) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(to_config(shape, "bfloat16")))


def synthetic_config(
    folder: Path, shape: DrafterShape, rates: Sequence[float], is_sampled: bool
) -> dict[str, Any]:
    """The ``--speculative-config`` of a drafter that proposes a token for each of the ``rates``."""
    return {
        "method": variant_class(shape.variant).method,
        "model": str(folder),
        "num_speculative_tokens": len(rates),
        "draft_sample_method": "probabilistic" if is_sampled else "greedy",
        "rejection_sample_method": "synthetic",
        "synthetic_acceptance_rates": rates,
    }
