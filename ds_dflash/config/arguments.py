"""The command-line arguments that name a run config."""

import argparse
from pathlib import Path


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    """Add ``--config`` and the overrides, to be given to ``load_config``."""
    parser.add_argument("--config", type=Path, required=True, metavar="RUN.yaml", help="the run config")
    parser.add_argument("overrides", nargs="*", metavar="section.key=value", help="settings that replace the file's")
