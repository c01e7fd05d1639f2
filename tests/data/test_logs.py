"""Serving logs, batch files, preference sets and masks, in the forms of the programs that write them."""

import json

import pytest

from ds_dflash.errors import UserError
from tests.data.helpers import assistant, contents, read, report_on, user, write_lines

ASKED = [user("Q"), assistant("earlier"), user("And?")]
SYSTEM = {"role": "system", "content": "S"}
SCHEMA = {"type": "object", "properties": {"room": {"type": "string"}}}
TOOL = {"name": "lamp", "description": "Lights.", "parameters": SCHEMA}
CALL = {"id": "c1", "type": "function", "function": {"name": "lamp", "arguments": {"room": "hall"}}}
WITH_TOOLS = [
    SYSTEM,
    user("Q"),
    assistant("On it.", reasoning_content="R", tool_calls=[CALL]),
    {"role": "tool", "content": "lit", "tool_call_id": "c1", "name": "lamp"},
    assistant("Done."),
]


def completion(text="A", reason="stop"):
    message = assistant(text, refusal=None, tool_calls=None)
    return {"id": "x", "object": "chat.completion", "choices": [{"message": message, "finish_reason": reason}]}


def anthropic_reply(text="A"):
    return {"id": "m", "type": "message", "role": "assistant", "content": [{"type": "text", "text": text}], "usage": {}}


REQUEST = {"model": "m", "messages": ASKED}
ANSWERED = {
    "flat": {**REQUEST, "response": completion()},
    "flat, text": {**REQUEST, "response": "A"},
    "flat, a reply column": {**REQUEST, "reply": "A", "result": "pass"},
    "flat, a message": {**REQUEST, "output": assistant("A")},
    "merged": {**REQUEST, **completion()},
    "nested": {"at": 3, "request": REQUEST, "response": completion()},
    "nested as text": {"request": json.dumps(REQUEST), "response": json.dumps(completion())},
    "sorted as text": {**REQUEST, "response": json.dumps({"body": completion(), "status_code": 200}, sort_keys=True)},
    "nested as Python": {"requestBody": repr(REQUEST), "responseBody": repr(completion())},
    "HTTP": {"request": {"url": "/v1", "body": REQUEST}, "response": {"status_code": 200, "body": completion()}},
    "in an envelope": {"level": "info", "entry": {"request": REQUEST, "response": completion()}},
    "a trace": {"input": ASKED, "output": assistant("A")},
    "a trace as text": {"input": json.dumps({"messages": ASKED}), "output": json.dumps(assistant("A"))},
    "Anthropic": {"request": REQUEST, "response": anthropic_reply()},
    "Anthropic as text": {"request": REQUEST, "response": json.dumps(anthropic_reply())},
    "Bedrock": {"input": {"inputBodyJson": REQUEST}, "output": {"outputBodyJson": anthropic_reply()}},
    "Bedrock's batch": {"recordId": "1", "modelInput": REQUEST, "modelOutput": anthropic_reply()},
    "Ollama": {"request": REQUEST, "response": {"model": "m", "message": assistant("A"), "done": True}},
    "the reply twice": {"messages": [*ASKED, assistant("A")], "response": completion()},
    "an empty turn for it": {"messages": [*ASKED, assistant("")], "response": "A"},
    "ShareGPT's preference": {"conversations": ASKED, "chosen": {"from": "gpt", "value": "A"}, "rejected": "B"},
    "TRL's preference": {"prompt": ASKED, "chosen": [assistant("A")], "rejected": [assistant("B")]},
    "TRL's in CSV": {"prompt": repr(ASKED), "chosen": repr([assistant("A")])},
    "an implicit prompt": {"chosen": [*ASKED, assistant("A")], "rejected": [*ASKED, assistant("B")]},
    "OpenAI's preference": {
        "input": {"messages": ASKED},
        "preferred_output": [assistant("A")],
        "non_preferred_output": [assistant("B")],
    },
    "flat, with its status": {**REQUEST, "response": "A", "status_code": "200", "error": "None", "tool_calls": 0},
    "flat, and well": {**REQUEST, "response": "A", "status": "ok", "success": True, "metadata": {"status": 200}},
    "a transcript": {"chosen": "\n\nHuman: Q\n\nAssistant: earlier\n\nHuman: And?\n\nAssistant: A", "rejected": "B"},
}


@pytest.mark.parametrize("name", ANSWERED)
def test_the_reply_is_the_last_turn(tmp_path, name):
    (row,), report = report_on(write_lines(tmp_path / "a.jsonl", [ANSWERED[name]]))
    assert row.messages == [*ASKED, assistant("A")]
    assert report.warnings() == []


def anthropic_request():
    call = {"type": "tool_use", "id": "c1", "name": "lamp", "input": {"room": "hall"}}
    parts = [{"type": "thinking", "thinking": "R", "signature": "s"}, {"type": "text", "text": "On it."}, call]
    result = {"type": "tool_result", "tool_use_id": "c1", "content": [{"type": "text", "text": "lit"}]}
    return {
        "system": [{"type": "text", "text": "S", "cache_control": {"type": "ephemeral"}}],
        "tools": [{"name": "lamp", "description": "Lights.", "input_schema": SCHEMA, "cache_control": {}}],
        "messages": [user("Q"), assistant(parts), user([result])],
    }


def responses_api():
    items = [
        user([{"type": "input_text", "text": "Q"}]),
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "R"}], "summary": []},
        assistant([{"type": "output_text", "text": "On it."}], type="message"),
        {"type": "function_call", "id": "fc", "call_id": "c1", "name": "lamp", "arguments": '{"room": "hall"}'},
        {"type": "function_call_output", "call_id": "c1", "output": "lit"},
    ]
    reply = {"object": "response", "error": None, "output": [assistant([{"type": "output_text", "text": "Done."}])]}
    return {"request": {"model": "m", "instructions": "S", "input": items, "tools": [TOOL]}, "response": reply}


def value_parts():
    call = json.dumps({"id": "c1", "name": "lamp", "arguments": {"room": "hall"}})
    parts = [{"type": kind, "value": value} for kind, value in (("reasoning", "R"), ("text", "On it."))]
    turns = [user([{"type": "text", "value": "Q"}]), assistant([*parts, {"type": "tool_call", "value": call}])]
    return {"messages": [SYSTEM, *turns, *WITH_TOOLS[3:]], "tools": json.dumps([TOOL])}


def encoded_twice():
    call = {**CALL, "function": {"name": "lamp", "arguments": json.dumps(json.dumps({"room": "hall"}))}}
    turns = [*WITH_TOOLS[:2], {**WITH_TOOLS[2], "tool_calls": [call]}, *WITH_TOOLS[3:]]
    return {"messages": turns, "model_parameters": {"tools": [TOOL]}}


@pytest.mark.parametrize(
    "row",
    [{**anthropic_request(), "response": anthropic_reply("Done.")}, responses_api(), value_parts(), encoded_twice()],
    ids=["Anthropic", "Responses", "values", "encoded twice"],
)
def test_tools_have_one_form(one, row):
    found = one(row)
    assert (found.messages, found.tools) == (WITH_TOOLS, [{"type": "function", "function": TOOL}])


@pytest.mark.parametrize(
    ("beside", "reason"),
    [
        ({"response": {"error": {"message": "Rate limit"}}}, "failed (Rate limit)"),
        ({"response": None, "error": "Timed out"}, "failed (Timed out)"),
        ({"response": {"status_code": 500, "body": "Oops"}}, "HTTP 500"),
        ({"response": "Bad Gateway", "status_code": 502}, "HTTP 502"),
        ({"response": "Slow down", "HTTP Status": "429.0"}, "HTTP 429"),
        ({"response": "Oops", "status": 500}, "HTTP 500"),
        ({"response": "Oops", "responseStatus": "504 Gateway Timeout"}, "HTTP 504"),
        ({"response": "Oops", "metadata": {"status_code": 429}}, "HTTP 429"),
        ({"response": {"status": 503, "body": "no healthy upstream"}}, "HTTP 503"),
        ({"response": "Oops", "status": "Failure"}, "status is Failure"),
        ({"response": "Oops", "success": False}, "success is False"),
        ({"response": "Oops", "error_message": "Timed out"}, "failed (Timed out)"),
        ({"response": json.dumps({"error": {"message": "Overloaded"}})}, "failed (Overloaded)"),
        ({"response": "Slow down", "error": "rate_limit"}, "failed (rate_limit)"),
        ({"response": "Half", "finish_reason": "abort"}, "finish_reason is abort"),
        ({"response": 'data: {"id": "x", "choices": [{"delta": {"content": "A"}}]}\n\n'}, "piece of a stream"),
        ({"response": 'event: message_start\ndata: {"type": "message_start"}'}, "piece of a stream"),
        ({"response": completion("Half", "abort")}, "finish_reason is abort"),
        ({"response": {"choices": [{"delta": {"content": "A"}, "finish_reason": None}]}}, "piece of a stream"),
        ({"response": json.dumps({"error": {"message": "Overloaded", "type": "server"}})}, "failed (Overloaded)"),
        ({"response": '{"id": "chatcmpl-1", "choices": [{"mess'}, "not valid JSON"),
        ({"response": {"result": "A", "why": "B"}}, "data.columns"),
    ],
)
def test_a_failed_request_is_no_answer_but_is_a_prompt(tmp_path, beside, reason):
    path = write_lines(tmp_path / "a.jsonl", [{**REQUEST, **beside}])
    assert reason in read(path)[0].reason
    assert report_on(path, prompts_only=True)[0][0].messages == ASKED


@pytest.mark.parametrize("beside", [{"error": "KeyError"}, {"status": "cancelled"}, {"success": False}])
def test_an_error_beside_a_prompt_and_its_response_is_no_failure(one, beside):
    assert one({"prompt": "Q", **beside, "response": "A"}).messages == [user("Q"), assistant("A")]


@pytest.mark.parametrize("text", ["On it.", ""])
@pytest.mark.parametrize("calls", [[CALL], json.dumps([CALL])])
def test_calls_beside_a_flat_reply_are_part_of_it(one, text, calls):
    row = one({**REQUEST, "response": text, "tool_calls": calls, "reasoning": "R"})
    assert row.messages == [*ASKED, assistant(text, reasoning_content="R", tool_calls=[CALL])]


def test_a_table_holds_parts_and_messages_as_text(one):
    assert one({"system": json.dumps(anthropic_request()["system"]), "prompt": "Q"}).messages == [SYSTEM, user("Q")]
    assert "starts as messages" in one({"prompt": json.dumps(ASKED)[:-9], "response": "A"}).reason


def test_further_choices_are_named(tmp_path):
    reply = {"choices": completion("A")["choices"] + completion("B")["choices"]}
    (row,), report = report_on(write_lines(tmp_path / "a.jsonl", [{**REQUEST, "response": reply}]))
    assert row.messages[-1] == assistant("A")
    assert "'response.choices after the first'" in report.warnings()[0]


def batch(folder, replies, envelope="body"):
    requests = [{"custom_id": name, envelope: {"model": "m", "messages": [user(name)]}} for name in "abc"]
    write_lines(folder / "requests.jsonl", requests)
    write_lines(folder / "output.jsonl", [{"custom_id": name, **reply} for name, reply in replies])


@pytest.mark.parametrize(
    ("envelope", "good", "failed"),
    [
        (
            "body",
            lambda text: {"response": {"status_code": 200, "body": completion(text)}, "error": None},
            {"response": None, "error": {"code": "batch_expired", "message": "Too late"}},
        ),
        (
            "params",
            lambda text: {"result": {"type": "succeeded", "message": anthropic_reply(text)}},
            {"result": {"type": "errored", "error": {"type": "error", "message": "Too late"}}},
        ),
    ],
    ids=["OpenAI", "Anthropic"],
)
def test_a_batch_is_joined_by_its_ids(tmp_path, envelope, good, failed):
    batch(tmp_path, [("c", good("C")), ("z", good("Z")), ("b", failed)], envelope)
    lost, unasked = "no reply in this source has its custom_id", "no request in this source has its custom_id"
    assert contents(tmp_path) == [unasked, lost, "its request failed (Too late)", ["c", "C"]]
    rows, report = report_on(tmp_path, prompts_only=True)
    assert [row.messages for row in rows] == [[user(name)] for name in "abc"]
    assert "output.jsonl: left out" in report.warnings()[0]
    assert contents(tmp_path / "requests.jsonl") == [["a"], ["b"], ["c"]]
    with pytest.raises(UserError, match="input file too"):
        read(tmp_path / "output.jsonl")


def test_batches_that_share_an_id_are_not_mixed(tmp_path):
    batch(tmp_path, [("a", {"response": completion(text)}) for text in "AB"])
    with pytest.raises(UserError, match=r"line 2 has the custom_id 'a', as .*line 1 does"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("key", "off", "on"),
    [
        *((key, False, True) for key in ("train", "training", "trainable", "loss", "loss_mask")),
        *((key, True, False) for key in ("masked", "mask")),
        *((key, 0, 1) for key in ("weight", "loss_scale", "loss_mask", "step_loss_mask", "train")),
        ("train", "False", "true"),
        ("weight", "0", 0.5),
        ("loss", 0.0, 2.31),
    ],
)
def test_a_masked_answer_has_weight_zero(one, key, off, on):
    turns = [user("Q"), assistant("A", **{key: off}), user("And?"), assistant("B", **{key: on})]
    assert one({"messages": turns}).messages == [user("Q"), assistant("A", weight=0), user("And?"), assistant("B")]


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        (assistant("A", mask=1), "both ways"),
        (assistant("A", train="maybe"), "true or false"),
        (assistant("A", train_detail=[{"begin_offset": 0, "end_offset": 1, "train": False}]), "whole messages"),
        (assistant([{"type": "text", "text": "A", "train": False}]), "whole messages"),
    ],
)
def test_a_mask_that_cannot_be_followed_is_not_passed_over(one, answer, reason):
    assert reason in one({"messages": [user("Q"), answer]}).reason


@pytest.mark.parametrize(
    "beside",
    [
        {"chat_template_kwargs": '{"enable_thinking": false}'},
        {"template_args": {"enable_thinking": False}},
        {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}},
        {"enable_thinking": False},
        {"Enable Thinking": "FALSE"},
    ],
)
def test_spellings_of_template_arguments(one, beside):
    assert one({**REQUEST, **beside}).template_args == {"enable_thinking": False}
    assert one({"body": {**REQUEST, **beside}}).template_args == {"enable_thinking": False}
