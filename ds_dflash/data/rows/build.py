"""The work behind a cache entry: tokenise, select, pack and write."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ds_dflash.config.data import DataConfig
from ds_dflash.data.conversations.report import ReadReport
from ds_dflash.data.rows.cache_entry import EVAL, TRAIN, fingerprint
from ds_dflash.data.rows.held_out import Use
from ds_dflash.data.rows.last_answers import LastAnswers
from ds_dflash.data.rows.merging import SegmentTable
from ds_dflash.data.rows.requests import Spool
from ds_dflash.data.rows.segments import Segmenter
from ds_dflash.data.rows.selection import Selection, plan_rows, select
from ds_dflash.data.rows.source_report import Note
from ds_dflash.data.rows.store import write_rows
from ds_dflash.data.rows.templated_text import TemplatedText
from ds_dflash.data.rows.tokenising import (
    REPORT_EVERY,
    AsChat,
    Input,
    Place,
    Progress,
    tokenise_inputs,
)
from ds_dflash.disk import hash_files
from ds_dflash.terminal import plural


class Rules(NamedTuple):
    """Which answers of a record are supervised, and what becomes of the requests. Earlier releases had others."""

    place: Place = LastAnswers.place
    select: Callable[[Spool, Sequence[int], DataConfig], Selection] = select
    as_chat: AsChat = TemplatedText.as_chat


@dataclass(frozen=True)
class Stats:
    """The first six count all sources, held-out data included, each conversation once whatever its weight."""

    conversations: int
    """Those that are usable."""
    skipped: int
    truncated: int
    """With ``skipped``, records."""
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
    requests: int | None = None
    """The distinct ones in all conversations. None where it is not known."""
    duplicates: int = 0
    """Records that only repeat others."""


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
    accounts: Sequence[ReadReport]
    """How each input was read."""
    repeated_tokens: int
    eval_uses: list[list[Use]]
    """By held-out row and segment."""


def build(
    folder: Path,
    inputs: Sequence[Input],
    segmenter: Segmenter,
    config: DataConfig,
    vocab_size: int,
    progress: Progress,
    rules: Rules,
) -> Built:
    """Write ``train.bin`` and ``eval.bin``. ``inputs`` are the training sources and then, if given, ``data.eval``."""
    train_file, eval_file = folder / TRAIN, folder / EVAL
    used = np.zeros(vocab_size, np.bool_)
    with tempfile.TemporaryFile(dir=folder) as file:
        spool = Spool(file)
        reports, mistakes = tokenise_inputs(
            inputs, segmenter, rules.as_chat, rules.place, spool, folder, config, progress
        )
        selection = rules.select(
            spool, [report.usable + report.skipped for report in reports], config
        )
        segments = selection.segments
        held = (selection.held_out >= 0).astype(np.int32)
        # One conversation alone can have more segments than there may be rows.
        eval_plan = list(islice(plan_rows(segments, held, config), config.max_eval_rows))
        evaluation = write_rows(
            eval_file, _fetch(segments, eval_plan, progress), config.row_tokens, used
        )
        train_plan = plan_rows(segments, selection.copies, config)
        train = write_rows(
            train_file, _fetch(segments, train_plan, progress), config.row_tokens, used
        )
    candidates = sorted(train.candidates.items())
    stats = Stats(
        conversations=int(np.count_nonzero(segments.sizes)),
        skipped=sum(report.skipped for report in reports),
        truncated=sum(report.truncated for report in reports),
        segments=len(segments),
        tokens=int(segments.sizes.sum()),
        supervised_tokens=segments.supervised_tokens,
        rows=train.rows,
        train_tokens=train.tokens,
        train_supervised_tokens=train.supervised_tokens,
        eval_conversations=int(np.count_nonzero(held * segments.sizes)),
        eval_rows=evaluation.rows,
        padding_share=1 - train.tokens / (train.rows * config.row_tokens),
        anchors_per_supervised_token=anchor_rate(candidates, config, train.supervised_tokens),
        requests=segments.requests,
        duplicates=selection.duplicates,
    )
    notes = [note for report in reports for note in report.notes()]
    notes += [[text] for text in _warnings(stats, selection, config)]
    notes += [
        [f"In the template arguments of {plural(count, 'row')}, {text}"]
        for text, count in mistakes.items()
    ]
    content = fingerprint(config.row_tokens, hash_files(train_file), hash_files(eval_file))
    used_tokens = np.packbits(used, bitorder="little").tobytes().hex()
    accounts = [report.account for report in reports]
    places = (selection.held_out[segments.conversation[row]] for row in eval_plan)
    uses = [[Use.PROOF if place % 2 else Use.VALIDATION for place in row] for row in places]
    return Built(
        content, stats, notes, candidates, used_tokens, accounts, segments.repeated_tokens(), uses
    )


def anchor_rate(
    candidates: Sequence[tuple[int, int]], config: DataConfig, supervised_tokens: int
) -> float:
    """Anchors drawn in an epoch for each supervised token."""
    return (
        sum(min(count, config.anchors_per_row) * rows for count, rows in candidates)
        / supervised_tokens
    )


def cost_of_segments(stats: Stats, repeated_tokens: int | None) -> list[str]:
    """A warning if earlier turns are often repeated. Entries of the first release did not count those tokens."""
    if repeated_tokens is None:
        factor, cost = stats.segments / stats.conversations, "more tokens"
    else:
        factor = stats.tokens / (stats.tokens - repeated_tokens)
        cost = f"about {factor:.1f} times the tokens"
    warning = (
        f"Training takes {cost}: {plural(stats.conversations, 'conversation')} became {stats.segments:,} segments, "
        "since a later prompt shows earlier answers otherwise than they were written, as under Qwen3's template, or "
        "branches off, and so repeats them. That is what the server will do too. For a shorter epoch, use chats with "
        "fewer turns, or give earlier answers `weight: 0`."
    )
    return [warning] if factor >= 1.1 else []


def _fetch(
    segments: SegmentTable, plan: Iterable[list[int]], progress: Progress
) -> Iterator[NDArray[np.uint32]]:
    for done, row in enumerate(plan):
        if done % REPORT_EVERY == 0:
            progress("Packing", done)
        yield np.concatenate([segments.cells(segment) for segment in row])


def _warnings(stats: Stats, selection: Selection, config: DataConfig) -> Iterator[str]:
    if stats.duplicates:
        yield (
            f"Left out {plural(stats.duplicates, 'duplicate')}: a request is trained once, however many records have "
            "it. To repeat data, give its source a weight."
        )
    if selection.in_eval_too:
        yield f"Left {plural(selection.in_eval_too, 'conversation')} out of training for being in data.eval too."
    if selection.like_eval:
        yield (
            f"Left {plural(selection.like_eval, 'conversation')} out of training for a prompt in common with "
            "data.eval, such as the same first message."
        )
    # With few rows, the last one's padding alone can be this much.
    if stats.padding_share > 0.1 and stats.rows > 20:
        yield f"{stats.padding_share:.0%} of the rows is padding; a larger data.row_tokens packs more tightly."
    if config.eval_share and not stats.eval_rows:
        yield "Nothing is held out, since the data is one conversation, or all its conversations share a prompt."
