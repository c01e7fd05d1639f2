"""Showing an evaluation in the terminal."""

import json
from collections.abc import Sequence
from dataclasses import asdict

from rich.console import Console
from rich.table import Column, Table

from ds_dflash.evaluation.measure import Report
from ds_dflash.terminal import plural, printable, printable_lines

_BAR_WIDTH = 30
_UNCHANGED = {True: "yes", False: "no", None: "not compared"}


def show_json(reports: Sequence[Report]) -> None:
    results = list(map(asdict, reports))
    print(json.dumps(results[0] if len(results) == 1 else {"results": results}))


def show_tables(reports: Sequence[Report]) -> None:
    settings = reports[0].settings
    choice = f"temperature {settings['temperature']:g}" if settings["temperature"] else "greedy"
    setting = "{}, up to {max_new_tokens} tokens, {precision} on {device}".format(
        choice, **settings
    )
    if len(reports) == 1:
        show(reports[0], setting)
    else:
        _compare(reports, setting)


def show(report: Report, setting: str) -> None:
    console, figures = _console(), Table(show_header=False)
    rates = f"{report.tokens_per_s:.1f} against {report.plain_tokens_per_s:.1f} tokens/s"
    figures.add_row("Accepted length", f"{report.accepted_length:.3f} tokens per round")
    figures.add_row("Speed-up", f"{report.speedup:.2f}x ({rates}), {report.batch_size} at a time")
    figures.add_row("Output unchanged", _UNCHANGED[report.lossless])
    counts = (
        plural(report.prompts, "prompt"),
        plural(report.tokens, "token"),
        plural(report.rounds, "round"),
    )
    figures.add_row("Decoded", ", ".join(counts))
    figures.add_row("Setting", setting)
    slots = Table("Slot", "Accepted", "")
    mark = "#" if console.options.ascii_only else "█"
    for slot, share in enumerate(report.acceptance_by_slot, 1):
        slots.add_row(
            f"{slot:4}", f"{share:8.1%}", (mark * round(share * _BAR_WIDTH)).ljust(_BAR_WIDTH)
        )
    console.print(figures, slots, *_categories([report]))
    for note in [
        *report.notes,
        f"{_advice(report)} Give several --draft-tokens to compare draft lengths.",
    ]:
        console.print(printable_lines(note), soft_wrap=True)


def _compare(reports: Sequence[Report], setting: str) -> None:
    console = _console()
    for case in dict.fromkeys(map(_case, reports)):
        table = Table(
            "Draft tokens", "Batch", "Accepted length", "Tokens/s", "Plain", "Speed-up", "Unchanged"
        )
        own = [report for report in reports if _case(report) == case]
        for each in own:
            rates = (
                f"{each.tokens_per_s:,.1f}",
                f"{each.plain_tokens_per_s:,.1f}",
                f"{each.speedup:.2f}x",
            )
            sizes = f"{each.draft_tokens}", f"{each.batch_size}"
            table.add_row(*sizes, f"{each.accepted_length:.3f}", *rates, _UNCHANGED[each.lossless])
        advice = dict.fromkeys(map(_advice, own))
        console.print(f"{case}: {plural(own[0].prompts, 'prompt')}, {setting}", soft_wrap=True)
        console.print(table, *_categories(own))
        for note in [*advice, *dict.fromkeys(note for each in own for note in each.notes), ""]:
            console.print(printable_lines(note), soft_wrap=True)


def _categories(reports: Sequence[Report]) -> list[Table]:
    """With a column of accepted lengths for each draft length."""
    columns = {report.draft_tokens: report.by_category for report in reports}
    table = Table(
        Column("Category", overflow="fold"),
        "Prompts",
        *(f"Accepted length, {k} drafted" for k in columns),
    )
    for name, figures in reports[0].by_category.items():
        lengths = (
            f"{each[name]['accepted_length']:.3f}" if name in each else ""
            for each in columns.values()
        )
        table.add_row(printable(name), f"{figures['prompts']:,}", *lengths)
    return [table] if table.rows else []


def _case(report: Report) -> str:
    return printable("{drafter} on {source}".format(**report.settings), 4096)


def _advice(report: Report) -> str:
    best = report.recommended_draft_tokens
    return f"Recommended for {report.batch_size} at a time: {f'{best} draft tokens' if best else 'no drafter'}."


def _console() -> Console:
    return Console(highlight=False, markup=False, emoji=False)
