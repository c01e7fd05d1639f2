import json

import pytest

from ds_dflash.data.conversations import fields
from tests.data.helpers import assistant, chat, contents, user, write_lines

PLAIN = [user("Q"), assistant("A")]
SCHEMA = {"name": "look", "description": "Looks.", "parameters": {"type": "object", "properties": {}}}


@pytest.mark.parametrize(
    "row",
    [
        {"messages": PLAIN, "prompt": "other", "id": [1, {"a": None}]},
        {"Messages": [{"Role": " USER", "Content": "Q"}, {"role": "Assistant", "content": "A", "tool_calls": None}]},
        {"messages": json.dumps(PLAIN)},
        {"messages": repr(PLAIN)},
        {"messages": [user([{"type": "text", "text": "Q"}]), assistant([{"type": "output_text", "text": "A"}])]},
        {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A", "weight": 1}], "tools": ""},
        {"instruction": "Q", "input": "", "output": "A", "text": "Below is an instruction"},
        {"input": "Q", "output": "A"},
        {"prompt": "Q", "completion": "A", "thinking": True, "turns": 1},
        {"prompt": [user("Q")], "completion": [assistant("A")]},
        {"prompt": "Q", "chosen": PLAIN, "rejected": []},
        {"question": "Q", "answer": "A"},
        {"problem": "Q", "solution": "A", "answer": "4"},
    ],
)
def test_layouts_give_the_same_messages(one, row):
    found = one(row)
    assert (found.messages, found.tools) == (PLAIN, None)


def test_alpaca_with_input_system_and_history(one):
    row = {"system": "S", "history": [["q", "a"]], "instruction": "Q", "input": "I", "output": 12}
    expected = [{"role": "system", "content": "S"}, user("q"), assistant("a"), user("Q\n\nI"), assistant("12")]
    assert one(row).messages == expected


@pytest.mark.parametrize(
    ("row", "questions"),
    [
        ({"turns": ["a", "b"], "reference": ["x", "y"]}, "ab"),
        ({"prompt": "a"}, "a"),
        ({"question": "a", "answer": ""}, "a"),
        ({"messages": [user("a")]}, "a"),
    ],
)
def test_prompts_come_out_as_user_messages(one, row, questions):
    assert one(row).messages == [user(text) for text in questions]


@pytest.mark.parametrize(
    "answer",
    [
        assistant("A", reasoning_content="R"),
        assistant("A", reasoning="R", reasoning_content=""),
        assistant("A", thinking="R"),
        assistant([{"type": "thinking", "thinking": "R"}, {"type": "text", "text": "A"}]),
    ],
)
def test_reasoning_has_one_name(one, answer):
    assert one({"messages": [user("Q"), answer]}).messages[1] == assistant("A", reasoning_content="R")


def test_sharegpt_and_openai_tool_calls_agree(one):
    sharegpt = [
        {"from": "human", "value": "Q"},
        {"from": "function_call", "value": json.dumps({"name": "look", "arguments": {"x": 1}})},
        {"from": "observation", "value": {"found": 2}},
    ]
    call = {"id": "call00001", "type": "function", "function": {"name": "look", "arguments": '{"x": 1}'}}
    result = {"role": "tool", "tool_call_id": "call00001", "content": '{"found": 2}'}
    tools = [{"type": "function", "function": SCHEMA}]
    first = one({"conversations": sharegpt, "tools": json.dumps([SCHEMA])})
    assert first == one({"messages": [user("Q"), assistant(None, tool_calls=[call]), result], "tools": tools})
    assert first.tools == tools
    assert first.messages[1]["tool_calls"][0]["function"]["arguments"] == {"x": 1}
    assert first.messages[2] == {**result, "name": "look"}


@pytest.mark.parametrize(
    "row",
    [
        {"input_ids": [5, 6, 7], "loss_mask": [0, 1, 1], "text": "ignored"},
        {"input_ids": "[5, 6, 7]", "loss_mask": [False, True, True]},
        {"input_ids": [0, 5, 6, 7], "labels": [-100, -100, 6, 7], "attention_mask": [0, 1, 1, 1]},
    ],
)
def test_token_rows(one, row):
    found = one(row)
    assert (found.input_ids, found.loss_mask) == ([5, 6, 7], [False, True, True])


def test_named_columns_win_and_may_be_nested(one):
    row = {"Ask": "Q", "replies": [{"text": "A"}], "messages": [user("other")], "answer": "other"}
    assert one(row, columns={"prompt": "Ask", "response": "replies.0.text"}).messages == PLAIN


def test_a_misspelt_column_is_not_replaced_by_a_known_one(one):
    assert "names 'anser'" in one({"question": "Q", "answer": "A"}, columns={"response": "anser"}).reason


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ("7", "must be an object"),
        ({"ask\x1b[2J": "Q"}, r"(ask\x1b[2J); name them in data.columns"),
        ({"question": "", "answer": "A"}, "'question' is empty"),
        ({"messages": 3}, "must be a list"),
        ({"messages": []}, "no user message"),
        ({"messages": [{"content": "Q"}]}, "no 'role'"),
        ({"messages": [{"role": "narrator", "content": "Q"}]}, "'narrator'"),
        ({"messages": [{"role": "user", "body": "Q"}]}, "no 'content'"),
        ({"messages": [user([{"type": "image_url", "image_url": {}}])]}, "holds no image"),
        (chat("Q", "\ud800"), "not valid Unicode"),
        (chat("Q", "A", token_ids=[1, -2]), "whole numbers"),
        (chat("Q", "", tool_calls=[{"name": "look", "arguments": "{x"}]), "not valid JSON"),
        (chat("Q", "", tool_calls=[{"name": "look", "arguments": '{"a":' * 65 + "1" + "}" * 65}]), "64 levels"),
        ({"prompt": "Q", "response": {"text": "A"}}, "must be text"),
        ({"input_ids": [1, 2], "loss_mask": [1]}, "has 1 entries"),
        ({"input_ids": [1, 2], "loss_mask": [1, 0.5]}, "only 0 and 1"),
        ({"input_ids": [1, 2, 3], "labels": [2, 3, -100]}, "same place"),
    ],
)
def test_a_bad_row_says_why_and_spoils_no_other(tmp_path, row, reason):
    before, bad, after = contents(write_lines(tmp_path / "a.jsonl", [chat("a", "b"), row, chat("c", "d")]))
    assert (before, after) == (["a", "b"], ["c", "d"])
    assert reason in bad


def test_a_row_has_its_own_template_arguments_but_not_its_own_template(one):
    row = {"messages": PLAIN, "chat_template_kwargs": {"enable_thinking": False, "absent": None}}
    assert one(row).template_args == {"enable_thinking": False}
    assert "'chat_template'" in one({**row, "chat_template_kwargs": {"chat_template": "{{ 1 }}"}}).reason


def test_data_system_goes_before_chats_that_have_none(one):
    assert one({"messages": PLAIN}, system="S").messages == [{"role": "system", "content": "S"}, *PLAIN]
    assert one({"messages": PLAIN, "system": "own"}, system="S").messages[0]["content"] == "own"


def test_the_chat_beside_exact_ids_is_parsed_once(one, monkeypatch):
    parsed = []
    read_entries = fields.read_entries
    monkeypatch.setattr(fields, "read_entries", lambda messages: parsed.append(messages) or read_entries(messages))
    conversation = one({"messages": PLAIN, "input_ids": [1, 2, 3], "loss_mask": [0, 0, 1]})
    assert (conversation.input_ids, conversation.readable_copy) == ([1, 2, 3], PLAIN)
    assert parsed == [PLAIN]
