"""Opening a text file in any compression and encoding, and reading lines of bounded length."""

import codecs
import io
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TextIO

from xopen import xopen

from ds_dflash.data.files.records import (
    MAX_RECORD_CHARS,
    TOO_LARGE,
    ReadOptions,
    RecordError,
    Records,
    is_too_large,
)
from ds_dflash.errors import UserError, explained

# The first bytes of files that are often mistaken for text, each with what to tell the user.
_NOT_TEXT = {
    b"PK\x03\x04": "is a ZIP archive or a workbook; unpack it, or give it the ending .xlsx",
    b"\xd0\xcf\x11\xe0": "is a spreadsheet in an old format; save it as .xlsx or CSV",
    b"PAR1": "is Parquet; give it the ending .parquet",
    b"version https://git-lfs": "is a Git LFS pointer; fetch the data with `git lfs pull`",
}
_UTF8_JSON_LINES = re.compile(rb'[}\]]\r?\n(\{"|\[\{)')
_LONGEST_SKIPPED_LINE = 8 * MAX_RECORD_CHARS
_CHUNK = 1 << 20


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[TextIO]:
    """Open a file as text. Its first bytes decide the compression and the form of Unicode.

    ``encoding`` is used only if the file is not Unicode, because the same ``data.encoding`` applies
    to the user's prompts and to the UTF-8 file that ``generate`` writes from them. Bytes that
    cannot be decoded become surrogates, so that they spoil only their own record.
    """
    with (
        # Given a name, xopen would trust its ending over the content.
        os.fdopen(os.open(path, os.O_RDONLY), "rb") as nameless,
        # Each decompressor has errors of its own, and machines differ in which are installed.
        explained(f"{path} is damaged or cut short", Exception, remedy="Copy or write it again."),
        xopen(nameless, "rb", threads=0) as file,
    ):
        first_bytes = file.read(1 << 16)
        for start, problem in _NOT_TEXT.items():
            if first_bytes.startswith(start):
                raise UserError(f"{path} {problem}.")
        file.seek(0)
        unicode_form = _unicode_form(first_bytes)
        if unicode_form != "utf-8" or not encoding or _is_utf8(file):
            encoding = unicode_form
        file.seek(0)
        yield io.TextIOWrapper(file, encoding, errors="surrogateescape")


def _unicode_form(first_bytes: bytes) -> str:
    # A crash leaves zeroed bytes in a log, which json would take for UTF-16 or UTF-32.
    if first_bytes.startswith(bytes(4)) or _UTF8_JSON_LINES.search(first_bytes):
        return "utf-8"
    return json.detect_encoding(first_bytes)


def _is_utf8(file: IO[bytes]) -> bool:
    """Whether the first chunk with bytes outside ASCII is valid UTF-8. False if there is none."""
    while chunk := file.read(_CHUNK):
        if chunk.isascii():
            continue
        is_last = len(chunk) < _CHUNK
        try:
            # Four more bytes complete a character that the chunk's end has cut.
            codecs.utf_8_decode(chunk + file.read(4), "strict", is_last)
        except UnicodeDecodeError:
            return False
        return True
    return False


def read_line(file: TextIO) -> str:
    """Read a line, or only its start once that is too large for a record."""
    line = file.readline(MAX_RECORD_CHARS + 1)
    while len(line) > MAX_RECORD_CHARS and not line.endswith("\n") and not is_too_large(line):
        more = file.readline(MAX_RECORD_CHARS)
        if not more:
            break
        line += more
    return line


def numbered_lines(file: TextIO) -> Iterator[tuple[int, str | RecordError]]:
    """Yield each line with its number, or a ``RecordError`` in place of one that is too long.

    Such a line is never held in memory whole.
    """
    number = 0
    while line := read_line(file):
        number += 1
        if len(line) <= MAX_RECORD_CHARS or not is_too_large(line.removesuffix("\n")):
            # Files joined with cat have a byte-order mark where each begins.
            yield number, line.removeprefix("\ufeff")
        else:
            yield number, RecordError(TOO_LARGE)
            if not line.endswith("\n"):
                _skip_line(file, number)


def _skip_line(file: TextIO, number: int) -> None:
    skipped = 0
    while chunk := file.readline(_CHUNK):
        skipped += len(chunk)
        if skipped > _LONGEST_SKIPPED_LINE:
            # open_text catches this, and puts the file's name before the message.
            raise ValueError(
                f"line {number} has no end within the limit of {_LONGEST_SKIPPED_LINE:,} characters"
            )
        if chunk.endswith("\n"):
            return


def line_records(file: TextIO, parse: Callable[[str], Iterable[Any]]) -> Records:
    """Yield the records that ``parse`` finds in each line."""
    for number, line in numbered_lines(file):
        records = [line] if isinstance(line, RecordError) else parse(line)
        for record in records:
            yield f"line {number}", record


def plain_text_records(path: Path, options: ReadOptions) -> Records:
    """Read each line that is not blank as a document, in the column ``text``."""
    with open_text(path, options.encoding) as file:
        yield from line_records(file, _document)


def _document(line: str) -> list[dict[str, str]]:
    return [{"text": line.rstrip()}] if line.strip() else []
