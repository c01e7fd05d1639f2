"""Files whose name or first lines suggest another form than they have."""

import json

import pytest

from ds_dflash.errors import UserError
from tests.data.helpers import assistant, contents, read, user, write_lines, write_workbook

PAIRS = [["Q", "A"], ["R", "B"]]


def saved(folder, name, text, encoding="utf-8"):
    (folder / name).write_text(text, encoding)
    return folder / name


@pytest.mark.parametrize(
    "text",
    [
        "Prompt\tResponse\nQ\tA\nR\tB\n",
        "Our export\t\n\nPrompt\tResponse\nQ\tA\nR\tB\n",
        '\tprompt\tresponse\tnote\n0\tQ\tA\t"two\nlines"\n1\tR\tB\t\n',
        "id,prompt,response\n1,Q,A\n2,R,B\n",
        "prompt;response\nQ;A\nR;B\n",
    ],
)
def test_a_table_saved_as_text_is_the_table(tmp_path, text):
    assert contents(saved(tmp_path, "a.txt", text, "utf-16")) == PAIRS


def test_a_table_of_one_column_or_with_unknown_names(tmp_path):
    assert contents(saved(tmp_path, "a.txt", "Prompt\nWell, why?\n")) == [["Well, why?"]]
    path = saved(tmp_path, "a.txt", "ask\tsaid\nQ\tA\nR\tB\n")
    with pytest.raises(UserError, match="no header with known columns"):
        read(path)
    assert contents(path, columns={"prompt": "ask", "response": "said"}) == PAIRS


@pytest.mark.parametrize(
    "lines",
    [
        ["\tAn indented line.", "\tAnd another."],
        ["History", "First, context, then the rest.", "One\ttab."],
        ["One, two.", "Three, four."],
        ['"Never closed', *["word " * 15_000 + "end"] * 3],
        ["Here is JSON:", '{"prompt": "Q"}', "That was all."],
    ],
)
def test_prose_stays_plain_text(tmp_path, lines):
    assert [row.text for row in read(saved(tmp_path, "a.txt", "\n".join(lines)))] == lines


@pytest.mark.parametrize("title", ["text", "text,,", "Format,text,", "Question,,", "Format,text,v2\n"])
def test_a_known_word_in_a_title_makes_no_header(tmp_path, title):
    text = f"{title}\nid,prompt,response\n1,Q,A\n2,R,B\n"
    assert contents(saved(tmp_path, "a.csv", text)) == PAIRS
    assert contents(write_workbook(tmp_path / "a.xlsx", rows=[line.split(",") for line in text.split("\n")])) == PAIRS


@pytest.mark.parametrize("header", ["prompt,response", "id,prompt"])
def test_a_title_as_wide_as_the_header_is_a_stop(tmp_path, header):
    with pytest.raises(UserError, match="both line 1 and line 2"):
        read(saved(tmp_path, "a.csv", f"Format,text\n{header}\nQ,A\n"))


def test_known_words_in_the_rows_make_no_header(tmp_path):
    text = 'text,label\nWhy is it so?,question\n"Fill in:\nquestion,answer\n",other\n'
    assert [row.text for row in read(saved(tmp_path, "a.csv", text))] == [
        "Why is it so?",
        "Fill in:\nquestion,answer\n",
    ]


DAMAGE = [
    "[",
    "{",
    "]",
    '"A"}]}',
    "[INFO] started",
    "[2025-01-01 12:00] up",
    '{"data": [{',
    '[{"role": "user"},',
    "\0\0",
]


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt"])
@pytest.mark.parametrize("wrap", [lambda turns: {"messages": turns}, list], ids=["objects", "lists"])
def test_damage_in_the_first_lines_costs_only_those(tmp_path, name, wrap):
    rows = [json.dumps(wrap([user("Q"), assistant("A")]))] * 5
    pieces = [[rows[0][:at], rows[0][at:]] for at in (1, 2, 13, 15, 24, 49)]
    for lines in [*([line] for line in DAMAGE), *pieces, *([piece] for pair in pieces for piece in pair)]:
        for at in range(3):
            found = contents(write_lines(tmp_path / name, [*rows[:at], *lines, *rows[at:]]))
            assert found.count(["Q", "A"]) == 5, (lines, at)
            assert all(isinstance(row, str) for row in found if row != ["Q", "A"])


def test_damage_does_not_hide_a_batchs_replies(tmp_path):
    write_lines(tmp_path / "in.jsonl", [{"custom_id": "a", "body": {"messages": [user("Q")]}}])
    write_lines(tmp_path / "out.jsonl", [*["oops"] * 3, {"custom_id": "a", "response": {"body": assistant("A")}}])
    assert contents(tmp_path)[0] == ["Q", "A"]
