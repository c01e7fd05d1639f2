"""Tokenise and pack the data, and show which tokens are supervised."""

import argparse
import dataclasses
import json
import sys
from collections.abc import Iterator
from itertools import groupby, islice, pairwise
from typing import TYPE_CHECKING, Any

from ds_dflash.config.arguments import add_config_arguments
from ds_dflash.config.load import load_config
from ds_dflash.reporting.text import printable, printable_lines

if TYPE_CHECKING:
    from ds_dflash.data.prepare import Prepared

# A segment as runs of text, each with whether it is supervised.
Spans = list[tuple[str, bool]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--show", type=_count, default=0, metavar="N", help="print N conversations as they are trained")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    config = load_config(args.config, args.overrides)

    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    from ds_dflash.data.prepare import prepare
    from ds_dflash.target.facts import read_facts
    from ds_dflash.target.tokenizer import load_tokenizer

    vocab_size = read_facts(config.target).vocab_size
    tokenizer = load_tokenizer(config.target)
    columns = SpinnerColumn(), TextColumn("{task.description}"), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as display:
        task = display.add_task("Reading")
        prepared = prepare(
            config,
            tokenizer,
            vocab_size,
            lambda stage, done: display.update(task, description=f"{stage}: {done:,} rows"),
        )
    examples = list(islice(_examples(prepared, tokenizer), args.show))
    if args.json:
        print(json.dumps(_as_json(prepared, examples)))
        return
    for number, spans in enumerate(examples, 1):
        _print_example(number, spans)
    _print_summary(prepared, config.data.row_tokens)
    for note in prepared.notes:
        print(f"warning: {note}", file=sys.stderr)


def _count(text: str) -> int:
    if not text.isdecimal() or len(text) > 9:
        raise argparse.ArgumentTypeError(f"'{text}' is not a count")
    return int(text)


def _examples(prepared: "Prepared", tokenizer: Any) -> Iterator[Spans]:
    for row in prepared.train:
        starts = (row.positions == 0).nonzero()[0].tolist()
        for start, stop in pairwise([*starts, len(row.tokens)]):
            if row.supervised[start:stop].any():
                runs = groupby(range(start, stop), key=row.supervised.tolist().__getitem__)
                yield [(tokenizer.decode(row.tokens[list(places)].tolist()), flag) for flag, places in runs]


def _as_json(prepared: "Prepared", examples: list[Spans]) -> dict[str, Any]:
    return {
        **dataclasses.asdict(prepared.stats),
        "fingerprint": prepared.fingerprint,
        "cache": str(prepared.folder),
        "notes": prepared.notes,
        "examples": [[{"text": text, "supervised": flag} for text, flag in spans] for spans in examples],
    }


def _print_example(number: int, spans: Spans) -> None:
    from rich.console import Console
    from rich.text import Text

    console = Console(soft_wrap=True)
    coloured = console.color_system is not None and not console.no_color
    text = Text(f"--- Example {number}: supervised tokens are {'green' if coloured else 'between [[ and ]]'} ---\n")
    for raw, supervised in spans:
        shown = printable_lines(raw).encode(console.encoding, "backslashreplace").decode(console.encoding)
        text.append(f"[[{shown}]]" if supervised and not coloured else shown, "bold green" if supervised else "dim")
    console.print(text, end="\n\n")


def _print_summary(prepared: "Prepared", row_tokens: int) -> None:
    stats = prepared.stats
    lines = {
        "Conversations": f"{stats.conversations:,} ({stats.skipped:,} more skipped, {stats.truncated:,} truncated)",
        "Tokens": f"{stats.tokens:,} ({stats.supervised_tokens:,} supervised)",
        "Training rows": f"{stats.rows:,}, of {row_tokens:,} tokens each ({stats.padding_share:.1%} padding)",
        "Held-out rows": f"{stats.eval_rows:,} ({stats.eval_conversations:,} of the conversations)",
        "Anchors": f"{stats.anchors_per_supervised_token:.2f} per supervised token in each epoch",
        "Cache": printable(str(prepared.folder), 4096),
    }
    for name, value in lines.items():
        print(f"{name:<15}{value}")
