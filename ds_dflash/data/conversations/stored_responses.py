"""Completing requests that name a ``previous_response_id``, whose conversation only the server held."""

import json
import sqlite3
import weakref
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from ds_dflash.data.conversations.cells import as_text
from ds_dflash.data.conversations.column_names import Columns
from ds_dflash.data.conversations.entries import ChatEntry
from ds_dflash.data.conversations.exchanges import read_exchange
from ds_dflash.data.conversations.fields import Fields
from ds_dflash.data.conversations.layouts import CHAT_LAYOUTS, find_layout
from ds_dflash.data.conversations.omissions import require_no_media
from ds_dflash.data.files.records import MAX_RECORD_CHARS, TOO_LARGE, RecordError
from ds_dflash.errors import UserError


class StoredResponses:
    """Each response's input and output by its id, in a temporary file, since they need not fit in memory."""

    def __init__(self, records: Iterable[tuple[str, Any]], columns: Columns) -> None:
        """``records`` are all rows of the source, with their locations."""
        self._store = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._store.close)
        self._store.execute(
            "CREATE TABLE responses (id TEXT PRIMARY KEY, previous TEXT, entries TEXT)"
        )
        for location, record in records:
            if isinstance(record, dict):
                # A row that cannot be read says so when its turn comes.
                with suppress(RecordError, UserError):
                    self._add(Fields(record, location, columns))

    def conversation(self, response_id: str) -> list[ChatEntry]:
        """All entries up to the end of this response, without the instructions, which a server does not keep."""
        texts: dict[str, str] = {}
        size = 0
        while response_id:
            found = self._store.execute(
                "SELECT previous, entries FROM responses WHERE id = ?", [response_id]
            ).fetchone()
            if found is None:
                raise RecordError(
                    "it continues a previous_response_id that no sound row of this source has"
                )
            previous, text = found
            if text is None or response_id in texts:
                raise RecordError(
                    "it continues a previous_response_id that stands for more than one place in this source"
                )
            size += len(text)
            if size > MAX_RECORD_CHARS:
                raise RecordError(f"with its previous responses, {TOO_LARGE}")
            texts[response_id] = text
            response_id = previous
        return [
            ChatEntry(**entry) for text in reversed(texts.values()) for entry in json.loads(text)
        ]

    def _add(self, fields: Fields) -> None:
        layout = find_layout(fields)
        if layout is None or layout not in CHAT_LAYOUTS:
            return
        require_no_media(fields.cells)
        exchange = read_exchange(layout, fields)
        identifier = exchange.response_id or fields.sign("responseid", "id")
        if not exchange.replied or not isinstance(identifier, str):
            return
        text = json.dumps(
            [vars(entry) for entry in exchange.sent + exchange.written], ensure_ascii=False
        )
        # A row may be logged twice, but an id with two meanings has none.
        self._store.execute(
            "INSERT INTO responses VALUES (?, ?, ?) ON CONFLICT (id) DO UPDATE SET entries = NULL "
            "WHERE entries != excluded.entries OR previous != excluded.previous",
            [as_text(identifier, "its id"), exchange.previous_id, text],
        )
