"""Finding the header of a CSV file or a sheet, and naming the cells below it."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from ds_dflash.data.conversations.column_names import FIELDS, MAIN_KEYS, column_key
from ds_dflash.data.files.records import RecordError
from ds_dflash.data.files.text_files import Records, Say
from ds_dflash.errors import UserError
from ds_dflash.terminal import plural, printable

HEADER_WITHIN = 20
"""Lines from the top."""
MAX_COLUMNS = 16_384
_NAME = re.compile(r"\s*[^\W\d][\w()#-]*( [\w()#-]+){0,2}\s*")


def hits(cells: Sequence[Any], known: Collection[str]) -> int:
    return sum(
        isinstance(cell, str) and len(cell) < 1000 and column_key(cell) in known for cell in cells
    )


def find_header(
    top: Sequence[Sequence[Any]], named: Collection[str], known: Collection[str]
) -> int | None:
    """Which of the first rows may be the header. ``check_header`` says whether the rows above it leave a doubt."""
    if (at := next((at for at, cells in enumerate(top) if hits(cells, named)), None)) is not None:
        return at
    found = None
    for at, cells in enumerate(top):
        if hits(cells, known) and (found is None or _outweighs(cells, top[found], known)):
            found = at
    return found


def _outweighs(later: Sequence[Any], first: Sequence[Any], known: Collection[str]) -> bool:
    """A title may hold a word such as ``text`` too."""
    if hits(later, known) != hits(first, known) or hits(first, known) > 1:
        return hits(later, known) > hits(first, known)
    names = [cell for cell in later if _filled(cell)]
    is_slight = hits(first, {"text"}) or sum(map(_filled, first)) == 1
    are_names = len(names) > 1 and all(
        isinstance(cell, str) and _NAME.fullmatch(cell) for cell in names
    )
    return bool(is_slight and are_names and hits(names, MAIN_KEYS)) and names != list(
        filter(_filled, first)
    )


def check_header(
    top: Sequence[Sequence[Any]], named: Collection[str], where: str, say: Say
) -> None:
    """``top`` ends with the line that ``find_header`` gave. It is the header only if those above are titles."""
    *above, header = ([cell for cell in cells if _filled(cell)] for cells in top)
    titles = [
        (number, cells) for number, cells in enumerate(above, 1) if cells and not _is_setting(cells)
    ]
    if not titles:
        return
    # A gap sets a block of notes apart from the table, unless it lies inside a quoted cell.
    apart = not above[-1] and not any("\n" in str(cell) for cells in above for cell in cells)
    rivals = [number for number, cells in titles if len(cells) >= len(header)]
    if rivals and not apart and not hits(header, named):
        raise UserError(
            f"{where}: both line {rivals[0]} and line {len(top)} ({_shown(header)}) could be the header. "
            "Name the right one's columns in data.columns."
        )
    say(
        f": left out {plural(len(titles), 'line')} above the header in line {len(top)}, from '{_shown(titles[0][1])}'."
    )


def no_header(where: str, start: str) -> UserError:
    return UserError(
        f"{where} has no header with known columns such as 'prompt' and 'response'; it starts with "
        f"'{printable(start)}'. Add a header, or name the columns in data.columns."
    )


def named_rows(
    header: Sequence[Any],
    rows: Iterable[tuple[str, Any]],
    known: Collection[str],
    where: str,
    say: Say,
) -> Records:
    """Each row's cells under the header's names. A column with no name, or a taken one, is named by its number."""
    if len(header) > MAX_COLUMNS:
        raise UserError(f"{where}: the header is past the limit of {MAX_COLUMNS:,} columns.")
    given = [str(name).strip() if _filled(name) else "" for name in header]
    keys = [column_key(name) for name in given]
    counts = Counter(keys)
    if repeated := [key for key in keys if counts[key] > 1 and (key in known or key in FIELDS)]:
        raise UserError(
            f"{where} has two columns named '{printable(given[keys.index(repeated[0])])}'; rename one."
        )
    names = [
        name if name and counts[key] == 1 else f"{name} (column {number})".strip()
        for number, (name, key) in enumerate(zip(given, keys, strict=True), 1)
    ]
    for place, cells in rows:
        if isinstance(cells, RecordError):
            yield place, cells
        elif any(map(_filled, cells[len(names) :])):
            yield (
                place,
                RecordError(
                    "it has more cells than the header; in CSV, quote a cell that holds the delimiter"
                ),
            )
        elif len(cells) == len(keys) and all(map(_is_name, cells, given)):
            say(": left out the lines that repeat the header.")
        elif any(map(_filled, cells)):
            yield place, dict(zip(names, cells, strict=False))


def _filled(cell: Any) -> bool:
    return bool(cell.strip()) if isinstance(cell, str) else cell is not None


def _is_name(cell: Any, name: str) -> bool:
    return str(cell or "").strip().lower() == name.lower()


def _is_setting(cells: Sequence[Any]) -> bool:
    """Excel's line that names the delimiter."""
    return len(cells) == 1 and str(cells[0]).lower().startswith("sep=")


def _shown(cells: Sequence[Any]) -> str:
    return printable(", ".join(str(cell).strip() for cell in cells), 60)
