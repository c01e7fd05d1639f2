"""The file formats that can be read.

To add one, write a function that takes a file's path and ``ReadOptions`` and yields its
``Records`` (both are in ``records.py``), and list it in ``FORMATS`` with its file endings.
"""

from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ds_dflash.data.files.arrow_files import arrow_records, parquet_records
from ds_dflash.data.files.csv_files import csv_records, is_table
from ds_dflash.data.files.headers import HEADER_WITHIN
from ds_dflash.data.files.json_files import json_records
from ds_dflash.data.files.records import ReadOptions, Records
from ds_dflash.data.files.text_files import open_text, plain_text_records
from ds_dflash.data.files.workbooks import workbook_records
from ds_dflash.errors import UserError
from ds_dflash.terminal import printable

COMPRESSED_ENDINGS = (".gz", ".gzip", ".bz2", ".xz", ".zst")
_JSON_STARTS = ('{"', '[{"')
_SAMPLED_LINE_CHARS = 100_000


class Format(NamedTuple):
    """The endings of a format's files, in lower case, and the function that reads one."""

    endings: tuple[str, ...]
    read: Callable[[Path, ReadOptions], Records]


def _txt_records(path: Path, options: ReadOptions) -> Records:
    """Read a .txt file as plain text, unless it holds JSON or a table.

    Editors and spreadsheets add .txt to a name, and such a file must not be trained on as prose.
    """
    lines = _first_lines(path, options)
    if _is_json(lines):
        return json_records(path, options)
    if is_table(lines, options.columns):
        return csv_records(path, options)
    return plain_text_records(path, options)


def _unknown_records(path: Path, options: ReadOptions) -> Records:
    """Read a file that has no known ending, if it holds JSON."""
    if _is_json(_first_lines(path, options)):
        return json_records(path, options)
    raise UserError(
        f"The format of {printable(str(path), 4096)} is not known; end it in {known_endings()}."
    )


# A format's name goes into a file's hash (`Part.digest`), by which cached rows are found. So the
# names must not change.
FORMATS = {
    "json": Format((".jsonl", ".json", ".ndjson", ".jsonlines"), json_records),
    "parquet": Format((".parquet", ".pq"), parquet_records),
    "arrow": Format((".arrow", ".feather"), arrow_records),
    "csv": Format((".csv", ".tsv"), csv_records),
    "xlsx": Format((".xlsx", ".xlsm"), workbook_records),
    "text": Format((".txt",), _txt_records),
    "unknown": Format((), _unknown_records),
}


def format_of(path: Path) -> str:
    """The name of the format that a file's ending stands for. A compressor's ending is skipped."""
    if path.suffix.lower() in COMPRESSED_ENDINGS:
        path = Path(path.stem)
    ending = path.suffix.lower()
    return next((name for name, known in FORMATS.items() if ending in known.endings), "unknown")


def known_endings() -> str:
    """List the endings of all formats, for a message."""
    *others, last = (ending for known in FORMATS.values() for ending in known.endings)
    return f"{', '.join(others)} or {last}"


def _first_lines(path: Path, options: ReadOptions) -> list[str]:
    with open_text(path, options.encoding) as file:
        lines = iter(lambda: file.readline(_SAMPLED_LINE_CHARS), "")
        return list(islice(lines, HEADER_WITHIN))


def _is_json(lines: list[str]) -> bool:
    """Whether the text, or most of its lines, start as a JSON record does."""
    starts = ["".join(line[:256].split()) for line in lines if line.strip()]
    json_lines = sum(start.startswith(_JSON_STARTS) for start in starts)
    return "".join(starts).startswith(_JSON_STARTS) or 2 * json_lines > len(starts)
