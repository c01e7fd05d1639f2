"""Write a commented starter config for a model and its prompts, answered chats or logs."""

import argparse
from pathlib import Path

from ds_dflash import api


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model", required=True, metavar="NAME", help="the target's Hub name or folder"
    )
    prompts = "prompts for the target to answer: a file, folder, glob or Hub data set"
    parser.add_argument("--prompts", metavar="FILE", help=prompts)
    train = (
        "chats or a server's log that the target has answered; in place of --prompts, or beside it"
    )
    parser.add_argument("--train", metavar="FILE", help=train)
    out = "the file to write, which must be new (default: %(default)s)"
    parser.add_argument("--out", type=Path, default="run.yaml", metavar="RUN.yaml", help=out)
    hardware = "what the run will train on (default: gpu if this machine has one)"
    parser.add_argument("--for", dest="hardware", choices=("cpu", "gpu"), help=hardware)
    parser.add_argument(
        "overrides", nargs="*", metavar="section.key=value", help="settings to put in the file"
    )


def run(args: argparse.Namespace) -> None:
    api.init(args.model, args.prompts, args.out, args.overrides, args.hardware, args.train)
