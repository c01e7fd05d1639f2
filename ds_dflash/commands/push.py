"""Upload a drafter to the Hugging Face Hub, privately unless asked."""

import argparse
from pathlib import Path

from ds_dflash import api
from ds_dflash.terminal import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", type=Path, metavar="FOLDER", help="an export, such as OUTPUT_DIR/drafter"
    )
    parser.add_argument("repo", metavar="REPO", help="OWNER/NAME, or a NAME under your own account")
    parser.add_argument("--public", action="store_true", help="let anyone download it")


def run(args: argparse.Namespace) -> None:
    address = api.push(args.folder, args.repo, args.public)
    show(f"The drafter is at {address}, which is {'public' if args.public else 'private'}.")
