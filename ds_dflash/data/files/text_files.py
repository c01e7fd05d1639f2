"""Opening a text file in whatever compression and encoding it has, and reading lines of bounded length."""

import bz2
import codecs
import gzip
import io
import lzma
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from ds_dflash.data.conversations.conversation import MAX_ROW_CHARS, TOO_LARGE, RowError
from ds_dflash.errors import UserError

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NOT_TEXT = {
    b"PK\x03\x04": "is a ZIP archive or a spreadsheet; unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "is a spreadsheet; save it as CSV",
    b"PAR1": "is Parquet; give it the ending .parquet",
    b"version https://git-lfs": "is a Git LFS pointer; fetch the data with `git lfs pull`",
}


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """The file's text with plain line ends. Bytes that are not UTF-8 become surrogates, which spoil only their row."""
    with _open_bytes(path) as file:
        head = file.read(32)
    for start, problem in _NOT_TEXT.items():
        if head.startswith(start):
            raise UserError(f"{path} {problem}.")
    encoding = next((name for mark, name in _MARKS if head.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and len(head) >= 2 and (head[0] == 0) != (head[1] == 0):
        encoding = "utf-16-be" if head[0] == 0 else "utf-16-le"
    with _open_bytes(path) as file:
        yield io.TextIOWrapper(file, encoding=encoding, errors="surrogateescape")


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


def _open_bytes(path: Path) -> Any:
    with path.open("rb") as file:
        head = file.read(10)
    if head.startswith(b"\x1f\x8b"):
        return gzip.open(path)
    if head.startswith(b"BZh") and head.endswith(b"1AY&SY"):
        return bz2.open(path)
    if head.startswith(b"\xfd7zXZ\x00"):
        return lzma.open(path)
    if head.startswith(b"\x28\xb5\x2f\xfd"):
        import pyarrow  # Slow to import, and only this rare case needs it here.

        return pyarrow.input_stream(str(path), compression="zstd")
    return path.open("rb")
