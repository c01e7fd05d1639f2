"""From the many spellings of chat messages and tools to the one that chat templates take."""

import json
from copy import deepcopy
from typing import Any

from ds_dflash.data.conversations.cells import (
    as_ids,
    as_json,
    as_list,
    as_object,
    as_switch,
    as_text,
    first_of,
    has_value,
    one_or_many,
    present,
)
from ds_dflash.data.conversations.content import REASONING_KEYS, read_calls, read_content, result_text
from ds_dflash.data.conversations.conversation import ROLES, Message, RowError
from ds_dflash.reporting.text import printable

_CONTENT_KEYS = ("content", "value", "text", "refusal")
_WEIGHTS = ("weight", "loss_weight", "loss_scale")
# Each flag, with the value that takes a message out of the loss.
_FLAGS = {
    **dict.fromkeys(("train", "training", "trainable", "loss", "loss_mask", "step_loss_mask"), False),
    **dict.fromkeys(("masked", "mask"), True),
}
_READ_KEYS = {
    *("role", "from", "type", "id", "name", "tool_call_id", "call_id", "tool_calls", "function_call", "token_ids"),
    *_WEIGHTS,
    *_FLAGS,
    *REASONING_KEYS,
}


def normalise_messages(
    value: Any, unread: dict[str, Any] | None = None, before: list[Message] | None = None
) -> list[Message]:
    """Messages in the form that ``Conversation.messages`` describes, after those ``before``, which have it already.

    ``unread`` gets the keys that were passed over, each with a value.
    """
    messages: list[Message] = []
    thought = ""
    for item in as_list(value, "the messages"):
        fields = _from_item(present(as_object(item, "a message")))
        # The Responses API has an item for the reasoning, before that of the answer.
        if fields.get("type") == "reasoning" and "role" not in fields:
            thought, found = thought + read_content(fields.pop("content", None)).reasoning, []
        else:
            found = _messages(fields)
        if unread is not None:
            unread |= {key: item for key, item in fields.items() if key not in _READ_KEYS and has_value(item)}
        for message in found:
            if thought and message["role"] in ("assistant", "call"):
                message, thought = {**message, "reasoning_content": thought}, ""
            _append(messages, message)
    messages[:0] = before or []
    _link_results(messages)
    return messages


def normalise_tools(value: Any) -> list[dict[str, Any]] | None:
    """Tool schemas, each inside the wrapper that an OpenAI-compatible server hands to the template."""
    return [_tool(as_json(tool, "a tool")) for tool in one_or_many(value, "the tools")] or None


def with_text_arguments(message: Message) -> Message:
    """The message with the arguments of its tool calls as JSON text, as the OpenAI API has them."""
    message = deepcopy(message)
    for call in message.get("tool_calls", ()):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return message


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    if "input_schema" in tool:
        tool = {key: tool[key] for key in ("name", "description") if key in tool} | {"parameters": tool["input_schema"]}
    return {"type": "function", "function": tool} if "name" in tool and "function" not in tool else tool


def _append(messages: list[Message], message: Message) -> None:
    if message["role"] != "call":
        messages.append(message)
    elif messages and messages[-1]["role"] == "assistant":
        # ShareGPT spreads one turn's text and calls over several entries.
        messages[-1].setdefault("tool_calls", []).extend(message["tool_calls"])
        messages[-1] |= {key: message[key] for key in ("weight", "reasoning_content") if key in message}
    else:
        messages.append({**message, "role": "assistant"})


def _from_item(fields: dict[str, Any]) -> dict[str, Any]:
    """The Responses API's calls and results have a type in place of a role."""
    if "role" not in fields and fields.get("type") == "function_call":
        return {"role": "function_call", "content": fields}
    if "role" not in fields and fields.get("type") == "function_call_output":
        return {"role": "tool", "content": fields.get("output", ""), "tool_call_id": fields.get("call_id", "")}
    return fields


def _messages(fields: dict[str, Any]) -> list[Message]:
    """Those that one entry stands for. Its content is taken out of ``fields``."""
    name = first_of(fields, ("role", "from"))
    if name is None:
        raise RowError("a message has no 'role' or 'from'")
    name = as_text(name, "a role")
    role = ROLES.get(name.strip().lower())
    if role is None:
        raise RowError(f"the role '{printable(name, 40)}' is none of system, user, assistant and tool")
    given = first_of(fields, _CONTENT_KEYS)
    for key in _CONTENT_KEYS:
        if key in fields and fields[key] == given:
            del fields[key]
    if role == "call":
        return [{"role": role, "content": "", "tool_calls": read_calls(given), **_weight(fields)}]
    content = read_content(result_text(given) if role == "tool" else given)
    message: Message = {"role": role, "content": content.text}
    if role == "assistant":
        message |= _answer_fields(fields, content.reasoning, content.calls)
    if (content.calls and role != "assistant") or (content.results and role != "user"):
        raise RowError(f"a message from the {role} holds a tool's {'result' if content.results else 'call'}")
    if given is None and len(message) == 2:
        raise RowError(f"a message from the {role} has no 'content' or 'value'")
    for key in ("name", "tool_call_id") if role == "tool" else ("name",):
        if key in fields:
            message[key] = as_text(fields[key], f"'{key}'")
    return [*content.results, message] if content.text or not content.results else content.results


def _answer_fields(fields: dict[str, Any], reasoning: str, calls: list[dict[str, Any]]) -> Message:
    found: Message = {}
    if reasoning := next((fields[key] for key in REASONING_KEYS if fields.get(key)), reasoning):
        found["reasoning_content"] = as_text(reasoning, "the reasoning")
    # Where a message has its calls in both forms, they are the same calls.
    if calls := read_calls(fields.get("tool_calls") or fields.get("function_call")) or calls:
        found["tool_calls"] = calls
    if "token_ids" in fields:
        found["token_ids"] = as_ids(fields["token_ids"], "'token_ids'")
    return found | _weight(fields)


def _weight(fields: dict[str, Any]) -> Message:
    """``weight: 0`` for an answer that any trainer's flag takes out of the loss."""
    if fields.get("train_detail"):
        raise RowError("a part of a message is masked, and only whole messages can be")
    if type(fields.get("mask")) in (int, float):
        raise RowError("a message's 'mask' is a number, which trainers read both ways; name it 'weight' or 'masked'")
    for key in _WEIGHTS:
        if key in fields and fields[key] in (0, "0", "0.0"):
            return {"weight": 0}
    for key, hidden in _FLAGS.items():
        # Under `loss`, a number may also be a measured loss.
        is_flag = has_value(value := fields.get(key)) and not (key == "loss" and isinstance(value, float) and value)
        if is_flag and as_switch(value, f"a message's '{key}'") == hidden:
            return {"weight": 0}
    return {}


def _link_results(messages: list[Message]) -> None:
    """Give every call an id and every result its call's id and name, which some templates insist on."""
    count = 0
    waiting: dict[str, str] = {}
    for message in messages:
        if message["role"] == "assistant":
            waiting = {}
            for call in message.get("tool_calls", ()):
                count += 1
                # Mistral's templates take only ids of nine letters and digits.
                call["id"] = call["id"] or f"call{count:05}"
                waiting[call["id"]] = call["function"]["name"]
        elif message["role"] == "tool" and waiting:
            identifier = message.setdefault("tool_call_id", next(iter(waiting)))
            if identifier in waiting:
                message.setdefault("name", waiting.pop(identifier))
