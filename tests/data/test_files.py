import bz2
import csv
import gzip
import io
import json
import lzma
import math
import tracemalloc

import datasets
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from ds_dflash.data.conversations.read import SourceReader
from ds_dflash.data.files.records import MAX_RECORD_CHARS
from ds_dflash.data.files.sources import resolve
from ds_dflash.errors import UserError
from tests.data.helpers import assistant, contents, read, run_config, user, write_lines

PAIRS = [['Où, "là"?', "one\ntwo; three\u2028four"], ["q2", "NA"], ["q3", "007"]]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(**dialect):
    out = io.StringIO()
    csv.writer(out, lineterminator="\n", **dialect).writerows([["Question", "answer"], *PAIRS])
    return out.getvalue()


FILES = {
    "plain.jsonl": LINES.encode(),
    "UPPER.JSONL": LINES.rstrip().encode(),
    "bom.jsonl": b"".join(line.encode("utf-8-sig") + b"\n" for line in LINES.split("\n")),
    "utf16.jsonl": LINES.replace("\n", "\r\n\r\n").encode("utf-16"),
    "utf16-unmarked.jsonl": LINES.encode("utf-16-be"),
    "utf32.jsonl": LINES.encode("utf-32"),
    "lines.json": LINES.encode(),
    "lines.jsonl.txt": LINES.encode(),
    "a.jsonl.gz": gzip.compress(LINES.encode()),
    "unmarked-gzip.jsonl": gzip.compress(LINES.encode("utf-16")),
    "a.jsonl.bz2": bz2.compress(LINES.encode()),
    "a.jsonl.xz": lzma.compress(LINES.encode()),
    "a.jsonl.zst": pyarrow.compress(LINES.encode(), "zstd", asbytes=True),
    "a-zstd-file.jsonl": pyarrow.compress(LINES.encode(), "zstd", asbytes=True),
    "no-ending": lzma.compress(LINES.encode()),
    "not-compressed.jsonl.gz": LINES.encode(),
    "bzip2.jsonl.xz": bz2.compress(LINES.encode()),
    "members.jsonl.gz": b"".join(gzip.compress(bytes([byte])) for byte in LINES.encode("utf-16")),
    "utf32-unmarked.jsonl": LINES.encode("utf-32-le"),
    "trailing-comma.json": ("[\n" + LINES.replace("\n", ",\n") + "]").encode(),
    "cat.json": b"".join(json.dumps([row], indent=1).encode("utf-8-sig") for row in ROWS),
    "raw-newline.json": json.dumps(ROWS, indent=1).replace("\\n", "\n").encode(),
    "numbers.json": json.dumps([{**row, "id": 10**30, "scores": [math.nan, -math.inf]} for row in ROWS]).encode(),
    "array.jsonl": json.dumps(ROWS).encode() + b"\n\n",
    "indented.json": json.dumps(ROWS, indent=2).encode("utf-8-sig"),
    "row-a-line.json": ("[" + ",\n".join(map(json.dumps, ROWS)) + "\n]").encode(),
    "wrapped.json": json.dumps({"data": ROWS, "version": 1}, indent=1).encode(),
    "jq.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
    "mixed.jsonl": "\n".join(
        json.dumps({**row, "id": id}) for row, id in zip(ROWS, [1, "x", [{}]], strict=True)
    ).encode(),
    "plain.csv": table().encode(),
    "excel.CSV": ("sep=;\nMy data\n\n" + table(delimiter=";") + ";\n").replace("\n", "\r\n").encode("utf-8-sig"),
    "spaced.csv": table(quoting=csv.QUOTE_ALL).replace('","', '", "').encode(),
    "a.tsv.gz": gzip.compress(table(delimiter="\t").encode("utf-16")),
}


@pytest.mark.parametrize("name", FILES)
def test_forms_of_a_file_give_the_same_rows(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    assert contents(tmp_path / name) == PAIRS


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.parquet", lambda rows, path: pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)),
        ("a.arrow", lambda rows, path: pyarrow.feather.write_feather(pyarrow.Table.from_pylist(rows), path)),
        ("saved", lambda rows, path: datasets.Dataset.from_list(rows).save_to_disk(path)),
    ],
)
def test_tables_do_not_lend_one_rows_keys_to_another(tmp_path, name, write):
    calls = [[{"name": "f", "arguments": {key: 1}}] for key in "xy"]
    rows = [{"messages": [user("Q"), assistant("", tool_calls=call)], "blob": b"\xff"} for call in calls]
    write(rows * 150, tmp_path / name)
    found = read(tmp_path / name)
    assert [row.messages[1]["tool_calls"][0]["function"]["arguments"] for row in found] == [{"x": 1}, {"y": 1}] * 150
    assert found[-1].location.endswith(", row 300")


def test_plain_text_has_a_document_on_each_line(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"one two\r\n\r\nthree\r\n")
    assert [(row.text, row.location[-6:]) for row in read(tmp_path / "a.txt")] == [
        ("one two", "line 1"),
        ("three", "line 3"),
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"])
def test_text_may_start_outside_ascii(tmp_path, encoding):
    (tmp_path / "a.txt").write_text("Été 中\n", encoding)
    (tmp_path / "a.csv").write_text("Été,prompt\n1,中\n", encoding)
    assert [row.text for row in read(tmp_path / "a.txt")] == ["Été 中"]
    assert contents(tmp_path / "a.csv") == [["中"]]


def test_numbers_in_an_array_keep_their_digits(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([{"prompt": 10**30, "answer": 0.1}, {"prompt": 1, "answer": math.nan}]))
    assert contents(tmp_path / "a.json") == [[str(10**30), "0.1"], ["1"]]


def test_folders_and_globs_are_read_in_order_without_stray_files(tmp_path):
    for name in ("b.jsonl", "a.JSON", "sub/c.jsonl", ".hidden/d.jsonl", "._a.jsonl"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write_lines(tmp_path / name, [{"prompt": name}])
    for name in ("LICENSE.txt", "README.md"):
        (tmp_path / name).write_text("not data")
    assert contents(tmp_path) == [["a.JSON"], ["b.jsonl"], ["sub/c.jsonl"]]
    assert contents(tmp_path / "**" / "*.jsonl") == [["b.jsonl"], ["sub/c.jsonl"]]


def test_a_file_name_that_looks_like_a_glob_is_taken_as_it_is(tmp_path):
    assert contents(write_lines(tmp_path / "a[1].jsonl", ROWS)) == PAIRS


@pytest.mark.parametrize(
    ("name", "content", "place", "reason"),
    [
        ("a.jsonl", b'{"prompt": \n\n{"prompt": "ok"}', "line 1", "not valid JSON"),
        ("a.jsonl", b'{"prompt": "ok"}\n\n{"prompt": "caf\xe9"}', "line 3", "UTF-8"),
        ("a.jsonl", b"[" * 100_000 + b'\n{"prompt": "ok"}', "line 1", "64 levels"),
        ("a.json", b'[\n {"prompt": "ok"},\n\n {"prompt": {}}\n]', "line 4, record 2", "must be text"),
        ("a.json", b'[{"prompt": "caf\xe9"}, {"prompt": "ok"}]', "line 1, record 1", "UTF-8"),
        ("a.json", b'[{"prompt": "ok"}, {"prompt": "\\ud83d"}]', "line 1, record 2", "not valid Unicode"),
        ("a.csv", b'prompt,id\nok,"1\n2"\na,b,c\n', "line 4", "more cells"),
        ("a.csv", b'prompt,id\nok,1\n"never closed,2\n', "line 3", "quotation mark"),
    ],
    ids=range(8),
)
def test_a_bad_row_is_located(tmp_path, name, content, place, reason):
    (tmp_path / name).write_bytes(content)
    (bad,) = [row for row in read(tmp_path / name) if hasattr(row, "reason")]
    assert bad.location == f"{tmp_path / name}, {place}"
    assert reason in bad.reason
    assert ["ok"] in contents(tmp_path / name)


def test_a_row_over_the_limit_is_skipped(tmp_path):
    rows = [{"prompt": "a"}, {"prompt": "x" * MAX_RECORD_CHARS}, {"prompt": "b"}]
    expected = [["a"], "it is longer than the limit of 16,000,000 characters", ["b"]]
    assert contents(write_lines(tmp_path / "a.jsonl", rows)) == expected
    (tmp_path / "a.json").write_text(json.dumps(rows, indent=1))
    assert contents(tmp_path / "a.json") == expected
    (tmp_path / "a.json").write_text(json.dumps([{"prompt": "x" * 2 * MAX_RECORD_CHARS}], indent=1))
    with pytest.raises(UserError, match="line 2: it is longer than the limit"):
        read(tmp_path / "a.json")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert contents(tmp_path / "a.parquet") == expected


def test_an_array_is_streamed_and_its_lines_stay_right(tmp_path):
    # Escapes and literals of every length fall across the ends of the chunks that are read.
    rows = [{"prompt": "é" * (number % 700 + 1), "flag": False, "score": -1.5e-3} for number in range(3000)]
    path = tmp_path / "a.json"
    path.write_text(json.dumps(rows, indent=1))
    tracemalloc.start()
    try:
        for number, (row, found) in enumerate(zip(rows, SourceReader.of(str(path), run_config().data), strict=True)):
            assert found.messages == [user(row["prompt"])]
            assert found.location == f"{path}, line {2 + 5 * number}, record {number + 1}"
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < path.stat().st_size / 5


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", b'[\n{"prompt": "a"},\n{"prompt":\n oops}]', "line 4: it is not valid JSON"),
        ("a.json", b'[\n{"prompt": "a"},\n', "ends before"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-12], "cut short"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:10] + b"\xff" * 40, "damaged"),
        ("a.jsonl.zst", FILES["a.jsonl.zst"][:-5], "cut short"),
        ("a.jsonl.zst", FILES["a.jsonl.zst"][:4] + b"\xff" * 40, "damaged"),
        ("a.jsonl", LINES.encode("utf-16")[:-1], "cut short"),
        ("a.jsonl", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.parquet", b"not a table", "not parquet"),
        ("a.xlsx", b"PK\x03\x04", "no workbook"),
        ("a.pkl", b"\x80\x04", "format of"),
        ("a.csv", b"ask,reply\na,b\n", "data.columns"),
        ("a.csv", b"prompt,Prompt\na,b\n", "two columns"),
    ],
    ids=range(13),
)
def test_a_file_that_cannot_be_read_names_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        read(tmp_path / name)


def test_saved_splits_are_not_mixed(tmp_path):
    datasets.DatasetDict(dict.fromkeys(("train", "test"), datasets.Dataset.from_list(ROWS))).save_to_disk(tmp_path)
    with pytest.raises(UserError, match="several splits"):
        read(tmp_path)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves `owner/name` from a local folder, through the real `load_dataset`. Gives the calls made."""
    folder = tmp_path / "repository"
    folder.mkdir()
    write_lines(folder / "train.jsonl", ROWS)
    write_lines(folder / "test.jsonl", ROWS[1:2])
    load, calls = datasets.load_dataset, []

    def load_local(name, subset, *, revision, **options):
        calls.append((name, subset, revision))
        if name != "owner/name":
            raise datasets.exceptions.DatasetNotFoundError(f"{name} does not exist")
        return load(str(folder), cache_dir=str(tmp_path / "hub"), **options)

    monkeypatch.setattr(datasets, "load_dataset", load_local)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    return calls


def test_hub_names_select_subset_split_and_revision(hub, capfd):
    assert contents("owner/name") == PAIRS
    assert contents("owner/name:test") == PAIRS[1:2]
    assert contents("owner/name@v2:main:train[:2]") == PAIRS[:2]
    assert hub == [("owner/name", None, None), ("owner/name", None, None), ("owner/name", "main", "v2")]
    assert len({resolve(f"owner/name:{split}")[0].digest() for split in ("train", "train[:2]", "test")}) == 3
    assert capfd.readouterr() == ("", "")


def test_a_missing_file_is_not_looked_for_on_the_hub(hub):
    for source in ("data/train.jsonl", "./data/train", "data/*.json", "train"):
        with pytest.raises(UserError, match="No file matches"):
            read(source)
    assert not hub
    with pytest.raises(UserError, match="not a file or folder, and does not load as a Hub data set"):
        read("data/train")
