"""From the inputs' records to their requests.

It takes two passes, since any record may go on from any other. The first reads them into a temporary file and notes
how each ends. The second tokenises them on every core.
"""

import json
import tempfile
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import IO, Any

from ds_dflash.config.data import DataConfig
from ds_dflash.data.conversations.column_names import Columns
from ds_dflash.data.conversations.conversation import BadRecord, Conversation
from ds_dflash.data.conversations.read import SourceReader
from ds_dflash.data.files.sources import Part
from ds_dflash.data.rows.growing_chat import Segment
from ds_dflash.data.rows.last_answers import LastAnswers
from ds_dflash.data.rows.requests import Kin, Spool
from ds_dflash.data.rows.segments import Segmenter, Tokenised
from ds_dflash.data.rows.source_report import HOPELESS_AFTER, SourceReport
from ds_dflash.data.rows.templated_text import TemplatedText
from ds_dflash.data.rows.workers import in_parallel

Progress = Callable[[str, int], None]
"""Is told a stage's name and how many rows it has done."""
Place = Callable[[LastAnswers, Conversation], tuple[Conversation, Kin]]
"""As ``LastAnswers.place``."""
AsChat = Callable[[TemplatedText, Conversation | BadRecord], Conversation | BadRecord]
"""As ``TemplatedText.as_chat``."""
REPORT_EVERY = 1000
_MISTAKES_KEPT = 5


@dataclass(frozen=True)
class Input:
    name: str
    parts: list[Part]
    columns: Columns


def tokenise_inputs(
    inputs: Sequence[Input],
    segmenter: Segmenter,
    as_chat: AsChat,
    place: Place,
    spool: Spool,
    folder: Path,
    config: DataConfig,
    progress: Progress,
) -> tuple[list[SourceReport], Counter[str]]:
    """Add every record to the spool. Returns a report on each input, and the mistakes in records' arguments."""
    names = [part.name for source in inputs for part in source.parts]
    readers = [SourceReader(source.parts, config, source.columns) for source in inputs]
    reports = [
        SourceReport.of(source.name, reader, names)
        for source, reader in zip(inputs, readers, strict=True)
    ]
    mistakes: Counter[str] = Counter()
    with tempfile.TemporaryFile("w+", encoding="ascii", dir=folder) as file:
        lines: Counter[int] = Counter()
        records = _copied(
            inputs, readers, partial(as_chat, segmenter.templated), file, lines, progress
        )
        last_answers = LastAnswers(records)
        file.seek(0)
        work = partial(_tokenise, segmenter, partial(place, last_answers))
        for number, report in enumerate(reports):
            with closing(in_parallel(work, islice(file, lines[number]))) as results:
                for part, kin, fields in results:
                    result = _from_json(fields)
                    report.count(result, part)
                    spool.add([] if isinstance(result, BadRecord) else result.segments, Kin(*kin))
                    report.has_continuations |= spool.extends[-1] >= 0
                    for mistake in (
                        () if isinstance(result, BadRecord) else result.argument_mistakes
                    ):
                        if mistake in mistakes or len(mistakes) < _MISTAKES_KEPT:
                            mistakes[mistake] += 1
                    if len(spool.extends) % REPORT_EVERY == 0:
                        progress("Tokenising", len(spool.extends))
            report.check()
    progress("Tokenising", len(spool.extends))
    return reports, mistakes


def _copied(
    inputs: Sequence[Input],
    readers: Sequence[SourceReader],
    as_chat: Callable[[Conversation | BadRecord], Conversation | BadRecord],
    file: IO[str],
    lines: Counter[int],
    progress: Progress,
) -> Iterator[Conversation | BadRecord]:
    """Each record, once it is a line of ``file``. ``lines`` counts them by input."""
    part_numbers = count()
    for number, (source, reader) in enumerate(zip(inputs, readers, strict=True)):
        all_bad = True
        for part, part_number in zip(source.parts, part_numbers, strict=False):
            for record in map(as_chat, reader.read(part)):
                print(json.dumps([part_number, vars(record)]), file=file)
                lines[number] += 1
                yield record
                all_bad &= isinstance(record, BadRecord)
                if all_bad and lines[number] == HOPELESS_AFTER and reader.config.max_bad_share < 1:
                    return  # The source's report will refuse it.
                if lines[number] % REPORT_EVERY == 0:
                    progress("Reading", lines.total())


def _tokenise(
    segmenter: Segmenter, place: Callable[[Conversation], tuple[Conversation, Kin]], line: str
) -> tuple[int, Kin, dict[str, Any]]:
    """In a worker. Returns the record's part, its kin, and its result as JSON values."""
    part, fields = json.loads(line)
    if "reason" in fields:
        return part, Kin(), fields
    record, kin = place(Conversation(**fields))
    result = segmenter.tokenise_row(record)
    if isinstance(result, BadRecord):
        return part, kin, vars(result)
    # Lists of numbers would cost the one process that takes all results several times as much.
    segments = [
        (array("I", each.tokens).tobytes().hex(), each.supervised.hex()) for each in result.segments
    ]
    return part, kin, vars(result) | {"segments": segments}


def _from_json(fields: dict[str, Any]) -> Tokenised | BadRecord:
    if "reason" in fields:
        return BadRecord(**fields)
    segments = [
        Segment(array("I", bytes.fromhex(ids)), bytes.fromhex(flags))
        for ids, flags in fields["segments"]
    ]
    return replace(Tokenised(**fields), segments=segments)
