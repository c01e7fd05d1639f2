"""Random conversations in every format and layout, with one damaged line."""

import csv
import gzip
import io
import json
import random
import re

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from ds_dflash.data.conversations.conversation import BadRecord
from ds_dflash.errors import UserError
from tests.data.helpers import assistant, read, user, write_workbook

WORDS = [
    "lamp",
    "é中🙂",
    '"',
    "'",
    ",",
    ";",
    "\t",
    "|",
    "\n",
    "\\",
    "{",
    "}]",
    "[",
    "NA",
    "007",
    "answer",
    "\u2028",
    " ",
]
MARK = "MARK"
SEEDS = 6


def text(rng):
    return f"{MARK} {''.join(rng.choices(WORDS, k=rng.randrange(6)))} {rng.randrange(10**6)}"


def pairs(messages):
    return [[first["content"], second["content"]] for first, second in zip(messages[::2], messages[1::2], strict=True)]


def parts(messages):
    return [{**message, "content": [{"type": "text", "text": message["content"]}]} for message in messages]


def completion(message):
    return {"choices": [{"message": message, "finish_reason": "stop"}]}


def sharegpt(messages):
    return [{"from": "human" if each["role"] == "user" else "gpt", "value": each["content"]} for each in messages]


def alpaca(system, turns):
    *history, (question, answer) = pairs(turns)
    return {"System Prompt": system["content"], "history": history, "instruction": question, "output": answer}


LAYOUTS = {
    "openai": lambda system, turns: {"messages": [system, *turns]},
    "sharegpt": lambda system, turns: {"system": system["content"], "conversations": sharegpt(turns)},
    "anthropic": lambda system, turns: {"system": system["content"], "messages": parts(turns)},
    "alpaca": alpaca,
    "flat log": lambda system, turns: {"messages": [system, *turns[:-1]], "response": completion(turns[-1])},
    "nested log": lambda system, turns: {
        "request": {"model": "m", "messages": [system, *turns[:-1]]},
        "response": {"status_code": 200, "request_id": "r", "body": completion(turns[-1])},
    },
    "batch request": lambda system, turns: {"custom_id": "c", "body": {"messages": [system, *turns]}},
    "preference": lambda system, turns: {"prompt": [system, *turns[:-1]], "chosen": turns[-1:], "rejected": "no"},
    "implicit preference": lambda system, turns: {"chosen": [system, *turns], "rejected": "no"},
    "turns": lambda system, turns: {"turns": [system, *turns]},
    "token ids": lambda system, turns: {"input_ids": list(turns[0]["content"].encode())},
    "text": lambda system, turns: {"text": turns[0]["content"]},
}


def expected(layout, system, turns):
    first = turns[0]["content"]
    return {"text": first, "token ids": list(first.encode())}.get(layout, [system, *turns])


def cells(row, encode=lambda value: json.dumps(value, ensure_ascii=False)):
    return [value if isinstance(value, str) else encode(value) for value in row.values()]


def table(rows, delimiter, **options):
    """The header, and each row's text."""
    pieces = []
    for row in [list(rows[0]), *(cells(row, **options) for row in rows)]:
        csv.writer(out := io.StringIO(), delimiter=delimiter, lineterminator="\n").writerow(row)
        pieces.append(out.getvalue())
    return pieces[0], pieces[1:], ""


def array(rows, indent):
    texts = [json.dumps(row, ensure_ascii=False, indent=indent) for row in rows]
    return "[\n", [*(f"{each},\n" for each in texts[:-1]), f"{texts[-1]}\n"], "]\n"


def lines(rows):
    return "", [json.dumps(row, ensure_ascii=False) + "\n" for row in rows], ""


TEXT_FORMATS = {
    "a.jsonl": lines,
    "a.jsonl.gz": lines,
    "a.json": lambda rows: array(rows, None),
    "indented.json": lambda rows: array(rows, 1),
    "a.csv": lambda rows: table(rows, ","),
    "pandas.csv": lambda rows: table([{**row, "id": 1} for row in rows], ";", encode=repr),
    "a.tsv": lambda rows: table(rows, "\t"),
}


def damaged(piece, name, rng):
    """Damage that leaves the row's own syntax or content wrong, since a changed letter cannot be seen."""
    if name.endswith("sv"):
        delimiter = {"a.csv": ",", "pandas.csv": ";", "a.tsv": "\t"}[name]
        ways = [f'"stray {piece}' if '"' not in piece else f'"stray" {piece}', f"{piece[:-1]}{delimiter}extra\n"]
        ways += [piece[: piece.index('"') + 3] + "\n"] if re.match(r'[^"]*"[^"]{2}', piece) else []
    else:
        ways = [piece[: rng.randrange(1, piece.rindex("}"))] + "\n", "<html> 502\n", piece.replace(":", "", 1)]
        ways += [piece.replace('": ', '": 1}, "x": ', 1), "\0" * 9 + piece[9:]]
    return rng.choice(ways + ([piece.replace(MARK, "\udce9")] if MARK in piece else []))


def conversations(layout, rng):
    rows, truth = [], []
    for _ in range(rng.randrange(3, 7)):
        system = {"role": "system", "content": text(rng)}
        turns = [speaker(text(rng)) for _ in range(rng.randrange(1, 4)) for speaker in (user, assistant)]
        rows.append(LAYOUTS[layout](system, turns))
        truth.append(expected(layout, system, turns))
    return rows, truth


def said(rows):
    return [row.messages or row.text or row.input_ids for row in rows if not isinstance(row, BadRecord)]


@pytest.mark.parametrize("name", TEXT_FORMATS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_damaged_line_costs_its_own_row_or_stops_the_reading(tmp_path, layout, name):
    def write(*pieces):
        content = "".join(pieces).encode(errors="surrogateescape")
        (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
        return tmp_path / name

    for seed in range(SEEDS):
        rng = random.Random(f"{layout} {name} {seed}")
        rows, truth = conversations(layout, rng)
        head, pieces, tail = TEXT_FORMATS[name](rows)
        assert said(read(write(head, *pieces, tail))) == truth
        at = rng.randrange(len(rows))
        pieces[at] = damaged(pieces[at], name, rng)
        first = 1 + "".join([head, *pieces[:at]]).count("\n")
        try:
            found = read(write(head, *pieces, tail))
        except UserError as stop:
            assert ".jsonl" not in name, "JSON Lines can always go on"
            assert re.search(r"line \d+: .*(JSON|quotation mark|array)", str(stop))
            named = int(re.findall(r"line (\d+)", str(stop))[-1])
            assert first <= named <= first + pieces[at].count("\n")
            continue
        assert said(found) == truth[:at] + truth[at + 1 :]
        places = {re.search(r"line (\d+)", row.location)[1] for row in found if isinstance(row, BadRecord)}
        assert places == {str(first)}


def write_table(path, rows):
    if path.suffix == ".xlsx":
        return write_workbook(path, rows=[list(rows[0]), *map(cells, rows)])
    write = pyarrow.parquet.write_table if path.suffix == ".parquet" else pyarrow.feather.write_feather
    write(pyarrow.Table.from_pylist(rows), path)
    return path


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow", "a.xlsx"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_table_locates_an_emptied_row_and_names_a_cut_file(tmp_path, layout, name):
    for seed in range(max(SEEDS // 10, 1)):
        rng = random.Random(f"{layout} {name} {seed}")
        rows, truth = conversations(layout, rng)
        rows = [{"n": "1", **row} for row in rows]
        at = rng.randrange(1, len(rows))
        rows[at] = dict.fromkeys(rows[at], "" if name == "a.xlsx" else None) | {"n": "1"}
        found = read(path := write_table(tmp_path / name, rows))
        assert said(found) == truth[:at] + truth[at + 1 :]
        assert found[at].location.endswith(f"row {at + 1 + (name == 'a.xlsx')}")
        path.write_bytes(path.read_bytes()[: rng.randrange(8, path.stat().st_size)])
        with pytest.raises(UserError, match="damaged"):
            read(path)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_plain_text_loses_only_its_damaged_line(tmp_path, seed):
    rng = random.Random(seed)
    truth = [text(rng).replace("\n", " ") for _ in range(9)]
    at = rng.randrange(len(truth))
    (tmp_path / "a.txt").write_text("\n".join([*truth[:at], "\udce9", *truth[at:]]), "utf-8", "surrogateescape")
    found = read(tmp_path / "a.txt")
    assert said(found) == truth and found[at].location.endswith(f"line {at + 1}")
