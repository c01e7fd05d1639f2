"""What it costs to refuse data that is past a limit, under a cap on memory."""

import csv
import gzip
import json
import multiprocessing
import resource
import time
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import openpyxl
import pyarrow
import pyarrow.parquet

from ds_dflash.config.data import DataConfig
from ds_dflash.data.conversations.conversation import BadRecord
from ds_dflash.data.conversations.read import SourceReader
from ds_dflash.errors import UserError

_CAP = 2**30
_MILLION = 1_000_000
Write = Callable[[Path], object]


class Case(NamedTuple):
    file: str
    refusal: str
    write: Write
    quick: bool = True
    """Whether it is small enough for a test."""


def _text(make: Callable[[], str]) -> Write:
    return lambda path: path.write_text(make())


def _cell(column: str, make: Callable[[], str]) -> Write:
    def write(path: Path) -> None:
        with path.open("w") as file:
            csv.writer(file).writerows([[column], [make()]])

    return write


def _packed(start: bytes, megabyte: bytes) -> Write:
    return lambda path: path.write_bytes(gzip.compress(start) + gzip.compress(megabyte) * 10_000)


def _parquet(sizes: Iterable[int]) -> Write:
    def write(path: Path) -> None:
        table = pyarrow.table({"prompt": ["x" * size for size in sizes]})
        pyarrow.parquet.write_table(table, path, compression="zstd", write_statistics=False)

    return write


def _workbook(millions: int) -> Write:
    """With one cell of that many characters, which no spreadsheet program would write."""

    def write(path: Path) -> None:
        book = openpyxl.Workbook()
        for text in ("prompt", "HERE"):
            book.active.append([text])
        small = path.with_name("small")
        book.save(small)
        with zipfile.ZipFile(small) as source, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name in source.namelist():
                before, found, after = source.read(name).partition(b"HERE")
                with archive.open(name, "w") as file:
                    file.writelines([before, *[b"x" * _MILLION] * (millions if found else 0), after])

    return write


_LITERAL = "limit for a Python literal"
_RECORD = "16,000,000 characters"
_ITEMS = "limit of 100,000"
_MANY = "more opening brackets"
CASES = {
    "6 MB of Python messages": Case("a.csv", _LITERAL, _cell("messages", lambda: repr([{"role": "user"}] * 340_000))),
    "6 MB of Python numbers": Case("a.csv", _LITERAL, _cell("input_ids", lambda: f"[{'1,' * 3 * _MILLION}]")),
    "6 MB of Python strings": Case("a.csv", _LITERAL, _cell("turns", lambda: repr(["a"] * 1_200_000))),
    "6 MB in an f-string": Case("a.csv", "not valid JSON", _cell("turns", lambda: f"f'{{[{'1,' * 3 * _MILLION}]}}'")),
    "6 MB of JSON turns": Case("a.csv", _ITEMS, _cell("turns", lambda: json.dumps(["a"] * 1_200_000))),
    "6 MB of JSON messages": Case("a.csv", _ITEMS, _cell("messages", lambda: json.dumps([{"role": "user"}] * 340_000))),
    "15 MB of lists in a line": Case("a.jsonl", _MANY, _text(lambda: f'{{"history": [{"[]," * 5 * _MILLION}[]]}}')),
    "15 MB of objects in an array": Case("a.json", _MANY, _text(lambda: f'[{{"a": [{"{}," * 5 * _MILLION}1]}}]')),
    "15 MB of parts": Case(
        "a.jsonl", _ITEMS, _text(lambda: json.dumps({"messages": [{"role": "user", "content": ["a"] * 3 * _MILLION}]}))
    ),
    "deep brackets in a cell": Case("a.csv", "64 levels", _cell("messages", lambda: "[" * 400_000)),
    "deep brackets in a record": Case("a.jsonl", "64 levels", _text(lambda: '{"a":' * 400_000)),
    "a long number": Case("a.jsonl", "too long", _text(lambda: f'{{"prompt": {"9" * 15 * _MILLION}}}')),
    "a million columns": Case("a.csv", "16,384 columns", _text(lambda: "prompt" + ",a" * _MILLION + "\nQ\n")),
    "10 GB in a line of JSON": Case("a.jsonl.gz", "no end within", _packed(b'{"prompt": "', b"x" * _MILLION), False),
    "10 GB in a record of an array": Case("a.json.gz", _RECORD, _packed(b'[{"prompt": "', b"x" * _MILLION), False),
    "10 GB in a line of CSV": Case("a.csv.gz", _RECORD, _packed(b"prompt\n", b"x" * _MILLION)),
    "10 GB of lines in a cell": Case("a.csv.gz", "500,000 lines", _packed(b'prompt\n"', b"\n" * _MILLION)),
    "20 MB in a Parquet cell": Case("a.parquet", _RECORD, _parquet([20 * _MILLION])),
    "500 MB in a Parquet cell": Case("a.parquet", _RECORD, _parquet([1, 500 * _MILLION]), quick=False),
    "the same, among 1,000 records": Case("a.parquet", _RECORD, _parquet([500 * _MILLION, *[1] * 999]), quick=False),
    "20 MB in a workbook's cell": Case("a.xlsx", _RECORD, _workbook(20)),
    "400 MB in a workbook's cell": Case("a.xlsx", _RECORD, _workbook(400), quick=False),
    "600 MB in a workbook's cell": Case("a.xlsx", "unpacks to more", _workbook(600), quick=False),
}


def refusal(path: Path) -> str:
    """Why the file, or its first record, is refused. Empty if it is not."""
    try:
        record, *_ = SourceReader.of(str(path), DataConfig(train=str(path)))
    except UserError as error:
        return str(error)
    return record.reason if isinstance(record, BadRecord) else ""


def _measure(name: str, path: Path) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (_CAP, _CAP))
    started = time.process_time()
    said = refusal(path)
    seconds = time.process_time() - started
    assert CASES[name].refusal in said, said
    print(f"{name:<32}{seconds:5.2f} CPU s")


def main() -> None:
    for name, case in CASES.items():
        with TemporaryDirectory() as folder:
            path = Path(folder, case.file)
            case.write(path)
            process = multiprocessing.get_context("spawn").Process(target=_measure, args=(name, path))
            process.start()
            process.join()
            assert process.exitcode == 0, name


if __name__ == "__main__":
    main()
