"""Looking up a record's fields, whatever its columns are called, and tracking which are used.

A *field* is what a column means to us: the field ``prompt`` may be in a column ``question`` or
``instruction``. Use is tracked so that the user can be told which columns were left out.
"""

import copy
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Self

from ds_dflash.data.conversations.column_names import (
    FIELD_OF_KEY,
    MAIN_KEYS,
    REFERENCE_KEYS,
    Columns,
    leaf_key,
)
from ds_dflash.data.conversations.entries import ChatEntry, read_entries
from ds_dflash.data.conversations.media_columns import find_images, holds_something
from ds_dflash.data.conversations.replies import Reply, read_reply
from ds_dflash.data.conversations.values import has_value, parse_cell, parse_if_messages, texts_in
from ds_dflash.data.files.records import RecordError, column_key
from ds_dflash.errors import UserError, setting_name
from ds_dflash.terminal import printable

# A record may lack the column that data.columns names for one of these.
_OPTIONAL_FIELDS = ("tools", "system", "input", "reasoning", "category", "template_args", "images")
# Two columns that could each be one of these must agree.
_CHAT_FIELDS = ("messages", "system", "prompt", "input", "response")
# These columns hold these fields only in a request to Gemini.
_GEMINI_FIELDS = {"contents": "messages", "config": "settings"}
_MAX_REQUEST_DEPTH = 3


class Fields:
    """One record, seen by its fields (``column_names.py`` lists them) instead of its columns.

    A log may nest its request inside a column. The request's keys then count as columns, with
    dotted names such as ``request.messages``.
    """

    def __init__(
        self, record: dict[Any, Any], location: str, columns: Columns, prompts_only: bool = False
    ) -> None:
        self.location = location
        self.columns = columns
        """``data.columns``: the columns that the user has named for some fields."""
        self.prompts_only = prompts_only
        """Whether only the prompts are needed, as by ``generate`` and ``eval``."""
        self.cells: dict[str, Any] = {}
        """The value of each column that has one."""
        self.used: dict[str, None] = {}
        """The columns that have been used, as an ordered set."""
        self.skipped: dict[str, Any] = {}
        """What was passed over inside the used columns, by dotted name."""
        self._candidates: dict[str, list[str]] = {}
        """For each field, the columns that may hold it, best first."""
        self._parsed: dict[str, Any] = {}
        self._replies: dict[str, Reply] = {}
        self._message_entries: list[ChatEntry] | None = None

        find_request = not any(columns.get(field) for field in ("prompt", "text", "input_ids"))
        known = sorted(self._add_cells(record, "", find_request), key=lambda each: each[:2])
        for field, _, name in known:
            self._candidates.setdefault(field, []).append(name)
        if columns:
            self._apply_user_columns(record)
        self._name_of_key = {leaf_key(name): name for name in self.cells}

    def __contains__(self, field: str) -> bool:
        return field in self._candidates

    def name(self, field: str) -> str:
        """The name of the column that holds a field."""
        return self._candidates[field][0]

    def peek(self, field: str) -> Any:
        """Return a field's value, or None, without counting its column as used."""
        return self.cells[self.name(field)] if field in self._candidates else None

    def take(self, field: str) -> Any:
        """Return a field's value, or None, and count its column as used.

        Raises ``UserError`` if another column could as well be the field, and says something else.
        """
        if field not in self._candidates:
            return None
        name = self.name(field)
        value = self.cells[name]
        if field in _CHAT_FIELDS:
            self._require_agreement(field)
        if isinstance(value, RecordError):
            raise RecordError(f"its '{printable(name)}' {value}")
        self.used[name] = None
        return value

    def parsed(self, field: str) -> Any:
        """Like ``peek``, but text that holds messages or an API's reply is parsed."""
        if field not in self._parsed:
            self._parsed[field] = parse_if_messages(self.peek(field))
        return self._parsed[field]

    def reply(self, field: str) -> Reply:
        """Read a field as a reply, without counting its column as used."""
        if field not in self._replies:
            self._replies[field] = read_reply(self.parsed(field))
        return self._replies[field]

    def entries(self, field: str, messages: Any) -> list[ChatEntry]:
        """Make ``ChatEntry`` objects of a field's messages. Unknown keys count as skipped."""
        entries, unknown = read_entries(messages)
        for key, value in unknown.items():
            self.skipped[f"{self.name(field)}.*.{key}"] = value
        return entries

    def message_entries(self) -> list[ChatEntry]:
        """Read the field ``messages``, only once and without counting its column as used."""
        if self._message_entries is None:
            self._message_entries = self.entries("messages", self.peek("messages"))
        return self._message_entries

    @property
    def ignores_images(self) -> bool:
        """Whether ``data.columns`` has turned the column of images off."""
        return self.columns.get("images", "") is None

    def image_column(self, is_document: bool = False) -> str | None:
        """The name of the column that holds images. Raises ``MediaError`` for other media.

        Beside a document, such as a news article, links to media only say where it came from.
        """
        cells = self.cells
        if is_document:
            name = self.find_column("images", "image")
            cells = {name: cells[name]} if name else {}
        found = find_images(cells)
        if "images" not in self.columns:
            return found
        return self.name("images") if holds_something(self.peek("images")) else None

    def find_column(self, *keys: str) -> str:
        """The name of the record's column for the first of these keys that it has, or empty text.

        A key is a name in lower case without separators (``column_key``), such as ``responseid``.
        """
        return next((self._name_of_key[key] for key in keys if key in self._name_of_key), "")

    def find_value(self, *keys: str) -> Any:
        """The value in the column that ``find_column`` gives, or None."""
        name = self.find_column(*keys)
        return self.cells[name] if name else None

    def mark_used(self, name: str) -> None:
        """Count a column as used, though it was not read with ``take``."""
        self.used[name] = None

    def copy(self) -> Self:
        """Make a view of the same record, whose use does not count as use of this one."""
        view = copy.copy(self)
        view.used = {}
        view.skipped = {}
        return view

    def unused(self) -> dict[str, Any]:
        """The columns that were not used, and what was skipped inside the others."""
        unused = {name: value for name, value in self.cells.items() if name not in self.used}
        for name in self.used:
            # A column is in use if a dotted name that leads into it is.
            while name := name.rpartition(".")[0]:
                unused.pop(name, None)
        return unused | self.skipped

    def _require_agreement(self, field: str) -> None:
        best, *others = self._candidates[field]
        for other in others:
            if column_key(other) in REFERENCE_KEYS or _is_copy(self.cells[best], self.cells[other]):
                continue
            raise UserError(
                f"{self.location}: both '{printable(best)}' and '{printable(other)}' could be the "
                f"{field}, and they differ. Say which in {setting_name('data.columns')}, as in "
                f"{{{field}: {printable(other)}}}."
            )

    def _add_cells(
        self, record: dict[Any, Any], prefix: str, find_request: bool
    ) -> Iterator[tuple[str, int, str]]:
        """Add an object's keys to ``cells``, as columns whose names start with ``prefix``.

        Yields the field, the rank among the field's names (0 is best) and the name of each column
        that is known. With ``find_request``, a request that is nested in a column is unpacked too.
        """
        cells = {str(name): value for name, value in record.items() if has_value(value)}
        depth_left = _MAX_REQUEST_DEPTH - prefix.count(".")
        is_gemini = _is_gemini_chat(parse_if_messages(cells.get("contents")))
        find_request = find_request and not is_gemini and _may_nest_request(cells)
        for name, value in cells.items():
            field, rank = FIELD_OF_KEY.get(column_key(name), ("", 0))
            if is_gemini:
                field = _GEMINI_FIELDS.get(name, field)
            settings = object_in(value) if field == "settings" and depth_left > 0 else {}
            if settings:
                yield from self._add_cells(settings, f"{prefix}{name}.", find_request=False)
            elif find_request and field != "response" and _holds_request(value, depth_left):
                yield from self._add_cells(object_in(value), f"{prefix}{name}.", find_request=True)
            else:
                self.cells[prefix + name] = value
                # A flag such as `thinking: true` is not content.
                if field and (not isinstance(value, bool) or field == "enable_thinking"):
                    yield field, rank, prefix + name

    def _apply_user_columns(self, record: dict[Any, Any]) -> None:
        """Let ``data.columns`` override what the names of the columns suggest."""
        found = {
            field: self._follow_path(record, wanted) if wanted else None
            for field, wanted in self.columns.items()
        }
        for field, names in list(self._candidates.items()):
            self._candidates[field] = [name for name in names if name not in found.values()]
            if field in found or not self._candidates[field]:
                del self._candidates[field]
        for field, name in found.items():
            is_optional = field in _OPTIONAL_FIELDS or (field == "response" and self.prompts_only)
            if name:
                self._candidates[field] = [name]
            elif self.columns[field] and not is_optional:
                raise RecordError(
                    f"{setting_name('data.columns')} names '{self.columns[field]}', but the "
                    f"columns with a value are: {printable(', '.join(self.cells))}"
                )

    def _follow_path(self, record: dict[Any, Any], wanted: str) -> str | None:
        """Add the value at a dotted name to ``cells``, and return the record's spelling of it.

        The keys beside each step are added too, so that they are reported if they are not used.
        """
        is_whole_name = any(column_key(str(name)) == column_key(wanted) for name in record)
        steps = [wanted] if is_whole_name else wanted.split(".")
        value: Any = record
        path = ""
        for step in steps:
            with suppress(RecordError):
                value = parse_cell(value, "")
            if isinstance(value, list) and step.isdecimal() and int(step) < len(value):
                name = step
                value = value[int(step)]
            elif isinstance(value, dict):
                inner = {str(name): item for name, item in value.items() if has_value(item)}
                matches = [name for name in inner if column_key(name) == column_key(step)]
                if not matches:
                    return None
                if path:
                    self.cells |= {path + name: item for name, item in inner.items()}
                name = step if step in inner else matches[0]
                value = inner[name]
            else:
                return None
            path += f"{name}."
        if not has_value(value) or isinstance(value, bool):
            return None
        path = path.removesuffix(".")
        self.cells[path] = value
        return path


def _is_gemini_chat(contents: Any) -> bool:
    """Whether ``contents`` holds messages. It is a common name for a document's text too."""
    if not isinstance(contents, list) or not contents:
        return False
    return isinstance(contents[0], dict) and "parts" in contents[0]


def _may_nest_request(cells: dict[str, Any]) -> bool:
    """Whether no column is plainly the example itself."""
    if not MAIN_KEYS.isdisjoint(map(column_key, cells)):
        return False
    # Text under `input` is a prompt, unless it is a request in JSON.
    given = cells.get("input")
    return not isinstance(given, str) or _holds_request(given, _MAX_REQUEST_DEPTH)


def object_in(value: Any) -> dict[Any, Any]:
    """The object that a value is or holds as text. For any other value it is empty."""
    if isinstance(value, str) and value.startswith("{"):
        with suppress(RecordError):
            value = parse_cell(value, "")
    return value if isinstance(value, dict) else {}


def _holds_request(value: Any, depth: int) -> bool:
    """Whether a value is a request to an API, or has one within ``depth`` levels of nesting."""
    if depth < 1:
        return False
    inner = object_in(value)
    if "messages" in inner or _is_gemini_chat(inner.get("contents")):
        return True
    is_for_an_api = "model" in inner or "previous_response_id" in inner
    if is_for_an_api and ("prompt" in inner or "input" in inner):
        return True
    return any(_holds_request(item, depth - 1) for item in inner.values())


def _is_copy(first: Any, second: Any) -> bool:
    """Whether one value is a copy of the other, maybe shortened or inside a template."""
    firsts = texts_in(parse_if_messages(first)) or [str(first)[:100]]
    seconds = texts_in(parse_if_messages(second)) or [str(second)[:100]]
    return any(firsts[end] in seconds[end] or seconds[end] in firsts[end] for end in (0, -1))
