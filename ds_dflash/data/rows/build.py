"""The work behind a cache entry: read, tokenise, hold out, weigh, pack and write."""

import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import accumulate, islice, pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ds_dflash.config.data import DataConfig
from ds_dflash.data.conversations.account import Account
from ds_dflash.data.conversations.column_names import Columns
from ds_dflash.data.conversations.conversation import BadRow
from ds_dflash.data.conversations.read import SourceReader
from ds_dflash.data.files.sources import Part
from ds_dflash.data.rows.cache_entry import EVAL, TRAIN, fingerprint
from ds_dflash.data.rows.parallel_segments import tokenise_on_every_core
from ds_dflash.data.rows.segments import Segmenter
from ds_dflash.data.rows.selection import hold_out, plan_rows, weigh
from ds_dflash.data.rows.source_report import NO_FORM_FOR_CALLS, Note, SourceReport
from ds_dflash.data.rows.store import Spool, write_rows
from ds_dflash.disk import hash_files
from ds_dflash.errors import UserError
from ds_dflash.reporting.text import plural

Progress = Callable[[str, int], None]
"""Is told a stage's name and how many rows it has done."""
_REPORT_EVERY = 1000
_MISTAKES_KEPT = 5


@dataclass(frozen=True)
class Input:
    name: str
    parts: list[Part]
    columns: Columns


@dataclass(frozen=True)
class Stats:
    """The first six count all sources, held-out data included, each conversation once whatever its weight."""

    conversations: int
    """Those that are usable."""
    skipped: int
    truncated: int
    segments: int
    """More than the conversations where the template rewrites earlier turns."""
    tokens: int
    supervised_tokens: int
    rows: int
    """Training rows: one epoch."""
    train_tokens: int
    """Tokens in the training rows, without padding."""
    train_supervised_tokens: int
    eval_conversations: int
    eval_rows: int
    padding_share: float
    """Of the training rows."""
    anchors_per_supervised_token: float
    """In one epoch, with one draw of anchors from each row."""


@dataclass(frozen=True)
class Built:
    """What ``meta.json`` says about the rows."""

    fingerprint: str
    stats: Stats
    notes: list[Note]
    candidates: list[tuple[int, int]]
    """Numbers of possible anchors, each with how many training rows have it."""
    used_tokens: str
    """A bit for each id of the vocabulary that says whether it occurs, in hexadecimal."""
    accounts: Sequence[Account] = ()
    """How each input was read."""
    repeated_tokens: int = 0


def build(
    folder: Path, inputs: Sequence[Input], segmenter: Segmenter, config: DataConfig, vocab_size: int, progress: Progress
) -> Built:
    """Write ``train.bin`` and ``eval.bin``. ``inputs`` are the training sources and then, if given, ``data.eval``."""
    train_file, eval_file = folder / TRAIN, folder / EVAL
    used = np.zeros(vocab_size, np.bool_)
    with tempfile.TemporaryFile(dir=folder) as file:
        spool = Spool(file)
        reports, mistakes = _read(inputs, segmenter, spool, config, progress)
        spans = [range(*ends) for ends in pairwise([0, *accumulate(report.usable for report in reports)])]
        training = spans[: len(config.sources)]
        held = hold_out(spool, range(len(spool)) if config.eval is None else spans[-1], config)
        usable = _differ(spool.keys()[: training[-1].stop], spool.keys()[held > 0])
        if not usable.any():
            raise UserError(
                "Every conversation of data.train is in data.eval too. Unset data.eval, or give it other data."
            )
        # One conversation alone can have more segments than there may be rows.
        eval_plan = islice(plan_rows(spool, held, config), config.max_eval_rows)
        evaluation = write_rows(eval_file, _fetch(spool, eval_plan, progress), config.row_tokens, used)
        train_plan = plan_rows(spool, weigh(spool, training, usable, config), config)
        train = write_rows(train_file, _fetch(spool, train_plan, progress), config.row_tokens, used)
    candidates = sorted(train.candidates.items())
    stats = Stats(
        conversations=len(spool),
        skipped=sum(report.skipped for report in reports),
        truncated=sum(report.truncated for report in reports),
        segments=spool.segments,
        tokens=spool.tokens,
        supervised_tokens=spool.supervised_tokens,
        rows=train.rows,
        train_tokens=train.tokens,
        train_supervised_tokens=train.supervised_tokens,
        eval_conversations=int(held.sum()),
        eval_rows=evaluation.rows,
        padding_share=1 - train.tokens / (train.rows * config.row_tokens),
        anchors_per_supervised_token=anchor_rate(candidates, config, train.supervised_tokens),
    )
    leaked = 0 if config.eval is None else int((~usable).sum())
    notes = [note for report in reports for note in report.notes()]
    notes += [[text] for text in _warnings(stats, reports, leaked, config)]
    notes += [[f"In the template arguments of {plural(count, 'row')}, {text}"] for text, count in mistakes.items()]
    content = fingerprint(config.row_tokens, hash_files(train_file), hash_files(eval_file))
    used_tokens = np.packbits(used, bitorder="little").tobytes().hex()
    accounts = [report.account for report in reports]
    return Built(content, stats, notes, candidates, used_tokens, accounts, spool.repeated_tokens)


def anchor_rate(candidates: Sequence[tuple[int, int]], config: DataConfig, supervised_tokens: int) -> float:
    """Anchors drawn in an epoch for each supervised token."""
    return sum(min(count, config.anchors_per_row) * rows for count, rows in candidates) / supervised_tokens


def cost_of_segments(stats: Stats, repeated_tokens: int | None) -> list[str]:
    """A warning if earlier turns are often repeated. Entries of the first release did not count those tokens."""
    if repeated_tokens is None:
        factor, cost = stats.segments / stats.conversations, "more tokens"
    else:
        factor = stats.tokens / (stats.tokens - repeated_tokens)
        cost = f"about {factor:.1f} times the tokens"
    warning = (
        f"Training takes {cost}: {plural(stats.conversations, 'conversation')} became {stats.segments:,} segments, "
        "since a later prompt shows earlier answers otherwise than they were written, as under Qwen3's template, and "
        "so repeats them. That is what the server will do too. For a shorter epoch, use chats with fewer turns, or "
        "give earlier answers `weight: 0`."
    )
    return [warning] if factor >= 1.1 else []


def _read(
    inputs: Sequence[Input], segmenter: Segmenter, spool: Spool, config: DataConfig, progress: Progress
) -> tuple[list[SourceReport], Counter[str]]:
    """Fill the spool with the usable conversations of each input in turn. Also counts mistakes in rows' arguments."""
    names = [part.name for source in inputs for part in source.parts]
    readers = [SourceReader(source.parts, config, source.columns) for source in inputs]
    reports = [SourceReport.of(source.name, reader, names) for source, reader in zip(inputs, readers, strict=True)]
    mistakes: Counter[str] = Counter()
    first_part = done = 0
    for source, reader, report in zip(inputs, readers, reports, strict=True):
        rows = ((number, row) for number, part in enumerate(source.parts, first_part) for row in reader.read(part))
        with closing(tokenise_on_every_core(segmenter, rows)) as results:
            for part_number, row in results:
                report.count(row, part_number)
                if not isinstance(row, BadRow) and row.segments:
                    spool.add(row.segments)
                    for mistake in row.argument_mistakes:
                        if mistake in mistakes or len(mistakes) < _MISTAKES_KEPT:
                            mistakes[mistake] += 1
                done += 1
                if done % _REPORT_EVERY == 0:
                    progress("Tokenising", done)
        first_part += len(source.parts)
        report.check()
    progress("Tokenising", done)
    return reports, mistakes


def _differ(keys: NDArray[np.uint64], others: NDArray[np.uint64]) -> NDArray[np.bool_]:
    """Which keys are not among the others. ``np.isin`` would take several times the memory."""
    others = np.sort(others)
    return np.searchsorted(others, keys, "left") == np.searchsorted(others, keys, "right")


def _fetch(spool: Spool, plan: Iterator[list[int]], progress: Progress) -> Iterator[NDArray[np.uint32]]:
    for done, segments in enumerate(plan):
        if done % _REPORT_EVERY == 0:
            progress("Packing", done)
        yield spool.read(segments)


def _warnings(stats: Stats, reports: list[SourceReport], leaked: int, config: DataConfig) -> Iterator[str]:
    if stats.truncated:
        yield (
            f"Cut {stats.truncated:,} of {plural(stats.conversations, 'conversation')} at "
            f"{config.row_tokens:,} tokens; raise data.row_tokens to keep more."
        )
    if ended := sum(report.ended_at_call for report in reports):
        yield f"Ended {plural(ended, 'conversation')} before a tool call, {NO_FORM_FOR_CALLS}."
    if dropped_reasoning := sum(report.dropped_reasoning for report in reports):
        yield (
            f"Left out the reasoning of {plural(dropped_reasoning, 'conversation')}: "
            "the chat template has no place for it, or data.template_args turns thinking off."
        )
    if leaked:
        yield f"Left {plural(leaked, 'conversation')} out of training for being in data.eval too."
    # With few rows, the last one's padding alone can be this much.
    if stats.padding_share > 0.1 and stats.rows > 20:
        yield f"{stats.padding_share:.0%} of the rows is padding; a larger data.row_tokens packs more tightly."
    if config.eval_share and not stats.eval_rows:
        yield "Nothing is held out, since there is only one distinct conversation."
