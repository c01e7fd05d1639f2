"""Time both roles on this device, and recommend how to split the ranks."""

import argparse
import json
import math
from typing import Any

from rich.console import Console
from rich.table import Table

from ds_dflash.commands.quiet import quiet_libraries
from ds_dflash.config.arguments import add_config_arguments, add_machine_arguments, planned_ranks
from ds_dflash.config.load import load_config
from ds_dflash.config.schema import RunConfig
from ds_dflash.text import plural

_SHOWN = 5
_COLUMNS = {
    "targets": ("targets", "d"),
    "drafters": ("drafters", "d"),
    "tokens_per_s": ("tokens/s", ",.0f"),
    "hours": ("hours", ".3g"),
    "target_gib": ("target GiB", ".1f"),
    "drafter_gib": ("drafter GiB", ".1f"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    add_machine_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    config = load_config(args.config, args.overrides)
    ranks = planned_ranks(args, config)
    Console(stderr=True).print("Compiling and timing both roles...")
    with quiet_libraries():
        from transformers.utils import logging

        from ds_dflash.pipeline.device import local_device
        from ds_dflash.training.memory import gpu_capacity
        from ds_dflash.training.plan import plan

        logging.disable_progress_bar()
        result = plan(config, ranks, local_device(), gpu_capacity(args.gpu_gib))
    if args.json:
        print(json.dumps(result))
    else:
        _show(result, config)


def _show(result: dict[str, Any], config: RunConfig) -> None:
    console, best, stages = Console(markup=False, highlight=False), result["splits"][0], result["target_stages"]
    times = ", ".join(f"{name.replace('_', ' ')} {value * 1000:,.1f} ms" for name, value in result["seconds"].items())
    print(f"Measured on {result['device']}: {times}.")
    if stages > config.topology.target_stages:
        print(f"The target does not fit in {plural(config.topology.target_stages, 'stage')}; it needs {stages}.")
    table = Table(*(title for title, _ in _COLUMNS.values()), box=None)
    for split in result["splits"][:_SHOWN]:
        table.add_row(*(format(split[key], form) for key, (_, form) in _COLUMNS.items()))
    console.print(table)
    print(f"The hours are for the run's {plural(result['rows'], 'row')}.")
    print("The rates assume a device like this for every rank, and links that keep up. Memory is an estimate.")
    if best["targets"]:
        # More rows a step would otherwise make a run of so many steps longer.
        steps = math.ceil(result["rows"] / best["rows_per_step"])
        length = "" if config.train.max_steps in (None, steps) else f" train.max_steps={steps}"
        print(
            f"Best: topology.target_ranks={best['targets']} topology.drafter_ranks={best['drafters']} "
            f"topology.target_stages={stages} train.rows_per_step={best['rows_per_step']}{length}"
        )
