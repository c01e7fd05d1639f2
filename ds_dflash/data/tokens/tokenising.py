"""Reading and tokenising all records of a run's sources.

It takes two passes, since any record may continue any other. The first copies the records into a
temporary file, and indexes the answer with which each ends. The second tokenises them on every
core.
"""

import json
import tempfile
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import IO, Any, NamedTuple

from ds_dflash.config.data import DataConfig
from ds_dflash.data.conversations.column_names import Columns
from ds_dflash.data.conversations.conversation import BadRecord, Conversation, images_in
from ds_dflash.data.conversations.read import SourceReader
from ds_dflash.data.files.sources import Part
from ds_dflash.data.template.templated_text import TemplatedTextParser
from ds_dflash.data.tokens.continuations import ContinuationIndex, RecordLinks
from ds_dflash.data.tokens.segments import Segmenter, TokenisedRecord
from ds_dflash.data.tokens.source_report import GIVE_UP_AFTER, SourceReport
from ds_dflash.data.tokens.workers import parallel_map

Progress = Callable[[str, int], None]
"""A callback that gets a stage's name, and how many records or rows that stage has done."""
Record = Conversation | BadRecord
AsChat = Callable[[TemplatedTextParser, Record], Record]
"""Recovers the messages from a record of templated text, as ``TemplatedTextParser.as_chat``."""
Link = Callable[[ContinuationIndex, Conversation], tuple[Conversation, RecordLinks]]
"""Finds the records that a record continues or repeats, as ``ContinuationIndex.link``.

It is unrelated to the links between ranks. Rebuilding an older release's rows replaces both steps.
"""
REPORT_EVERY = 1000
_MISTAKES_KEPT = 5


@dataclass(frozen=True)
class ResolvedSource:
    """A source of data, with the files or other parts that its name stands for."""

    name: str
    parts: list[Part]
    columns: Columns


class _Result(NamedTuple):
    """What a worker returns for one record."""

    part: int
    """The number of the record's file or other part, among those of all sources."""
    record: TokenisedRecord | BadRecord
    links: RecordLinks = RecordLinks()


class SourceTokeniser:
    """Reads and tokenises the sources once, and keeps a report on each."""

    def __init__(
        self,
        sources: Sequence[ResolvedSource],
        segmenter: Segmenter,
        config: DataConfig,
        progress: Progress,
        as_chat: AsChat,
        link: Link,
    ) -> None:
        self._sources = sources
        self._segmenter = segmenter
        self._config = config
        self._progress = progress
        self._as_chat = as_chat
        self._link = link
        self._readers = [SourceReader(source.parts, config, source.columns) for source in sources]
        self._record_counts: Counter[int] = Counter()
        """How many records the first pass has read from each source."""
        self._tokenised = 0
        names = part_names(sources)
        self.reports = [
            SourceReport.of(source.name, reader, names)
            for source, reader in zip(sources, self._readers, strict=True)
        ]
        self.argument_mistakes: Counter[str] = Counter()
        """The first few harmless mistakes in records' template arguments, with their counts."""
        self.processor_fingerprint: str | None = None
        """That of the target's image processor, if any record has an image."""

    def run(self, folder: Path, add: Callable[[TokenisedRecord, RecordLinks], None]) -> None:
        """Give ``add`` every record in order. One that is of no use has no segments.

        The temporary file is made in ``folder``. Raises ``UserError`` if too little of a source is
        usable.
        """
        with tempfile.TemporaryFile("w+", encoding="ascii", dir=folder) as file:
            index = ContinuationIndex(self._copy_records(file))
            file.seek(0)
            tokenise = partial(self._tokenise, index)
            for number, report in enumerate(self.reports):
                lines = islice(file, self._record_counts[number])
                with parallel_map(tokenise, lines) as results:
                    for part, record, links in results:
                        self._count(report, part, record, links)
                        if isinstance(record, BadRecord):
                            record = TokenisedRecord(record.location)
                        add(record, links)
                report.check()
        self._progress("Tokenising", self._tokenised)

    def image_files(self) -> list[dict[str, Any]]:
        """For each source, the image files that its records have named, as JSON."""
        return [reader.images.seen() for reader in self._readers]

    def _copy_records(self, file: IO[str]) -> Iterator[Record]:
        """Write each record as a line of JSON, and yield it."""
        part_numbers = count()
        counts = self._record_counts
        for number, (source, reader) in enumerate(zip(self._sources, self._readers, strict=True)):
            all_bad = True
            for part in source.parts:
                part_number = next(part_numbers)
                for record in reader.read(part):
                    record = self._as_chat(self._segmenter.templated, record)
                    print(json.dumps([part_number, vars(record)]), file=file)
                    counts[number] += 1
                    self._notice_images(record)
                    yield record
                    all_bad &= isinstance(record, BadRecord)
                    hopeless = all_bad and counts[number] == GIVE_UP_AFTER
                    if hopeless and self._config.max_bad_share < 1:
                        return  # The source's report will refuse it.
                    if counts[number] % REPORT_EVERY == 0:
                        self._progress("Reading", counts.total())

    def _notice_images(self, record: Record) -> None:
        """The first image loads the processor, which the workers then inherit."""
        is_first = self.processor_fingerprint is None
        if is_first and isinstance(record, Conversation) and images_in(record.messages):
            self.processor_fingerprint = self._segmenter.processor.fingerprint()

    def _tokenise(self, index: ContinuationIndex, line: str) -> _Result:
        """Tokenise one line of the temporary file. This runs in a worker."""
        part, fields = json.loads(line)
        if "reason" in fields:  # Only a BadRecord has this field.
            return _Result(part, BadRecord(**fields))
        conversation, links = self._link(index, Conversation(**fields))
        record = self._segmenter.tokenise(conversation)
        if isinstance(record, TokenisedRecord):
            for segment in record.segments:
                # The parent process receives all results, and lists would take it several times as
                # long as arrays.
                segment.tokens = array("I", segment.tokens)
        return _Result(part, record, links)

    def _count(
        self,
        report: SourceReport,
        part: int,
        record: TokenisedRecord | BadRecord,
        links: RecordLinks,
    ) -> None:
        report.count(record, part)
        report.has_continuations |= links.extends >= 0
        if isinstance(record, TokenisedRecord):
            mistakes = self.argument_mistakes
            for mistake in record.argument_mistakes:
                if mistake in mistakes or len(mistakes) < _MISTAKES_KEPT:
                    mistakes[mistake] += 1
        self._tokenised += 1
        if self._tokenised % REPORT_EVERY == 0:
            self._progress("Tokenising", self._tokenised)


def part_names(sources: Sequence[ResolvedSource]) -> list[str]:
    """Return the names of the parts of all sources. Stored notes refer to them by number."""
    return [part.name for source in sources for part in source.parts]
