"""Validate a config and its data; print the split, the memory and the warm-up order."""

import argparse

from ds_dflash.config.arguments import add_config_arguments, add_machine_arguments, planned_ranks
from ds_dflash.config.load import load_config
from ds_dflash.errors import UserError
from ds_dflash.reporting.text import plural


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    add_machine_arguments(parser)


def run(args: argparse.Namespace) -> None:
    config = load_config(args.config, args.overrides)
    from ds_dflash.commands.quiet import quiet_libraries
    from ds_dflash.pipeline.device import local_device
    from ds_dflash.pipeline.rank import check_precision
    from ds_dflash.planning.memory import GIB, check_target_fits, gpu_capacity
    from ds_dflash.planning.summary import summarise
    from ds_dflash.training.setup import resolve

    ranks = planned_ranks(args, config)
    with quiet_libraries():
        from ds_dflash.training.zero_engine import checked_settings

    setup = resolve(config, [0] * ranks)
    checked_settings(setup.config, len(setup.topology.drafters))
    lines = summarise(setup, ["this host"] * ranks)
    try:
        check_precision(setup.config, local_device())
    except UserError as refusal:
        # The config may be meant for another machine.
        lines.append(("note", f"This machine cannot run it: {refusal}"))
    for label, text in lines:
        print(f"{label:<9} {text}")
    fit = "Give --gpu-gib to check that the target fits."
    if capacity := gpu_capacity(args.gpu_gib):
        check_target_fits(setup, capacity)
        fit = f"The target fits GPUs of {capacity / GIB:.3g} GiB in {plural(config.topology.target_stages, 'stage')}."
    print(f"The config and the data are valid. {fit}")
