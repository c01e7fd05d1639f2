"""Which of a row's columns holds which field, and which columns are left over."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ds_dflash.data.conversations.cells import has_value, structured, texts_in, unpacked
from ds_dflash.data.conversations.column_names import FIELDS, MAIN_KEYS, Columns, column_key
from ds_dflash.data.conversations.other_apis import is_gemini_chat
from ds_dflash.data.conversations.replies import Reply, read_reply
from ds_dflash.data.files.records import RecordError
from ds_dflash.errors import UserError
from ds_dflash.terminal import printable

_OPTIONAL = ("tools", "system", "input", "reasoning", "category", "template_args")
_SPOKEN = ("messages", "system", "prompt", "input", "response")
REFERENCES = ("solution", "answer")
"""Beside a model's response, these hold what it is marked against."""
_REQUEST_DEPTH = 3
_GEMINI_FIELDS = {"contents": "messages", "config": "settings"}


class Fields:
    """One row. A column counts as used once its field is taken."""

    def __init__(
        self, record: dict[Any, Any], location: str, columns: Columns, prompts_only: bool = False
    ) -> None:
        self.location, self.columns, self.prompts_only = location, columns, prompts_only
        self.cells: dict[str, Any] = {}
        """The columns that have a value, by dotted name."""
        self.unread: dict[str, Any] = {}
        """What was passed over inside the columns that were used."""
        self.used: dict[str, None] = {}
        self._names: dict[str, list[str]] = {}
        searched = not any(columns.get(field) for field in ("prompt", "text", "input_ids"))
        found = sorted(self._open(record, "", searched), key=lambda entry: entry[0])
        for (field, _), name in found:
            self._names.setdefault(field, []).append(name)
        if columns:
            self._follow_names(record)
        self._keys = {column_key(name.rpartition(".")[2]): name for name in self.cells}
        self._parsed: dict[str, Any] = {}
        self._replies: dict[str, Reply] = {}

    def __contains__(self, field: str) -> bool:
        return field in self._names

    def name(self, field: str) -> str:
        return self._names[field][0]

    def peek(self, field: str) -> Any:
        """The field's value or None, without using it."""
        return self.cells[self.name(field)] if field in self._names else None

    def parsed(self, field: str) -> Any:
        """Like ``peek``, but messages or an API's reply in the form of text are parsed."""
        if field not in self._parsed:
            self._parsed[field] = structured(self.peek(field))
        return self._parsed[field]

    def reply(self, field: str) -> Reply:
        """The reply that the field holds, or ``RecordError``."""
        if field not in self._replies:
            self._replies[field] = read_reply(self.parsed(field))
        return self._replies[field]

    def column(self, *keys: str) -> str:
        """The name of the first column that has one of these keys, or empty text."""
        return next((self._keys[key] for key in keys if key in self._keys), "")

    def sign(self, *keys: str) -> Any:
        """That column's value, or None."""
        return self.cells[name] if (name := self.column(*keys)) else None

    def take(self, field: str) -> Any:
        """The field's value or None. It stops the reading if another column has as good a claim."""
        if field not in self._names:
            return None
        name, *others = self._names[field]
        value = self.cells[name]
        for other in others if field in _SPOKEN else ():
            if column_key(other) not in REFERENCES and not _overlap(value, self.cells[other]):
                first, second = printable(name), printable(other)
                raise UserError(
                    f"{self.location}: both '{first}' and '{second}' could be the {field}, and they differ. "
                    f"Say which in data.columns, as in {{{field}: {second}}}."
                )
        if isinstance(value, RecordError):
            raise RecordError(f"its '{printable(name)}' {value}")
        self.used[name] = None
        return value

    def forget(self, field: str) -> None:
        self._names.pop(field, None)

    def left(self) -> dict[str, Any]:
        left = {name: value for name, value in self.cells.items() if name not in self.used}
        for name in self.used if left else ():
            while name := name.rpartition(".")[0]:
                left.pop(name, None)
        return left | self.unread

    def _open(
        self, record: dict[Any, Any], prefix: str, searched: bool
    ) -> Iterator[tuple[tuple[str, int], str]]:
        """Gather the cells, also those of a request that a log has nested, and yield each known one's field."""
        cells = {str(name): value for name, value in record.items() if has_value(value)}
        gemini = is_gemini_chat(structured(cells.get("contents")))
        if searched and (gemini or not MAIN_KEYS.isdisjoint(map(column_key, cells))):
            searched = False
        elif searched and isinstance(given := cells.get("input"), str):
            searched = _holds_request(given, _REQUEST_DEPTH)
        for name, value in cells.items():
            field, rank = FIELDS.get(column_key(name), ("", 0))
            if gemini and name in _GEMINI_FIELDS:
                field = _GEMINI_FIELDS[name]
            if (
                field == "settings"
                and prefix.count(".") < _REQUEST_DEPTH
                and (inner := _object(value))
            ):
                yield from self._open(inner, f"{prefix}{name}.", False)
            elif (
                searched
                and field != "response"
                and _holds_request(value, _REQUEST_DEPTH - prefix.count("."))
            ):
                yield from self._open(_object(value), f"{prefix}{name}.", True)
            else:
                self.cells[prefix + name] = value
                # A flag such as `thinking: true` is not content.
                if field and (not isinstance(value, bool) or field == "enable_thinking"):
                    yield (field, rank), prefix + name

    def _follow_names(self, record: dict[Any, Any]) -> None:
        named = {
            field: name and self._look_up(record, name) for field, name in self.columns.items()
        }
        for field, names in list(self._names.items()):
            self._names[field] = [name for name in names if name not in named.values()]
            if field in named or not self._names[field]:
                del self._names[field]
        for field, name in named.items():
            if name:
                self._names[field] = [name]
            elif (
                self.columns[field]
                and field not in _OPTIONAL
                and not (field == "response" and self.prompts_only)
            ):
                given = printable(", ".join(self.cells))
                raise RecordError(
                    f"data.columns names '{self.columns[field]}', but the columns with a value are: {given}"
                )

    def _look_up(self, record: dict[Any, Any], wanted: str) -> str | None:
        """The row's own spelling of a dotted name. What stands beside its steps becomes cells too."""
        whole = any(column_key(str(name)) == column_key(wanted) for name in record)
        value: Any = record
        path = ""
        for step in [wanted] if whole else wanted.split("."):
            with suppress(RecordError):
                value = unpacked(value, "")
            if isinstance(value, list) and step.isdecimal() and int(step) < len(value):
                name, value = step, value[int(step)]
            elif isinstance(value, dict):
                inner = {str(name): item for name, item in value.items() if has_value(item)}
                alike = [name for name in inner if column_key(name) == column_key(step)]
                if not alike:
                    return None
                if path:
                    self.cells |= {path + name: item for name, item in inner.items()}
                name = step if step in inner else alike[0]
                value = inner[name]
            else:
                return None
            path += f"{name}."
        if not has_value(value) or isinstance(value, bool):
            return None
        self.cells[path[:-1]] = value
        return path[:-1]


def _object(value: Any) -> dict[Any, Any]:
    """Empty for anything but an object, or the text of one."""
    if isinstance(value, str) and value.startswith("{"):
        with suppress(RecordError):
            value = unpacked(value, "")
    return value if isinstance(value, dict) else {}


def _holds_request(value: Any, depth: int) -> bool:
    if depth < 1 or not (inner := _object(value)):
        return False
    if "messages" in inner or is_gemini_chat(inner.get("contents")):
        return True
    if ("model" in inner or "previous_response_id" in inner) and (
        "prompt" in inner or "input" in inner
    ):
        return True
    return any(_holds_request(item, depth - 1) for item in inner.values())


def _overlap(one: Any, other: Any) -> bool:
    """Whether one is a copy of the other, maybe shortened or inside a template."""
    ones, others = (texts_in(structured(value)) or [str(value)[:100]] for value in (one, other))
    return any(ones[end] in others[end] or others[end] in ones[end] for end in (0, -1))
