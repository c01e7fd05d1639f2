"""Validate a config and its data; print the split, the memory and the warm-up order."""

import argparse

from ds_dflash import api
from ds_dflash.config.arguments import add_config_arguments, add_machine_arguments
from ds_dflash.config.load import load_config
from ds_dflash.reporting.text import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    add_machine_arguments(parser)


def run(args: argparse.Namespace) -> None:
    show(api.check(load_config(args.config, args.overrides), args.ranks, args.gpu_gib))
