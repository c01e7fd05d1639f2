"""Reading Parquet files, Arrow files and Hub data sets, all through pyarrow.

Only the columns that may be used are decoded, that is, turned into Python objects. pyarrow is
imported inside functions, because its import is slow and text files do not need it.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ds_dflash.data.files.records import (
    MAX_IMAGE_BYTES,
    MAX_RECORD_CHARS,
    NOT_DECODED,
    TOO_LARGE,
    ColumnKeys,
    ReadOptions,
    RecordError,
    Records,
    column_key,
)
from ds_dflash.errors import UserError, explained
from ds_dflash.terminal import printable

_BATCH_SIZE = 256

_Batches = Iterator[tuple[list[str], Any]]
"""The names of all columns, with a pyarrow batch that has at least those that are to be decoded."""


def parquet_records(path: Path, options: ReadOptions) -> Records:
    """Stream the records of a Parquet file."""
    name = printable(str(path), 4096)
    batches = _parquet_batches(path, name, options.columns)
    return _records(batches, name, "parquet", options.columns)


def arrow_records(path: Path, options: ReadOptions) -> Records:
    """Stream the records of a file in Arrow's file format (Feather) or its stream format."""
    return _records(_arrow_batches(path), printable(str(path), 4096), "arrow", options.columns)


def hub_records(dataset: Any, name: str, options: ReadOptions) -> Records:
    """Stream the records of a ``datasets.Dataset``."""
    return _records(_hub_batches(dataset), name, "hub", options.columns)


def _parquet_batches(path: Path, name: str, columns: ColumnKeys) -> _Batches:
    import pyarrow.parquet

    # With a buffer size, a row group is streamed and not read whole.
    with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as table:
        names = table.schema_arrow.names
        wanted = _wanted_columns(names, columns)
        _check_row_groups(table.metadata, wanted, name)
        for batch in table.iter_batches(_BATCH_SIZE, columns=wanted):
            yield names, batch


def _check_row_groups(metadata: Any, wanted: list[str], name: str) -> None:
    """Refuse a Parquet file whose metadata shows that a wanted column has a huge cell.

    This must be known before reading, since pyarrow unpacks a page of the file whole.
    """
    first = 1
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        last = first + group.num_rows - 1
        for column in map(group.column, range(group.num_columns)):
            top_name = column.path_in_schema.partition(".")[0]
            limit = MAX_IMAGE_BYTES if _holds_images(top_name) else MAX_RECORD_CHARS
            max_bytes = 2 * limit * max(group.num_rows, 1)
            if top_name in wanted and column.total_uncompressed_size > max_bytes:
                raise UserError(f"{name}, a row from {first:,} to {last:,}: {TOO_LARGE}.")
        first = last + 1


def _arrow_batches(path: Path) -> _Batches:
    import pyarrow.ipc

    with pyarrow.memory_map(str(path)) as file:
        if file.read_at(6, 0) == b"ARROW1":
            reader = pyarrow.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pyarrow.ipc.open_stream(file)
        for batch in batches:
            yield batch.schema.names, batch


def _hub_batches(dataset: Any) -> _Batches:
    for batch in dataset.with_format("arrow").iter(_BATCH_SIZE):
        yield batch.schema.names, batch


def _records(batches: _Batches, name: str, format_name: str, columns: ColumnKeys) -> Records:
    import pyarrow

    count = 0
    problem = f"{name} is damaged or is not {format_name}"
    with explained(problem, pyarrow.ArrowException, RecursionError, KeyError):
        try:
            for names, batch in batches:
                for record in _batch_records(names, batch, columns):
                    count += 1
                    yield f"row {count}", record
        except MemoryError:
            raise UserError(
                f"{name}, from row {count + 1:,}: there is not enough memory to unpack it. "
                f"Look for a cell past the limit of {MAX_RECORD_CHARS:,} characters."
            ) from None


def _batch_records(
    names: list[str], batch: Any, columns: ColumnKeys
) -> Iterator[dict[str, Any] | RecordError]:
    wanted = _wanted_columns(names, columns)
    other_columns = {name: NOT_DECODED for name in names if name not in wanted}
    batch = batch.select(wanted)
    # Arrow files have no checksums, and decoding trusts their offsets.
    batch.validate(full=True)
    for start in range(0, batch.num_rows, _BATCH_SIZE):
        for record in _decode(batch.slice(start, _BATCH_SIZE)):
            if record is None:
                yield RecordError(TOO_LARGE)
            else:
                yield _without_nulls(record) | other_columns


def _wanted_columns(names: list[str], columns: ColumnKeys) -> list[str]:
    keys = set(map(column_key, names))
    # If no column is one that the user named or one that holds the example, such as `messages`,
    # then a logged request may be nested in any column.
    if keys.isdisjoint(columns.named) and keys.isdisjoint(columns.main):
        return names
    return [name for name in names if column_key(name) in columns.read]


def _decode(batch: Any) -> Iterable[dict[str, Any] | None]:
    """Turn a batch into Python objects, with None for each record that is too large."""
    if batch.nbytes <= MAX_RECORD_CHARS:
        return batch.to_pylist()
    singles = (batch.slice(index, 1) for index in range(batch.num_rows))
    return (None if _is_too_large(one) else one.to_pylist()[0] for one in singles)


def _is_too_large(record: Any) -> bool:
    """Whether a batch of one record is beyond the limit, to which its columns of images add."""
    names = list(filter(_holds_images, record.schema.names))
    images = min(record.select(names).nbytes, MAX_IMAGE_BYTES)
    return bool(record.nbytes - images > MAX_RECORD_CHARS)


def _holds_images(column: str) -> bool:
    return column_key(column).startswith("image")


def _without_nulls(value: Any) -> Any:
    """Drop null fields at any depth.

    Arrow gives every object the keys of all others, which would show in rendered tools and calls.
    """
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [_without_nulls(item) for item in value]
    return value
