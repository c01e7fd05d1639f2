"""Validate a config and its data; print the split, the memory and the warm-up order."""

import argparse

from ds_dflash import api
from ds_dflash.config.arguments import add_config_arguments, add_machine_arguments, refuse_secrets
from ds_dflash.config.load import load_config
from ds_dflash.terminal import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    add_machine_arguments(parser)


def run(args: argparse.Namespace) -> None:
    config = load_config(args.config, args.overrides)
    refuse_secrets(args.overrides)
    show(api.check(config, args.ranks, args.gpu_gib))
