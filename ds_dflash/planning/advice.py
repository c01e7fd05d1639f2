"""What ``plan`` has found, in words."""

import math
from typing import Any

from rich.console import Console
from rich.table import Table

from ds_dflash.config.schema import RunConfig
from ds_dflash.reporting.text import plural

_SHOWN = 5
_COLUMNS = {
    "targets": ("targets", "d"),
    "drafters": ("drafters", "d"),
    "tokens_per_s": ("tokens/s", ",.0f"),
    "hours": ("hours", ".3g"),
    "target_gib": ("target GiB", ".1f"),
    "drafter_gib": ("drafter GiB", ".1f"),
}


def show_plan(result: dict[str, Any], config: RunConfig) -> None:
    console, best, stages = Console(markup=False, highlight=False), result["splits"][0], result["target_stages"]
    times = ", ".join(f"{name.replace('_', ' ')} {value * 1000:,.1f} ms" for name, value in result["seconds"].items())
    print(f"Measured on {result['device']}: {times}.")
    if stages > config.topology.target_stages:
        print(f"The target does not fit in {plural(config.topology.target_stages, 'stage')}; it needs {stages}.")
    table = Table(*(title for title, _ in _COLUMNS.values()), box=None)
    for split in result["splits"][:_SHOWN]:
        table.add_row(*(format(split[key], form) for key, (_, form) in _COLUMNS.items()))
    console.print(table)
    if both := result["colocated"]:
        room = {True: "", False: ", which does not fit", None: "; --gpu-gib tells whether that fits"}[both["fits"]]
        print(
            f"Both roles on each of the {both['drafters']} ranks: {both['tokens_per_s']:,.0f} tokens/s, "
            f"{both['hours']:.3g} hours, {both['both_gib']:.1f} GiB{room}."
        )
    print(f"The hours are for the run's {plural(result['rows'], 'row')}. Memory is an estimate.")
    print(
        f"The rates assume a device like this for every rank, and links of {result['link_gb_per_s']:g} GB/s "
        "(--link-gb-per-s)."
    )
    faster = both is not None and both["rows_per_s"] > best["rows_per_s"]
    if faster and both["fits"] is None:
        _advise("Faster, if it fits", both, result, config)
    if faster and both["fits"]:
        _advise("Best", both, result, config)
    elif best["targets"]:
        _advise("Best", best, result, config)


def _advise(label: str, split: dict[str, Any], result: dict[str, Any], config: RunConfig) -> None:
    settings = ["topology.colocate=true", "topology.target_ranks=null", "topology.drafter_ranks=null"]
    if split["targets"]:
        settings = ["topology.colocate=false"] if config.topology.colocate else []
        settings += [f"topology.target_ranks={split['targets']}", f"topology.drafter_ranks={split['drafters']}"]
    rows = split["rows_per_step"]
    settings += [f"topology.target_stages={result['target_stages']}", f"train.rows_per_step={rows}"]
    # More rows a step would otherwise make a run of so many steps longer.
    if config.train.max_steps not in (None, steps := math.ceil(result["rows"] / rows)):
        settings.append(f"train.max_steps={steps}")
    if config.train.rows_per_step not in (None, rows):
        print(f"With {split['drafters']} drafters a step must have {rows} rows, so the next line is for a new run.")
    print(f"{label}: {' '.join(settings)}")
