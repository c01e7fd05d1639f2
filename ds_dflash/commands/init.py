"""Write a commented starter config for a model and a file of prompts."""

import argparse
from pathlib import Path

from ds_dflash import api


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, metavar="NAME", help="the target's Hub name or folder")
    parser.add_argument("--prompts", required=True, metavar="FILE", help="a file, folder, glob or Hub data set")
    out = "the file to write, which must be new (default: %(default)s)"
    parser.add_argument("--out", type=Path, default="run.yaml", metavar="RUN.yaml", help=out)
    hardware = "what the run will train on (default: gpu if this machine has one)"
    parser.add_argument("--for", dest="hardware", choices=("cpu", "gpu"), help=hardware)
    parser.add_argument("overrides", nargs="*", metavar="section.key=value", help="settings to put in the file")


def run(args: argparse.Namespace) -> None:
    api.init(args.model, args.prompts, args.out, args.overrides, args.hardware)
