"""Reading CSV and TSV files. The header shows which delimiter a file has."""

import csv
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

from ds_dflash.data.files.headers import (
    HEADER_WITHIN,
    check_header,
    count_names,
    find_header,
    no_header_error,
    table_records,
)
from ds_dflash.data.files.records import (
    MAX_RECORD_CHARS,
    TOO_LARGE,
    ColumnKeys,
    ReadOptions,
    RecordError,
    Records,
    Warn,
)
from ds_dflash.data.files.text_files import numbered_lines, open_text
from ds_dflash.errors import UserError

_MAX_RECORD_LINES = 500_000
_SAMPLED_LINE_CHARS = 100_000

_Rows = Iterator[tuple[str, list[str] | RecordError]]
"""The place of each row of the table, with its cells or the reason why it has none."""


def csv_records(path: Path, options: ReadOptions) -> Records:
    """Read the rows below the header, which is found by its column names."""
    _allow_long_cells()
    columns = options.columns
    with open_text(path, options.encoding) as file:
        lines = _lines(file, path)
        top_lines = list(islice(lines, HEADER_WITHIN))
        if not "".join(top_lines).strip():
            _require_blank(lines, path)
            return
        header_index, delimiter = _find_header_and_delimiter(top_lines, columns, path)
        down_to_header = [_split(line, delimiter) for line in top_lines[: header_index + 1]]
        check_header(down_to_header, columns, str(path), options.warn)
        # A space after the delimiter is part of a cell's text, unless the header has one too.
        skip_spaces = f"{delimiter} " in top_lines[header_index]
        from_header = chain(top_lines[header_index:], lines)
        rows = _rows(from_header, header_index + 1, delimiter, skip_spaces, path, options.warn)
        place, header = next(rows)
        if isinstance(header, RecordError):
            raise UserError(f"{path}, {place}, the header: {header}.")
        rows = _warn_of_short_rows(rows, header, options.warn)
        yield from table_records(header, rows, columns, str(path), options.warn)


def is_table(lines: list[str], columns: ColumnKeys) -> bool:
    """Whether the first lines of a .txt file are a table, such as a spreadsheet saved as text."""
    _allow_long_cells()
    lines = [line for line in lines if line.strip()]
    if not lines:
        return False
    tabbed = [_split(line, "\t") for line in lines]
    if count_names(tabbed[0], columns.main):
        return True
    for cells in tabbed:
        if len(cells) > 1 and cells[0].strip() and count_names(cells, columns.header):
            return True
    return any(_has_columns(lines, delimiter, columns) for delimiter in "\t,;|")


def _has_columns(lines: list[str], delimiter: str, columns: ColumnKeys) -> bool:
    """Whether a delimiter makes a table of the lines.

    Prose has commas too, so the header must hold only known names, or all rows be equally wide.
    """
    rows = list(csv.reader((line[:_SAMPLED_LINE_CHARS] for line in lines), delimiter=delimiter))
    wide_rows = [cells for cells in rows if sum(bool(cell.strip()) for cell in cells) > 1]
    if not wide_rows or len(rows) < 2:
        return False
    header = wide_rows[0]
    known_names = count_names(header, columns.header)
    if known_names == len(header):
        return True
    # The last row may go on past these lines.
    whole_rows = rows[: max(2, len(rows) - 1)]
    is_same_width = all(len(cells) == len(header) for cells in whole_rows)
    return is_same_width and (delimiter == "\t" or known_names > 0)


def _allow_long_cells() -> None:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))


def _lines(file: TextIO, path: Path) -> Iterator[str]:
    for number, line in numbered_lines(file):
        if isinstance(line, RecordError):
            # The line may open or close a quoted cell, so what follows it cannot be trusted.
            raise UserError(f"{path}, line {number}: {line}. Remove that record.")
        yield line


def _require_blank(lines: Iterator[str], path: Path) -> None:
    """Refuse a file whose text starts below the lines where its header must be."""
    for line in lines:
        if line.strip():
            raise no_header_error(str(path), line.strip())


def _split(line: str, delimiter: str) -> list[str]:
    """Split one line by itself. A quoted cell that goes on in the next line keeps its line end."""
    reader = csv.reader([line[:_SAMPLED_LINE_CHARS]], delimiter=delimiter, skipinitialspace=True)
    return next(reader, [])


def _find_header_and_delimiter(
    top_lines: list[str], columns: ColumnKeys, path: Path
) -> tuple[int, str]:
    """Split each line at the delimiter that shows most known names, and pick the header."""
    # A header of one column fits every delimiter, so the file's name decides which comes first.
    prefers_tabs = ".tsv" in path.name.lower() or ".txt" in path.name.lower()
    candidates = "\t,;|" if prefers_tabs else ",\t;|"
    delimiters: list[str] = []
    rows: list[list[str]] = []
    has_seen_names = False
    in_quoted_cell = False
    for line in top_lines:
        counts = {each: count_names(_split(line, each), columns.header) for each in candidates}
        delimiter = max(counts, key=counts.__getitem__)
        delimiters.append(delimiter)
        # A line inside a quoted cell, below the real header, must not be taken for the header.
        rows.append([] if in_quoted_cell else _split(line, delimiter))
        has_seen_names = has_seen_names or counts[delimiter] > 0
        if has_seen_names and line.count('"') % 2:
            in_quoted_cell = not in_quoted_cell
    header_index = find_header(rows, columns)
    if header_index is None:
        raise no_header_error(str(path), "".join(top_lines).strip().partition("\n")[0])
    return header_index, delimiters[header_index]


def _rows(
    lines: Iterator[str],
    line_number: int,
    delimiter: str,
    skip_spaces: bool,
    path: Path,
    warn: Warn,
) -> _Rows:
    """Parse ``lines``, of which the first has ``line_number``.

    A row with a syntax error is skipped, unless it leaves in doubt where the next one starts.
    """
    row_lines: list[str] = []

    def bounded_lines() -> Iterator[str]:
        """Keep the lines of the row that is being parsed, and stop if it outgrows the limits."""
        size = 0
        for line in lines:
            if not row_lines:
                size = 0
            size += len(line)
            row_lines.append(line)
            if size > MAX_RECORD_CHARS + 1 or len(row_lines) > _MAX_RECORD_LINES:
                too_many_lines = f"it is past the limit of {_MAX_RECORD_LINES:,} lines"
                problem = TOO_LARGE if size > MAX_RECORD_CHARS else too_many_lines
                raise UserError(
                    f"{path}, line {line_number}: {problem}. "
                    "Look for a stray quotation mark, or remove it."
                )
            yield line

    reader = csv.reader(
        bounded_lines(), delimiter=delimiter, skipinitialspace=skip_spaces, strict=True
    )
    while True:
        line_number += len(row_lines)
        row_lines.clear()
        row: list[str] | RecordError
        try:
            row = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            leaves_cell_open = row_lines[0].count('"') % 2
            if len(row_lines) > 1 or (leaves_cell_open and any(line.strip() for line in lines)):
                raise UserError(
                    f"{path}, line {line_number}: a quotation mark opens a cell that is not closed "
                    f"rightly ({error}), so the records after it cannot be told apart. "
                    "Quote the whole cell, and double the marks inside it."
                ) from None
            row = RecordError(f"it is not valid CSV ({error}); look for a stray quotation mark")
        if isinstance(row, list) and _swallows_rows(row_lines, delimiter, len(row)):
            warn(
                f", line {line_number}: a quoted cell runs to line "
                f"{line_number + len(row_lines) - 1}, though each of those lines looks like a "
                "record. If they are records, remove the stray quotation marks."
            )
        yield f"line {line_number}", row


def _swallows_rows(lines: list[str], delimiter: str, width: int) -> bool:
    """Whether each of a row's several lines could be a row by itself.

    Two stray quotation marks make valid CSV, in which one cell holds the rows between them.
    """
    if len(lines) < 2 or width < 2:
        return False
    # In prose, a space follows a comma.
    return all(line.count(delimiter) - line.count(f"{delimiter} ") == width - 1 for line in lines)


def _warn_of_short_rows(rows: _Rows, header: list[str], warn: Warn) -> _Rows:
    """Pass the rows on, and warn of the first that has fewer cells than the header.

    Such a row may be harmless, since some programs drop empty cells at a row's end. But a line
    break in an unquoted cell looks the same.
    """
    width = max((number for number, name in enumerate(header, 1) if name.strip()), default=0)
    for place, cells in rows:
        if isinstance(cells, list) and len(cells) < width and "".join(cells).strip():
            warn(
                f", {place}: this is the first record with fewer cells than the header. The rest "
                "are taken as empty; if a line break has split a cell, quote that cell."
            )
            yield place, cells
            break
        yield place, cells
    yield from rows
