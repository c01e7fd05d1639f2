"""Send MLflow the metrics of a run that ended while MLflow was out of reach."""

import argparse
from pathlib import Path

from ds_dflash.config.load import load_config
from ds_dflash.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("output_dir", type=Path, metavar="OUTPUT_DIR", help="the run's folder")
    parser.add_argument("overrides", nargs="*", metavar="mlflow.key=value", help="another store or experiment")


def run(args: argparse.Namespace) -> None:
    from ds_dflash.job.output_folder import CONFIG, lock
    from ds_dflash.reporting.mlflow_client import redact
    from ds_dflash.reporting.tracker import Uploader, end_launch

    if not (args.output_dir / CONFIG).is_file():
        raise UserError(f"{args.output_dir} has no {CONFIG}. Name the output_dir of a run.")
    config = load_config(args.output_dir / CONFIG, args.overrides)
    with lock(args.output_dir, "sync"):
        # No job holds the lock, so a launch that has not said how it ended was killed outright.
        end_launch(args.output_dir, "KILLED")
        uploader = Uploader(args.output_dir, config.mlflow)
        try:
            uploader.upload()
        except Exception as error:
            raise UserError(redact(f"MLflow at {uploader.uri} did not take the metrics: {error}")) from None
    print(f"MLflow at {redact(uploader.uri)} has all of the run's metrics.")
