"""Tokenise and pack the data, and show which tokens are supervised."""

import argparse

from ds_dflash import api
from ds_dflash.config.arguments import add_config_arguments
from ds_dflash.config.load import load_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        "--show",
        type=_count,
        default=0,
        metavar="N",
        help="print N conversations as they are trained",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    config = load_config(args.config, args.overrides)
    from ds_dflash.data.preview import show_prepared
    from ds_dflash.target.tokenizer import load_tokenizer

    prepared, tokenizer = api.prepare(config), load_tokenizer(config.target) if args.show else None
    show_prepared(prepared, tokenizer, config.data.row_tokens, args.show, args.json)


def _count(text: str) -> int:
    if not text.isdecimal() or len(text) > 9:
        raise argparse.ArgumentTypeError(f"'{text}' is not a count")
    return int(text)
