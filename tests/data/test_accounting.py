"""Every line, column and file is used, named as left, or the cause of a stop."""

import datetime
import json

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from ds_dflash.errors import UserError
from tests.data.helpers import assistant, chat, contents, read, report_on, user, write_lines, write_workbook

PROSE = "You are the clerk of a small hotel by the sea, and you answer in one line."


def text_file(folder, text, name="a.csv", encoding="utf-8"):
    (folder / name).write_text(text, encoding)
    return folder / name


@pytest.mark.parametrize("name", ["System Prompt", "systemPrompt", "system-message", " SYSTEM "])
def test_a_system_column_is_used_however_it_is_spelt(tmp_path, name):
    path = text_file(tmp_path, f"ID,{name},Question,\n1,S,Q,x\n2,,R,\n", encoding="utf-8-sig")
    rows, report = report_on(path)
    assert contents(path) == [["S", "Q"], ["R"]]
    used = f"Question, {name.strip()} (1 record)"
    assert report.read_report.describe("a") == f"a as prompt; columns used: {used}; left: ID, (column 4) (1 record)"
    assert len(rows) == 2 and report.warnings() == []


@pytest.mark.parametrize(
    ("row", "name"),
    [
        ({"question": "Q", "Model Reply": "A"}, "Model Reply"),
        ({"question": "Q", "answer": "A", "setup": PROSE}, "setup"),
        ({"question": "Q", "choices": ["x", "y"], "answer": "B"}, "choices"),
        ({"problem": "Q", "solution": "S", "answer": "four"}, "answer"),
        ({"question": "Q", "answer": "A", "before": [user("x")]}, "before"),
        ({"instruction": "Q", "prompt": "[INST] Q [/INST]", "output": "A"}, "prompt"),
        ({**chat("Q", "A"), "prompt": "other"}, "prompt"),
        ({"messages": [{"role": "system", "content": "S"}, user("Q")], "system": "other"}, "system"),
        (chat("Q", "A", thoughts="hm"), "messages.*.thoughts"),
        (chat("Q", "A", value="or this"), "messages.*.value"),
        ({"request": {"messages": [user("Q")], "preamble": "S"}}, "request.preamble"),
    ],
)
def test_text_that_looks_like_speech_is_not_left_in_silence(tmp_path, row, name):
    (warning,) = report_on(write_lines(tmp_path / "a.jsonl", [row]))[1].warnings()
    assert f"left out '{name}' in 1 record" in warning and "data.columns" in warning


@pytest.mark.parametrize(
    "row",
    [
        {**chat("Q", "A"), "prompt": "Q", "prompt_id": "p1", "prompt_tokens": 7, "source": "web"},
        {"instruction": "Q", "output": "A", "text": "### Instruction: Q ### Response: A"},
        {"prompt": "Q", "chosen": "A", "rejected": PROSE},
    ],
)
def test_copies_and_bookkeeping_are_listed_but_get_no_warning(tmp_path, row):
    report = report_on(write_lines(tmp_path / "a.jsonl", [row]))[1]
    assert report.read_report.left and report.read_report.left.keys() | report.read_report.used.keys() == row.keys()
    assert report.warnings() == []


def test_a_task_in_a_text_column_gets_the_setting_that_reads_it(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [{"task_id": 1, "text": "Count.", "code": "len(x)"}])
    assert "data.columns, as in {prompt: text, response: code}" in report_on(path)[1].warnings()[0]
    assert contents(path, columns={"prompt": "text", "response": "code"}) == [["Count.", "len(x)"]]


def test_named_columns_account_for_their_neighbours_and_for_a_misspelling(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [{"log": json.dumps({"ask": "Q", "persona": "S"}), "answer": "A"}])
    (row,), report = report_on(path, columns={"prompt": "log.ask", "system": "log.persnoa", "response": None})
    assert (row.messages, list(report.read_report.left)) == ([user("Q")], ["answer", "log.persona"])
    left, absent = report.warnings()
    assert "'log.persona' in" in left and "'log.persnoa', which no record has" in absent


def test_parquet_lists_the_columns_that_it_does_not_decode_and_finds_a_nested_request(tmp_path):
    def table(row):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "a.parquet")
        return tmp_path / "a.parquet"

    report = report_on(table({"prompt": "Q", "blob": b"\xff", "Teacher Reply": "A"}))[1]
    assert list(report.read_report.left) == ["blob", "Teacher Reply"] and "'Teacher Reply'" in report.warnings()[0]
    assert contents(table({"entry": {"messages": [user("Q")]}, "response": "A"})) == [["Q", "A"]]


@pytest.mark.parametrize(
    ("row", "setting", "columns", "texts"),
    [
        ({"instruction": "Be brief.", "question": "Q"}, "{prompt: question}", {"prompt": "question"}, ["Q"]),
        ({"prompt": "Q", "response": "A", "output": "B"}, "{response: output}", {"response": "output"}, ["Q", "B"]),
        ({"prompt": "Q", "system": "S", "system_prompt": "T"}, "{system: system_p", {"system": "system"}, ["S", "Q"]),
        ({"messages": [user("Q")], "conversation": [user("R")]}, "{messages: c", {"messages": "conversation"}, ["R"]),
        ({**chat("Q", "A"), "response": "B"}, "{response: null}", {"response": None}, ["Q", "A"]),
        ({**chat("Q", "A"), "response": "B"}, "response: response}", {"response": "response"}, ["Q", "B"]),
    ],
)
def test_two_readings_stop_and_name_the_key_that_settles_it(tmp_path, row, setting, columns, texts):
    path = write_lines(tmp_path / "a.jsonl", [row])
    with pytest.raises(UserError, match=r"line 1: .*data\.columns") as stop:
        read(path)
    assert setting in str(stop.value)
    assert contents(path, columns=columns) == [texts]


def test_a_key_given_twice_is_not_settled_by_order(one):
    assert one('{"prompt": "Q", "prompt": "R"}').reason == "its 'prompt' is given twice"
    assert one('{"prompt": "Q", "id": 1, "id": 2, "prompt": "Q"}').messages == [user("Q")]


@pytest.mark.parametrize("later", ["", 'Q5,"A, 5"\n', 'Q5,"one\ntwo"\n'])
def test_a_stray_quote_stops_at_its_line(tmp_path, later):
    with pytest.raises(UserError, match="line 3: a quotation mark"):
        read(text_file(tmp_path, f'prompt,response\nQ1,A1\nQuote him,"To be\nQ3,A3\nQ4,A4\n{later}'))


def test_two_stray_quotes_that_swallow_rows_are_named(tmp_path):
    report = report_on(text_file(tmp_path, 'prompt,response\nQ1,"To be\nQ2,A2\nHow wide?,27"\nQ4,"a, b\nc, d"\n'))[1]
    (warning,) = report.warnings()
    assert "line 2: a quoted cell runs to line 4" in warning


def test_a_cell_that_a_line_break_has_split_is_located(tmp_path):
    (warning,) = report_on(text_file(tmp_path, "prompt,response,\nQ,A\n\nR,one\ntwo\nS\n"))[1].warnings()
    assert "line 5: this is the first record with fewer cells" in warning


def test_a_category_is_a_printable_label(one):
    found = [one({"prompt": "Q", "category": label}).category for label in (" bills ", " ", 7, "caf\udce9")]
    assert found == ["bills", None, "7", "caf\\udce9"]


@pytest.mark.parametrize("rest", ["Hello,Hi\nquestion,answer\n", 'Hello,"Hi\n\ntext\n"\n'])
def test_a_row_that_looks_like_a_header_does_not_become_one(tmp_path, rest):
    path = text_file(tmp_path, f"ask,reply\n{rest}Q,A\n")
    with pytest.raises(UserError, match=r"both line 1 and .* data\.columns"):
        read(path)
    found = contents(path, columns={"prompt": "ask", "response": "reply"})
    assert (found[0][0], found[-1]) == ("Hello", ["Q", "A"])


def test_titles_repeated_headers_and_other_arrays_are_named(tmp_path):
    path = text_file(tmp_path, "Our export\nprompt,response\nQ,A\nprompt,response\nR,B\n")
    rows, report = report_on(path)
    title, again = report.warnings()
    assert len(rows) == 2 and "1 line above the header in line 2, from 'Our export'" in title and "repeat" in again
    splits = {"train": [{"prompt": "Q"}], "test": [{"prompt": "R"}]}
    (warning,) = report_on(text_file(tmp_path, json.dumps(splits), "a.json"))[1].warnings()
    assert "only 'train' is read" in warning and '"test"' in warning


@pytest.mark.parametrize(("encoding", "text"), [("cp1252", "20 € à"), ("shift_jis", "表は?"), ("gb18030", "你好吗")])
def test_data_encoding_reads_its_files_and_spares_those_in_unicode(tmp_path, encoding, text):
    text_file(tmp_path, f"prompt\n{text}\n", "a.csv", encoding)
    for name, saved_as in (("b.jsonl", encoding), ("c.jsonl", "utf-8"), ("d.jsonl", "utf-16")):
        text_file(tmp_path, json.dumps({"prompt": text}, ensure_ascii=False), name, saved_as)
    assert contents(tmp_path, encoding=encoding) == [[text]] * 4
    assert "data.encoding" in contents(tmp_path)[0]


@pytest.mark.parametrize("name", ["windows-9999", "rot13", "hex", ""])
def test_an_unknown_encoding_is_refused_with_the_config(name):
    with pytest.raises(UserError, match=r"data\.encoding.*no known encoding"):
        read("unused", encoding=name)


@pytest.mark.parametrize("text", ["BZh is a code", "BZh9 too"])
def test_the_first_bytes_alone_decide_the_compression(tmp_path, text):
    with pytest.raises(UserError, match=r"a\.txt is damaged or cut short"):
        read(text_file(tmp_path, text, "a.txt"))
    assert [row.text for row in read(text_file(tmp_path, f"\n{text}", "a.txt"))] == [text]


def test_a_folders_workbooks_are_read_and_its_other_files_named(tmp_path):
    write_lines(tmp_path / "a.jsonl", [{"prompt": "a"}])
    for name in "ab":
        write_workbook(tmp_path / f"{name}.xlsx", rows=[["prompt"], [name]])
    for name in ("c.zip", "d.txt", "~$b.xlsx"):
        (tmp_path / name).write_bytes(b"PK\x03\x04")
    assert contents(tmp_path) == [["a"], ["b"]]
    assert "left out 3 files (a.xlsx, c.zip, d.txt)" in report_on(tmp_path)[1].warnings()[0]
    with pytest.raises(UserError, match=r"but only c\.zip"):
        read(tmp_path / "*.zip")


def test_a_workbooks_cells_sheets_and_formulas(tmp_path):
    top = [["Our questions"], [], ["Question", "Answer"]]
    rows = [["When?", datetime.date(2024, 2, 1)], ["a_x000D_\nb", 12, "note"], [], ["Is it?", True]]
    rows += [["Sum?", "=1+1"], ["Look-up?", "#N/A"]]
    more = [["prompt", "response"], ["Q", "A"]]
    path = write_workbook(tmp_path / "a.xlsx", first=top + rows, notes=[["Read me"]], more=more, old=more, empty=[])
    book = openpyxl.load_workbook(path)
    book["old"].sheet_state = "hidden"
    book.save(path)
    *good, formula, error, last = contents(path)
    assert [*good, last] == [["When?", "2024-02-01"], ["a\nb", "12"], ["Is it?", "TRUE"], ["Q", "A"]]
    assert "has not been computed" in formula and "#N/A" in error
    found, report = report_on(path)
    assert found[3].location == f"{path}, sheet 'first', row 8"
    title, notes, hidden = report.warnings()
    assert "Our questions" in title and "'notes': left out" in notes and "'old': left out, since it is hidden" in hidden
    with pytest.raises(UserError, match="no header with known columns"):
        read(write_workbook(path, only=[["ask", "said"], ["Q", "A"]]))


def test_a_merged_cell_holds_for_each_of_its_rows(tmp_path):
    rows = [["Title"], ["Question", "Answer", "System"], ["a", "A", "S"], ["b", "B"], [], ["c", "C"], ["d", "D"]]
    book = openpyxl.load_workbook(path := write_workbook(tmp_path / "a.xlsx", only=rows))
    for cells in ("A1:C1", "C3:D6"):
        book["only"].merge_cells(cells)
    book.save(path)
    assert contents(path) == [["S", "a", "A"], ["S", "b", "B"], ["S", "c", "C"], ["d", "D"]]


@pytest.mark.parametrize("name", ["Instructions (system)", "Persona:", "System prompt [EN]", "Notes (system)"])
def test_a_remark_in_a_header_does_not_hide_what_it_names(tmp_path, name):
    (warning,) = report_on(text_file(tmp_path, f"{name},Question,Answer\nBe brief.,Q,A\n"))[1].warnings()
    assert f"left out '{name}'" in warning


def test_a_reply_in_json_stays_text(one):
    for text in ('{"id": 1, "choices": ["a"]}', '[{"type": "text", "text": "A"}]', '{"role": "cook", "content": "A"}'):
        assert one({"prompt": text, "response": text}).messages == [user(text), assistant(text)]
