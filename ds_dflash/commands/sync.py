"""Send MLflow the metrics of a run that ended while MLflow was out of reach."""

import argparse
from pathlib import Path

from ds_dflash import api
from ds_dflash.terminal import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("output_dir", type=Path, metavar="OUTPUT_DIR", help="the run's folder")
    parser.add_argument(
        "overrides", nargs="*", metavar="mlflow.key=value", help="another store or experiment"
    )


def run(args: argparse.Namespace) -> None:
    show(f"MLflow at {api.sync(args.output_dir, *args.overrides)} has all of the run's metrics.")
