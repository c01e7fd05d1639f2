"""Reading JSON Lines and JSON arrays one record at a time, each with its line number.

Python's own parser does the work. Streaming parsers such as ijson refuse a whole array for one NaN,
raw tab or broken character.
"""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from ds_dflash.data.files.records import (
    MAX_BRACKETS,
    MAX_RECORD_CHARS,
    TOO_DEEP,
    TOO_LARGE,
    TOO_MANY_BRACKETS,
    ReadOptions,
    RecordError,
    Records,
    Warn,
    is_too_large,
)
from ds_dflash.data.files.text_files import line_records, open_text, read_line
from ds_dflash.errors import UserError
from ds_dflash.terminal import printable

# Whitespace, commas, byte-order marks and the end-of-file character of DOS may separate records.
_SEPARATOR = re.compile(r"[\s,\ufeff\x1a]+")
# On its line, a record is followed by another, by the line's end or by a comment.
_AFTER_A_RECORD = re.compile(r"[\s,\ufeff\x1a\0]*+([{\[]|\]?\s*$|//|#)")
_ARRAY = re.compile(r'\s*\[\s*([{\[\]"]|$)')
# Some tools write one object, with the array of records under one of these keys.
_WRAPPED_ARRAY = re.compile(
    r'\s*\{\s*"(data|rows|records|examples|items|instances|train)"\s*:\s*\[\s*\{'
)
_CHUNK = 1 << 16
_LINES_SAMPLED = 100


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object. A key that is given two different values gets a ``RecordError``."""
    built = dict(pairs)
    if len(built) < len(pairs):
        built |= {key: RecordError("is given twice") for key, value in pairs if built[key] != value}
    return built


DECODER = json.JSONDecoder(strict=False, object_pairs_hook=_object)


def too_many_brackets(text: str) -> bool:
    """Whether JSON text has so many lists and objects that parsing takes seconds and gigabytes."""
    return len(text) > MAX_BRACKETS and text.count("[") + text.count("{") > MAX_BRACKETS


def json_records(path: Path, options: ReadOptions) -> Records:
    """Read JSON Lines or a JSON document. The content decides, not the file's ending."""
    with open_text(path, options.encoding) as file:
        is_json_lines = _is_json_lines(file)
        file.seek(0)
        if is_json_lines:
            yield from line_records(file, _records_in_line)
        else:
            yield from _DocumentReader(file, path, options.warn).records()


def _is_json_lines(file: TextIO) -> bool:
    """Whether each record has a line of its own, so that a damaged one can be skipped.

    Otherwise the file is a *document*: an array, or records that each span several lines. No single
    line decides, since any may be the damaged one.
    """
    lines = (line for line in iter(lambda: read_line(file), "") if line.strip())
    first = next(lines, "")
    second = next(lines, "") if first.endswith("\n") else ""
    opens_array = bool(_ARRAY.match(first) or _WRAPPED_ARRAY.match(first))
    if not second:
        return not opens_array
    # An object that is printed over several lines goes on with a key.
    opens_object = first.lstrip().startswith("{") and second.lstrip().startswith('"')
    if _is_whole_record(first) or not (opens_array or opens_object):
        return True
    if first.strip() == "{" and second[0].isspace():
        return False
    # In a document a comma follows each record but the last, so no two lines in a row are whole.
    previous = first
    size = 0
    for line in islice(chain([second], lines), _LINES_SAMPLED):
        if _is_whole_record(previous) and _is_whole_record(line):
            return True
        previous = line
        size += len(line)
        if size > MAX_RECORD_CHARS:
            return False
    # A short file that ends with a whole record is damaged JSON Lines, or an array that was cut.
    is_cut_array = opens_array and (first.strip() == "[" or first.rstrip().endswith("},"))
    return _is_whole_record(previous) and not is_cut_array and not next(lines, "")


def _is_whole_record(line: str) -> bool:
    line = line.strip()
    return line[0] + line[-1] in ("{}", "[]")


def _records_in_line(line: str) -> Iterator[Any]:
    """Yield the values in a line, up to its first mistake."""
    if too_many_brackets(line):
        yield RecordError(TOO_MANY_BRACKETS)
        return
    start = 0
    while start < len(line):
        separator = _SEPARATOR.match(line, start)
        if separator:
            start = separator.end()
            continue
        value, start = _decode(line, start)
        # An object that a stray brace has ended too soon must not pass for the record.
        if not isinstance(value, RecordError) and not _AFTER_A_RECORD.match(line, start):
            value = RecordError("it is not valid JSON (Extra data)")
        yield value
        if isinstance(value, RecordError):
            return


class _UnterminatedString(RecordError):
    """The text ends inside a string."""


def _decode(text: str, start: int) -> tuple[Any, int]:
    """Decode the value at ``start``. Returns it and its end, or an error and where that lies."""
    try:
        return DECODER.raw_decode(text, start)
    except RecursionError:
        return RecordError(TOO_DEEP), start
    except json.JSONDecodeError as error:
        problem = error.msg.removesuffix(" at").removesuffix(" starting")
        kind = _UnterminatedString if problem == "Unterminated string" else RecordError
        return kind(f"it is not valid JSON ({problem})"), error.pos
    except ValueError:
        return RecordError("it is not valid JSON (a number is too long)"), start


class _DocumentReader:
    """Streams the records of an array, or records that are each printed over several lines.

    A syntax error stops the reading, since the start of the next record cannot be found.
    """

    def __init__(self, file: TextIO, path: Path, warn: Warn) -> None:
        self._file = file
        self._path = path
        self._warn = warn
        self._buffer = file.read(_CHUNK)
        self._position = 0
        self._line = 1

    def records(self) -> Records:
        wrapper = _WRAPPED_ARRAY.match(self._buffer)
        if wrapper:
            self._advance(self._buffer.index("["))
        count = 0
        in_array = False
        while self._position < len(self._buffer):
            separator = _SEPARATOR.match(self._buffer, self._position)
            if separator:
                self._advance(separator.end())
            elif self._buffer[self._position] == ("]" if in_array else "["):
                if in_array and wrapper:
                    self._warn_of_other_arrays(wrapper[1])
                    return
                in_array = not in_array
                self._advance(self._position + 1)
            else:
                record, end = self._next_value()
                is_long = end - self._position > MAX_RECORD_CHARS
                if is_long and is_too_large(self._buffer[self._position : end]):
                    record = RecordError(TOO_LARGE)
                count += 1
                yield f"line {self._line}, record {count}", record
                self._advance(end)
        if in_array:
            raise self._error(self._line, "the file ends before its array does")

    def _advance(self, end: int) -> None:
        self._line += self._buffer.count("\n", self._position, end)
        self._position = end
        if end >= len(self._buffer):
            self._buffer = self._file.read(_CHUNK)
            self._position = 0

    def _next_value(self) -> tuple[Any, int]:
        """Decode one value, reading on until it is whole. Returns it and its end in the buffer."""
        while True:
            value, end = _decode(self._buffer, self._position)
            if not isinstance(value, RecordError):
                return value, end
            # Only an error at the very end of the buffer may go away with more text.
            may_be_cut = isinstance(value, _UnterminatedString) or end > len(self._buffer) - 16
            if may_be_cut and self._read_more():
                continue
            lines_into_record = self._buffer.count("\n", self._position, end)
            reason = str(value)
            if lines_into_record:
                reason += f", in the record from line {self._line}"
            raise self._error(self._line + lines_into_record, reason)

    def _read_more(self) -> bool:
        """Extend the buffer. Returns False at the end of the file."""
        pending = self._buffer[self._position :]
        if is_too_large(pending):
            raise self._error(self._line, TOO_LARGE)
        if too_many_brackets(pending):
            raise self._error(self._line, TOO_MANY_BRACKETS)
        # Doubling keeps the time for a long record in proportion to its length.
        more = self._file.read(max(_CHUNK, len(pending)))
        if more:
            self._buffer = pending + more
            self._position = 0
        return bool(more)

    def _warn_of_other_arrays(self, key: str) -> None:
        rest = self._buffer[self._position + 1 :] + self._file.read(_CHUNK)
        if "[" in rest:
            shown = printable(" ".join(rest[:200].split()).lstrip(", "), 40)
            self._warn(
                f", line {self._line}: only '{key}' is read; left out what follows it, from {shown}"
            )

    def _error(self, line: int, reason: str) -> UserError:
        return UserError(
            f"{self._path}, line {line}: {reason}. "
            "Mend it, or use JSON Lines, where a bad record is skipped."
        )
