"""The records of one part, by the reader for its format."""

from pathlib import Path

from ds_dflash.data.conversations.column_names import Columns, known_columns, named_keys
from ds_dflash.data.files.json_files import json_records
from ds_dflash.data.files.sources import ENDINGS, Part
from ds_dflash.data.files.tables import arrow_records, csv_records
from ds_dflash.data.files.text_files import Records, Say, line_records, open_text
from ds_dflash.data.files.workbooks import workbook_records
from ds_dflash.errors import UserError


def records(part: Part, columns: Columns, encoding: str | None, say: Say) -> Records:
    if part.format in ("parquet", "arrow", "hub"):
        return arrow_records(part, named_keys(columns))
    path = part.files[0]
    if part.format == "xlsx":
        return workbook_records(path, known_columns(columns), named_keys(columns), say)
    if part.format == "csv":
        return csv_records(path, known_columns(columns), encoding, named_keys(columns), say)
    if part.format == "json" or _holds_json(path, encoding):
        return json_records(path, encoding, say)
    if part.format == "text":
        return _text_records(path, encoding)
    raise UserError(f"The format of {part.name} is not known; end it in {ENDINGS}.")


def _holds_json(path: Path, encoding: str | None) -> bool:
    """Editors add .txt to a name, and such a file must not be trained on as plain text."""
    with open_text(path, encoding) as file:
        return "".join(file.read(256).split()).startswith(('{"', '[{"'))


def _text_records(path: Path, encoding: str | None) -> Records:
    with open_text(path, encoding) as file:
        yield from line_records(file, lambda line: [{"text": line.rstrip()}] if line.strip() else [])
