"""What a record says about its request: which answers the target wrote, how they ended, and behind which prompt."""

import json
import random

import pyarrow
import pyarrow.parquet
import pytest

from tests.data.helpers import assistant, chat, contents, read, report_on, user, write_lines, write_workbook
from tests.data.test_logs import (
    ANSWERED,
    ASKED,
    CALL,
    REQUEST,
    SCHEMA,
    SYSTEM,
    TOOL,
    WITH_TOOLS,
    anthropic_reply,
    batch,
    completion,
)

WHOLE_CHATS = ("an implicit prompt", "a transcript")


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def choice(**more):
    return {"choices": [{"message": assistant("A"), "finish_reason": "stop", **more}]}


def gemini_reply(*said, reason="STOP"):
    return {"candidates": [{"content": {"role": "model", "parts": list(said)}, "finishReason": reason}]}


def bedrock_reply(*said, reason="end_turn"):
    return {"output": {"message": assistant(list(said))}, "stopReason": reason}


def response(*items, **more):
    return {"object": "response", "output": list(items), **more}


def item(text):
    return assistant([{"type": "output_text", "text": text}], type="message")


def thought(text):
    return {"type": "reasoning", "content": [{"type": "reasoning_text", "text": text}]}


def parquet(folder, rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "a.parquet")
    return folder / "a.parquet"


def prompts(folder, *rows):
    return report_on(write_lines(folder / "prompts.jsonl", rows), prompts_only=True)[0]


@pytest.mark.parametrize("name", ANSWERED)
def test_history_counts_what_the_request_carried(one, name):
    assert one(ANSWERED[name]).history == (0 if name in WHOLE_CHATS else 3)
    assert one(ANSWERED[name], system="S").history == (0 if name in WHOLE_CHATS else 4)


def test_history_of_other_layouts(one, tmp_path):
    assert one({**REQUEST, "system": "S", "response": "A"}).history == 4
    assert one({"prompt": ASKED, "chosen": [*ASKED, assistant("A")]}).history == 3
    assert one({"prompt": ASKED[:2], "chosen": [*ASKED, assistant("A")]}).messages == [*ASKED, assistant("A")]
    assert one({"history": [["q", "a"]], "instruction": "Q", "output": "A"}).history == 0
    assert one({"messages": [*ASKED, assistant("A")], "answer": "4"}).history == 0
    assert prompts(tmp_path, ANSWERED["nested"])[0].history == 3
    (folder := tmp_path / "batch").mkdir()
    batch(folder, [(name, {"response": completion()}) for name in "abc"])
    assert [row.history for row in read(folder)] == [1, 1, 1]


@pytest.mark.parametrize(
    ("beside", "stopped"),
    [
        ({"response": completion(reason="length")}, False),
        ({"response": json.dumps(completion(reason="length"))}, False),
        ({"response": "A", "Finish Reason": "length"}, False),
        ({"response": assistant("A", finish_reason="length")}, False),
        ({"response": choice(stop_reason="\n")}, False),
        ({"response": choice(matched_stop="Observation:")}, False),
        ({"response": {**anthropic_reply(), "stop_reason": "max_tokens"}}, False),
        ({"response": {**anthropic_reply(), "stop_reason": "stop_sequence"}}, False),
        ({"response": response(item("A"), status="incomplete")}, False),
        ({"response": {"message": assistant("A"), "done": True, "done_reason": "length"}}, False),
        ({"response": gemini_reply({"text": "A"}, reason="MAX_TOKENS")}, False),
        ({"response": bedrock_reply({"text": "A"}, reason="max_tokens")}, False),
        ({"messages": [*ASKED, assistant("A")], "response": completion(reason="length")}, False),
        ({"messages": [*ASKED, assistant("A")], "finish_reason": "length"}, False),
        ({"messages": [*ASKED, assistant("A")], "status": "incomplete"}, True),
        ({"response": choice(stop_reason=7, matched_stop=7)}, True),
        ({"response": "A", "finish_reason": "stop", "stop_reason": "151645"}, True),
        ({"response": "A", "finish_reason": "stop", "stop_reason": "end_turn"}, True),
        ({"response": gemini_reply({"text": "A"})}, True),
    ],
)
def test_a_reply_that_was_cut_has_no_stop(one, beside, stopped):
    assert one({**REQUEST, **beside}).messages == [*ASKED, assistant("A", **({} if stopped else {"stopped": False}))]


def test_only_the_answer_that_was_cut_is_marked(one, tmp_path):
    turns = [user("Q"), assistant("A", finish_reason="length"), user("And?"), assistant("B")]
    assert one({"messages": turns}).messages[1::2] == [assistant("A", stopped=False), assistant("B")]
    cut = one({"input": "Q", "response": response(thought("R"), status="incomplete")})
    assert cut.messages[-1] == assistant("", reasoning_content="R", stopped=False)
    (row,) = read(parquet(tmp_path, [{"prompt": "Q", "response": "A", "stop_reason": "max_tokens"}]))
    assert row.messages[-1] == assistant("A", stopped=False)


def test_a_false_label_rejects_the_answer_in_every_format(tmp_path):
    rows = [{"prompt": "Q", "completion": "A", "label": label} for label in (False, True)]
    (tmp_path / "a.csv").write_text("prompt,completion,Label\nQ,A,FALSE\nQ,A,True\n")
    book = write_workbook(tmp_path / "a.xlsx", rows=[list(rows[0]), *(list(row.values()) for row in rows)])
    for path in (write_lines(tmp_path / "a.jsonl", rows), parquet(tmp_path, rows), tmp_path / "a.csv", book):
        assert [row.rejected for row in read(path)] == [True, False]
    assert [row.rejected for row in prompts(tmp_path, *rows)] == [False, False]


@pytest.mark.parametrize(
    "row",
    [
        {**chat("Q", "A"), "label": 0},
        {**chat("Q", "A"), "label": "negative"},
        {"question": "Is it wet?", "answer": "No.", "label": False},
        {"text": "The moon is cheese.", "label": False},
        {"prompt": "Q", "chosen": "A", "rejected": "B", "label": False},
    ],
)
def test_other_labels_reject_nothing(one, row):
    assert not one(row).rejected


def call(**more):
    return {"role": "tool_call", "content": json.dumps({"id": "c1", **CALL["function"]}), **more}


def on(channel, text, **more):
    return assistant(text, channel=channel, **more)


TO_LAMP = on("commentary", '{"room": "hall"}', recipient="functions.lamp")
FIRST_CALL = {**CALL, "id": "call00001"}


@pytest.mark.parametrize(
    ("entries", "turn"),
    [
        ([assistant("A", loss_scale=1), assistant("B", loss_scale=2)], assistant("AB")),
        ([assistant("A", loss_scale=0), assistant("B")], assistant("AB", prefill="A")),
        ([assistant("A", loss=False), assistant("B", loss=False)], assistant("AB", weight=0)),
        ([assistant("A", prefix=True), assistant("B")], assistant("AB", prefill="A")),
        ([assistant("<think>R</think>"), assistant("A")], assistant("<think>R</think>A")),
        ([assistant("", reasoning="R"), assistant("A")], assistant("A", reasoning_content="R")),
        ([assistant("A"), assistant(None, tool_calls=[CALL])], assistant("A", tool_calls=[CALL])),
        ([assistant("A"), call(loss=False)], assistant("A", tool_calls=[CALL], calls_masked=True)),
        ([assistant("A", loss=False), call()], assistant("A", tool_calls=[CALL], prefill="A")),
        ([call(loss=False)], assistant("", tool_calls=[CALL], weight=0)),
        ([on("analysis", "R"), on("final", "A")], assistant("A", reasoning_content="R")),
        ([on("analysis", "R")], assistant("", reasoning_content="R", stopped=False)),
        (
            [on("analysis", "R"), on("commentary", "A"), TO_LAMP],
            assistant("A", reasoning_content="R", tool_calls=[FIRST_CALL]),
        ),
        ([thought("R"), item("A"), item("B")], assistant("AB", reasoning_content="R")),
    ],
)
def test_entries_of_one_turn_are_one_message(one, entries, turn):
    assert one({"messages": [user("Q"), *entries]}).messages == [user("Q"), turn]


@pytest.mark.parametrize(
    ("entries", "reason"),
    [
        ([assistant("A", loss_scale=1), assistant("B", loss_scale=0)], "masked"),
        ([assistant("A"), call(), call(loss=False)], "masked"),
        ([on("analysis", "R", weight=0), on("final", "A")], "masked"),
        ([thought("R"), item("A"), thought("S"), item("B")], "reasoning after its text"),
        ([on("commentary", "A"), on("final", "B")], "in a row"),
        ([on("analysis", "1 + 1", recipient="python")], "'python', which is built in"),
    ],
)
def test_a_turn_that_one_message_cannot_hold_is_bad(one, entries, reason):
    assert reason in one({"messages": [user("Q"), *entries]}).reason


def test_two_answers_stay_two(one):
    turns = [user("Q"), assistant("A", weight=0), assistant("B")]
    assert one({"messages": turns}).messages == turns


def test_harmony_in_a_requests_history(one):
    result = {"role": "tool", "name": "functions.lamp", "content": "lit", "recipient": "assistant"}
    row = one({"messages": [user("Q"), on("analysis", "R"), TO_LAMP, result], "response": "A"})
    linked = {"role": "tool", "content": "lit", "name": "lamp", "tool_call_id": "call00001"}
    assert row.messages[1:] == [assistant("", reasoning_content="R", tool_calls=[FIRST_CALL]), linked, assistant("A")]
    assert row.history == 3


def test_prompts_are_read_as_stored_journals_have_them(tmp_path):
    turns = [user("Q"), assistant("A", loss_scale=0), assistant("B", finish_reason="length"), call(loss=False)]
    (row,) = prompts(tmp_path, {"messages": turns, "input_ids": [1, 2], "loss_mask": [0, 1]})
    expected = [user("Q"), assistant("A", weight=0), assistant("B", tool_calls=[CALL], weight=0)]
    assert json.dumps(row.messages) == json.dumps(expected)


@pytest.mark.parametrize(
    "row",
    [
        {**chat("Q", "A"), "input_ids": [5, 6, 7, 8], "loss_mask": [0, 0, 1, 1]},
        {"prompt": "Q", "response": "A", "input_ids": [5, 6, 7, 8], "labels": [-100, -100, 7, 8]},
        {"request": REQUEST, "response": {**choice(token_ids=[7, 8]), "prompt_token_ids": [5, 6]}},
        {**REQUEST, "response": json.dumps(choice(response_token_ids=[7, 8], prompt_token_ids=[5, 6]))},
        {**REQUEST, "response": "A", "prompt_token_ids": [5, 6], "token_ids": [7, 8]},
        {**REQUEST, "response": "A", "input_ids": [5, 6], "output_ids": [7, 8]},
        {**REQUEST, "input_ids": [5, 6, 7, 8], "prompt_ids": [5, 6]},
    ],
)
def test_exact_ids_win_over_a_readable_copy_but_prompts_come_from_the_chat(tmp_path, row):
    for path in (write_lines(tmp_path / "a.jsonl", [row]), parquet(tmp_path, [row])):
        (found,), report = report_on(path)
        assert (found.input_ids, found.loss_mask, found.messages) == ([5, 6, 7, 8], [False, False, True, True], [])
        assert report.warnings() == []
    assert prompts(tmp_path, row)[0].messages[0] == user("Q")


@pytest.mark.parametrize("ids", [{}, {"labels": [5, 6]}, {"loss_mask": [1, 1]}])
@pytest.mark.parametrize("copy", [chat("Q", "A"), {"prompt": "Q", "response": "A"}])
def test_ids_that_do_not_show_the_reply_give_way_to_the_chat(one, copy, ids):
    assert one({**copy, "input_ids": [5, 6], **ids}).messages == [user("Q"), assistant("A")]


def test_ids_of_one_side_and_of_a_rollout(one):
    assert one({**REQUEST, "response": choice(token_ids=[7])}).messages[-1] == assistant("A", token_ids=[7])
    assert one({**REQUEST, "response": choice(prompt_token_ids=[5])}).messages[-1] == assistant("A")
    assert "add a loss_mask" in one({"input_ids": [5, 6], "response": "A"}).reason
    rollout = {"prompt_ids": [5], "completion_ids": [6, 7, 8], "completion_mask": [1, 0, 1]}
    assert one(rollout).loss_mask == [False, True, False, True]
    assert "abort" in one({**rollout, "finish_reason": "abort"}).reason
    both = {**chat("Q", "A"), "input_ids": [5, 6], "loss_mask": [0, 1]}
    assert one(both, columns={"input_ids": None}).messages == one(both, columns={"messages": "messages"}).messages != []


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({**chat("Q", "A"), "images": ["a.png"]}, "'a.png' is not found"),
        ({**chat("Q", "A"), "image": "coco/1.jpg"}, "'coco/1.jpg' is not found"),
        ({**chat("Q", "A"), "Audio Path": "a"}, "audio in 'Audio Path'"),
        ({"messages": [{**user("Q"), "images": ["iVBORw0KGgo="]}]}, "an inline image is"),
        ({"contents": [{"parts": [{"inlineData": {"data": "aGk="}}]}]}, "is not a PNG"),
        ({"messages": [user([{"document": {"name": "a"}}])]}, "only text"),
        ({"messages": [user([{"type": "image"}])], "input_ids": [5, 6], "loss_mask": [0, 1]}, "image"),
        (chat("redacted-by-litellm", "A"), "in place of"),
        (chat("__REDACTED__", "A"), "in place of"),
        ({**chat("Q", "A"), "system": "[REDACTED]"}, "in place of"),
        (chat("Sta... (litellm_truncated skipped 40 chars) ...nd", "A"), "shortened"),
        ({"messages": [user("Sta... [truncated]")], "response": "A"}, "shortened"),
        ({"input": "Q", "previous_response_id": "r0", "output": "A"}, "previous_response_id"),
        ({"input": "Q", "conversation": {"id": "conv_1"}, "output": "A"}, "what the server kept"),
        ({"input": [{"type": "item_reference", "id": "m"}], "output": "A"}, "the server kept"),
        ({"contents": [{"parts": [{"text": "Q"}]}], "cachedContent": "c/1"}, "what the server kept"),
    ],
)
def test_a_prompt_that_is_not_whole_is_bad(one, tmp_path, row, reason):
    assert reason in one(row).reason
    assert reason in prompts(tmp_path, row)[0].reason


def test_a_broken_image_in_parquet_costs_only_the_rows_that_have_one(tmp_path):
    rows = [{**chat("Q", "A"), "images": images} for images in ([{"bytes": b"\xff", "path": None}], [], None)]
    assert contents(parquet(tmp_path, rows)) == [
        "an inline image is not a PNG, JPEG, WebP, GIF or BMP file",
        *[["Q", "A"]] * 2,
    ]


@pytest.mark.parametrize(
    "row",
    [
        {**chat("Q", "A"), "images": "[]", "image": "tasks/django:latest"},
        chat("Why does it log redacted-by-litellm?", "Write to [REDACTED]."),
        {"messages": [*WITH_TOOLS[:3], {"role": "tool", "content": "a... [truncated]"}], "response": "A"},
    ],
)
def test_what_the_target_saw_is_no_omission(one, row):
    assert one(row).messages[-1]["role"] == "assistant"


def test_a_redacted_reply_still_has_a_prompt(one, tmp_path):
    row = {"prompt": "Q", "response": completion("redacted-by-litellm")}
    assert "in place of" in one(row).reason
    assert prompts(tmp_path, row)[0].messages[0] == user("Q")


def step(name, previous, given, *items, **more):
    request = {"model": "m", "input": given, "previous_response_id": previous, **more}
    return {"request": request, "response": response(*items, id=name)}


def test_previous_responses_are_found_in_any_order_and_file(tmp_path):
    called = {"type": "function_call", "call_id": "c1", **CALL["function"]}
    result = {"type": "function_call_output", "call_id": "c1", "output": "lit"}
    rows = [
        step("r1", None, "Q", thought("R"), item("On it."), called, instructions="Not kept."),
        step("r2", "r1", [result], item("Done."), instructions="S"),
        step("r3", "r2", "And?", item("B")),
    ]
    rows.append(rows[0])
    for seed in range(3):
        random.Random(seed).shuffle(rows)
        write_lines(tmp_path / "a.jsonl", rows[:2])
        write_lines(tmp_path / "b.jsonl", ["{broken", *rows[2:]])
        found = {row.history: row.messages for row in read(tmp_path) if hasattr(row, "messages")}
        assert found.keys() == {2, 4, 5}
        assert found[4] == WITH_TOOLS
        assert found[5] == [*WITH_TOOLS[1:], user("And?"), assistant("B")]


@pytest.mark.parametrize(
    ("earlier", "reason"),
    [
        ([step("r1", "r0", "Q", item("A"))], "no valid record"),
        ([step("r1", "r2", "Q", item("A"))], "more than one place"),
        ([step("r1", None, "Q", item(text)) for text in "AB"], "more than one place"),
        ([step("r1", None, "redacted-by-litellm", item("A"))], "in place of"),
    ],
)
def test_a_chain_that_cannot_be_followed_is_bad(tmp_path, earlier, reason):
    assert reason in read(write_lines(tmp_path / "a.jsonl", [step("r2", "r1", "And?", item("B")), *earlier]))[0].reason


def test_parts_of_a_request_are_lines_and_those_of_a_reply_one_text(one):
    asked = [user(parts("a", "b")), assistant(parts("c", "d")), user("e")]
    row = one({"system": parts("S", "T"), "messages": asked, "response": assistant(parts("f", "g"))})
    assert [message["content"] for message in row.messages] == ["S\nT", "a\nb", "c\nd", "e", "fg"]


def gemini(call_key="functionCall", result_key="functionResponse"):
    called = {call_key: {"id": "c1", "name": "lamp", "args": {"room": "hall"}}, "thoughtSignature": "s"}
    schema = {"type": "OBJECT", "properties": {"room": {"type": "STRING"}}}
    said = [{"text": "R", "thought": True}, {"text": "On it."}, called]
    turns = [
        {"parts": [{"text": "Q"}]},
        {"role": "model", "parts": said},
        {"role": "user", "parts": [{result_key: {"name": "lamp", "response": {"lit": True}}}]},
    ]
    tools = [{"functionDeclarations": [{**TOOL, "parameters": schema}]}]
    return {"contents": turns, "systemInstruction": {"parts": [{"text": "S"}]}, "tools": tools}


def gemini_sdk():
    settings = gemini("function_call", "function_response")
    return {"contents": settings.pop("contents"), "config": settings, **gemini_reply({"text": "Done."})}


def bedrock():
    said = [
        {"reasoningContent": {"reasoningText": {"text": "R", "signature": "s"}}},
        {"text": "On it."},
        {"toolUse": {"toolUseId": "c1", "name": "lamp", "input": {"room": "hall"}}},
    ]
    result = {"toolResult": {"toolUseId": "c1", "content": [{"json": {"lit": True}}]}}
    tool = {"toolSpec": {"name": "lamp", "description": "Lights.", "inputSchema": {"json": SCHEMA}}}
    cache = {"cachePoint": {"type": "default"}}
    request = {
        "system": [{"text": "S"}, cache],
        "messages": [user([{"text": "Q"}]), assistant(said), user([result])],
        "toolConfig": {"tools": [tool, cache]},
    }
    return {"input": {"inputBodyJson": request}, "output": {"outputBodyJson": bedrock_reply({"text": "Done."})}}


@pytest.mark.parametrize(
    "row",
    [{"request": gemini(), "response": gemini_reply({"text": "Do"}, {"text": "ne."})}, gemini_sdk(), bedrock()],
    ids=["Gemini", "Gemini's SDK", "Bedrock"],
)
def test_other_apis_give_the_common_form(tmp_path, row):
    expected = [*WITH_TOOLS[:3], {**WITH_TOOLS[3], "content": '{"lit": true}'}, WITH_TOOLS[4]]
    as_text = {name: json.dumps(value) for name, value in row.items()}
    for path in (write_lines(tmp_path / "a.jsonl", [row, as_text]), parquet(tmp_path, [row])):
        rows, report = report_on(path)
        for found in rows:
            assert (found.messages, found.history) == (expected, 4)
            assert found.tools == [{"type": "function", "function": TOOL}]
        assert report.warnings() == []


def test_a_blocked_reply_is_a_failure_and_other_contents_are_no_chat(one):
    assert "SAFETY" in one({**gemini(), "response": gemini_reply({"text": "A"}, reason="SAFETY")}).reason
    blocked = bedrock_reply({"text": "Sorry."}, reason="guardrail_intervened")
    assert "guardrail" in one({**REQUEST, "response": blocked}).reason
    assert one({"contents": "A page.", "question": "Q"}).messages == [user("Q")]


def test_nested_thinking(one):
    answer = assistant([{"type": "thinking", "thinking": parts("R", "S")}, *parts("A")])
    assert one({**REQUEST, "response": answer}).messages[-1] == assistant("A", reasoning_content="RS")


DEVELOPER = {"role": "developer", "content": "D"}


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [SYSTEM, DEVELOPER, user("Q")]},
        {"messages": [SYSTEM, user("Q"), DEVELOPER]},
        {"system": "S", "messages": [DEVELOPER, user("Q")]},
        {"instructions": "S", "input": [DEVELOPER, user("Q")]},
    ],
)
def test_system_and_developer_are_one_message(one, row):
    found = one({**row, "response": "A"})
    assert (found.messages, found.history) == ([{"role": "system", "content": "S\n\nD"}, user("Q"), assistant("A")], 2)


BEGUN = [user("Q"), assistant("It is")]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": BEGUN, "continue_final_message": True, "response": completion(" noon.")},
        {"messages": BEGUN, "extra_body": {"continue_final_message": True}, "response": " noon."},
        {"messages": BEGUN, "continue_final_message": True, "echo": True, "response": completion("It is noon.")},
        {"messages": [user("Q"), assistant("It is", prefix=True)], "response": completion(" noon.")},
        {"messages": [user("Q"), assistant("It is", prefix=True)], "response": completion("It is noon.")},
        {"messages": BEGUN, "response": anthropic_reply(" noon.")},
        {"messages": BEGUN, "response": bedrock_reply({"text": " noon."})},
        {"input": BEGUN, "output": anthropic_reply(" noon.")},
        {"prompt": BEGUN, "completion": [assistant(" noon.")]},
    ],
)
def test_a_prefilled_answer(one, row):
    found = one(row)
    assert (found.messages, found.history) == ([user("Q"), assistant("It is noon.", prefill="It is")], 1)


def test_a_prefill_is_never_a_finished_answer(one):
    assert "has no reply" in one({"messages": BEGUN, "continue_final_message": True}).reason
    assert "failed (Busy)" in one({"messages": BEGUN, "response": {"error": {"message": "Busy"}}}).reason
    assert "holds another" in one({"messages": BEGUN, "response": completion("B")}).reason
    anew = one({"messages": BEGUN, "continue_final_message": False, "response": completion("B")})
    assert (anew.messages, anew.history) == ([*BEGUN, assistant("B")], 2)
