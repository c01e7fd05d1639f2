"""Checks on single values in a row: text, token ids and nested JSON."""

import ast
import json
import warnings
from contextlib import suppress
from typing import Any

from ds_dflash.data.conversations.conversation import MAX_DEPTH, TOO_DEEP, RowError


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
    if not isinstance(value, str):
        raise RowError(f"{what} must be text, not {type(value).__name__}")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise RowError(f"{what} is not valid Unicode; save the file as UTF-8") from None
    return value


def unpacked(value: Any, what: str) -> Any:
    """The list or object that a cell holds as JSON, or as the Python literal that pandas writes to CSV."""
    if not isinstance(value, str):
        return value
    try:
        with suppress(ValueError):
            return json.loads(value, strict=False)
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(value.strip())
    except RecursionError:
        raise RowError(TOO_DEEP) from None
    except (ValueError, SyntaxError, TypeError, MemoryError):
        raise RowError(f"{what} is text that is not valid JSON") from None


def as_list(value: Any, what: str) -> list[Any]:
    """A list, also from a cell that holds one as text."""
    value = unpacked(value, what)
    if not isinstance(value, list):
        raise RowError(f"{what} must be a list, not {type(value).__name__}")
    return value


def as_object(value: Any, what: str) -> dict[str, Any]:
    """An object, also from a cell that holds one as text."""
    value = unpacked(value, what)
    if not isinstance(value, dict):
        raise RowError(f"{what} must be an object, not {type(value).__name__}")
    return value


def as_ids(value: Any, what: str) -> list[int]:
    ids = as_list(value, what)
    if not all(type(item) is int and item >= 0 for item in ids):
        raise RowError(f"{what} must hold whole numbers from 0")
    return ids


def as_json(value: Any, what: str) -> dict[str, Any]:
    """An object of any shape that is safe to give to a template, which walks it by recursion."""
    value = as_object(value, what)
    level = [value]
    for _ in range(MAX_DEPTH):
        inner = (item for outer in level for item in (outer.values() if isinstance(outer, dict) else outer))
        level = [item for item in inner if isinstance(item, dict | list)]
        if not level:
            break
    else:
        raise RowError(TOO_DEEP)
    try:
        text = json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError):
        raise RowError(f"{what} holds a value that JSON has no form for") from None
    as_text(text, what)
    return value
