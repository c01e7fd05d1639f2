"""The records of one part, by the reader for its format."""

from itertools import islice
from pathlib import Path

from ds_dflash.data.conversations.column_names import Columns, known_columns, named_keys
from ds_dflash.data.files.headers import HEADER_WITHIN
from ds_dflash.data.files.json_files import json_records
from ds_dflash.data.files.sources import ENDINGS, Part
from ds_dflash.data.files.tables import arrow_records, csv_records, is_table
from ds_dflash.data.files.text_files import Records, Say, line_records, open_text
from ds_dflash.data.files.workbooks import workbook_records
from ds_dflash.errors import UserError

_JSON_STARTS = ('{"', '[{"')
_LINE_CHARS = 100_000


def records(part: Part, columns: Columns, encoding: str | None, say: Say) -> Records:
    if part.format in ("parquet", "arrow", "hub"):
        return arrow_records(part, named_keys(columns))
    path = part.files[0]
    if part.format == "xlsx":
        return workbook_records(path, known_columns(columns), named_keys(columns), say)
    form = (
        part.format
        if part.format in ("csv", "json")
        else _form(part, known_columns(columns), encoding)
    )
    if form == "csv":
        return csv_records(path, known_columns(columns), encoding, named_keys(columns), say)
    if form == "json":
        return json_records(path, encoding, say)
    if form == "text":
        return _text_records(path, encoding)
    raise UserError(f"The format of {part.name} is not known; end it in {ENDINGS}.")


def _form(part: Part, known: set[str], encoding: str | None) -> str:
    """Editors and spreadsheets add .txt to a name, and such a file must not be trained on as plain text."""
    with open_text(part.files[0], encoding) as file:
        lines = list(islice(iter(lambda: file.readline(_LINE_CHARS), ""), HEADER_WITHIN))
    starts = ["".join(line[:256].split()) for line in lines if line.strip()]
    rows_of_json = sum(start.startswith(_JSON_STARTS) for start in starts)
    if "".join(starts).startswith(_JSON_STARTS) or 2 * rows_of_json > len(starts):
        return "json"
    return "csv" if part.format == "text" and is_table(lines, known) else part.format


def _text_records(path: Path, encoding: str | None) -> Records:
    with open_text(path, encoding) as file:
        yield from line_records(
            file, lambda line: [{"text": line.rstrip()}] if line.strip() else []
        )
