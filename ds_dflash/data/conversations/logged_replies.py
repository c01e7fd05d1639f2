"""The messages in a reply, which may be text, a message, or all that an API sent."""

import re
from typing import Any

from ds_dflash.data.conversations.cells import as_list, as_text, present, structured
from ds_dflash.data.conversations.conversation import RowError
from ds_dflash.data.conversations.endings import was_cut
from ds_dflash.data.conversations.failures import require_success

# What batch files, gateways and the APIs themselves put around a reply.
_WRAPPERS = ("body", "response", "result", "outputbodyjson", "output", "message")
_DEPTH = 6
_EVENTS = re.compile(r'\s*(event: (message_start|response\.created)\s|data: ?\{[^\n]{0,1000}"delta")')
_STREAMED = "its response is a piece of a stream; log the assembled reply"


def is_logged_reply(value: Any) -> bool:
    """Whether it is plainly an API's reply, or the choices of one."""
    if isinstance(value, list):
        return bool(value) and isinstance(value[0], dict) and not {"message", "finish_reason"}.isdisjoint(value[0])
    if not isinstance(value, dict):
        return False
    typed = value.get("type") in ("message", "succeeded", "errored", "expired", "canceled")
    return typed or value.get("object") == "response" or "choices" in value or "status_code" in value


def reply_messages(value: Any) -> tuple[list[Any], list[Any], bool]:
    """The reply's messages, not yet normalised, any further choices, which are not used, and whether it was cut."""
    others: list[Any] = []
    cut = False
    for _ in range(_DEPTH):
        if isinstance(value, list) and is_logged_reply(value):
            value, *others = value
        elif isinstance(value, list) and all(isinstance(item, dict) for item in value):
            parts = value and value[0].get("type") in ("text", "thinking", "tool_use")
            return [{"role": "assistant", "content": value}] if parts else as_list(value, "the response"), others, cut
        elif isinstance(value, str) and _EVENTS.match(value):
            raise RowError(_STREAMED)
        elif not isinstance(value, dict):
            return [{"role": "assistant", "content": as_text(value, "the response")}], others, cut
        else:
            reply = present(value)
            require_success(reply)
            cut |= was_cut(reply)
            if "role" in reply or "from" in reply:
                return [_only_message(reply)], others, cut
            # Plain text under such a key may be one field of a structured answer.
            wrapped = (structured(reply[key]) for key in ("choices", *_WRAPPERS) if reply.get(key))
            inner = next((item for item in wrapped if isinstance(item, dict | list)), None)
            if inner is None and "finish_reason" in reply:
                inner = reply.get("text")
            if inner is None and ("content" in reply or "tool_calls" in reply):
                return [{**reply, "role": "assistant"}], others, cut
            if inner is None:
                break
            value = inner
    if isinstance(value, dict) and "delta" in value:
        raise RowError(_STREAMED)
    raise RowError("the response must be text, a message or an API's reply; else name its text in data.columns")


def _only_message(reply: dict[str, Any]) -> dict[str, Any]:
    """Anthropic's reply is a message with the API's own keys mixed in."""
    return {key: item for key, item in reply.items() if key not in ("model", "usage", "stop_reason", "stop_sequence")}
