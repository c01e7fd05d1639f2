"""Showing an evaluation in the terminal."""

import json
from dataclasses import asdict
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ds_dflash.evaluation.measure import Report

_BAR_WIDTH = 30


def show_json(report: Report, settings: dict[str, Any]) -> None:
    print(json.dumps({**asdict(report), "settings": settings}))


def show_table(report: Report, settings: dict[str, Any]) -> None:
    choice = f"temperature {settings['temperature']:g}" if settings["temperature"] else "greedy"
    show(report, "{}, up to {max_new_tokens} tokens, {precision} on {device}".format(choice, **settings))


def show(report: Report, setting: str) -> None:
    console = Console(highlight=False)
    figures = Table(show_header=False)
    figures.add_row("Accepted length", f"{report.accepted_length:.3f} tokens per round")
    figures.add_row(
        "Speed-up",
        f"{report.speedup:.2f}x ({report.tokens_per_s:.1f} against {report.plain_tokens_per_s:.1f} tokens/s)",
    )
    figures.add_row("Output unchanged", {True: "yes", False: "no", None: "not compared"}[report.lossless])
    figures.add_row("Decoded", f"{report.prompts:,} prompts, {report.tokens:,} tokens, {report.rounds:,} rounds")
    figures.add_row("Setting", Text(setting))
    slots = Table("Slot", "Accepted", "")
    mark = "#" if console.options.ascii_only else "█"
    for slot, share in enumerate(report.acceptance_by_slot, 1):
        slots.add_row(f"{slot:4}", f"{share:8.1%}", (mark * round(share * _BAR_WIDTH)).ljust(_BAR_WIDTH))
    console.print(figures, slots)
    for note in report.notes:
        console.print(Text(note), soft_wrap=True)
