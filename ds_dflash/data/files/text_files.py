"""Opening a text file in whatever compression and encoding it has, and reading lines of bounded length."""

import io
import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from xopen import xopen

from ds_dflash.data.conversations.conversation import MAX_ROW_CHARS, TOO_LARGE, RowError
from ds_dflash.errors import UserError, explained

Records = Iterator[tuple[str, Any]]
"""Each row's place in its file, with its value or else a ``RowError``."""
_NOT_TEXT = {
    b"PK\x03\x04": "is a ZIP archive or a spreadsheet; unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "is a spreadsheet; save it as CSV",
    b"PAR1": "is Parquet; give it the ending .parquet",
    b"version https://git-lfs": "is a Git LFS pointer; fetch the data with `git lfs pull`",
}


@contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[TextIO]:
    """The file's text with plain line ends. Bytes that are not UTF-8 become surrogates, which spoil only their row."""
    with (
        # Given a name, xopen would trust its ending over the content.
        os.fdopen(os.open(path, os.O_RDONLY), "rb") as nameless,
        # Each decompressor has errors of its own, and which ones are installed depends on the machine.
        explained(f"{path} is damaged or cut short", Exception, remedy="Copy or write it again."),
        xopen(nameless, "rb", threads=0) as file,
    ):
        head = file.read(32)
        for start, problem in _NOT_TEXT.items():
            if head.startswith(start):
                raise UserError(f"{path} {problem}.")
        file.seek(0)
        yield io.TextIOWrapper(file, encoding or json.detect_encoding(head), errors="surrogateescape")


def numbered_lines(file: TextIO) -> Iterator[tuple[int, str | RowError]]:
    """Each line with its number. One that is too long is passed over without being held."""
    number = 0
    while line := file.readline(MAX_ROW_CHARS + 1):
        number += 1
        if len(line) <= MAX_ROW_CHARS or line.endswith("\n"):
            # Files joined with cat have a byte-order mark at each seam.
            yield number, line.removeprefix("\ufeff")
            continue
        yield number, RowError(TOO_LARGE)
        while line and not line.endswith("\n"):
            line = file.readline(1 << 20)


def line_records(file: TextIO, parse: Callable[[str], Iterable[Any]]) -> Records:
    """The rows that ``parse`` finds in each line."""
    for number, line in numbered_lines(file):
        for value in [line] if isinstance(line, RowError) else parse(line):
            yield f"line {number}", value
