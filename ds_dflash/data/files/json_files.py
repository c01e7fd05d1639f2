"""Rows of JSON Lines and of JSON arrays, read one at a time, each with its line."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from ds_dflash.data.conversations.conversation import MAX_ROW_CHARS, TOO_DEEP, TOO_LARGE, RowError
from ds_dflash.data.files.text_files import numbered_lines, open_text
from ds_dflash.errors import UserError

_DECODER = json.JSONDecoder(strict=False)
_BETWEEN = re.compile(r"[\s,\ufeff\x1a]*")
_CHUNK = 1 << 16
# The names under which exports wrap their array of rows.
_WRAPPER = re.compile(r'\s*\{\s*"(data|rows|records|examples|items|instances|train)"\s*:\s*\[\s*\{')


def json_records(path: Path) -> Iterator[tuple[str, Any]]:
    """Each row's place and its value, or a ``RowError`` in place of the value. The content decides the form."""
    with open_text(path) as file:
        by_line = _is_json_lines(file)
    with open_text(path) as file:
        yield from _lines(file) if by_line else _Document(file, path).records()


def _is_json_lines(file: TextIO) -> bool:
    start = list(islice((line for line in iter(lambda: file.readline(MAX_ROW_CHARS), "") if line.strip()), 2))
    first, second = [*start, "", ""][:2]
    if first.lstrip().startswith("["):
        # A row may be a list of messages, or broken. In an array, a comma or a bracket follows each row.
        open_ended = first.strip() == "[" or first.rstrip().endswith(",")
        whole_line = first.endswith("\n") and bool(second)
        return whole_line and (first.rstrip().endswith("]") or (not open_ended and second.rstrip().endswith("}")))
    if _WRAPPER.match(first):
        return bool(second) and first.endswith("\n") and first.rstrip().endswith("}")
    # An object printed over several lines goes on with a key.
    return not (first.lstrip().startswith("{") and first.endswith("\n") and second.lstrip().startswith('"'))


def _lines(file: TextIO) -> Iterator[tuple[str, Any]]:
    for number, line in numbered_lines(file):
        if isinstance(line, RowError):
            yield f"line {number}", line
            continue
        at = _skip(line, 0)
        while at < len(line):
            try:
                value, at = _DECODER.raw_decode(line, at)
            except RecursionError:
                value, at = RowError(TOO_DEEP), len(line)
            except ValueError as error:
                value, at = RowError(f"it is not valid JSON ({_problem(error)})"), len(line)
            yield f"line {number}", value
            at = _skip(line, at)


def _skip(text: str, at: int) -> int:
    gap = _BETWEEN.match(text, at)
    assert gap
    return gap.end()


def _problem(error: ValueError) -> str:
    return (
        error.msg.removesuffix(" at").removesuffix(" starting")
        if isinstance(error, json.JSONDecodeError)
        else "a number is too long"
    )


class _Document:
    """An array of rows, or rows printed over several lines each. After a mistake no next row can be found."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self._file, self._path = file, path
        self._text, self._at, self._line = file.read(_CHUNK), 0, 1

    def records(self) -> Iterator[tuple[str, Any]]:
        wrapper = _WRAPPER.match(self._text)
        if wrapper:
            self._advance(self._text.index("["))
        count, in_array = 0, False
        while letter := self._peek():
            if letter == ("]" if in_array else "["):
                if in_array and wrapper:
                    return
                in_array = not in_array
                self._advance(self._at + 1)
            else:
                count += 1
                yield f"line {self._line}, row {count}", self._value()
        if in_array:
            raise self._error("the file ends before its array does")

    def _peek(self) -> str:
        """The first letter of whatever comes next, or nothing at the end of the file."""
        while True:
            self._advance(_skip(self._text, self._at))
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except RecursionError:
                raise self._error(TOO_DEEP) from None
            except json.JSONDecodeError as error:
                # Only a mistake at the very end of what has been read may go away with more.
                cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if cut and len(self._text) - self._at > MAX_ROW_CHARS:
                    raise self._error(TOO_LARGE) from None
                if not (cut and self._read_more()):
                    self._advance(error.pos)
                    raise self._error(f"it is not valid JSON ({_problem(error)})") from None
            except ValueError as error:
                raise self._error(_problem(error)) from None
            else:
                too_large = end - self._at > MAX_ROW_CHARS
                self._advance(end)
                return RowError(TOO_LARGE) if too_large else value

    def _read_more(self) -> bool:
        # Doubling keeps the time for a long row in proportion to its length.
        more = self._file.read(max(_CHUNK, len(self._text) - self._at))
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _error(self, reason: str) -> UserError:
        return UserError(
            f"{self._path}, line {self._line}: {reason}. Mend it, or use JSON Lines, where a bad row is skipped."
        )
