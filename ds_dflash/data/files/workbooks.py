"""Rows of Excel workbooks."""

import datetime
import warnings
import zipfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, closing
from itertools import chain, islice
from pathlib import Path
from typing import Any
from xml.parsers import expat

from ds_dflash.data.files.headers import (
    HEADER_WITHIN,
    MAX_COLUMNS,
    check_header,
    find_header,
    named_rows,
    no_header,
)
from ds_dflash.data.files.records import MAX_RECORD_CHARS, TOO_LARGE, RecordError
from ds_dflash.data.files.text_files import Records, Say
from ds_dflash.errors import UserError, explained
from ds_dflash.terminal import printable

MAX_UNPACKED_BYTES = 500_000_000
"""A workbook's texts are all held in memory."""
_SHEET_ROWS = 1 << 20
_UNNAMED = 26


def workbook_records(
    path: Path, known: Collection[str], named: Collection[str], say: Say
) -> Records:
    """Those of every visible sheet that has a header."""
    import openpyxl  # Other formats do without it.

    found, start = False, ""
    # The ZIP, XML and workbook layers each have errors of their own.
    with explained(f"{path} is damaged, encrypted or no workbook", Exception), ExitStack() as stack:
        _check_sizes(path)
        # It warns of styles and extensions that it would lose in saving.
        with warnings.catch_warnings(action="ignore"):
            values, formulas = (
                stack.enter_context(
                    closing(openpyxl.load_workbook(path, read_only=True, data_only=computed))
                )
                for computed in (True, False)
            )
        for sheet, as_typed in zip(values.worksheets, formulas.worksheets, strict=True):
            name, rows = f"sheet '{printable(sheet.title)}'", _rows(sheet, as_typed)
            top = list(islice(rows, HEADER_WITHIN))
            at = find_header(top, named, known)
            filled = [str(cell) for cells in top for cell in cells if cell is not None]
            if at is None or sheet.sheet_state != "visible":
                start = start or ", ".join(filled[:5])
                if filled:
                    say(
                        f", {name}: left out, since it {'has no known column' if at is None else 'is hidden'}."
                    )
                continue
            found, where = True, f"{path}, {name}"

            def remark(text: str, name: str = name) -> None:
                say(f", {name}{text}")

            check_header(top[: at + 1], named, where, remark)
            below = _unmerged(enumerate(chain(top[at + 1 :], rows), at + 2), _merged(sheet))
            placed = ((f"{name}, row {number}", _bounded(cells)) for number, cells in below)
            # A cell to the right of the header is no sign of a lost quotation mark here.
            yield from named_rows(
                [*top[at], *[None] * _UNNAMED][:MAX_COLUMNS], placed, known, where, remark
            )
    if start and not found:
        raise no_header(str(path), start)


def _check_sizes(path: Path) -> None:
    """Before the XML is parsed, which takes each cell whole."""
    with zipfile.ZipFile(path) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise UserError(
                f"{path} unpacks to more than the limit of {MAX_UNPACKED_BYTES:,} bytes; save as CSV."
            )
        for entry in archive.infolist():
            with archive.open(entry) as file:
                without_tags = 0
                while entry.filename.endswith(".xml") and (chunk := file.read(1 << 20)):
                    without_tags = 0 if b"<" in chunk else without_tags + len(chunk)
                    if without_tags > MAX_RECORD_CHARS:
                        raise UserError(
                            f"{path}, a cell in {printable(entry.filename)}: {TOO_LARGE}."
                        )


def _rows(sheet: Any, as_typed: Any) -> Iterator[list[Any]]:
    # Some programs state a sheet's size wrongly, and rows past it would be lost.
    sheet.reset_dimensions()
    as_typed.reset_dimensions()
    for number, (cells, typed) in enumerate(
        zip(sheet.iter_rows(), as_typed.iter_rows(), strict=True)
    ):
        if number == _SHEET_ROWS:
            raise ValueError(f"a sheet has more than {_SHEET_ROWS:,} rows")
        yield list(map(_value, cells, typed))


def _merged(sheet: Any) -> dict[int, dict[int, int]]:
    """By first row and column, the last row of each merged cell. openpyxl gives them only with the sheet in memory."""
    from openpyxl.utils import range_boundaries

    def note(tag: str, attributes: dict[str, str]) -> None:
        if tag.endswith(" mergeCell"):
            column, first, _, last = range_boundaries(attributes["ref"])
            found.setdefault(first, {})[column - 1] = last

    found: dict[int, dict[int, int]] = {}
    parser = expat.ParserCreate(namespace_separator=" ")
    parser.StartElementHandler = note
    with sheet._get_source() as file:
        parser.ParseFile(file)
    return found


def _unmerged(
    rows: Iterable[tuple[int, list[Any]]], merged: dict[int, dict[int, int]]
) -> Iterator[tuple[int, list[Any]]]:
    """A merged cell is stored in its first row, but holds for each that has anything else."""
    spanning: dict[int, tuple[int, Any]] = {}
    for number, cells in rows:
        spanning = {column: span for column, span in spanning.items() if span[0] >= number}
        for column, (_, value) in (
            spanning.items() if any(cell is not None for cell in cells) else ()
        ):
            cells += [None] * (column + 1 - len(cells))
            cells[column] = value
        for column, last in merged.get(number, {}).items():
            if column < len(cells):
                spanning[column] = last, cells[column]
        yield number, cells


def _value(cell: Any, typed: Any) -> Any:
    from openpyxl.utils.escape import unescape

    value = cell.value
    if cell.data_type == "e":
        return RecordError(f"is the spreadsheet's error {printable(str(value), 20)}")
    if value is None and typed.data_type == "f" and cell.data_type != "str":
        return RecordError(
            "is a formula that has not been computed; open the workbook and save it again"
        )
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, bool):
        return str(value).upper()
    return unescape(value).replace("\r\n", "\n") if isinstance(value, str) else value


def _bounded(cells: list[Any]) -> list[Any] | RecordError:
    return (
        RecordError(TOO_LARGE)
        if sum(len(cell) for cell in cells if isinstance(cell, str)) > MAX_RECORD_CHARS
        else cells
    )
