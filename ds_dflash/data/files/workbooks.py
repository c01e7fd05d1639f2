"""Reading Excel workbooks. openpyxl is imported inside functions, as no other format needs it."""

import datetime
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import Any
from xml.parsers import expat

from ds_dflash.data.files.headers import (
    HEADER_WITHIN,
    MAX_COLUMNS,
    check_header,
    find_header,
    no_header_error,
    table_records,
)
from ds_dflash.data.files.records import (
    MAX_RECORD_CHARS,
    TOO_LARGE,
    ReadOptions,
    RecordError,
    Records,
)
from ds_dflash.errors import UserError, explained
from ds_dflash.terminal import printable

# A workbook's texts are all held in memory.
_MAX_UNPACKED_BYTES = 500_000_000
_MAX_SHEET_ROWS = 1 << 20
# The header is padded with this many unnamed columns. In CSV, a cell to the right of the header is
# a sign of a lost quotation mark and spoils its record, but in a sheet it is only a note.
_COLUMNS_PAST_HEADER = 26


def workbook_records(path: Path, options: ReadOptions) -> Records:
    """Read every visible sheet that has a header."""
    has_table = False
    first_text = ""
    # The ZIP, XML and workbook layers each have errors of their own.
    with explained(f"{path} is damaged, encrypted or no workbook", Exception):
        _check_sizes(path)
        with (
            closing(_open(path, data_only=True)) as values,
            closing(_open(path, data_only=False)) as formulas,
        ):
            for sheet, formula_sheet in zip(values.worksheets, formulas.worksheets, strict=True):
                rows = _rows(sheet, formula_sheet)
                top = list(islice(rows, HEADER_WITHIN))
                header_index = find_header(top, options.columns)
                if header_index is not None and sheet.sheet_state == "visible":
                    has_table = True
                    yield from _sheet_records(path, sheet, chain(top, rows), header_index, options)
                    continue
                texts = [str(cell) for cells in top for cell in cells if cell is not None]
                if texts:
                    first_text = first_text or ", ".join(texts[:5])
                    reason = "has no known column" if header_index is None else "is hidden"
                    options.warn(f", {_sheet_name(sheet)}: left out, since it {reason}.")
    if first_text and not has_table:
        raise no_header_error(str(path), first_text)


def _check_sizes(path: Path) -> None:
    """Refuse a workbook that is too large, before the XML parser reads a huge cell into memory."""
    with zipfile.ZipFile(path) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > _MAX_UNPACKED_BYTES:
            raise UserError(
                f"{path} unpacks to more than the limit of {_MAX_UNPACKED_BYTES:,} bytes; "
                "save as CSV."
            )
        for entry in archive.infolist():
            with archive.open(entry) as file:
                bytes_since_tag = 0
                while entry.filename.endswith(".xml") and (chunk := file.read(1 << 20)):
                    bytes_since_tag = 0 if b"<" in chunk else bytes_since_tag + len(chunk)
                    if bytes_since_tag > MAX_RECORD_CHARS:
                        raise UserError(
                            f"{path}, a cell in {printable(entry.filename)}: {TOO_LARGE}."
                        )


def _open(path: Path, data_only: bool) -> Any:
    """Open the workbook with its formulas' saved values (``data_only``), or with the formulas."""
    import openpyxl

    # It warns of styles and extensions that it would lose in saving.
    with warnings.catch_warnings(action="ignore"):
        return openpyxl.load_workbook(path, read_only=True, data_only=data_only)


def _sheet_name(sheet: Any) -> str:
    return f"sheet '{printable(sheet.title)}'"


def _sheet_records(
    path: Path, sheet: Any, rows: Iterator[list[Any]], header_index: int, options: ReadOptions
) -> Records:
    name = _sheet_name(sheet)
    where = f"{path}, {name}"

    def warn(text: str) -> None:
        options.warn(f", {name}{text}")

    top = list(islice(rows, header_index + 1))
    check_header(top, options.columns, where, warn)
    header = (top[-1] + [None] * _COLUMNS_PAST_HEADER)[:MAX_COLUMNS]
    below = _fill_merged_cells(enumerate(rows, header_index + 2), _merged_cells(sheet))
    located = ((f"{name}, row {number}", _within_limit(cells)) for number, cells in below)
    return table_records(header, located, options.columns, where, warn)


def _rows(sheet: Any, formula_sheet: Any) -> Iterator[list[Any]]:
    # Some programs state a sheet's size wrongly, and the rows past it would be lost.
    sheet.reset_dimensions()
    formula_sheet.reset_dimensions()
    pairs = zip(sheet.iter_rows(), formula_sheet.iter_rows(), strict=True)
    for index, (cells, formula_cells) in enumerate(pairs):
        if index == _MAX_SHEET_ROWS:
            raise ValueError(f"a sheet has more than {_MAX_SHEET_ROWS:,} rows")
        yield list(map(_cell_value, cells, formula_cells))


def _cell_value(cell: Any, formula_cell: Any) -> Any:
    from openpyxl.utils.escape import unescape

    value = cell.value
    # In openpyxl, the type "e" is an error, "f" a formula, and "str" a formula's result as text.
    if cell.data_type == "e":
        return RecordError(f"is the spreadsheet's error {printable(str(value), 20)}")
    if value is None and formula_cell.data_type == "f" and cell.data_type != "str":
        return RecordError(
            "is a formula that has not been computed; open the workbook and save it again"
        )
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, str):
        return unescape(value).replace("\r\n", "\n")
    return value


def _merged_cells(sheet: Any) -> dict[int, dict[int, int]]:
    """Map the first row, and then the column index, of each merged cell to its last row.

    They are read from the XML, since openpyxl gives them only with the whole sheet in memory.
    """
    from openpyxl.utils import range_boundaries

    merged: dict[int, dict[int, int]] = {}

    def on_element(tag: str, attributes: dict[str, str]) -> None:
        if tag.endswith(" mergeCell"):
            column, first_row, _, last_row = range_boundaries(attributes["ref"])
            merged.setdefault(first_row, {})[column - 1] = last_row

    parser = expat.ParserCreate(namespace_separator=" ")
    parser.StartElementHandler = on_element
    with sheet._get_source() as file:
        parser.ParseFile(file)
    return merged


def _fill_merged_cells(
    rows: Iterable[tuple[int, list[Any]]], merged: dict[int, dict[int, int]]
) -> Iterator[tuple[int, list[Any]]]:
    """Copy a merged cell's value from its first row into its other rows, except blank rows."""
    # For each column, the last row and the value of the latest merged cell.
    spans: dict[int, tuple[int, Any]] = {}
    for number, cells in rows:
        spans = {column: span for column, span in spans.items() if span[0] >= number}
        if any(cell is not None for cell in cells):
            for column, (_, value) in spans.items():
                cells += [None] * (column + 1 - len(cells))
                cells[column] = value
        for column, last_row in merged.get(number, {}).items():
            if column < len(cells):
                spans[column] = (last_row, cells[column])
        yield number, cells


def _within_limit(cells: list[Any]) -> list[Any] | RecordError:
    size = sum(len(cell) for cell in cells if isinstance(cell, str))
    return RecordError(TOO_LARGE) if size > MAX_RECORD_CHARS else cells
