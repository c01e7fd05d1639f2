"""Turn a checkpoint into a drafter that engines can serve."""

import argparse
from pathlib import Path

from ds_dflash import api


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checkpoint", type=Path, metavar="CHECKPOINT", help="a folder OUTPUT_DIR/checkpoints/step-N"
    )
    parser.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="where the drafter goes"
    )


def run(args: argparse.Namespace) -> None:
    api.export(args.checkpoint, args.out)
