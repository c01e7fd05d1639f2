"""Have the target write the responses to a file of prompts or chats."""

import argparse

from ds_dflash import api
from ds_dflash.config.arguments import add_config_arguments
from ds_dflash.config.load import load_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        "--prompts",
        metavar="FILE",
        help="anything that data.train can name (default: data.prompts)",
    )
    parser.add_argument(
        "--out", metavar="FILE", help="the JSONL file to write; it goes with --prompts"
    )


def run(args: argparse.Namespace) -> None:
    api.generate(load_config(args.config, args.overrides), args.prompts, args.out)
