"""Time both roles on this device, and recommend how to split the ranks."""

import argparse
import json
import sys

from ds_dflash import api
from ds_dflash.config.arguments import LINK_GB_PER_S, add_config_arguments, add_machine_arguments
from ds_dflash.config.load import load_config
from ds_dflash.planning.advice import show_plan
from ds_dflash.reporting.terminal import quiet_libraries


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    add_machine_arguments(parser)
    link = "gigabytes a second from one GPU to another, over the slowest link (default: %(default)g)"
    parser.add_argument("--link-gb-per-s", type=float, default=LINK_GB_PER_S, metavar="GB", help=link)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    config = load_config(args.config, args.overrides)
    print("Compiling and timing both roles...", file=sys.stderr)
    with quiet_libraries():
        result = api.plan(config, args.ranks, args.gpu_gib, args.link_gb_per_s)
    if args.json:
        print(json.dumps(result))
    else:
        show_plan(result, config)
