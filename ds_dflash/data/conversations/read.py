"""The one reader of the user's data: a source as conversations, one at a time, with an account of what was left."""

import random
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any, Generic, TypeVar

from ds_dflash.config.data import DataConfig
from ds_dflash.data.conversations.batches import BatchReplies, is_batch_reply
from ds_dflash.data.conversations.column_names import Columns
from ds_dflash.data.conversations.conversation import BadRecord, Conversation
from ds_dflash.data.conversations.entries import ChatEntry
from ds_dflash.data.conversations.layouts import read_record
from ds_dflash.data.conversations.report import ReadReport
from ds_dflash.data.conversations.stored_responses import StoredResponses
from ds_dflash.data.files.formats import records
from ds_dflash.data.files.records import RecordError
from ds_dflash.data.files.sources import Part, resolve
from ds_dflash.data.files.text_files import Say, unsaid
from ds_dflash.errors import UserError, explained

_REMARKS_KEPT = 20
_ROWS_THAT_TELL = 3
_ROWS_SEARCHED = 100


class SourceReader:
    """Reads one source once. With ``prompts_only``, the replies beside the prompts need not be sound."""

    def __init__(
        self,
        parts: Sequence[Part],
        config: DataConfig,
        columns: Columns | None = None,
        prompts_only: bool = False,
    ) -> None:
        self._parts, self.config, self._prompts_only = parts, config, prompts_only
        self._columns = config.columns if columns is None else columns
        self.report = ReadReport.begin(self._columns)
        self.remarks: list[tuple[str, str]] = []
        """On what is in no row, each after the name of its file."""

    @classmethod
    def of(cls, source: str, config: DataConfig, prompts_only: bool = False) -> "SourceReader":
        """For a file, folder, glob or Hub data set."""
        left: list[str] = []
        reader = cls(resolve(source, left.append), config, prompts_only=prompts_only)
        reader.remarks += [("", remark) for remark in left]
        return reader

    def __iter__(self) -> Iterator[Conversation | BadRecord]:
        for part in self._parts:
            yield from self.read(part)

    def read(self, part: Part) -> Iterator[Conversation | BadRecord]:
        """Every row of one part. Each location starts with the part's name."""

        def say(remark: str) -> None:
            if len(self.remarks) < _REMARKS_KEPT and (part.name, remark) not in self.remarks:
                self.remarks.append((part.name, remark))

        if self._prompts_only and part in self._reply_parts:
            say(": left out, since it holds a batch's replies and no prompts.")
            return
        for location, record in self._records(part, say):
            if (
                not self._prompts_only
                and self._replies
                and (record := self._replies.joined(record)) is None
            ):
                continue
            try:
                yield self._conversation(record, location)
            except RecordError as error:
                yield BadRecord(location, str(error))

    def _conversation(self, record: Any, location: str) -> Conversation:
        if isinstance(record, RecordError):
            raise record
        row, layout, fields = read_record(
            record, location, self._columns, self._prompts_only, self._before
        )
        if self.config.system and row.messages and row.messages[0]["role"] != "system":
            row.messages.insert(0, {"role": "system", "content": self.config.system})
            if row.history:
                row = replace(row, history=row.history + 1)
        self.report.add(row, layout, fields)
        return row

    def _records(self, part: Part, say: Say = unsaid) -> Iterator[tuple[str, Any]]:
        with explained(f"Cannot read {part.name}", OSError):
            for place, record in records(part, self._columns, self.config.encoding, say):
                yield f"{part.name}, {place}", record

    @cached_property
    def _reply_parts(self) -> list[Part]:
        """The output files of a batch job."""
        found = []
        for part in (
            self._parts if not self._columns.get("prompt") and not self._columns.get("text") else ()
        ):
            # A file that cannot be read says so when its turn comes.
            with suppress(UserError):
                start = islice(self._records(part), _ROWS_SEARCHED) if part.format == "json" else ()
                sound = (record for _, record in start if isinstance(record, dict))
                found += [part] if any(map(is_batch_reply, islice(sound, _ROWS_THAT_TELL))) else []
        if len(found) == len(self._parts):
            raise UserError(
                f"{found[0].name} holds a batch's replies, but not its prompts. Name a folder or glob that has the "
                "batch's input file too."
            )
        return found

    @cached_property
    def _replies(self) -> BatchReplies | None:
        return BatchReplies(self.all_records()) if self._reply_parts else None

    def all_records(self) -> Iterator[tuple[str, Any]]:
        return (found for part in self._parts for found in self._records(part))

    def _before(self, response_id: str) -> list[ChatEntry]:
        return self._stored.conversation(response_id)

    @cached_property
    def _stored(self) -> StoredResponses:
        """It costs another pass over the source, which few sources need."""
        found = self.all_records()
        if replies := self._replies:
            found = ((location, replies.joined(record)) for location, record in found)
        return StoredResponses(found, self._columns)


_Item = TypeVar("_Item")
_SIZE = 256


class Reservoir(Generic[_Item]):
    """All that is offered is equally likely to be among its ``items``."""

    def __init__(self) -> None:
        self.items: list[_Item] = []
        self._offered = 0
        self._rng = random.Random(0)

    def offer(self, item: _Item) -> None:
        self._offered += 1
        if self._offered <= _SIZE:
            self.items.append(item)
            return
        place = self._rng.randrange(self._offered)
        if place < _SIZE:
            self.items[place] = item
