"""Showing a measured server in the terminal."""

from collections.abc import Sequence

from rich.console import Console
from rich.table import Table

from ds_dflash.evaluation.server.report import ServerReport, describe_requests
from ds_dflash.terminal import plural, printable, printable_lines

_LATENCIES = {
    "time_to_first_token_s": "First token",
    "time_per_output_token_s": "Each later token",
    "request_s": "Whole request",
}
_VERDICTS = {
    "pays": "The drafter pays with {load}: the server is {speedup} as fast as the baseline.",
    "does not pay": (
        "The drafter does not pay with {load}: the server is {speedup} as fast as the baseline. "
        "Serve that load without it, or try shorter drafts."
    ),
    "unclear": (
        "It is unclear whether the drafter pays with {load}: {speedup} may be chance. Measure "
        "more conversations."
    ),
}
_INTERVALS = "In brackets are 95% confidence intervals."


def show_server_tables(reports: Sequence[ServerReport]) -> None:
    """Print a table for each report, then the notes, each once, and last the verdicts."""
    console = Console(highlight=False, markup=False, emoji=False)
    for report in reports:
        console.print(_title(report), soft_wrap=True)
        console.print(_table(report))
        for cause in report.causes:
            line = f"Likely cause ({cause.code}): {cause.text} {cause.where}"
            console.print(printable_lines(line.rstrip()), soft_wrap=True)
        console.print()
    for note in dict.fromkeys([_INTERVALS, *(note for each in reports for note in each.notes)]):
        console.print(printable_lines(note), soft_wrap=True)
    has_several_sets = len(set(map(describe_requests, reports))) > 1
    for report in reports:
        if report.verdict:
            load = f"{report.batch_size} at a time"
            if has_several_sets:
                load += f" on {printable(describe_requests(report), 4096)}"
            line = _VERDICTS[report.verdict].format(load=load, speedup=f"{report.speedup:.2f}x")
            console.print(line, soft_wrap=True)


def _title(report: ServerReport) -> str:
    settings = report.settings
    return printable(
        f"{settings['engine']} on {describe_requests(report)}, {report.batch_size} at a time: "
        f"{plural(report.prompts, 'request')}, {settings['sampling']}, up to "
        f"{settings['max_new_tokens']} tokens",
        4096,
    )


def _table(report: ServerReport) -> Table:
    rows = [
        ["Draft tokens", str(report.draft_tokens)],
        ["Accepted length", _figure(report.accepted_length, report.accepted_length_interval)],
        *(
            [f"  {name}", _figure(part["accepted_length"], part["accepted_length_interval"])]
            for name, part in report.by_images.items()
        ),
        ["In our decoder", _figure(report.decoder_accepted_length, None)],
        ["Ratio to ours", _figure(report.decoder_ratio, report.decoder_ratio_interval)],
        ["Speed-up", _figure(report.speedup, report.speedup_interval)],
        [
            "Tokens/s",
            _figure(report.tokens_per_s, report.tokens_per_s_interval),
            _figure(report.plain_tokens_per_s, report.plain_tokens_per_s_interval),
        ],
    ]
    for key, name in _LATENCIES.items():
        medians = [f"{name}, ms"]
        tails = ["  95th percentile"]
        for latency in (report.latency, report.plain_latency):
            seconds = (latency or {}).get(key)
            if seconds is None:
                medians.append("")
                tails.append("")
            else:
                medians.append(_figure(seconds["median"], seconds["median_interval"], 1000))
                tails.append(_figure(seconds["p95"], seconds["p95_interval"], 1000))
        rows += [medians, tails]
    headers = ["", "Endpoint", "Baseline"] if report.plain_latency else ["", "Endpoint"]
    table = Table(*headers)
    for row in rows:
        if any(row[1:]):
            table.add_row(*row[: len(headers)])
    return table


def _figure(value: float | None, interval: Sequence[float] | None, scale: float = 1) -> str:
    if value is None:
        return ""
    form = ",.0f" if value * scale >= 100 else ".2f"
    shown, *ends = (format(each * scale, form) for each in (value, *(interval or ())))
    return f"{shown} [{', '.join(ends)}]" if ends else shown
