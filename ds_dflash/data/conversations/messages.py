"""From the many spellings of chat messages and tools to the one that chat templates take."""

import json
from copy import deepcopy
from typing import Any

from ds_dflash.data.conversations.cells import as_ids, as_json, as_list, as_object, as_text, present, unpacked
from ds_dflash.data.conversations.conversation import Message, RowError
from ds_dflash.reporting.text import printable

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "function_response", "tool_response"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
}
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


def normalise_messages(value: Any) -> list[Message]:
    """OpenAI or ShareGPT messages in the form that ``Conversation.messages`` describes."""
    messages: list[Message] = []
    for item in as_list(value, "the messages"):
        message = _message(present(as_object(item, "a message")))
        if message["role"] != "call":
            messages.append(message)
        elif messages and messages[-1]["role"] == "assistant":
            # ShareGPT spreads one turn's text and calls over several entries.
            messages[-1].setdefault("tool_calls", []).extend(message["tool_calls"])
        else:
            messages.append({**message, "role": "assistant"})
    _link_results(messages)
    return messages


def normalise_tools(value: Any) -> list[dict[str, Any]] | None:
    """Tool schemas, each inside the wrapper that an OpenAI-compatible server hands to the template."""
    tools = [as_json(tool, "a tool") for tool in _one_or_many(value, "the tools")]
    return [
        {"type": "function", "function": tool} if "name" in tool and "function" not in tool else tool for tool in tools
    ] or None


def with_text_arguments(message: Message) -> Message:
    """The message with the arguments of its tool calls as JSON text, as the OpenAI API has them."""
    message = deepcopy(message)
    for call in message.get("tool_calls", ()):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return message


def _first(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((fields[key] for key in keys if key in fields), None)


def _one_or_many(value: Any, what: str) -> list[Any]:
    value = unpacked(value, what) if value else None
    return [value] if isinstance(value, dict) else as_list(value or [], what)


def _message(fields: dict[str, Any]) -> Message:
    name = _first(fields, ("role", "from"))
    if name is None:
        raise RowError("a message has no 'role' or 'from'")
    name = as_text(name, "a role")
    role = _ROLES.get(name.strip().lower())
    if role is None:
        raise RowError(f"the role '{printable(name, 40)}' is none of system, user, assistant and tool")
    content = _first(fields, ("content", "value", "text"))
    if role == "call":
        return {"role": role, "content": "", "tool_calls": _calls(content)}
    if role == "tool" and _is_data(content):
        content = json.dumps(as_json({"result": content}, "a tool result")["result"], ensure_ascii=False)
    text, reasoning = _content(content)
    message: Message = {"role": role, "content": text}
    if role == "assistant":
        message.update(_answer_fields(fields, reasoning))
    if content is None and len(message) == 2:
        raise RowError(f"a message from the {role} has no 'content' or 'value'")
    for key in ("name", "tool_call_id") if role == "tool" else ("name",):
        if key in fields:
            message[key] = as_text(fields[key], f"'{key}'")
    return message


def _answer_fields(fields: dict[str, Any], reasoning: str) -> Message:
    found: Message = {}
    if reasoning := next((fields[key] for key in REASONING_KEYS if fields.get(key)), reasoning):
        found["reasoning_content"] = as_text(reasoning, "the reasoning")
    if calls := _calls(fields.get("tool_calls") or fields.get("function_call")):
        found["tool_calls"] = calls
    if "token_ids" in fields:
        found["token_ids"] = as_ids(fields["token_ids"], "'token_ids'")
    if fields.get("weight") == 0:
        found["weight"] = 0
    return found


def _is_data(content: Any) -> bool:
    """Whether a tool's result is a JSON value of its own, as opposed to text or text parts."""
    if isinstance(content, list):
        return not all(isinstance(part, dict) and "type" in part for part in content)
    return isinstance(content, dict | bool)


def _content(value: Any) -> tuple[str, str]:
    """A message's text, and the reasoning among its parts."""
    if not isinstance(value, list):
        return ("" if value is None else as_text(value, "a message's content")), ""
    text, reasoning = [], []
    for part in value:
        fields = present(part) if isinstance(part, dict) else {"text": part}
        kind = as_text(fields.get("type", "text"), "a part's type").lower()
        if kind in ("text", "input_text", "output_text"):
            text.append(as_text(fields.get("text"), "a text part"))
        elif kind in REASONING_KEYS:
            reasoning.append(as_text(_first(fields, (kind, "text")), "a reasoning part"))
        else:
            raise RowError(f"a message has a part of type '{printable(kind, 40)}', and only text is supported")
    return "".join(text), "".join(reasoning)


def _calls(value: Any) -> list[dict[str, Any]]:
    calls = []
    for item in _one_or_many(value, "a tool call"):
        call = present(as_object(item, "a tool call"))
        function = present(as_object(call.get("function", call), "a tool call"))
        name = as_text(function.get("name"), "a tool call's name")
        arguments = as_json(_first(function, ("arguments", "parameters")) or {}, "a tool call's 'arguments'")
        identifier = as_text(call.get("id", ""), "a tool call's id")
        calls.append({"id": identifier, "type": "function", "function": {"name": name, "arguments": arguments}})
    return calls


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
