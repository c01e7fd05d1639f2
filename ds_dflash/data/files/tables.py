"""Rows of CSV, Parquet and Arrow tables."""

import csv
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from ds_dflash.data.conversations.conversation import MAX_ROW_CHARS, TOO_LARGE, RowError
from ds_dflash.data.files.sources import Part
from ds_dflash.data.files.text_files import Records, numbered_lines, open_text
from ds_dflash.errors import UserError, explained
from ds_dflash.reporting.text import printable

_HEADER_WITHIN_LINES = 20
_BATCH_ROWS = 256


def csv_records(path: Path, known: set[str], encoding: str | None = None) -> Records:
    """The header is found by the ``known`` column names."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    with open_text(path, encoding) as file:
        lines = _csv_lines(file, path)
        start = list(islice(lines, _HEADER_WITHIN_LINES))
        if not "".join(start).strip():
            return
        skipped, delimiter = _find_header(start, known, path)
        # A space after each delimiter is the file's style if the header has it, and else part of the text.
        spaced = f"{delimiter} " in start[skipped]
        reader = csv.reader(chain(start[skipped:], lines), delimiter=delimiter, skipinitialspace=spaced, strict=True)
        with explained(f"{path}, line {skipped + 1}: the header is not valid CSV", csv.Error):
            header = [name.strip().lower() for name in next(reader)]
        if repeated := [name for name in header if name in known and header.count(name) > 1]:
            raise UserError(f"{path} has two columns named '{repeated[0]}'; rename one.")
        while True:
            place = f"line {skipped + reader.line_num + 1}"
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                yield place, RowError(f"it is not valid CSV ({error}); look for a stray quotation mark")
                continue
            if any(cell.strip() for cell in cells[len(header) :]):
                yield place, RowError(f"it has more cells than the header; quote cells that hold {delimiter!r}")
            elif any(cell.strip() for cell in cells) and [cell.strip().lower() for cell in cells] != header:
                yield place, dict(zip(header, cells, strict=False))


def _csv_lines(file: TextIO, path: Path) -> Iterator[str]:
    for number, line in numbered_lines(file):
        if isinstance(line, RowError):
            # The line may open or close a quoted cell, so what follows it cannot be trusted.
            raise UserError(f"{path}, line {number}: {line}. Remove that row.")
        yield line


def _find_header(lines: list[str], known: set[str], path: Path) -> tuple[int, str]:
    """How many lines stand above the header, and the delimiter."""
    for skipped, line in enumerate(lines):
        hits = {}
        for delimiter in ",\t;|":
            names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            hits[delimiter] = sum(name.strip().lower() in known for name in names)
        if any(hits.values()):
            return skipped, max(hits, key=lambda delimiter: hits[delimiter])
    first = printable(lines[0].strip())
    raise UserError(
        f"{path} has no header with known columns such as 'prompt' and 'response'; it starts with '{first}'. "
        "Add a header, or name the columns in data.columns."
    )


def arrow_records(part: Part, known: set[str]) -> Records:
    """Only the ``known`` columns are decoded."""
    import pyarrow  # Slow to import, and text files do without it.

    number = 0
    with explained(f"{part.name} is damaged or is not {part.format}", pyarrow.ArrowException, RecursionError):
        for batch in _batches(part, known):
            columns = batch.select(_wanted(batch.schema.names, known))
            # Arrow files have no checksums, and decoding trusts their offsets.
            columns.validate(full=True)
            for start in range(0, batch.num_rows, _BATCH_ROWS):
                rows = columns.slice(start, _BATCH_ROWS)
                for index, row in enumerate(rows.to_pylist()):
                    number += 1
                    too_large = rows.nbytes > MAX_ROW_CHARS and rows.slice(index, 1).nbytes > MAX_ROW_CHARS
                    yield f"row {number}", RowError(TOO_LARGE) if too_large else _without_nulls(row)


def _wanted(names: list[str], known: set[str]) -> list[str]:
    # With no known column, all are read so that the error can list them.
    return [name for name in names if name.strip().lower() in known] or names


def _batches(part: Part, known: set[str]) -> Iterator[Any]:
    import pyarrow.ipc
    import pyarrow.parquet

    if part.format == "hub":
        yield from part.dataset.with_format("arrow").iter(_BATCH_ROWS)
    elif part.format == "parquet":
        # With a buffer size, a row group is streamed and not read whole.
        with pyarrow.parquet.ParquetFile(part.files[0], buffer_size=1 << 20, pre_buffer=False) as table:
            yield from table.iter_batches(_BATCH_ROWS, columns=_wanted(table.schema_arrow.names, known))
    else:
        with pyarrow.memory_map(str(part.files[0])) as file:
            if file.read_at(6, 0) == b"ARROW1":
                reader = pyarrow.ipc.open_file(file)
                yield from (reader.get_batch(index) for index in range(reader.num_record_batches))
            else:
                yield from pyarrow.ipc.open_stream(file)


def _without_nulls(value: Any) -> Any:
    """Arrow gives every object the keys of all others, which would show up in rendered tools and arguments."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [_without_nulls(item) for item in value]
    return value
