"""Rows of CSV, Parquet and Arrow tables."""

import csv
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from ds_dflash.data.conversations.cells import UNREAD
from ds_dflash.data.conversations.column_names import FIELDS, MAIN_KEYS, SIGN_KEYS, column_key
from ds_dflash.data.files.headers import (
    HEADER_WITHIN,
    check_header,
    find_header,
    hits,
    named_rows,
    no_header,
)
from ds_dflash.data.files.records import MAX_RECORD_CHARS, TOO_LARGE, RecordError
from ds_dflash.data.files.sources import Part
from ds_dflash.data.files.text_files import Records, Say, numbered_lines, open_text, unsaid
from ds_dflash.errors import UserError, explained

MAX_ROW_LINES = 500_000
_BATCH_ROWS = 256


def csv_records(
    path: Path,
    known: set[str],
    encoding: str | None = None,
    named: Collection[str] = (),
    say: Say = unsaid,
) -> Records:
    """The header is found by the ``known`` column names, of which the user has given the ``named``."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
    known = set(map(column_key, known))
    with open_text(path, encoding) as file:
        lines = _csv_lines(file, path)
        start = list(islice(lines, HEADER_WITHIN))
        if not "".join(start).strip():
            # Blank lines, however many, hide no header.
            if rest := next((line for line in lines if line.strip()), None):
                raise no_header(str(path), rest.strip())
            return
        skipped, delimiter = _find_header(start, named, known, path)
        check_header(
            [_cells(line, delimiter) for line in start[: skipped + 1]], named, str(path), say
        )
        # A space after each delimiter is the file's style if the header has it, and else part of the text.
        spaced = f"{delimiter} " in start[skipped]
        rows = _csv_rows(chain(start[skipped:], lines), skipped + 1, delimiter, spaced, path, say)
        place, header = next(rows)
        if isinstance(header, RecordError):
            raise UserError(f"{path}, {place}, the header: {header}.")
        yield from named_rows(header, _noting_short(rows, header, say), known, str(path), say)


def _noting_short(rows: Records, header: list[str], say: Say) -> Records:
    """Some programs drop a row's empty last cells, but a line break outside quotation marks looks the same."""
    width, said = (
        max((number for number, name in enumerate(header, 1) if name.strip()), default=0),
        False,
    )
    for place, cells in rows:
        if not said and isinstance(cells, list) and len(cells) < width and "".join(cells).strip():
            said = True
            say(
                f", {place}: this is the first row with fewer cells than the header. The rest are taken as empty; "
                "if a line break has split a cell, quote that cell."
            )
        yield place, cells


def _csv_lines(file: TextIO, path: Path) -> Iterator[str]:
    for number, line in numbered_lines(file):
        if isinstance(line, RecordError):
            # The line may open or close a quoted cell, so what follows it cannot be trusted.
            raise UserError(f"{path}, line {number}: {line}. Remove that row.")
        yield line


def _cells(line: str, delimiter: str) -> list[str]:
    """Of one line alone. A quoted cell that goes on keeps its line end."""
    return next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True), [])


def _find_header(
    lines: list[str], named: Collection[str], known: set[str], path: Path
) -> tuple[int, str]:
    """How many lines stand above the header, and the delimiter."""
    # A header of one column fits them all, and the first wins.
    delimiters = "\t,;|" if ".tsv" in path.name.lower() or ".txt" in path.name.lower() else ",\t;|"
    best: list[str] = []
    rows: list[list[str]] = []
    quoted = False
    for line in lines:
        split = {delimiter: _cells(line, delimiter) for delimiter in delimiters}
        best.append(max(split, key=lambda delimiter: hits(split[delimiter], known)))
        rows.append([] if quoted else split[best[-1]])
        # Below a header, a line inside a quoted cell is no rival to it.
        if any(hits(cells, known) for cells in rows) and line.count('"') % 2:
            quoted = not quoted
    skipped = find_header(rows, named, known)
    if skipped is None:
        raise no_header(str(path), "".join(lines).strip().partition("\n")[0])
    return skipped, best[skipped]


def is_table(lines: list[str], known: Collection[str]) -> bool:
    """Whether the first lines of a .txt file are a table's, as those of a spreadsheet saved as text are."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
    lines = [line for line in lines if line.strip()]
    tabbed = [_cells(line, "\t") for line in lines]
    if any(len(cells) > 1 and cells[0].strip() and hits(cells, known) for cells in tabbed):
        return True
    if lines and hits(tabbed[0], MAIN_KEYS):
        return True
    # Prose has commas too, so there every line must have the same number of them, or the first only names.
    for delimiter in "\t,;|":
        rows = list(csv.reader((line[:100_000] for line in lines), delimiter=delimiter))
        header = next((cells for cells in rows if sum(map(bool, map(str.strip, cells))) > 1), None)
        if header is None or len(rows) < 2:
            continue
        # The last row may go on past these lines.
        is_even = all(len(cells) == len(header) for cells in rows[: max(2, len(rows) - 1)])
        if hits(header, known) == len(header) or (
            is_even and (delimiter == "\t" or hits(header, known))
        ):
            return True
    return False


def _csv_rows(
    lines: Iterator[str], number: int, delimiter: str, spaced: bool, path: Path, say: Say
) -> Records:
    """The cells of each row, from line ``number`` on. It stops where the start of the next row is in doubt."""
    held: list[str] = []

    def feed() -> Iterable[str]:
        size = 0
        for line in lines:
            size = size * bool(held) + len(line)
            held.append(line)
            if size > MAX_RECORD_CHARS + 1 or len(held) > MAX_ROW_LINES:
                problem = (
                    TOO_LARGE
                    if size > MAX_RECORD_CHARS
                    else f"it is past the limit of {MAX_ROW_LINES:,} lines"
                )
                raise UserError(
                    f"{path}, line {number}: {problem}. Look for a stray quotation mark, or remove it."
                )
            yield line

    reader = csv.reader(feed(), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    while True:
        number += len(held)
        held.clear()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if len(held) > 1 or (held[0].count('"') % 2 and any(line.strip() for line in lines)):
                raise UserError(
                    f"{path}, line {number}: a quotation mark opens a cell that is not closed rightly ({error}), so "
                    "the rows after it cannot be told apart. Quote the whole cell, and double the marks inside it."
                ) from None
            yield (
                f"line {number}",
                RecordError(f"it is not valid CSV ({error}); look for a stray quotation mark"),
            )
            continue
        if len(held) > 1 and len(cells) > 1 and _each_is_a_row(held, delimiter, len(cells)):
            say(
                f", line {number}: a quoted cell runs to line {number + len(held) - 1}, though each of those lines"
                " looks like a row. If they are rows, remove the stray quotation marks."
            )
        yield f"line {number}", cells


def _each_is_a_row(lines: list[str], delimiter: str, width: int) -> bool:
    """Two stray quotation marks make valid CSV, in which one cell has swallowed the rows between them."""
    # In prose, a space follows a comma.
    return all(line.count(delimiter) - line.count(f"{delimiter} ") == width - 1 for line in lines)


def arrow_records(part: Part, known: set[str]) -> Records:
    """Only the usual columns and the ``known`` are decoded."""
    import pyarrow  # Slow to import, and text files do without it.

    number, known = 0, set(map(column_key, known))
    with explained(
        f"{part.name} is damaged or is not {part.format}",
        pyarrow.ArrowException,
        RecursionError,
        KeyError,
    ):
        try:
            for names, batch in _batches(part, known):
                columns = batch.select(wanted := _wanted(names, known))
                unread = dict.fromkeys((name for name in names if name not in wanted), UNREAD)
                # Arrow files have no checksums, and decoding trusts their offsets.
                columns.validate(full=True)
                for start in range(0, batch.num_rows, _BATCH_ROWS):
                    for row in _decoded(columns.slice(start, _BATCH_ROWS)):
                        number += 1
                        yield (
                            f"row {number}",
                            RecordError(TOO_LARGE) if row is None else _without_nulls(row) | unread,
                        )
        except MemoryError:
            raise UserError(
                f"{part.name}, from row {number + 1:,}: there is not enough memory to unpack it. Look for a cell past "
                f"the limit of {MAX_RECORD_CHARS:,} characters."
            ) from None


def _decoded(rows: Any) -> Iterable[dict[str, Any] | None]:
    """None for a row that is too large."""
    if rows.nbytes <= MAX_RECORD_CHARS:
        return rows.to_pylist()
    single = (rows.slice(index, 1) for index in range(rows.num_rows))
    return (row.to_pylist()[0] if row.nbytes <= MAX_RECORD_CHARS else None for row in single)


def _wanted(names: list[str], known: set[str]) -> list[str]:
    wanted = [
        name
        for name in names
        if column_key(name) in known | SIGN_KEYS or column_key(name) in FIELDS
    ]
    # Without a main column, a request may be nested in any other.
    return wanted if any(column_key(name) in known | MAIN_KEYS for name in wanted) else names


def _batches(part: Part, known: set[str]) -> Iterator[tuple[list[str], Any]]:
    """Each with the names of all columns, of which it may have only those that are wanted."""
    import pyarrow.ipc
    import pyarrow.parquet

    if part.format == "hub":
        yield from (
            (batch.schema.names, batch)
            for batch in part.dataset.with_format("arrow").iter(_BATCH_ROWS)
        )
    elif part.format == "parquet":
        # With a buffer size, a row group is streamed and not read whole.
        with pyarrow.parquet.ParquetFile(
            part.files[0], buffer_size=1 << 20, pre_buffer=False
        ) as table:
            wanted = _wanted(names := table.schema_arrow.names, known)
            _check_row_groups(table.metadata, wanted, part)
            yield from ((names, batch) for batch in table.iter_batches(_BATCH_ROWS, columns=wanted))
    else:
        with pyarrow.memory_map(str(part.files[0])) as file:
            if file.read_at(6, 0) == b"ARROW1":
                reader = pyarrow.ipc.open_file(file)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = pyarrow.ipc.open_stream(file)
            yield from ((batch.schema.names, batch) for batch in batches)


def _check_row_groups(metadata: Any, wanted: list[str], part: Part) -> None:
    """A page is unpacked whole, so a huge cell can be refused quickly only by the size that is stated for it."""
    first = 1
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        for column in map(group.column, range(group.num_columns)):
            too_large = column.total_uncompressed_size > 2 * MAX_RECORD_CHARS * max(
                group.num_rows, 1
            )
            if too_large and column.path_in_schema.partition(".")[0] in wanted:
                raise UserError(
                    f"{part.name}, a row from {first:,} to {first + group.num_rows - 1:,}: {TOO_LARGE}."
                )
        first += group.num_rows


def _without_nulls(value: Any) -> Any:
    """Arrow gives every object the keys of all others, which would show up in rendered tools and arguments."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [_without_nulls(item) for item in value]
    return value
