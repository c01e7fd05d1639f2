"""Rows of JSON Lines and of JSON arrays, read one at a time, each with its line.

Streaming parsers such as ijson refuse a whole array for one NaN, raw tab or broken character. Python's does not.
"""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from ds_dflash.data.conversations.cells import DECODER, too_many_brackets
from ds_dflash.data.files.records import (
    MAX_RECORD_CHARS,
    TOO_DEEP,
    TOO_LARGE,
    TOO_MANY,
    RecordError,
)
from ds_dflash.data.files.text_files import Records, Say, line_records, open_text, unsaid
from ds_dflash.errors import UserError
from ds_dflash.terminal import printable

_GAP = re.compile(r"[\s,\ufeff\x1a]+")
_ROW_ENDS = re.compile(r"[\s,\ufeff\x1a\0]*+([{\[]|\]?\s*$|//|#)")
_CHUNK = 1 << 16
_LINES_THAT_TELL = 100
_ARRAY = re.compile(r'\s*\[\s*([{\[\]"]|$)')
# The names under which exports wrap their array of rows.
_WRAPPER = re.compile(r'\s*\{\s*"(data|rows|records|examples|items|instances|train)"\s*:\s*\[\s*\{')


def json_records(path: Path, encoding: str | None = None, say: Say = unsaid) -> Records:
    """The content decides the form, since either ending is used for both."""
    with open_text(path, encoding) as file:
        by_line = _is_json_lines(file)
        file.seek(0)
        yield from line_records(file, _values) if by_line else _document(file, path, say)


def _is_json_lines(file: TextIO) -> bool:
    """Else it is one document, in which a mistake cannot be skipped. No single line decides, as any may be damaged."""
    lines = (line for line in iter(lambda: file.readline(MAX_RECORD_CHARS), "") if line.strip())
    first = next(lines, "")
    is_array = bool(_ARRAY.match(first) or _WRAPPER.match(first))
    second = next(lines, "") if first.endswith("\n") else ""
    if not second:
        return not is_array
    # An object printed over several lines goes on with a key.
    is_object = first.lstrip().startswith("{") and second.lstrip().startswith('"')
    if _is_whole(first) or not (is_array or is_object):
        return True
    if first.strip() == "{" and second[0].isspace():
        return False
    # In a document, a comma or a closing bracket follows each row.
    last = first
    size = 0
    for line in islice(chain([second], lines), _LINES_THAT_TELL):
        if _is_whole(last) and _is_whole(line):
            return True
        last = line
        size += len(line)
        if size > MAX_RECORD_CHARS:
            return False
    cut_array = is_array and (first.strip() == "[" or first.rstrip().endswith("},"))
    return _is_whole(last) and not cut_array and not next(lines, "")


def _is_whole(line: str) -> bool:
    """Whether it starts and ends as a row on a line of its own does."""
    line = line.strip()
    return line[0] + line[-1] in ("{}", "[]")


def _values(line: str) -> Iterator[Any]:
    if too_many_brackets(line):
        yield RecordError(TOO_MANY)
        return
    at = 0
    while at < len(line):
        if gap := _GAP.match(line, at):
            at = gap.end()
        else:
            value, end = _decode(line, at)
            # An object that a stray brace has ended too soon must not pass for the row.
            if not isinstance(value, RecordError) and not _ROW_ENDS.match(line, end):
                value = RecordError("it is not valid JSON (Extra data)")
            yield value
            at = len(line) if isinstance(value, RecordError) else end


def _document(file: TextIO, path: Path, say: Say) -> Records:
    """An array of rows, or rows printed over several lines each. After a mistake no next row can be found."""
    text = file.read(_CHUNK)
    wrapped = _WRAPPER.match(text)
    at = text.index("[") if wrapped else 0
    line, count, in_array = 1 + text.count("\n", 0, at), 0, False
    while at < len(text):
        if gap := _GAP.match(text, at):
            end = gap.end()
        elif text[at] == ("]" if in_array else "["):
            if in_array and wrapped:
                if "[" in (rest := text[at + 1 :] + file.read(_CHUNK)):
                    shown = printable(" ".join(rest[:200].split()).lstrip(", "), 40)
                    say(
                        f", line {line}: only '{wrapped[1]}' is read; left out what follows it, from {shown}"
                    )
                return
            in_array, end = not in_array, at + 1
        else:
            value, end = _decode(text, at)
            if isinstance(value, RecordError):
                # Only a mistake at the very end of what has been read may go away with more.
                cut = "Unterminated" in str(value) or end > len(text) - 16
                if cut and len(text) - at > MAX_RECORD_CHARS:
                    raise _unreadable(path, line, TOO_LARGE)
                if cut and too_many_brackets(text[at:]):
                    raise _unreadable(path, line, TOO_MANY)
                # Doubling keeps the time for a long row in proportion to its length.
                if cut and (more := file.read(max(_CHUNK, len(text) - at))):
                    text, at = text[at:] + more, 0
                    continue
                within = text.count("\n", at, end)
                raise _unreadable(
                    path,
                    line + within,
                    f"{value}{f', in the row from line {line}' if within else ''}",
                )
            count += 1
            yield (
                f"line {line}, row {count}",
                RecordError(TOO_LARGE) if end - at > MAX_RECORD_CHARS else value,
            )
        line += text.count("\n", at, end)
        text, at = (text, end) if end < len(text) else (file.read(_CHUNK), 0)
    if in_array:
        raise _unreadable(path, line, "the file ends before its array does")


def _decode(text: str, at: int) -> tuple[Any, int]:
    """The value that starts at ``at`` and its end, or a ``RecordError`` and the place of the mistake."""
    try:
        return DECODER.raw_decode(text, at)
    except RecursionError:
        return RecordError(TOO_DEEP), at
    except json.JSONDecodeError as error:
        problem = error.msg.removesuffix(" at").removesuffix(" starting")
        return RecordError(f"it is not valid JSON ({problem})"), error.pos
    except ValueError:
        return RecordError("it is not valid JSON (a number is too long)"), at


def _unreadable(path: Path, line: int, reason: str) -> UserError:
    return UserError(
        f"{path}, line {line}: {reason}. Mend it, or use JSON Lines, where a bad row is skipped."
    )
