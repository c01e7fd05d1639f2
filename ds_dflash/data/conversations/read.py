"""Reading a source as conversations, one at a time."""

from collections.abc import Iterator
from pathlib import Path

from ds_dflash.config.data import DataConfig
from ds_dflash.data.conversations.conversation import BadRow, Conversation, RowError
from ds_dflash.data.conversations.layouts import Columns, known_columns, to_conversation
from ds_dflash.data.files.json_files import json_records
from ds_dflash.data.files.sources import Part, resolve
from ds_dflash.data.files.tables import arrow_records, csv_records
from ds_dflash.data.files.text_files import Records, line_records, open_text
from ds_dflash.errors import UserError, explained


def read_conversations(source: str, config: DataConfig) -> Iterator[Conversation | BadRow]:
    """Every row of a file, folder, glob or Hub data set. A source that cannot be read at all is a ``UserError``."""
    for part in resolve(source):
        yield from read_part(part, config.columns, config)


def read_part(part: Part, columns: Columns, config: DataConfig | None = None) -> Iterator[Conversation | BadRow]:
    """Every row of one part. Each location starts with the part's name."""
    system, encoding = (config.system, config.encoding) if config else (None, None)
    with explained(f"Cannot read {part.name}", OSError):
        for place, record in _records(part, known_columns(columns), encoding):
            location = f"{part.name}, {place}"
            try:
                if isinstance(record, RowError):
                    raise record
                row = to_conversation(record, location, columns)
                if system and row.messages and row.messages[0]["role"] != "system":
                    row.messages.insert(0, {"role": "system", "content": system})
                yield row
            except RowError as error:
                yield BadRow(location, str(error))


def _records(part: Part, known: set[str], encoding: str | None) -> Records:
    if part.format in ("parquet", "arrow", "hub"):
        return arrow_records(part, known)
    path = part.files[0]
    if part.format == "csv":
        return csv_records(path, known - {"category"}, encoding)
    if part.format == "json" or _holds_json(path):
        return json_records(path, encoding)
    if part.format == "text":
        return _text_records(path, encoding)
    raise UserError(f"The format of {part.name} is not known; end it in .jsonl, .json, .parquet, .arrow, .csv or .txt.")


def _holds_json(path: Path) -> bool:
    """Editors add .txt to a name, and such a file must not be trained on as plain text."""
    with open_text(path) as file:
        return "".join(file.read(256).split()).startswith(('{"', '[{"'))


def _text_records(path: Path, encoding: str | None) -> Records:
    with open_text(path, encoding) as file:
        yield from line_records(file, lambda line: [{"text": line.rstrip()}] if line.strip() else [])
