"""Give the hours and memory of the whole job, timed here or estimated for a GPU, and the best split of the ranks."""

import argparse
import json
import sys

from ds_dflash import api
from ds_dflash.config.arguments import LINK_GB_PER_S, add_config_arguments, add_machine_arguments
from ds_dflash.config.load import load_config
from ds_dflash.planning.gpus import GPUS
from ds_dflash.terminal import quiet_libraries

_SIZES = {
    "--conversations": "conversations that are yet to be answered",
    "--prompt-tokens": "mean tokens of a conversation's prompts",
    "--response-tokens": "mean tokens of a conversation's responses",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    add_machine_arguments(parser)
    link = (
        "gigabytes a second from one GPU to another, over the slowest link (default: %(default)g)"
    )
    parser.add_argument(
        "--link-gb-per-s", type=float, default=LINK_GB_PER_S, metavar="GB", help=link
    )
    parser.add_argument(
        "--gpu",
        metavar="NAME",
        help=f"time nothing, and estimate for one of {', '.join(sorted(GPUS))}",
    )
    for flag, meaning in _SIZES.items():
        parser.add_argument(
            flag, type=int, metavar="N", help=f"{meaning} (default: from the data, else assumed)"
        )
    parser.add_argument(
        "--on-cpu", action="store_true", help="time even a target of over 1B parameters on a CPU"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    config = load_config(args.config, args.overrides)
    if args.gpu is None:
        print("Compiling and timing the work here...", file=sys.stderr)
    options = {
        name: getattr(args, name)
        for name in ("gpu", "conversations", "prompt_tokens", "response_tokens", "on_cpu")
    }
    with quiet_libraries():
        result = api.plan(config, args.ranks, args.gpu_gib, args.link_gb_per_s, **options)
    if args.json:
        print(json.dumps(result))
    else:
        from ds_dflash.planning.advice import (
            show_plan,  # it imports torch, which --help does without
        )

        show_plan(result, config)
