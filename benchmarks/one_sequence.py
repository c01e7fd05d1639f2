"""Decoding one sequence: a plain step against the bandwidth limit, and each variant's round."""

import argparse
import random
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.shapes import TARGETS, random_target, write_target
from benchmarks.side_by_side import device_name, print_cells, print_kernel_shares
from ds_dflash.config.load import validate_config
from ds_dflash.config.models import VARIANTS
from ds_dflash.decoding.engine import Engine
from ds_dflash.drafter.model import Drafter
from ds_dflash.evaluation.speed import bytes_per_s, bytes_per_token, limit_tokens_per_s
from ds_dflash.target.model import Target
from ds_dflash.training.resolved import checked_shape

_PROMPT_TOKENS = 512
_ROUNDS = 256


def default_drafter(shape: str, variant: str, target: Any) -> Drafter:
    """An untrained drafter of the default sizes. A round costs the same whatever it accepts."""
    with TemporaryDirectory() as folder:
        sections = {
            "target": {"model": write_target(Path(folder), shape)},
            "data": {"train": "unused"},
            "drafter": {"variant": variant, "mask_token_id": 0},
        }
        config = validate_config(sections)
        sizes = checked_shape(config, Target(config.target).facts)
    with target.device:
        return Drafter(sizes).to(target.dtype).requires_grad_(False)


def round_seconds(target: Any, drafter: Drafter | None, profile: bool) -> float:
    """The mean time of a round, or without a drafter of a plain step."""
    engine = Engine(target, batch_size=1, context_tokens=4096, drafter=drafter)
    prompt = random.Random(0).choices(range(256), k=_PROMPT_TOKENS)
    engine.generate([prompt], 1 + _ROUNDS)
    seconds = engine.counts.seconds / engine.counts.rounds
    if profile:
        engine.submit(0, prompt, 33)
        engine.advance()
        print_kernel_shares(lambda: list(engine.drain()), listed=24)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=TARGETS, default="qwen3-8b")
    parser.add_argument("--variants", nargs="*", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--profile", action="store_true", help="list the kernels")
    args = parser.parse_args()
    target = random_target(args.shape)
    limit = limit_tokens_per_s(target)
    step_s = round_seconds(target, None, args.profile)
    weights = f"{bytes_per_token(target) / 1e9:.1f} GB"
    bandwidth = f"{bytes_per_s(target.device) / 1e12:.2f} TB/s"
    print(f"{args.shape} on {device_name()}: {weights} at {bandwidth} allow {limit:.0f} tokens/s")
    speed = f"{1 / step_s:.0f} tokens/s, {1 / step_s / limit:.1%} of that"
    print_cells("plain step", f"{1000 * step_s:.2f} ms", speed)
    for variant in args.variants:
        drafter = default_drafter(args.shape, variant, target)
        round_s = round_seconds(target, drafter, args.profile)
        del drafter  # so that the next one finds its memory free
        cost = f"{round_s / step_s:.2f} plain steps"
        print_cells(f"{variant} round", f"{1000 * round_s:.2f} ms", cost)


if __name__ == "__main__":
    main()
