"""Showing an evaluation in the terminal."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from rich.console import Console
from rich.table import Column, Table

from ds_dflash.evaluation.server.report import ServerReport
from ds_dflash.evaluation.verdicts import EvalReport, fastest
from ds_dflash.exports.advice import WORTHWHILE_SPEEDUP, evidence_caveats, why_not_advised
from ds_dflash.exports.by_depth import describe_range
from ds_dflash.terminal import plural, printable, printable_lines

_BAR_WIDTH = 30
# How ``Report.lossless`` is shown: whether the drafter left the target's output unchanged.
_UNCHANGED = {True: "yes", False: "no", None: "not compared"}
_INTERVALS = "In brackets are 95% confidence intervals, for which a conversation is one sample."


def show_json(reports: Sequence[EvalReport | ServerReport]) -> None:
    """Print one JSON object: a single report, or several under ``results``."""
    results = list(map(asdict, reports))
    print(json.dumps(results[0] if len(results) == 1 else {"results": results}))


def show_tables(reports: Sequence[EvalReport]) -> None:
    """Print a single report in detail, or several side by side, and then what to serve."""
    if len(reports) == 1:
        _show_one(reports[0])
    else:
        for title in dict.fromkeys(map(_title, reports)):
            _show_comparison([report for report in reports if _title(report) == title])
    sources = dict.fromkeys(report.settings["source"] for report in reports)
    for source in sources:
        of_source = [report for report in reports if report.settings["source"] == source]
        _show_pairs(of_source)
        _show_command(of_source, f" on {printable(source, 4096)}" if len(sources) > 1 else "")


def _show_one(report: EvalReport) -> None:
    console = _console()
    rates = f"{report.tokens_per_s:.1f} against {report.plain_tokens_per_s:.1f} tokens/s"
    counts = [
        plural(report.prompts, "request"),
        plural(report.tokens, "token"),
        plural(report.rounds, "round"),
    ]
    figures = Table(show_header=False)
    figures.add_row("Accepted length", f"{_length(report)} tokens per round")
    figures.add_row("Speed-up", f"{_speedup(report)}, {report.batch_size} at a time")
    figures.add_row("Speed", rates)
    figures.add_row("Output unchanged", _UNCHANGED[report.lossless])
    figures.add_row("Decoded", ", ".join(counts))
    figures.add_row("Setting", _setting(report))

    slots = Table("Slot", "Accepted", "")
    mark = "#" if console.options.ascii_only else "█"
    for slot, share in enumerate(report.acceptance_by_slot, 1):
        bar = mark * round(share * _BAR_WIDTH)
        slots.add_row(f"{slot:4}", f"{share:8.1%}", bar.ljust(_BAR_WIDTH))

    console.print(figures, slots, *_group_tables([report]))
    advice = f"{_advice(report)} Give several --draft-tokens to compare draft lengths."
    for note in [_INTERVALS, *_notes(report), advice]:
        console.print(printable_lines(note), soft_wrap=True)


def _show_comparison(reports: Sequence[EvalReport]) -> None:
    """Print the reports of one drafter on one prompt set, with a line for each."""
    table = Table(
        "Draft\ntokens",
        "Batch",
        Column("Accepted\nlength", no_wrap=True),
        "Tokens/s",
        "Plain",
        Column("Speed-up", no_wrap=True),
        "Unchanged",
    )
    for report in reports:
        table.add_row(
            f"{report.draft_tokens}",
            f"{report.batch_size}",
            _length(report, "\n"),
            f"{report.tokens_per_s:,.1f}",
            f"{report.plain_tokens_per_s:,.1f}",
            _speedup(report, "\n"),
            _UNCHANGED[report.lossless],
        )
    console = _console()
    first = reports[0]
    heading = f"{_title(first)}: {plural(first.prompts, 'request')}, {_setting(first)}"
    console.print(heading, soft_wrap=True)
    console.print(table, *_group_tables(reports))
    notes = [_INTERVALS, *map(_advice, reports)]
    notes += [note for report in reports for note in _notes(report)]
    for note in dict.fromkeys(notes):
        console.print(printable_lines(note), soft_wrap=True)
    console.print()


def _show_pairs(reports: Sequence[EvalReport]) -> None:
    """Print each drafter against the first on one prompt set, if there are several."""
    table = Table(
        Column("Drafter", overflow="fold"),
        "Draft tokens",
        Column("Ratio", no_wrap=True),
        Column("Verdict", no_wrap=True),
    )
    for report in reports:
        pairing = report.versus_first
        # The accepted length is the same at every batch size.
        if pairing and report.batch_size == reports[0].batch_size:
            ratio = f"{pairing['accepted_length_ratio']:.3f}"
            table.add_row(
                printable(report.settings["drafter"], 4096),
                f"{report.draft_tokens}",
                f"{ratio} {_range(pairing['accepted_length_ratio_interval'], 3)}",
                pairing["verdict"],
            )
    if table.rows:
        console = _console()
        heading = f"Accepted length against {_title(reports[0])}, with the same requests and seeds:"
        console.print(heading, soft_wrap=True)
        console.print(table)


def _show_command(reports: Sequence[EvalReport], on_source: str) -> None:
    """Print the command that serves the fastest drafter on one prompt set, with its figures."""
    console = _console()
    best = fastest(reports)
    for caveat in evidence_caveats((best or reports[0]).serving):
        console.print(f"warning: {caveat}", soft_wrap=True)
    if best is None:
        console.print(
            f"No drafter is clearly faster than plain decoding{on_source} by "
            f"{WORTHWHILE_SPEEDUP - 1:.0%} or more, so serve the target without one.",
            soft_wrap=True,
        )
        return
    if best.serve_command is None:
        return  # A note has said why.
    console.print(f"The fastest way to serve that was measured{on_source}:", soft_wrap=True)
    for figures in best.serving:
        speedup = f"{figures['speedup']:.2f}x {_range(figures['speedup_interval'], 2)}"
        tokens = figures["recommended_draft_tokens"]
        outcome = f"drafts of {tokens}, {speedup}"
        if not tokens:
            outcome = f"no drafts, as {why_not_advised(figures)}"
        console.print(f"  {figures['batch_size']} at a time: {outcome}", soft_wrap=True)
    if len(best.serving) == 1:
        console.print("  Give several --batch-size to find where it stops paying.", soft_wrap=True)
    console.print(printable_lines(best.serve_command), soft_wrap=True)


def _notes(report: EvalReport) -> list[str]:
    """The report's notes, but for those that are shown with the verdict."""
    return [note for note in report.notes if note not in evidence_caveats(report.serving)]


def _group_tables(reports: Sequence[EvalReport]) -> list[Table]:
    """The tables by category, images and depth, as far as the requests differ in those."""
    categories = {report.draft_tokens: report.by_category for report in reports}
    depths = {
        report.draft_tokens: {
            describe_range(figures): {"prompts": figures["requests"], **figures}
            for figures in report.by_depth
        }
        for report in reports
    }
    tables = []
    if reports[0].by_category:
        tables.append(_group_table("Category", categories))
    if reports[0].by_images:
        kinds = {report.draft_tokens: report.by_images for report in reports}
        tables.append(_group_table("Prompts", kinds))
    if len(reports[0].by_depth) > 1:
        tables.append(_group_table("Depth in tokens", depths))
    return tables


def _group_table(heading: str, columns: Mapping[Any, Mapping[str, Mapping[str, Any]]]) -> Table:
    """Lay out accepted lengths, which ``columns`` has by draft length and then by group."""
    headers = [f"Accepted length, {draft_tokens} drafted" for draft_tokens in columns]
    table = Table(Column(heading, overflow="fold"), "Requests", *headers)
    for name, figures in next(iter(columns.values())).items():
        lengths = [
            _group_length(column[name]) if name in column else "" for column in columns.values()
        ]
        table.add_row(printable(name), f"{figures['prompts']:,}", *lengths)
    return table


def _group_length(figures: Mapping[str, Any]) -> str:
    return f"{figures['accepted_length']:.3f} {_range(figures['accepted_length_interval'], 2)}"


def _length(report: EvalReport, separator: str = " ") -> str:
    return f"{report.accepted_length:.3f}{separator}{_range(report.accepted_length_interval, 2)}"


def _speedup(report: EvalReport, separator: str = " ") -> str:
    return f"{report.speedup:.2f}x{separator}{_range(report.speedup_interval, 2)}"


def _range(interval: Sequence[float] | None, digits: int) -> str:
    assert interval is not None, "only stored reports lack an interval"
    low, high = interval
    return f"({low:.{digits}f}-{high:.{digits}f})"


def _setting(report: EvalReport) -> str:
    settings = report.settings
    parts = [f"{settings['sampling']} (from {settings['sampling_from']})"]
    if report.lossless is None:
        parts.append(f"{report.draft_sampling} drafts")
    parts.append(f"up to {settings['max_new_tokens']} tokens")
    parts.append(f"{settings['precision']} on {settings['device']}")
    return ", ".join(parts)


def _title(report: EvalReport) -> str:
    return printable(f"{report.settings['drafter']} on {report.settings['source']}", 4096)


def _advice(report: EvalReport) -> str:
    (figures,) = (each for each in report.serving if each["batch_size"] == report.batch_size)
    best = report.recommended_draft_tokens
    choice = f"{best} draft tokens" if best else f"no drafter, as {why_not_advised(figures)}"
    return f"Recommended for {report.batch_size} at a time: {choice}."


def _console() -> Console:
    return Console(highlight=False, markup=False, emoji=False)
