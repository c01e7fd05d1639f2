"""Have the target write the responses to a file of prompts or chats."""

import argparse
import json
from pathlib import Path

from pydantic import TypeAdapter

from ds_dflash.config.arguments import add_config_arguments
from ds_dflash.config.load import load_config
from ds_dflash.config.section import Folder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this command's arguments."""
    add_config_arguments(parser)
    parser.add_argument("--prompts", required=True, metavar="FILE", help="anything that data.train can name")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="the JSONL file to write")


def run(args: argparse.Namespace) -> None:
    """Write `--out`, or this rank's share of it."""
    # A run config needs data.train, but this command comes before there is any.
    config = load_config(args.config, [f"data.train={json.dumps(args.prompts, ensure_ascii=False)}", *args.overrides])

    from transformers.utils import logging

    from ds_dflash.generation.responses import generate

    logging.disable_progress_bar()
    generate(config, args.prompts, TypeAdapter(Folder).validate_python(args.out))
