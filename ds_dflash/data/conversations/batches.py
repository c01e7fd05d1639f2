"""Joining a batch job's requests with its replies, which come in another file and in any order."""

import json
import sqlite3
import weakref
from collections.abc import Iterable
from typing import Any

from ds_dflash.data.conversations.column_names import MAIN_KEYS, column_key
from ds_dflash.data.files.records import RecordError
from ds_dflash.errors import UserError
from ds_dflash.terminal import printable

_REPLY_KEYS = ("response", "result", "error")


def is_batch_reply(record: Any) -> bool:
    """Whether a row is from the output or error file of OpenAI's, vLLM's or Anthropic's batch API."""
    if (
        not isinstance(record, dict)
        or "custom_id" not in record
        or record.keys().isdisjoint(_REPLY_KEYS)
    ):
        return False
    return {*MAIN_KEYS, "body", "params", "request", "input"}.isdisjoint(map(column_key, record))


class BatchReplies:
    """The replies by ``custom_id``, in a temporary file, since they need not fit in memory."""

    def __init__(self, records: Iterable[tuple[str, Any]]) -> None:
        """``records`` are all rows of the source, with their locations."""
        self._store = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._store.close)
        self._store.execute(
            "CREATE TABLE batch (id TEXT PRIMARY KEY, request TEXT, place TEXT, reply TEXT)"
        )
        for location, record in records:
            if isinstance(record, dict) and "custom_id" in record:
                self._add(location, record)

    def joined(self, record: Any) -> Any:
        """A request with its reply beside it, None for a reply that has a request, and any other row as it is."""
        if not isinstance(record, dict) or "custom_id" not in record:
            return record
        request, _, reply = self._entry(record)
        if is_batch_reply(record):
            return None if request else RecordError("no request in this source has its custom_id")
        if not record.keys().isdisjoint(_REPLY_KEYS):
            return record
        return (
            record | json.loads(reply)
            if reply
            else RecordError("no reply in this source has its custom_id")
        )

    def _entry(self, record: dict[str, Any]) -> tuple[Any, Any, Any]:
        found = self._store.execute(
            "SELECT request, place, reply FROM batch WHERE id = ?", [_id(record)]
        )
        return found.fetchone() or (None, None, None)

    def _add(self, location: str, record: dict[str, Any]) -> None:
        request, place, reply = self._entry(record)
        if is_batch_reply(record):
            earlier, place = place, location
            reply = json.dumps(
                {key: record[key] for key in _REPLY_KEYS if key in record}, default=lambda _: None
            )
        else:
            earlier, request = request, location
        if earlier:
            raise UserError(
                f"{location} has the custom_id {printable(_id(record), 60)}, as {earlier} does, so replies cannot be "
                "matched with requests. Give each batch a folder of its own, and list those in data.train."
            )
        self._store.execute(
            "REPLACE INTO batch VALUES (?, ?, ?, ?)", [_id(record), request, place, reply]
        )


def _id(record: dict[str, Any]) -> str:
    return ascii(record["custom_id"])
