"""The messages in a reply, which may be text, a message, or all that an API sent."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ds_dflash.data.conversations.cells import (
    as_list,
    as_text,
    first_of,
    present,
    structured,
    texts_in,
)
from ds_dflash.data.conversations.column_names import column_key, keys_of
from ds_dflash.data.files.records import RecordError
from ds_dflash.terminal import printable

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
            raise RecordError(_STREAMED)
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
        raise RecordError(_STREAMED)
    raise RecordError(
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
        raise RecordError(_STREAMED)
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


_LIMITS = {
    *(
        "length",
        "modellength",
        "maxlength",
        "maxtokens",
        "maxnewtokens",
        "maxoutputtokens",
        "tokenlimit",
        "limit",
    ),
    *("modelcontextwindowexceeded", "stopsequence", "repetition", "pauseturn", "abort"),
}
_OWN_ENDS = (
    "",
    "stop",
    "endturn",
    "tooluse",
    "toolcalls",
    "eos",
    "eostoken",
    "none",
    "null",
    "nan",
)
# A table holds the id of a stop token as text.
_TOKEN_ID = re.compile(r"\d+(\.0)?")


def was_cut(beside: Mapping[str, Any]) -> bool:
    """Whether the keys of a reply, or those beside it, say that a limit or a stop string ended it."""
    said = {
        column_key(name.rpartition(".")[2]): value
        for name, value in beside.items()
        if isinstance(name, str)
    }
    if any(
        _reason(said.get(key)) in _LIMITS for key in ("finishreason", "stopreason", "donereason")
    ):
        return True
    # Beside a finish_reason, vLLM's stop_reason is what matched: a stop string, or a token's id.
    return _is_stop_string(said.get("matchedstop")) or (
        _reason(said.get("finishreason")) == "stop" and _is_stop_string(said.get("stopreason"))
    )


def _reason(value: Any) -> str:
    # SGLang's own API has an object for the reason.
    value = value.get("type") if isinstance(value, dict) else value
    return column_key(value[:80].rpartition(".")[2]) if isinstance(value, str) else ""


def _is_stop_string(value: Any) -> bool:
    if not isinstance(value, str) or _TOKEN_ID.fullmatch(value):
        return False
    return value.lower().replace("_", "") not in _OWN_ENDS


_ERRORS, _STATUSES = keys_of("error"), keys_of("status_code")
# A table holds it as text, or as a fraction.
_BAD_CODE = re.compile(r"([345]\d\d)(\.0| [a-z ]+)?")
_BAD_STATUS = (
    "failed",
    "failure",
    "error",
    "errored",
    "timeout",
    "aborted",
    "canceled",
    "cancelled",
    "expired",
)
_BAD_VALUES = {
    "finishreason": (
        *("abort", "error", "content_filter"),
        *(
            "safety",
            "recitation",
            "blocklist",
            "prohibited_content",
            "spii",
            "malformed_function_call",
        ),
    ),
    "stopreason": ("guardrail_intervened", "content_filtered"),
    "type": ("expired", "canceled"),
    **dict.fromkeys(_STATUSES, _BAD_STATUS),
    **dict.fromkeys(keys_of("success"), ("false", "0")),
}
_NO_ERROR = ("", "none", "null", "nan", "false", "0", "{}")


def require_success(beside: Mapping[str, Any], surely_a_log: bool = True) -> None:
    """Raise ``RecordError`` if the keys beside a reply say that its request failed.

    Outside a log, an error or a status in words may as well be the subject of the task.
    """
    inner = beside.get("metadata")
    signs = [
        (name, column_key(name.rpartition(".")[2]), value)
        for name, value in (*beside.items(), *(inner.items() if isinstance(inner, dict) else ()))
        if isinstance(name, str)
    ]
    for _, key, value in signs:
        if surely_a_log and key in _ERRORS and value and _word(value) not in _NO_ERROR:
            raise _failure(value.get("message") or value if isinstance(value, dict) else value)
    for name, key, value in signs:
        if key in _STATUSES and (code := _BAD_CODE.fullmatch(_word(value))):
            raise _failure(f"HTTP {code[1]}")
        if (
            key in _BAD_VALUES
            and (surely_a_log or key == "finishreason")
            and _word(value) in _BAD_VALUES[key]
        ):
            raise _failure(f"{name} is {value}")


def _word(value: Any) -> str:
    return str(value)[:80].lower() if isinstance(value, str | int | float) else "?"


def _failure(said: Any) -> RecordError:
    return RecordError(
        f"its request failed ({printable(' '.join(texts_in(said)) or 'no cause is given', 80)})"
    )
