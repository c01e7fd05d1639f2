"""What one message says, from text or from parts in the forms of OpenAI, Anthropic and others."""

import json
from dataclasses import dataclass, field
from typing import Any

from ds_dflash.data.conversations.cells import (
    as_json,
    as_list,
    as_object,
    as_text,
    first_of,
    one_or_many,
    present,
    unpacked,
)
from ds_dflash.data.conversations.conversation import MediaError, Message
from ds_dflash.data.conversations.other_apis import typed_part
from ds_dflash.data.files.records import RecordError
from ds_dflash.terminal import printable

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_TEXT_KEYS = ("text", "value", "content")


@dataclass
class Content:
    texts: list[str] = field(default_factory=list)
    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)
    """Anthropic puts the results of tools inside the user's message."""

    @property
    def text(self) -> str:
        """As vLLM gives the parts of a request's message to the template."""
        return "\n".join(self.texts)


def read_content(value: Any, inside_result: bool = False) -> Content:
    if not isinstance(value, list):
        return Content([] if value is None else [as_text(value, "a message's content")])
    content = Content()
    reasoning = []
    for part in as_list(value, "a message's content"):
        fields = (
            typed_part(present(part)) if isinstance(part, dict) else {"type": "text", "text": part}
        )
        kind = as_text(fields["type"], "a part's type").lower()
        if fields.get("train") is False or fields.get("weight") == 0:
            raise RecordError("a part of a message is masked, and only whole messages can be")
        if kind in ("text", "input_text", "output_text", "refusal"):
            content.texts.append(as_text(first_of(fields, (*_TEXT_KEYS, "refusal")), "a text part"))
        elif kind in (*REASONING_KEYS, "reasoning_text"):
            reasoning.append(read_thought(first_of(fields, (kind, *_TEXT_KEYS))))
        elif kind in ("tool_use", "tool_call"):
            content.calls += read_calls(fields.get("value", fields))
        elif kind == "tool_result" and not inside_result:
            result = {"role": "tool", "content": result_text(first_of(fields, _TEXT_KEYS))}
            if "tool_use_id" in fields:
                result["tool_call_id"] = as_text(fields["tool_use_id"], "'tool_use_id'")
            if "name" in fields and "type" not in part:
                result["name"] = as_text(fields["name"], "a tool result's name")
            content.results.append(result)
        # Redacted thinking is encrypted, so it holds no text.
        elif kind not in ("redacted_thinking", "empty"):
            raise MediaError(
                f"a message has a part of type '{printable(kind, 40)}', and only text is supported"
            )
    content.reasoning = "".join(reasoning)
    return content


def read_thought(value: Any) -> str:
    """Mistral's reasoning is a list of text parts in turn."""
    parts = as_list(value, "the reasoning") if isinstance(value, list) else [value]
    texts = (
        first_of(part, (*_TEXT_KEYS, "thinking")) if isinstance(part, dict) else part
        for part in parts
    )
    return "".join(as_text(text, "the reasoning") for text in texts)


def result_text(value: Any) -> str:
    """A tool's result, which is text, text parts, or a JSON value of its own."""
    parts = isinstance(value, list) and all(
        isinstance(part, dict) and "type" in part for part in value
    )
    if isinstance(value, dict | bool | list) and not parts:
        return json.dumps(as_json({"result": value}, "a tool result")["result"], ensure_ascii=False)
    return read_content(value, inside_result=True).text


def read_calls(value: Any) -> list[dict[str, Any]]:
    calls = []
    for item in one_or_many(value, "a tool call"):
        call = present(as_object(item, "a tool call"))
        function = present(as_object(call.get("function", call), "a tool call"))
        name = as_text(function.get("name"), "a tool call's name")
        what = "a tool call's 'arguments'"
        # Some loggers encode the API's JSON text once more.
        given = unpacked(
            first_of(function, ("arguments", "parameters", "input", "args")) or {}, what
        )
        arguments = as_json(given or {}, what)
        identifier = as_text(call.get("call_id", call.get("id", "")), "a tool call's id")
        calls.append(
            {
                "id": identifier,
                "type": "function",
                "function": {"name": name, "arguments": arguments},
            }
        )
    return calls
