"""Completing a record from others in the same source.

A *batch* here is a file of requests for a batch API, such as OpenAI's. Its replies come in another
file, and are matched to the requests by ``custom_id``. And a request to OpenAI's Responses API may
name an earlier response in place of its history. In both cases the records can come in any order
and need not fit in memory, so they are indexed in a temporary SQLite file.
"""

import json
import sqlite3
import weakref
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from ds_dflash.data.conversations.additions import with_images
from ds_dflash.data.conversations.column_names import MAIN_KEYS, Columns
from ds_dflash.data.conversations.entries import ChatEntry
from ds_dflash.data.conversations.fields import Fields
from ds_dflash.data.conversations.image_places import LoadImage
from ds_dflash.data.conversations.layouts import ChatLayout, find_layout
from ds_dflash.data.conversations.values import as_text
from ds_dflash.data.files.records import (
    MAX_IMAGE_CHARS,
    MAX_RECORD_CHARS,
    TOO_LARGE,
    RecordError,
    column_key,
    image_chars,
)
from ds_dflash.errors import UserError
from ds_dflash.terminal import printable

_BATCH_REPLY_KEYS = ("response", "result", "error")
_BATCH_REQUEST_KEYS = MAIN_KEYS | {"body", "params", "request", "input"}


def _temporary_database(owner: object, table: str) -> sqlite3.Connection:
    """Create a database with one table, which is deleted with ``owner``."""
    database = sqlite3.connect("", check_same_thread=False)
    weakref.finalize(owner, database.close)
    database.execute(f"CREATE TABLE {table}")
    return database


def is_batch_reply(record: Any) -> bool:
    """Whether a record is from the output or error file of a batch of OpenAI, vLLM or Anthropic."""
    if not _is_of_a_batch(record) or record.keys().isdisjoint(_BATCH_REPLY_KEYS):
        return False
    return _BATCH_REQUEST_KEYS.isdisjoint(map(column_key, record))


def _is_of_a_batch(record: Any) -> bool:
    return isinstance(record, dict) and "custom_id" in record


def _custom_id(record: dict[str, Any]) -> str:
    return ascii(record["custom_id"])


class BatchReplies:
    """An index of a batch's requests and replies by ``custom_id``."""

    def __init__(self, records: Iterable[tuple[str, Any]]) -> None:
        """Index all records of a source, which come with their locations."""
        self._database = _temporary_database(
            self, "batch (id TEXT PRIMARY KEY, request_at TEXT, reply_at TEXT, reply TEXT)"
        )
        for location, record in records:
            if _is_of_a_batch(record):
                self._add(location, record)

    def join(self, record: Any) -> Any:
        """Return a batch's request with its reply added, or None for a reply that has a request.

        A request or a reply that lacks the other becomes a ``RecordError``. Any other record is
        returned as it is.
        """
        if not _is_of_a_batch(record):
            return record
        request_at, _, reply = self._look_up(record)
        if is_batch_reply(record):
            if request_at:
                return None
            return RecordError("no request in this source has its custom_id")
        if not record.keys().isdisjoint(_BATCH_REPLY_KEYS):
            return record
        if not reply:
            return RecordError("no reply in this source has its custom_id")
        return record | json.loads(reply)

    def _look_up(self, record: dict[str, Any]) -> tuple[Any, Any, Any]:
        """Find the locations of the request and the reply with this record's id, and the reply."""
        cursor = self._database.execute(
            "SELECT request_at, reply_at, reply FROM batch WHERE id = ?", [_custom_id(record)]
        )
        return cursor.fetchone() or (None, None, None)

    def _add(self, location: str, record: dict[str, Any]) -> None:
        request_at, reply_at, reply = self._look_up(record)
        if is_batch_reply(record):
            duplicate_at = reply_at
            reply_at = location
            outcome = {key: record[key] for key in _BATCH_REPLY_KEYS if key in record}
            reply = json.dumps(outcome, default=lambda _: None)
        else:
            duplicate_at = request_at
            request_at = location
        if duplicate_at:
            raise UserError(
                f"{location} has the custom_id {printable(_custom_id(record), 60)}, as "
                f"{duplicate_at} does, so replies cannot be matched with requests. "
                "Give each batch a folder of its own, and list those in data.train."
            )
        self._database.execute(
            "REPLACE INTO batch VALUES (?, ?, ?, ?)",
            [_custom_id(record), request_at, reply_at, reply],
        )


class StoredResponses:
    """An index of each response's input and output by its id, as the Responses API keeps one."""

    def __init__(self, columns: Columns) -> None:
        self._columns = columns
        self._database = _temporary_database(
            self, "responses (id TEXT PRIMARY KEY, previous TEXT, entries TEXT)"
        )

    def index(self, records: Iterable[tuple[str, Any]], load_image: LoadImage) -> None:
        """Add the records of one part, which come with their locations."""
        for location, record in records:
            if isinstance(record, dict):
                # A record that cannot be read is reported when the reading reaches it.
                with suppress(RecordError, UserError):
                    self._add(Fields(record, location, self._columns), load_image)

    def conversation(self, response_id: str) -> list[ChatEntry]:
        """Collect the chat's entries (its messages) from its start to the end of a response.

        The API's system prompt, ``instructions``, is not among them, since a server does not carry
        it over to the next request.
        """
        newest_first: dict[str, str] = {}
        size = 0
        image_size = 0
        while response_id:
            found = self._database.execute(
                "SELECT previous, entries FROM responses WHERE id = ?", [response_id]
            ).fetchone()
            if found is None:
                raise RecordError(
                    "it continues a previous_response_id that no valid record of this source has"
                )
            previous_id, entries = found
            if entries is None or response_id in newest_first:
                raise RecordError(
                    "it continues a previous_response_id that stands for more than one place in "
                    "this source"
                )
            size += len(entries)
            image_size += image_chars(entries) if '"parts"' in entries else 0
            if size - min(image_size, MAX_IMAGE_CHARS) > MAX_RECORD_CHARS:
                raise RecordError(f"with its previous responses, {TOO_LARGE}")
            newest_first[response_id] = entries
            response_id = previous_id
        oldest_first = map(json.loads, reversed(newest_first.values()))
        return [ChatEntry(**entry) for entries in oldest_first for entry in entries]

    def _add(self, fields: Fields, load_image: LoadImage) -> None:
        layout = find_layout(fields)
        if not isinstance(layout, ChatLayout):
            return
        exchange = layout.read(fields)
        response_id = exchange.response_id or fields.find_value("responseid", "id")
        if not exchange.has_reply or not isinstance(response_id, str):
            return
        exchange = with_images(exchange, fields, load_image)
        entries = [vars(entry) for entry in exchange.sent + exchange.written]
        text = json.dumps(entries, ensure_ascii=False)
        # A record may be logged twice, but an id with two meanings cannot be used: NULL marks it.
        self._database.execute(
            "INSERT INTO responses VALUES (?, ?, ?) ON CONFLICT (id) DO UPDATE SET entries = NULL "
            "WHERE entries != excluded.entries OR previous != excluded.previous",
            [as_text(response_id, "its id"), exchange.previous_id, text],
        )
