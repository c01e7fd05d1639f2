"""Opening a text file in whatever compression and encoding it has, and reading lines of bounded length."""

import codecs
import io
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any, TextIO

from xopen import xopen

from ds_dflash.data.files.records import MAX_RECORD_CHARS, TOO_LARGE, RecordError
from ds_dflash.errors import UserError, explained

Records = Iterator[tuple[str, Any]]
"""Each row's place in its file, with its value or else a ``RecordError``."""
Say = Callable[[str], None]
"""Is told about what is in no row, in words that go on from the file's name."""
_NOT_TEXT = {
    b"PK\x03\x04": "is a ZIP archive or a workbook; unpack it, or give it the ending .xlsx",
    b"\xd0\xcf\x11\xe0": "is a spreadsheet in an old format; save it as .xlsx or CSV",
    b"PAR1": "is Parquet; give it the ending .parquet",
    b"version https://git-lfs": "is a Git LFS pointer; fetch the data with `git lfs pull`",
}
# xopen goes by the first three bytes, which a text may start with too.
_NOT_BZIP2 = re.compile(rb"BZh(?![1-9](1AY&SY|\x17rE8P\x90))")
_LINES_IN_UTF8 = re.compile(rb'[}\]]\r?\n(\{"|\[\{)')
_LONGEST_SKIPPED = 8 * MAX_RECORD_CHARS


def unsaid(remark: str) -> None:
    """The ``Say`` of a caller that wants only the rows."""


@contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[TextIO]:
    """The file's text with plain line ends. Undecodable bytes become surrogates, which spoil only their row."""
    with (
        # Given a name, xopen would trust its ending over the content.
        os.fdopen(os.open(path, os.O_RDONLY), "rb") as nameless,
        # Each decompressor has errors of its own, and which ones are installed depends on the machine.
        explained(f"{path} is damaged or cut short", Exception, remedy="Copy or write it again."),
        nullcontext(nameless)
        if _NOT_BZIP2.match(nameless.peek(10))
        else xopen(nameless, "rb", threads=0) as file,
    ):
        head = file.read(1 << 16)
        for start, problem in _NOT_TEXT.items():
            if head.startswith(start):
                raise UserError(f"{path} {problem}.")
        file.seek(0)
        # A crash leaves zeroed bytes, which are no sign of UTF-16 or UTF-32.
        found = json.detect_encoding(
            b"" if head.startswith(bytes(4)) or _LINES_IN_UTF8.search(head) else head
        )
        if found != "utf-8" or not encoding or _is_utf8(file):
            encoding = found
        file.seek(0)
        yield io.TextIOWrapper(file, encoding, errors="surrogateescape")


def _is_utf8(file: IO[bytes]) -> bool:
    """One config reads both the user's prompts and the UTF-8 that ``generate`` makes of them."""
    chunk = next(
        (chunk for chunk in iter(lambda: file.read(1 << 20), b"") if not chunk.isascii()), b""
    )
    try:
        return bool(codecs.utf_8_decode(chunk + file.read(4), "strict", len(chunk) < 1 << 20)[0])
    except UnicodeDecodeError:
        return False


def numbered_lines(file: TextIO) -> Iterator[tuple[int, str | RecordError]]:
    """Each line with its number. One that is too long is passed over without being held."""
    number = 0
    while line := file.readline(MAX_RECORD_CHARS + 1):
        number += 1
        if len(line) <= MAX_RECORD_CHARS or line.endswith("\n"):
            # Files joined with cat have a byte-order mark at each seam.
            yield number, line.removeprefix("\ufeff")
            continue
        yield number, RecordError(TOO_LARGE)
        skipped = 0
        while line and not line.endswith("\n"):
            line = file.readline(1 << 20)
            if (skipped := skipped + len(line)) > _LONGEST_SKIPPED:
                raise ValueError(
                    f"line {number} has no end within the limit of {_LONGEST_SKIPPED:,} characters"
                )


def line_records(file: TextIO, parse: Callable[[str], Iterable[Any]]) -> Records:
    """The rows that ``parse`` finds in each line."""
    for number, line in numbered_lines(file):
        for value in [line] if isinstance(line, RecordError) else parse(line):
            yield f"line {number}", value
