"""Checking and converting single values of a record: text, token ids and nested JSON.

A function with a parameter ``what`` raises ``RecordError`` for a wrong value. ``what`` is how the
error's message refers to the value, such as "the prompt".
"""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any

from ds_dflash.data.conversations.conversation import ROLES
from ds_dflash.data.files.json_files import DECODER, too_many_brackets
from ds_dflash.data.files.records import MAX_DEPTH, TOO_DEEP, TOO_MANY_BRACKETS, RecordError
from ds_dflash.errors import setting_name

# The most messages, parts, tools or calls in one list.
_MAX_ITEMS = 100_000
# The most characters outside the strings of a Python literal. Python's parser takes a kilobyte of
# memory for each.
_MAX_LITERAL_SYNTAX = 200_000
_PYTHON_STRING = re.compile(r"""u?(?:'(?:[^'\\]++|\\.)*+'?|"(?:[^"\\]++|\\.)*+"?)""", re.DOTALL)
# This is all that a literal may have once each string is replaced by one quotation mark. A string
# prefix such as f, or a triple quote, could hide syntax from the count for _MAX_LITERAL_SYNTAX.
_LITERAL_SYNTAX = re.compile(r"(?:[\s\d\[\]{}(),:.+\-eE]|True|False|None|'(?!'))*+")
_STARTS_AS_OBJECTS = re.compile(r"""\s*+(\[\s*+)?\{\s*+["']""")
_STARTS_AS_MESSAGES_OR_REPLY = re.compile(
    r"""\[\{["'](role|from)["']:|\{["']id["']: ?["'](chatcmpl|msg_|resp_)"""
)
_METADATA_KEYS = ("role", "from", "type", "id", "tool_call_id", "token_ids")
_TRUE = ("true", "yes", "1", "1.0")
_FALSE = ("false", "no", "0", "0.0")


def has_value(value: Any) -> bool:
    """Whether a value is present. None, NaN and empty text all count as absent."""
    return value is not None and value == value and value != ""


def first_of(mapping: dict[str, Any], keys: tuple[str, ...]) -> Any:
    """The first value under ``keys`` that is not empty text, else empty text if any, else None."""
    value = None
    for key in keys:
        if key in mapping:
            value = mapping[key]
            if value != "":
                break
    return value


def normalise_keys(mapping: dict[Any, Any]) -> dict[str, Any]:
    """Copy an object with its keys in lower case, and without the nulls that tables fill in."""
    return {
        str(key).strip().lower(): value
        for key, value in mapping.items()
        # pandas writes an empty cell as NaN, the one value that differs from itself.
        if value is not None and value == value
    }


def as_text(value: Any, what: str) -> str:
    """Convert to text that a tokenizer takes. A number counts, since an answer often is one."""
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
            f"{what} is not valid Unicode; if the file is not UTF-8, set "
            f"{setting_name('data.encoding')}, as to cp1252"
        ) from None
    return value


def as_bool(value: Any, what: str) -> bool:
    """Convert to true or false, also from the ways in which a table spells them."""
    word = str(value).strip().lower() if isinstance(value, str | int | float) else None
    if word not in _TRUE + _FALSE:
        raise RecordError(f"{what} must be true or false")
    return word in _TRUE


def as_list(value: Any, what: str, max_items: int | None = _MAX_ITEMS) -> list[Any]:
    """Convert to a list, also from a cell that holds one as text."""
    value = parse_cell(value, what)
    if isinstance(value, RecordError):
        raise RecordError(f"{what} {value}")
    if not isinstance(value, list):
        raise RecordError(f"{what} must be a list, not {type(value).__name__}")
    if max_items and len(value) > max_items:
        raise RecordError(f"there are more entries in {what} than the limit of {max_items:,}")
    return value


def one_or_many(value: Any, what: str) -> list[Any]:
    """Convert nothing, one object or a list to a list."""
    value = parse_cell(value, what) if value else None
    return [value] if isinstance(value, dict) else as_list(value or [], what)


def as_object(value: Any, what: str) -> dict[str, Any]:
    """Convert to an object, also from a cell that holds one as text."""
    value = parse_cell(value, what)
    if not isinstance(value, dict):
        raise RecordError(f"{what} must be an object, not {type(value).__name__}")
    return value


def as_ids(value: Any, what: str) -> list[int]:
    """Convert to a list of token ids."""
    ids = as_list(value, what, max_items=None)
    if not all(type(item) is int and item >= 0 for item in ids):
        raise RecordError(f"{what} must hold whole numbers from 0")
    return ids


def as_json(value: Any, what: str) -> dict[str, Any]:
    """Convert to an object that JSON can hold, and that is shallow enough for a chat template.

    A template walks the object recursively.
    """
    value = as_object(value, what)
    _check_depth(value)
    try:
        text = json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError):
        raise RecordError(f"{what} holds a value that JSON cannot express") from None
    # This only checks that the text is valid Unicode.
    as_text(text, what)
    return value


def _check_depth(value: dict[str, Any]) -> None:
    containers: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        children: list[Any] = []
        for container in containers:
            children += container.values() if isinstance(container, dict) else container
        containers = [child for child in children if isinstance(child, dict | list)]
        if not containers:
            return
    raise RecordError(TOO_DEEP)


def parse_cell(value: Any, what: str) -> Any:
    """Parse text as JSON, or as the Python literal that pandas writes to CSV. Other values stay."""
    if not isinstance(value, str):
        return value
    if too_many_brackets(value):
        raise RecordError(TOO_MANY_BRACKETS)
    try:
        with suppress(ValueError):
            return DECODER.decode(value)
        return _parse_literal(value, what)
    except RecursionError:
        raise RecordError(TOO_DEEP) from None


def _parse_literal(text: str, what: str) -> Any:
    problem = f"{what} is text that is not valid JSON"
    syntax = _PYTHON_STRING.sub("'", text, count=_MAX_LITERAL_SYNTAX)
    if len(syntax) > _MAX_LITERAL_SYNTAX:
        raise RecordError(
            f"{problem}, and is past the limit for a Python literal of {_MAX_LITERAL_SYNTAX:,} "
            "characters outside its strings"
        )
    if _LITERAL_SYNTAX.fullmatch(syntax):
        with (
            suppress(ValueError, SyntaxError, TypeError, MemoryError),
            warnings.catch_warnings(action="ignore"),
        ):
            return ast.literal_eval(text.strip())
    raise RecordError(problem)


def parse_if_messages(value: Any) -> Any:
    """Parse text that holds messages or an API's reply.

    Any other value stays as it is, since an answer may itself be JSON. Text that plainly starts as
    messages or a reply but is broken, as when a logger has cut it, becomes a ``RecordError``.
    """
    if not isinstance(value, str) or not _STARTS_AS_OBJECTS.match(value):
        return value
    try:
        parsed = parse_cell(value, "it")
    except RecordError as error:
        if _STARTS_AS_MESSAGES_OR_REPLY.match(value):
            return RecordError(f"starts as messages or an API's reply, but {error}")
        return value
    items = parsed if isinstance(parsed, list) else [parsed]
    return parsed if all(map(_is_message_or_reply, items[:_MAX_ITEMS])) else value


def _is_message_or_reply(item: Any, depth: int = 3) -> bool:
    if not isinstance(item, dict) or not depth:
        return False
    role = item.get("role", item.get("from"))
    if isinstance(role, str) and role.lower() in ROLES:
        return not item.keys().isdisjoint(("content", "value", "tool_calls", "parts"))
    # Bedrock's reply.
    if "outputBodyJson" in item or ("stopReason" in item and "output" in item):
        return True
    # Gemini's message, and its candidate: one of a reply's alternative answers.
    if isinstance(item.get("parts"), list) and item.keys() <= {"parts", "role"}:
        return any(isinstance(part, dict) and "text" in part for part in item["parts"][:1])
    has_finish_reason = "finishReason" in item or "finish_reason" in item
    if has_finish_reason and _is_message_or_reply(item.get("content"), depth - 1):
        return True
    # A choice of OpenAI's chat API, a reply of its Responses API, and the items of such a reply.
    if item.get("type") == "reasoning" and "summary" in item:
        return True
    if "call_id" in item or "finish_reason" in item or item.get("object") == "response":
        return not item.keys().isdisjoint(("arguments", "output", "message", "delta", "index"))
    error = item.get("error")
    if isinstance(error, dict) and "message" in error:
        return item.keys() <= {"error", "type", "request_id"}
    choices = item.get("choices", item.get("candidates"))
    inner = choices[:1] if isinstance(choices, list) else [item.get("body"), item.get("message")]
    return any(_is_message_or_reply(each, depth - 1) for each in inner)


def texts_in(value: Any) -> list[str]:
    """Collect the texts at any depth of a value, in order, without roles, types and ids."""
    texts: list[str] = []
    stack = [value]
    while stack and len(texts) < _MAX_ITEMS:
        item = stack.pop()
        if isinstance(item, dict):
            stack += [inner for key, inner in reversed(item.items()) if key not in _METADATA_KEYS]
        elif isinstance(item, list):
            stack += reversed(item[:_MAX_ITEMS])
        elif isinstance(item, str) and item.strip():
            texts.append(item.strip())
    return texts
