"""What the readers of all file formats take and give, and the limits on one record.

A record is one item of a data file: a line of JSON Lines, an element of a JSON array, or a row of a
table. The readers do not interpret it. ``data/conversations`` does.
"""

import re
from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

MAX_RECORD_CHARS = 16_000_000
MAX_IMAGE_BYTES = 32 * 2**20
"""The most that a record's images may have together. They do not count among its characters."""
MAX_IMAGE_CHARS = MAX_IMAGE_BYTES * 4 // 3
"""The same, as base64."""
BASE64_IMAGE_START = "iVBORw0KGgo|/9j/|R0lGOD|UklGR|Qk[0-3].{5}AAAA"
"""A pattern for the start of a PNG, JPEG, GIF, WebP or BMP file in base64."""
MAX_BRACKETS = 500_000
MAX_DEPTH = 64
TOO_LARGE = f"it is longer than the limit of {MAX_RECORD_CHARS:,} characters"
TOO_MANY_BRACKETS = f"it has more opening brackets than the limit of {MAX_BRACKETS:,}"
TOO_DEEP = f"it is nested deeper than the limit of {MAX_DEPTH} levels"

NOT_DECODED = object()
"""Stands in a record for the value of a Parquet or Arrow column that was not decoded."""

Records = Iterator[tuple[str, Any]]
"""Each record's place in its file, such as ``line 3``, with its value or a ``RecordError``."""

Warn = Callable[[str], None]
"""A callback for warnings. Each follows the file's name, so it starts with ``:`` or ``,``."""

_IMAGE_IN_BASE64 = re.compile(rf"(?:{BASE64_IMAGE_START})[\w+/-]*", re.ASCII)
_SEPARATORS = re.compile(r"[\s_-]+")


class RecordError(ValueError):
    """Says why one record cannot be used. The record is skipped, and the reading goes on.

    A reader yields it in place of a record. It may also put it in place of one cell's value. The
    record is then skipped only if that column is used.
    """


def image_chars(text: str) -> int:
    """How many of a text's characters are images in base64."""
    return sum(found.end() - found.start() for found in _IMAGE_IN_BASE64.finditer(text))


def is_too_large(text: str) -> bool:
    """Whether JSON text is beyond the limit on a record, to which its inline images add."""
    if len(text) <= MAX_RECORD_CHARS:
        return False
    return len(text) - min(image_chars(text), MAX_IMAGE_CHARS) > MAX_RECORD_CHARS


@lru_cache(4096)
def column_key(name: str) -> str:
    """Normalise a name, so that ``System Prompt``, ``system_prompt`` and ``systemPrompt`` match."""
    return _SEPARATORS.sub("", name).lower()


@dataclass(frozen=True)
class ColumnKeys:
    """The columns that the caller looks for in a table, each as its ``column_key``."""

    named: Set[str]
    """The columns that the user has named in ``data.columns``."""
    main: Set[str]
    """The columns that can hold a whole example or its prompt, such as ``messages``."""
    header: Set[str]
    """The columns by which a header is recognised. They include ``named`` and ``main``."""
    unique: Set[str]
    """The columns that a table must not have twice."""
    read: Set[str]
    """All columns that may be read from a record that has a named or a main column."""


@dataclass(frozen=True)
class ReadOptions:
    """What the reader of a file format is given beside the file's path."""

    columns: ColumnKeys
    encoding: str | None
    """The encoding of text files that are not Unicode."""
    warn: Warn
    """Is called with a warning for text that is left out, such as a title, or may be misread."""
