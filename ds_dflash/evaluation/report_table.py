"""Showing an evaluation in the terminal."""

import json
from collections.abc import Sequence
from dataclasses import asdict

from rich.console import Console
from rich.table import Column, Table

from ds_dflash.evaluation.measure import Report
from ds_dflash.terminal import plural, printable, printable_lines

_BAR_WIDTH = 30
# How ``Report.lossless`` is shown: whether the drafter left the target's output unchanged.
_UNCHANGED = {True: "yes", False: "no", None: "not compared"}


def show_json(reports: Sequence[Report]) -> None:
    """Print one JSON object: a single report, or several under ``results``."""
    results = list(map(asdict, reports))
    print(json.dumps(results[0] if len(results) == 1 else {"results": results}))


def show_tables(reports: Sequence[Report]) -> None:
    """Print a single report in detail, or several side by side."""
    settings = reports[0].settings
    sampling = f"temperature {settings['temperature']:g}" if settings["temperature"] else "greedy"
    setting = (
        f"{sampling}, up to {settings['max_new_tokens']} tokens, "
        f"{settings['precision']} on {settings['device']}"
    )
    if len(reports) == 1:
        _show_one(reports[0], setting)
        return
    for title in dict.fromkeys(map(_title, reports)):
        _show_comparison([report for report in reports if _title(report) == title], setting)


def _show_one(report: Report, setting: str) -> None:
    console = _console()
    rates = f"{report.tokens_per_s:.1f} against {report.plain_tokens_per_s:.1f} tokens/s"
    counts = [
        plural(report.prompts, "prompt"),
        plural(report.tokens, "token"),
        plural(report.rounds, "round"),
    ]
    figures = Table(show_header=False)
    figures.add_row("Accepted length", f"{report.accepted_length:.3f} tokens per round")
    figures.add_row("Speed-up", f"{report.speedup:.2f}x ({rates}), {report.batch_size} at a time")
    figures.add_row("Output unchanged", _UNCHANGED[report.lossless])
    figures.add_row("Decoded", ", ".join(counts))
    figures.add_row("Setting", setting)

    slots = Table("Slot", "Accepted", "")
    mark = "#" if console.options.ascii_only else "█"
    for slot, share in enumerate(report.acceptance_by_slot, 1):
        bar = mark * round(share * _BAR_WIDTH)
        slots.add_row(f"{slot:4}", f"{share:8.1%}", bar.ljust(_BAR_WIDTH))

    console.print(figures, slots, *_category_tables([report]))
    advice = f"{_advice(report)} Give several --draft-tokens to compare draft lengths."
    for note in [*report.notes, advice]:
        console.print(printable_lines(note), soft_wrap=True)


def _show_comparison(reports: Sequence[Report], setting: str) -> None:
    """Print the reports of one drafter on one prompt set, with a line for each."""
    table = Table(
        "Draft tokens", "Batch", "Accepted length", "Tokens/s", "Plain", "Speed-up", "Unchanged"
    )
    for report in reports:
        table.add_row(
            f"{report.draft_tokens}",
            f"{report.batch_size}",
            f"{report.accepted_length:.3f}",
            f"{report.tokens_per_s:,.1f}",
            f"{report.plain_tokens_per_s:,.1f}",
            f"{report.speedup:.2f}x",
            _UNCHANGED[report.lossless],
        )
    console = _console()
    first = reports[0]
    console.print(f"{_title(first)}: {plural(first.prompts, 'prompt')}, {setting}", soft_wrap=True)
    console.print(table, *_category_tables(reports))
    notes = [_advice(report) for report in reports]
    notes += [note for report in reports for note in report.notes]
    for note in dict.fromkeys(notes):
        console.print(printable_lines(note), soft_wrap=True)
    console.print()


def _category_tables(reports: Sequence[Report]) -> list[Table]:
    """A table of accepted lengths by category and draft length, or none without categories."""
    columns = {report.draft_tokens: report.by_category for report in reports}
    headers = [f"Accepted length, {draft_tokens} drafted" for draft_tokens in columns]
    table = Table(Column("Category", overflow="fold"), "Prompts", *headers)
    for name, figures in reports[0].by_category.items():
        lengths = [
            f"{column[name]['accepted_length']:.3f}" if name in column else ""
            for column in columns.values()
        ]
        table.add_row(printable(name), f"{figures['prompts']:,}", *lengths)
    return [table] if table.rows else []


def _title(report: Report) -> str:
    return printable(f"{report.settings['drafter']} on {report.settings['source']}", 4096)


def _advice(report: Report) -> str:
    best = report.recommended_draft_tokens
    choice = f"{best} draft tokens" if best else "no drafter"
    return f"Recommended for {report.batch_size} at a time: {choice}."


def _console() -> Console:
    return Console(highlight=False, markup=False, emoji=False)
