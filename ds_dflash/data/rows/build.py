"""Building a run's rows: tokenise the records, select the conversations, pack and write them."""

import json
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from ds_dflash.config.data import DataConfig
from ds_dflash.data.conversations.report import ReadReport
from ds_dflash.data.rows.chains import Branch
from ds_dflash.data.rows.held_out import EvalSplit
from ds_dflash.data.rows.image_store import ImageWriter, StoredImage
from ds_dflash.data.rows.packing import SegmentTable, plan_rows
from ds_dflash.data.rows.requests import RequestStore
from ds_dflash.data.rows.selection import Selection, select
from ds_dflash.data.rows.store import RowCounts, write_rows
from ds_dflash.data.template.templated_text import TemplatedTextParser
from ds_dflash.data.tokens.continuations import ContinuationIndex, RecordLinks
from ds_dflash.data.tokens.segments import Segmenter, TokenisedRecord
from ds_dflash.data.tokens.source_report import Note
from ds_dflash.data.tokens.tokenising import (
    REPORT_EVERY,
    AsChat,
    Link,
    Progress,
    ResolvedSource,
    SourceTokeniser,
)
from ds_dflash.disk import hash_files
from ds_dflash.terminal import plural


class BuildPolicy(NamedTuple):
    """The steps of a build that older releases did differently. The defaults are today's."""

    as_chat: AsChat = TemplatedTextParser.as_chat
    """Recovers the messages from text that has been through a chat template already."""
    link: Link = ContinuationIndex.link
    """Finds the records that a record continues or repeats."""
    select: Callable[[RequestStore, Sequence[int], DataConfig], Selection] = select
    """Chooses the held-out conversations, and how often each other one occurs in an epoch."""


@dataclass(frozen=True)
class Stats:
    """Figures of the prepared data.

    The first six count all sources, held-out data included, and each conversation once whatever its
    weight.
    """

    conversations: int
    """Usable conversations."""
    skipped: int
    """Records that were not used."""
    truncated: int
    """Records that were cut at ``data.context_tokens``."""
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
    """The share of the training rows that is padding."""
    anchors_per_supervised_token: float
    """In one epoch, with one draw of anchors from each row."""
    requests: int | None = None
    """Distinct requests in all conversations, or None if that is not known."""
    duplicates: int = 0
    """Records that only repeat others."""
    long_conversations: int = 0
    """Conversations that take several rows, held-out ones included."""
    images: int = 0
    """Distinct images, held-out ones included."""
    train_image_tokens: int = 0


@dataclass(frozen=True)
class Metadata:
    """What is known of the rows. The fields' names are keys in a cache entry's ``meta.json``.

    The ``stats`` count a chain's passes as rows, since its real rows depend on the drafter.
    """

    fingerprint: str
    stats: Stats
    notes: list[Note]
    candidates: list[tuple[int, int]]
    """A histogram: each count of possible anchors, with how many packed training rows have it."""
    used_tokens: str
    """A bit for each id of the vocabulary that says whether it occurs, in hexadecimal."""
    accounts: Sequence[ReadReport]
    """For each source, the layouts and columns that its records were read by."""
    repeated_tokens: int
    """About how many tokens are earlier turns, shown again in a later segment."""
    eval_uses: list[list[EvalSplit]]
    """For each segment of each held-out row or chain, whether it is for validation or the proof."""
    train_chains: list[list[Branch]]
    """The segments of each chain. The chains' passes follow the packed rows in the file."""
    eval_chains: list[list[Branch]]
    images: list[StoredImage]
    image_processor: str | None
    """The fingerprint of the target's, if any record had an image."""
    image_files: list[dict[str, Any]]
    """For each source, the files that its records name, which the entry's key does not cover."""


def build(
    train_file: Path,
    eval_file: Path,
    image_file: Path,
    sources: Sequence[ResolvedSource],
    segmenter: Segmenter,
    config: DataConfig,
    vocab_size: int,
    progress: Progress,
    policy: BuildPolicy,
) -> Metadata:
    """Write the two files of rows and that of any images, with temporary files beside them.

    ``sources`` are the training sources and then, if it is given, ``data.eval``.
    """
    folder = train_file.parent
    tokeniser = SourceTokeniser(sources, segmenter, config, progress, policy.as_chat, policy.link)
    reports = tokeniser.reports
    used = np.zeros(vocab_size, np.bool_)
    with tempfile.TemporaryFile(dir=folder) as file:
        store = RequestStore(file)
        images = ImageWriter(image_file)

        def add(record: TokenisedRecord, links: RecordLinks) -> None:
            own = record.segments
            if record.images:
                own = [images.take(segment, record.images) for segment in own]
            store.add(own, links)

        tokeniser.run(folder, add)
        images.finish()
        record_counts = [report.usable + report.skipped for report in reports]
        selection = policy.select(store, record_counts, config)
        segments = selection.segments

        def write(path: Path, plan: Iterable[list[int]]) -> tuple[RowCounts, list[list[Branch]]]:
            reader = _PlanReader(segments, progress)
            counts = write_rows(path, reader.rows(plan), reader.chains(), config.row_tokens, used)
            return counts, reader.branches

        eval_plan = _plan_held_out(selection, config)
        evaluation, eval_chains = write(eval_file, eval_plan)
        train, train_chains = write(train_file, plan_rows(segments, selection.copies, config))

    candidates = sorted(train.candidates.items())
    replies = (reply for chain in train_chains for branch in chain for reply in branch.replies)
    train.supervised_tokens += sum(stop - start for start, stop in replies)
    hashes = (hash_files(train_file), hash_files(eval_file))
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
        eval_conversations=int(np.count_nonzero(segments.sizes[selection.held_out >= 0])),
        eval_rows=evaluation.rows,
        padding_share=1 - train.tokens / (train.rows * config.row_tokens),
        anchors_per_supervised_token=anchor_rate(candidates, config, train.supervised_tokens),
        requests=segments.requests,
        duplicates=selection.duplicates,
        long_conversations=len(segments.walks),
        images=len(images.stored),
        train_image_tokens=train.image_tokens,
    )
    notes = [note for report in reports for note in report.notes()]
    notes += [[text] for text in _warnings(stats, selection, config)]
    for mistake, count in tokeniser.argument_mistakes.items():
        notes.append([f"In the template arguments of {plural(count, 'record')}, {mistake}"])
    chains = (train_chains, eval_chains)
    processor = tokeniser.processor_fingerprint
    return Metadata(
        fingerprint=fingerprint(config.row_tokens, *hashes, *chains, images.stored, processor),
        stats=stats,
        notes=notes,
        candidates=candidates,
        used_tokens=np.packbits(used, bitorder="little").tobytes().hex(),
        accounts=[report.read_report for report in reports],
        repeated_tokens=segments.repeated_tokens(),
        eval_uses=[_eval_splits(selection, row) for row in eval_plan],
        train_chains=train_chains,
        eval_chains=eval_chains,
        images=images.stored,
        image_processor=processor,
        image_files=tokeniser.image_files(),
    )


def fingerprint(
    row_tokens: int,
    train_hash: str,
    eval_hash: str,
    train_chains: Sequence[Sequence[Branch]],
    eval_chains: Sequence[Sequence[Branch]],
    images: Sequence[StoredImage] = (),
    image_processor: str | None = None,
) -> str:
    """Hash the rows, given the hashes of their two files, and the chains and images in those."""
    text = f"{row_tokens} {train_hash} {eval_hash}"
    if train_chains or eval_chains:
        text += json.dumps([train_chains, eval_chains])
    if images:
        text += json.dumps([images, image_processor])
    return xxhash.xxh3_128_hexdigest(text.encode())


def _plan_held_out(selection: Selection, config: DataConfig) -> list[list[int]]:
    """Plan the held-out rows, and after them the chains."""
    segments = selection.segments
    plan = []
    passes = 0
    for row in plan_rows(segments, (selection.held_out >= 0).astype(np.int32), config):
        # One group of conversations alone can have more segments than there may be rows.
        if passes >= config.max_eval_rows:
            break
        plan.append(row)
        passes += segments.passes(row)
    return sorted(plan, key=segments.is_chain)


def _eval_splits(selection: Selection, row: list[int]) -> list[EvalSplit]:
    """Assign each segment of a held-out row or chain to validation or to the proof.

    Conversations are held out in groups that share a prompt, and the groups alternate.
    """
    numbers = [number for number, _ in selection.segments.walk(row)]
    positions = selection.held_out[selection.segments.conversation[numbers]]
    return [EvalSplit.PROOF if position % 2 else EvalSplit.VALIDATION for position in positions]


def anchor_rate(
    candidates: Sequence[tuple[int, int]], config: DataConfig, supervised_tokens: int
) -> float:
    """Return how many anchors an epoch draws for each supervised token.

    ``candidates`` is the histogram ``Metadata.candidates``.
    """
    anchors = sum(min(count, config.anchors_per_row) * rows for count, rows in candidates)
    return anchors / supervised_tokens


def repetition_warnings(stats: Stats, repeated_tokens: int | None) -> list[str]:
    """Warn if earlier turns are often repeated. ``repeated_tokens`` is None if it is not known."""
    if repeated_tokens is None:
        factor = stats.segments / stats.conversations
        cost = "more tokens"
    else:
        factor = stats.tokens / (stats.tokens - repeated_tokens)
        cost = f"about {factor:.1f} times the tokens"
    if factor < 1.1:
        return []
    return [
        f"Training takes {cost}: {plural(stats.conversations, 'conversation')} became "
        f"{stats.segments:,} segments. Earlier turns are repeated where a chat branches, or where "
        "the template or the tokenizer gives an earlier answer other tokens than the target wrote. "
        "That is what the server will do too. For a shorter epoch, use chats with fewer turns, or "
        "give earlier answers `weight: 0`."
    ]


class _PlanReader:
    """Gives the token ids of planned rows, with the flag bits that ``store.py`` defines."""

    def __init__(self, segments: SegmentTable, progress: Progress) -> None:
        self._segments = segments
        self._progress = progress
        self._done = 0
        self._chains: list[list[int]] = []
        self.branches: list[list[Branch]] = []
        """The segments of each chain that has been read."""

    def rows(self, plan: Iterable[list[int]]) -> Iterator[NDArray[np.uint32]]:
        """Yield the packed rows, and put the chains aside."""
        for row in plan:
            if self._segments.is_chain(row):
                self._chains.append(row)
                continue
            self._report()
            yield np.concatenate([self._segments.flagged_ids(segment) for segment in row])

    def chains(self) -> Iterator[NDArray[np.uint32]]:
        """Yield the chains that were put aside."""
        for row in self._chains:
            self._report()
            branches, flagged = self._segments.chain(row)
            self.branches.append(branches)
            yield flagged

    def _report(self) -> None:
        if self._done % REPORT_EVERY == 0:
            self._progress("Packing", self._done)
        self._done += 1


def _warnings(stats: Stats, selection: Selection, config: DataConfig) -> Iterator[str]:
    if stats.duplicates:
        yield (
            f"Left out {plural(stats.duplicates, 'duplicate')}: a request is trained once, however "
            "many records have it. To repeat data, give its source a weight."
        )
    if selection.in_eval_too:
        conversations = plural(selection.in_eval_too, "conversation")
        yield f"Left {conversations} out of training for being in data.eval too."
    if selection.shares_eval_prompt:
        conversations = plural(selection.shares_eval_prompt, "conversation")
        yield (
            f"Left {conversations} out of training for a prompt in common with data.eval, such as "
            "the same first message."
        )
    # With few rows, the last one's padding alone can be this much.
    if stats.padding_share > 0.1 and stats.rows > 20:
        yield (
            f"{stats.padding_share:.0%} of the rows is padding; a larger data.row_tokens packs "
            "more tightly."
        )
    if config.eval_share and not stats.eval_rows:
        data = "real data" if config.synthetic_prompts else "data"
        yield (
            f"Nothing is held out, since the {data} is one conversation, or all its conversations "
            "share a prompt."
        )
