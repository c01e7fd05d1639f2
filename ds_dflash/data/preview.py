"""Printing prepared data: its statistics, and examples with their supervised tokens marked."""

import dataclasses
import json
import sys
from collections.abc import Iterator
from itertools import groupby, islice, pairwise
from typing import Any

from rich.console import Console
from rich.text import Text

from ds_dflash.data.prepare import Prepared
from ds_dflash.images.table import readable
from ds_dflash.terminal import plural, printable, printable_lines

Spans = list[tuple[str, bool]]
"""A segment as runs of text, each with whether it is supervised."""


def show_prepared(
    prepared: Prepared, tokenizer: Any, row_tokens: int, count: int, as_json: bool
) -> None:
    """Print the first ``count`` training segments, and then the statistics and warnings."""
    examples = list(islice(_examples(prepared, tokenizer), count))
    if as_json:
        print(json.dumps(_as_json(prepared, examples)))
        return
    for number, spans in enumerate(examples, 1):
        _print_example(number, spans)
    _print_summary(prepared, row_tokens)
    for note in prepared.notes:
        print(f"warning: {note}", file=sys.stderr)


def _examples(prepared: Prepared, tokenizer: Any) -> Iterator[Spans]:
    """Yield each training segment, padding aside."""
    for _, _, row in prepared.train.whole_segments():
        supervised = row.supervised.tolist()
        starts = (row.positions == 0).nonzero()[0].tolist()
        for start, stop in pairwise([*starts, len(row.tokens)]):
            if any(supervised[start:stop]):
                runs = groupby(range(start, stop), key=supervised.__getitem__)
                yield [
                    (readable(tokenizer, row.tokens[list(indices)].tolist()), flag)
                    for flag, indices in runs
                ]


def _as_json(prepared: Prepared, examples: list[Spans]) -> dict[str, Any]:
    return {
        **dataclasses.asdict(prepared.stats),
        "fingerprint": prepared.fingerprint,
        "cache": str(prepared.folder),
        "notes": prepared.notes,
        "sources": [
            {"source": name, "layouts": report.layouts, "used": report.used, "left": report.left}
            for name, report in prepared.read_reports
        ],
        "examples": [
            [{"text": text, "supervised": flag} for text, flag in spans] for spans in examples
        ],
    }


def _print_example(number: int, spans: Spans) -> None:
    console = Console(soft_wrap=True)
    coloured = console.color_system is not None and not console.no_color
    marking = "green" if coloured else "between [[ and ]]"
    text = Text(f"--- Example {number}: supervised tokens are {marking} ---\n")
    for raw, supervised in spans:
        # Characters that the terminal's encoding lacks are shown as escapes.
        encoded = printable_lines(raw).encode(console.encoding, "backslashreplace")
        display = encoded.decode(console.encoding)
        if supervised and not coloured:
            display = f"[[{display}]]"
        text.append(display, "bold green" if supervised else "dim")
    console.print(text, end="\n\n")


def _print_summary(prepared: Prepared, row_tokens: int) -> None:
    stats = prepared.stats
    for name, report in prepared.read_reports:
        print(f"{'Read':<15}{report.describe(name)}")
    requests = f", of {plural(stats.requests, 'request')}" if stats.requests else ""
    long = f"; {stats.long_conversations:,} take several rows" if stats.long_conversations else ""
    lines = {
        "Conversations": f"{stats.conversations:,}{requests}{long}",
        "Records": (
            f"{stats.skipped:,} skipped, {stats.truncated:,} truncated, "
            f"{stats.duplicates:,} duplicates"
        ),
        "Tokens": f"{stats.tokens:,} ({stats.supervised_tokens:,} supervised)",
        "Images": _images(prepared),
        "Training rows": (
            f"{stats.rows:,}, of {row_tokens:,} tokens each ({stats.padding_share:.1%} padding)"
        ),
        "Held-out rows": f"{stats.eval_rows:,} ({stats.eval_conversations:,} of the conversations)",
        "Anchors": f"{stats.anchors_per_supervised_token:.2f} per supervised token in each epoch",
        "Cache": printable(str(prepared.folder), 4096),
    }
    for name, value in lines.items():
        if value:
            print(f"{name:<15}{value}")


def _images(prepared: Prepared) -> str | None:
    stats = prepared.stats
    if not stats.images:
        return None
    share = stats.train_image_tokens / stats.train_tokens
    return (
        f"{stats.images:,} distinct; they take {stats.train_image_tokens:,} of the training "
        f"rows' tokens ({share:.0%})"
    )
