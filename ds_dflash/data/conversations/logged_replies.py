"""The messages in a reply, which may be text, a message, or all that an API sent."""

import re
from dataclasses import dataclass, field
from typing import Any

from ds_dflash.data.conversations.cells import as_list, as_text, first_of, present, structured
from ds_dflash.data.conversations.conversation import RowError
from ds_dflash.data.conversations.endings import was_cut
from ds_dflash.data.conversations.failures import require_success

# What batch files, gateways and the APIs themselves put around a reply.
_WRAPPERS = ("body", "response", "result", "outputbodyjson", "output", "message")
_IN_A_CHOICE = {"message", "finish_reason", "finishReason"}
_IN_A_REPLY = {"choices", "status_code", "stopReason", "outputBodyJson", "done_reason", "meta_info"}
_DEPTH = 8
_EVENTS = re.compile(
    r'\s*(event: (message_start|response\.created)\s|data: ?\{[^\n]{0,1000}"delta")'
)
_STREAMED = "its response is a piece of a stream; log the assembled reply"


@dataclass
class Reply:
    said: list[Any]
    """Its messages, not yet read."""
    others: list[Any] = field(default_factory=list)
    """Any further choices, which are not used."""
    cut: bool = False
    continues: bool = False
    """Its API continues an answer that ends the request, without being asked to."""
    prompt_ids: Any = None
    ids: Any = None
    id: str = ""
    previous_id: str = ""


def is_logged_reply(value: Any) -> bool:
    """Whether it is plainly an API's reply, or the choices of one."""
    if isinstance(value, list):
        first = value[0] if value and isinstance(value[0], dict) else {}
        is_choice = not _IN_A_CHOICE.isdisjoint(first) or isinstance(first.get("content"), dict)
        return is_choice and "role" not in first
    if not isinstance(value, dict):
        return False
    typed = value.get("type") in ("message", "succeeded", "errored", "expired", "canceled")
    if ("done" in value and "message" in value) or (
        isinstance(value.get("candidates"), list) and is_logged_reply(value["candidates"])
    ):
        return True
    return typed or value.get("object") == "response" or not _IN_A_REPLY.isdisjoint(value)


def read_reply(value: Any) -> Reply:
    reply = Reply([])
    for _ in range(_DEPTH):
        if isinstance(value, list) and is_logged_reply(value):
            value, *reply.others = value
        elif isinstance(value, list) and all(isinstance(item, dict) for item in value):
            parts = value and value[0].get("type") in ("text", "thinking", "tool_use")
            reply.said = (
                [{"role": "assistant", "content": value}]
                if parts
                else as_list(value, "the response")
            )
            return reply
        elif isinstance(value, str) and _EVENTS.match(value):
            raise RowError(_STREAMED)
        elif not isinstance(value, dict):
            reply.said = [{"role": "assistant", "content": as_text(value, "the response")}]
            return reply
        else:
            keys = present(value)
            _note(keys, reply)
            if "role" in keys or "from" in keys:
                reply.said = [_only_message(keys)]
                return reply
            inner = _inner(keys)
            if inner is None and not keys.keys().isdisjoint(("content", "tool_calls", "parts")):
                reply.said = [{**keys, "role": "assistant"}]
                return reply
            if inner is None:
                break
            value = inner
    if isinstance(value, dict) and "delta" in value:
        raise RowError(_STREAMED)
    raise RowError(
        "the response must be text, a message or an API's reply; else name its text in data.columns"
    )


def _inner(keys: dict[str, Any]) -> Any:
    """What is one level nearer to the message, or None."""
    # Plain text under such a key may be one field of a structured answer.
    wrapped = (
        structured(keys[key]) for key in ("choices", "candidates", *_WRAPPERS) if keys.get(key)
    )
    inner = next((item for item in wrapped if isinstance(item, dict | list)), None)
    if inner is None and isinstance(keys.get("content"), dict):
        return keys["content"]
    if inner is None and ("finish_reason" in keys or "meta_info" in keys):
        return keys.get("text")
    if inner is None and "done" in keys:
        return keys.get("response")
    return inner


def _note(keys: dict[str, Any], reply: Reply) -> None:
    """Take what one level of the wrapping says about the reply."""
    require_success(keys)
    if keys.get("done") is False:
        raise RowError(_STREAMED)
    if isinstance(details := keys.get("incomplete_details"), dict):
        require_success({"finish_reason": details.get("reason")})
    if isinstance(meta := keys.get("meta_info"), dict):
        reply.cut |= was_cut(meta)
    reply.cut |= was_cut(keys) or keys.get("status") == "incomplete"
    # Anthropic's, Bedrock's, Ollama's and Gemini's.
    reply.continues |= keys.get("type") == "message" or not keys.keys().isdisjoint(
        ("stopreason", "done", "candidates")
    )
    reply.prompt_ids = keys.get("prompt_token_ids", reply.prompt_ids)
    reply.ids = first_of(keys, ("token_ids", "response_token_ids", "output_ids")) or reply.ids
    if isinstance(keys.get("output"), list):
        reply.id = as_text(keys.get("id", ""), "a response's id")
        reply.previous_id = as_text(keys.get("previous_response_id", ""), "'previous_response_id'")


def _only_message(reply: dict[str, Any]) -> dict[str, Any]:
    """Anthropic's reply is a message with the API's own keys mixed in."""
    return {
        key: item
        for key, item in reply.items()
        if key not in ("model", "usage", "stop_reason", "stop_sequence")
    }
