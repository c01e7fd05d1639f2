"""Finding the header of a CSV file or a sheet, and making records of the rows below it.

The header is the row of column names. Titles or notes may stand above it, so it is recognised by
its *known names*: those in ``ColumnKeys.header``, such as ``prompt``.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from ds_dflash.data.files.records import ColumnKeys, RecordError, Records, Warn, column_key
from ds_dflash.errors import UserError, setting_name
from ds_dflash.terminal import plural, printable

HEADER_WITHIN = 20
"""The header must be among this many lines at the top of a table."""
MAX_COLUMNS = 16_384
# A column's name is one to three words, and does not start with a digit.
_COLUMN_NAME = re.compile(r"\s*[^\W\d][\w()#-]*( [\w()#-]+){0,2}\s*")
_TOO_MANY_CELLS = "it has more cells than the header; in CSV, quote a cell that holds the delimiter"

Cells = Sequence[Any]
"""The values in one row of a table."""


def count_names(cells: Cells, keys: Collection[str]) -> int:
    """Count the cells that hold a column name whose ``column_key`` is among ``keys``."""
    return sum(
        isinstance(cell, str) and len(cell) < 1000 and column_key(cell) in keys for cell in cells
    )


def find_header(top_rows: Sequence[Cells], columns: ColumnKeys) -> int | None:
    """Find the index of the header among a table's first rows.

    It is the first row with a column that the user has named, else the one with most known names.
    """
    for index, cells in enumerate(top_rows):
        if count_names(cells, columns.named):
            return index
    best = None
    for index, cells in enumerate(top_rows):
        if not count_names(cells, columns.header):
            continue
        if best is None or _is_better_header(cells, top_rows[best], columns):
            best = index
    return best


def _is_better_header(later: Cells, earlier: Cells, columns: ColumnKeys) -> bool:
    later_count = count_names(later, columns.header)
    earlier_count = count_names(earlier, columns.header)
    if later_count != earlier_count or earlier_count > 1:
        return later_count > earlier_count
    # Each has one known name, but a title may hold a word such as `text` too.
    may_be_title = count_names(earlier, {"text"}) > 0 or len(_filled(earlier)) == 1
    names = _filled(later)
    return (
        may_be_title
        and len(names) > 1
        and all(isinstance(name, str) and _COLUMN_NAME.fullmatch(name) for name in names)
        and count_names(names, columns.main) > 0
        and names != _filled(earlier)
    )


def check_header(top_rows: Sequence[Cells], columns: ColumnKeys, where: str, warn: Warn) -> None:
    """Warn that the rows above the header are left out, or raise if one may be the real header.

    ``top_rows`` runs from the table's first row to the header. ``where`` names the file or sheet.
    """
    *above, header = map(_filled, top_rows)
    titles = {
        number: cells
        for number, cells in enumerate(above, 1)
        if cells and not _declares_delimiter(cells)
    }
    if not titles:
        return
    # A blank line sets a block of notes apart from the table, unless it lies inside a quoted cell.
    has_open_cell = any("\n" in str(cell) for cells in above for cell in cells)
    is_set_apart = not above[-1] and not has_open_cell
    as_wide = [number for number, cells in titles.items() if len(cells) >= len(header)]
    if as_wide and not is_set_apart and not count_names(header, columns.named):
        raise UserError(
            f"{where}: both line {as_wide[0]} and line {len(top_rows)} ({_excerpt(header)}) "
            "could be the header. "
            f"Name the right one's columns in {setting_name('data.columns')}."
        )
    warn(
        f": left out {plural(len(titles), 'line')} above the header in line {len(top_rows)}, "
        f"from '{_excerpt(titles[min(titles)])}'."
    )


def no_header_error(where: str, start: str) -> UserError:
    """Build the error for a table that starts with the text ``start`` and has no header."""
    return UserError(
        f"{where} has no header with known columns such as 'prompt' and 'response'; it starts with "
        f"'{printable(start)}'. Add a header, or name the columns in "
        f"{setting_name('data.columns')}."
    )


def table_records(
    header: Cells,
    rows: Iterable[tuple[str, Cells | RecordError]],
    columns: ColumnKeys,
    where: str,
    warn: Warn,
) -> Records:
    """Put each row's cells under the header's names. Skip blank rows and repeated headers."""
    if len(header) > MAX_COLUMNS:
        raise UserError(f"{where}: the header is past the limit of {MAX_COLUMNS:,} columns.")
    given = [str(name).strip() if _is_filled(name) else "" for name in header]
    names = _distinct_names(given, columns, where)
    for place, cells in rows:
        if isinstance(cells, RecordError):
            yield place, cells
        elif _filled(cells[len(names) :]):
            yield place, RecordError(_TOO_MANY_CELLS)
        elif len(cells) == len(names) and all(map(_repeats_name, cells, given)):
            warn(": left out the lines that repeat the header.")
        elif any(map(_is_filled, cells)):
            yield place, dict(zip(names, cells, strict=False))


def _distinct_names(given: list[str], columns: ColumnKeys, where: str) -> list[str]:
    """Add the column's number to each name that is empty or occurs twice."""
    counts = Counter(map(column_key, given))
    names = []
    for number, name in enumerate(given, 1):
        is_repeated = counts[column_key(name)] > 1
        if is_repeated and column_key(name) in columns.unique:
            raise UserError(f"{where} has two columns named '{printable(name)}'; rename one.")
        names.append(f"{name} (column {number})".strip() if is_repeated or not name else name)
    return names


def _is_filled(cell: Any) -> bool:
    return bool(cell.strip()) if isinstance(cell, str) else cell is not None


def _filled(cells: Cells) -> list[Any]:
    return [cell for cell in cells if _is_filled(cell)]


def _repeats_name(cell: Any, name: str) -> bool:
    return str(cell or "").strip().lower() == name.lower()


def _declares_delimiter(cells: Cells) -> bool:
    """Whether this is Excel's line ``sep=;``."""
    return len(cells) == 1 and str(cells[0]).lower().startswith("sep=")


def _excerpt(cells: Cells) -> str:
    return printable(", ".join(str(cell).strip() for cell in cells), 60)
