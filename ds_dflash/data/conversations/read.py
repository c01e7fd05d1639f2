"""Reading a source as a stream of conversations, and sampling such a stream.

Every command reads the user's data through ``SourceReader``.
"""

import random
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any, Generic, Self, TypeVar

from ds_dflash.config.data import DataConfig
from ds_dflash.data.conversations.column_names import Columns, table_columns
from ds_dflash.data.conversations.conversation import BadRecord, Conversation
from ds_dflash.data.conversations.entries import ChatEntry
from ds_dflash.data.conversations.image_places import LoadImage
from ds_dflash.data.conversations.joins import BatchReplies, StoredResponses, is_batch_reply
from ds_dflash.data.conversations.layouts import read_record
from ds_dflash.data.conversations.report import ReadReport
from ds_dflash.data.files.image_loader import SourceImages
from ds_dflash.data.files.records import ReadOptions, RecordError, Records, Warn
from ds_dflash.data.files.sources import Part, resolve
from ds_dflash.errors import UserError, explained

_MAX_REMARKS = 20
# A file is the output of a batch API, such as OpenAI's, if a reply is among the first few JSON
# objects in it. Those are looked for in its first _RECORDS_SEARCHED records.
_OBJECTS_CHECKED = 3
_RECORDS_SEARCHED = 100
_SAMPLE_SIZE = 256
_SAMPLE_BYTES = 2**27

_Item = TypeVar("_Item")


class SourceReader:
    """Yields a ``Conversation`` or a ``BadRecord`` for each record of a source, once.

    A source that cannot be read at all is a ``UserError``. With ``prompts_only``, as for
    ``generate`` and ``eval``, the replies beside the prompts may be missing or broken. ``columns``
    replaces ``config.columns``.
    """

    def __init__(
        self,
        parts: Sequence[Part],
        config: DataConfig,
        columns: Columns | None = None,
        prompts_only: bool = False,
    ) -> None:
        self.config = config
        self._parts = parts
        self._prompts_only = prompts_only
        self._columns = config.columns if columns is None else columns
        self.report = ReadReport.begin(self._columns)
        """The layouts and columns of the records that have been read."""
        self.images = SourceImages(parts, config)
        """Loads the records' images, and knows which files it has looked at."""
        self.remarks: list[tuple[str, str]] = []
        """Warnings about files or lines that were left out, or may have been misread.

        Each is a part's name (empty for the whole source) and the text to print after that name.
        """

    @classmethod
    def of(cls, source: str, config: DataConfig, prompts_only: bool = False) -> Self:
        """Make the reader of a file, folder, glob or Hub data set."""
        warnings: list[str] = []
        reader = cls(resolve(source, warnings.append), config, prompts_only=prompts_only)
        reader.remarks += [("", warning) for warning in warnings]
        return reader

    def __iter__(self) -> Iterator[Conversation | BadRecord]:
        for part in self._parts:
            yield from self.read(part)

    def read(self, part: Part) -> Iterator[Conversation | BadRecord]:
        """Read one of the source's parts. Each location starts with the part's name."""

        def warn(text: str) -> None:
            if len(self.remarks) < _MAX_REMARKS and (part.name, text) not in self.remarks:
                self.remarks.append((part.name, text))

        if self._prompts_only and part in self._batch_outputs:
            warn(": left out, since it holds a batch's replies and no prompts.")
            return
        load_image = self.images.loader(part)
        for location, record in self._records(part, warn):
            if not self._prompts_only and self._batch_replies:
                record = self._batch_replies.join(record)
                if record is None:
                    continue
            try:
                yield self._conversation(record, location, load_image)
            except RecordError as error:
                yield BadRecord(location, str(error))
        if part is self._parts[-1]:
            self.report.require_images(part.name, self._columns)

    def all_records(self) -> Records:
        """Yield the source's records as they are in its files, each with its location."""
        for part in self._parts:
            yield from self._records(part)

    def _records(self, part: Part, warn: Warn = lambda text: None) -> Records:
        options = ReadOptions(table_columns(self._columns), self.config.encoding, warn)
        with explained(f"Cannot read {part.name}", OSError):
            for place, record in part.records(options):
                yield f"{part.name}, {place}", record

    def _conversation(self, record: Any, location: str, load_image: LoadImage) -> Conversation:
        if isinstance(record, RecordError):
            raise record
        conversation, layout, fields = read_record(
            record, location, self._columns, self._prompts_only, self._earlier_entries, load_image
        )
        messages = conversation.messages
        if self.config.system and messages and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self.config.system})
            if conversation.history:
                conversation = replace(conversation, history=conversation.history + 1)
        self.report.add(conversation, layout, fields)
        return conversation

    @cached_property
    def _batch_outputs(self) -> list[Part]:
        """The parts that hold the replies of a batch API, whose requests are in other parts."""
        if self._columns.get("prompt") or self._columns.get("text"):
            return []
        outputs = [part for part in self._parts if self._is_batch_output(part)]
        if len(outputs) == len(self._parts):
            raise UserError(
                f"{outputs[0].name} holds a batch's replies, but not its prompts. "
                "Name a folder or glob that has the batch's input file too."
            )
        return outputs

    def _is_batch_output(self, part: Part) -> bool:
        if part.format == "json":
            # A file that cannot be read is reported when the reading reaches it.
            with suppress(UserError):
                first_records = islice(self._records(part), _RECORDS_SEARCHED)
                objects = (record for _, record in first_records if isinstance(record, dict))
                return any(map(is_batch_reply, islice(objects, _OBJECTS_CHECKED)))
        return False

    @cached_property
    def _batch_replies(self) -> BatchReplies | None:
        return BatchReplies(self.all_records()) if self._batch_outputs else None

    def _earlier_entries(self, response_id: str) -> list[ChatEntry]:
        """Look up the chat that a request to OpenAI's Responses API continues."""
        return self._stored_responses.conversation(response_id)

    @cached_property
    def _stored_responses(self) -> StoredResponses:
        """The source's responses by id, indexed on first use: few sources need this extra pass."""
        responses = StoredResponses(self._columns)
        replies = self._batch_replies
        for part in self._parts:
            records = self._records(part)
            if replies:
                records = ((location, replies.join(record)) for location, record in records)
            responses.index(records, self.images.loader(part))
        return responses


class Reservoir(Generic[_Item]):
    """Keeps a uniform, seeded sample of a stream of unknown length in ``items``."""

    def __init__(self) -> None:
        self.items: list[_Item] = []
        self._sizes: list[int] = []
        self._capacity = _SAMPLE_SIZE
        self._offered = 0
        self._rng = random.Random(0)

    def offer(self, item: _Item, size: int = 0) -> None:
        """Consider the stream's next item. The sample shrinks if its sizes, in bytes, are large."""
        self._offered += 1
        if self._offered <= self._capacity:
            self.items.append(item)
            self._sizes.append(size)
        else:
            index = self._rng.randrange(self._offered)
            if index < self._capacity:
                self.items[index] = item
                self._sizes[index] = size
        while size and sum(self._sizes) > _SAMPLE_BYTES:
            index = self._rng.randrange(len(self.items))
            del self.items[index], self._sizes[index]
            self._capacity = len(self.items)
