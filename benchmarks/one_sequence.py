"""One sequence: a plain step against the memory's limit, and each variant's round against a plain step."""

import argparse
import random
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.decoding_models import print_profile, random_target
from benchmarks.shapes import TARGETS, write_target
from benchmarks.side_by_side import device_name
from ds_dflash.config.load import validate_config
from ds_dflash.config.models import VARIANTS
from ds_dflash.decoding.engine import Engine
from ds_dflash.drafter.model import Drafter
from ds_dflash.evaluation.speed import bytes_per_s, bytes_per_token, limit_tokens_per_s
from ds_dflash.target.model import Target
from ds_dflash.training.resolved import checked_shape

_PROMPT_TOKENS, _ROUNDS = 512, 256


def default_drafter(shape: str, variant: str, target: Any) -> Drafter:
    """Five layers and a block of 16. A round costs the same whether or not its draft is right."""
    with TemporaryDirectory() as folder:
        sections = {
            "target": {"model": write_target(Path(folder), shape)},
            "data": {"train": "unused"},
        }
        config = validate_config(sections | {"drafter": {"variant": variant, "mask_token_id": 0}})
        sizes = checked_shape(config, Target(config.target).facts)
    with target.device:
        return Drafter(sizes).to(target.dtype).requires_grad_(False)


def round_seconds(target: Any, drafter: Drafter | None, profile: bool) -> float:
    engine = Engine(target, batch_size=1, context_tokens=4096, drafter=drafter)
    prompt = random.Random(0).choices(range(256), k=_PROMPT_TOKENS)
    engine.generate([prompt], 1 + _ROUNDS)
    seconds = engine.counts.seconds / engine.counts.rounds
    if profile:
        engine.submit(0, prompt, 33)
        engine.advance()
        print_profile(lambda: list(engine.drain()), rows=24)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=TARGETS, default="qwen3-8b")
    parser.add_argument("--variants", nargs="*", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--profile", action="store_true", help="list the kernels")
    args = parser.parse_args()
    target = random_target(args.shape)
    limit, step = limit_tokens_per_s(target), round_seconds(target, None, args.profile)
    memory = (
        f"{bytes_per_token(target) / 1e9:.1f} GB at {bytes_per_s(target.device) / 1e12:.2f} TB/s"
    )
    print(f"{args.shape} on {device_name()}: {memory} allow {limit:.0f} tokens/s")
    print(
        f"| plain step | {1000 * step:.2f} ms | {1 / step:.0f} tokens/s, {1 / step / limit:.1%} of that |",
        flush=True,
    )
    for variant in args.variants:
        seconds = round_seconds(target, default_drafter(args.shape, variant, target), args.profile)
        print(
            f"| {variant} round | {1000 * seconds:.2f} ms | {seconds / step:.2f} plain steps |",
            flush=True,
        )


if __name__ == "__main__":
    main()
