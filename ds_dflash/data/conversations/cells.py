"""Checks on single values in a row: text, token ids and nested JSON."""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any

from ds_dflash.data.conversations.conversation import ROLES
from ds_dflash.data.files.records import (
    MAX_BRACKETS,
    MAX_DEPTH,
    MAX_ITEMS,
    TOO_DEEP,
    TOO_MANY,
    RecordError,
)

UNREAD = object()
"""Stands for the value in a column that was not decoded."""
MAX_LITERAL_MARKS = 200_000
"""Characters outside the strings of a Python literal. Python's parser takes a kilobyte for each."""
_STRING = re.compile(r"""u?(?:'(?:[^'\\]++|\\.)*+'?|"(?:[^"\\]++|\\.)*+"?)""", re.DOTALL)
# What is left of a literal without its strings. A prefix or a triple quote would hide more from the count.
_MARKS = re.compile(r"(?:[\s\d\[\]{}(),:.+\-eE]|True|False|None|'(?!'))*+")
_OBJECTS = re.compile(r"""\s*+(\[\s*+)?\{\s*+["']""")
_PLAINLY_STRUCTURE = re.compile(
    r"""\[\{["'](role|from)["']:|\{["']id["']: ?["'](chatcmpl|msg_|resp_)"""
)
_NOT_SAID = ("role", "from", "type", "id", "tool_call_id", "token_ids")
_SWITCHES = {
    "true": True,
    "yes": True,
    "1": True,
    "1.0": True,
    "false": False,
    "no": False,
    "0": False,
    "0.0": False,
}


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Of two values under one key, JSON parsers keep the last. Here neither can be used."""
    found = dict(pairs)
    if len(found) < len(pairs):
        found |= {key: RecordError("is given twice") for key, value in pairs if found[key] != value}
    return found


DECODER = json.JSONDecoder(strict=False, object_pairs_hook=_object)


def too_many_brackets(text: str) -> bool:
    """Millions of empty lists fit in a row, and take seconds and gigabytes to parse."""
    return len(text) > MAX_BRACKETS and text.count("[") + text.count("{") > MAX_BRACKETS


def has_value(value: Any) -> bool:
    """An empty cell is an absent one."""
    return value is not None and value == value and value != ""


def first_of(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    """The first value that is not empty text, else empty text if there is one, else None."""
    found = None
    for key in keys:
        if key in fields and (found := fields[key]) != "":
            break
    return found


def present(mapping: dict[Any, Any]) -> dict[str, Any]:
    """The entries that have a value, under lower-case keys. Tables fill absent fields with null."""
    return {
        str(key).strip().lower(): value
        for key, value in mapping.items()
        # pandas writes an empty cell as NaN, the one value that differs from itself.
        if value is not None and value == value
    }


def as_text(value: Any, what: str) -> str:
    """Text that a tokenizer will take. A number counts, since an answer often is one."""
    if type(value) in (int, float):
        return str(value)
    if isinstance(value, RecordError):
        raise RecordError(f"{what} {value}")
    if not isinstance(value, str):
        raise RecordError(f"{what} must be text, not {type(value).__name__}")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise RecordError(
            f"{what} is not valid Unicode; if the file is not UTF-8, set data.encoding, as to cp1252"
        ) from None
    return value


def unpacked(value: Any, what: str) -> Any:
    """The list or object that a cell holds as JSON, or as the Python literal that pandas writes to CSV."""
    if not isinstance(value, str):
        return value
    if too_many_brackets(value):
        raise RecordError(TOO_MANY)
    try:
        with suppress(ValueError):
            return DECODER.decode(value)
        marks = _STRING.sub("'", value, count=MAX_LITERAL_MARKS)
        if len(marks) <= MAX_LITERAL_MARKS and _MARKS.fullmatch(marks):
            with (
                suppress(ValueError, SyntaxError, TypeError, MemoryError),
                warnings.catch_warnings(action="ignore"),
            ):
                return ast.literal_eval(value.strip())
    except RecursionError:
        raise RecordError(TOO_DEEP) from None
    limit = f", and is past the limit for a Python literal of {MAX_LITERAL_MARKS:,} characters outside its strings"
    raise RecordError(
        f"{what} is text that is not valid JSON{limit * (len(marks) > MAX_LITERAL_MARKS)}"
    )


def structured(value: Any) -> Any:
    """The messages or API reply that a cell holds as text, or why they are broken. Other values stay, JSON included."""
    if not isinstance(value, str) or not _OBJECTS.match(value):
        return value
    try:
        found = unpacked(value, "it")
    except RecordError as error:
        # Loggers and spreadsheets cut long cells.
        return (
            RecordError(f"starts as messages or an API's reply, but {error}")
            if _PLAINLY_STRUCTURE.match(value)
            else value
        )
    items = found if isinstance(found, list) else [found]
    return found if all(_is_message_or_reply(item) for item in items[:MAX_ITEMS]) else value


def _is_message_or_reply(item: Any, depth: int = 3) -> bool:
    if not isinstance(item, dict) or not depth:
        return False
    speaker, error = item.get("role", item.get("from")), item.get("error")
    if isinstance(speaker, str) and speaker.lower() in ROLES:
        return not item.keys().isdisjoint(("content", "value", "tool_calls", "parts"))
    if "outputBodyJson" in item or ("stopReason" in item and "output" in item):
        return True
    if isinstance(item.get("parts"), list) and item.keys() <= {"parts", "role"}:
        return any(isinstance(part, dict) and "text" in part for part in item["parts"][:1])
    if ("finishReason" in item or "finish_reason" in item) and _is_message_or_reply(
        item.get("content"), depth - 1
    ):
        return True
    if item.get("type") == "reasoning" and "summary" in item:
        return True
    if "call_id" in item or "finish_reason" in item or item.get("object") == "response":
        return not item.keys().isdisjoint(("arguments", "output", "message", "delta", "index"))
    if isinstance(error, dict) and "message" in error:
        return item.keys() <= {"error", "type", "request_id"}
    choices = item.get("choices", item.get("candidates"))
    inner = choices[:1] if isinstance(choices, list) else [item.get("body"), item.get("message")]
    return any(_is_message_or_reply(each, depth - 1) for each in inner)


def texts_in(value: Any) -> list[str]:
    """What is said anywhere inside a value, in order, without the roles and the like."""
    found: list[str] = []
    waiting = [value]
    while waiting and len(found) < MAX_ITEMS:
        item = waiting.pop()
        if isinstance(item, dict):
            waiting += [inner for key, inner in reversed(item.items()) if key not in _NOT_SAID]
        elif isinstance(item, list):
            waiting += reversed(item[:MAX_ITEMS])
        elif isinstance(item, str) and (text := item.strip()):
            found.append(text)
    return found


def as_switch(value: Any, what: str) -> bool:
    """True or false, also as a table spells them."""
    switch = (
        _SWITCHES.get(str(value).strip().lower()) if isinstance(value, str | int | float) else None
    )
    if switch is None:
        raise RecordError(f"{what} must be true or false")
    return switch


def one_or_many(value: Any, what: str) -> list[Any]:
    value = unpacked(value, what) if value else None
    return [value] if isinstance(value, dict) else as_list(value or [], what)


def as_list(value: Any, what: str, most: int | None = MAX_ITEMS) -> list[Any]:
    """A list, also from a cell that holds one as text."""
    value = unpacked(value, what)
    if isinstance(value, RecordError):
        raise RecordError(f"{what} {value}")
    if not isinstance(value, list):
        raise RecordError(f"{what} must be a list, not {type(value).__name__}")
    if most and len(value) > most:
        raise RecordError(f"there are more entries in {what} than the limit of {most:,}")
    return value


def as_object(value: Any, what: str) -> dict[str, Any]:
    """An object, also from a cell that holds one as text."""
    value = unpacked(value, what)
    if not isinstance(value, dict):
        raise RecordError(f"{what} must be an object, not {type(value).__name__}")
    return value


def as_ids(value: Any, what: str) -> list[int]:
    ids = as_list(value, what, None)
    if not all(type(item) is int and item >= 0 for item in ids):
        raise RecordError(f"{what} must hold whole numbers from 0")
    return ids


def as_json(value: Any, what: str) -> dict[str, Any]:
    """An object of any shape that is safe to give to a template, which walks it by recursion."""
    value = as_object(value, what)
    level = [value]
    for _ in range(MAX_DEPTH):
        inner = (
            item
            for outer in level
            for item in (outer.values() if isinstance(outer, dict) else outer)
        )
        level = [item for item in inner if isinstance(item, dict | list)]
        if not level:
            break
    else:
        raise RecordError(TOO_DEEP)
    try:
        text = json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError):
        raise RecordError(f"{what} holds a value that JSON has no form for") from None
    as_text(text, what)
    return value
