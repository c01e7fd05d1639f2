"""Reading a logged reply: its messages, whether it was cut short, and whether its request failed.

A reply may be text, a message, or all that an API sent. The keys and values listed here are those
of many APIs and loggers. Most are compared in lower case, and some without ``_`` too.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ds_dflash.data.conversations.column_names import keys_of, leaf_key
from ds_dflash.data.conversations.values import (
    as_list,
    as_text,
    first_of,
    normalise_keys,
    parse_if_messages,
    texts_in,
)
from ds_dflash.data.files.records import RecordError
from ds_dflash.errors import setting_name
from ds_dflash.terminal import printable

# Batch files, gateways and the APIs themselves nest a reply's message under these keys.
_WRAPPER_KEYS = (
    "choices",
    "candidates",
    "body",
    "response",
    "result",
    "outputbodyjson",
    "output",
    "message",
)
_MAX_WRAPPERS = 8
# A *choice* is one of the alternative answers in an API's reply. Gemini calls it a candidate.
_CHOICE_KEYS = {"message", "finish_reason", "finishReason"}
# An object with one of these is an API's reply. `meta_info` is SGLang's, `done_reason` Ollama's.
_REPLY_KEYS = {"choices", "status_code", "stopReason", "outputBodyJson", "done_reason", "meta_info"}
# Anthropic's reply is a message with these mixed in.
_API_KEYS = ("model", "usage", "stop_reason", "stop_sequence")
_STREAM_EVENTS = re.compile(
    r'\s*(event: (message_start|response\.created)\s|data: ?\{[^\n]{0,1000}"delta")'
)
_STREAMED = "its response is a piece of a stream; log the assembled reply"

# With these finish reasons the target wrote no stop token.
_CUT_REASONS = {
    "length",
    "modellength",
    "maxlength",
    "maxtokens",
    "maxnewtokens",
    "maxoutputtokens",
    "tokenlimit",
    "limit",
    "modelcontextwindowexceeded",
    "stopsequence",
    "repetition",
    "pauseturn",
    "abort",
}
# In a key that may hold the stop string that matched, these values mean that none did.
_NOT_STOP_STRINGS = {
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
}
# A table may hold a number as text, or as a float.
_TOKEN_ID = re.compile(r"\d+(\.0)?")
_FAILED_HTTP_CODE = re.compile(r"([345]\d\d)(\.0| [a-z ]+)?")

_ERROR_KEYS = keys_of("error")
_STATUS_KEYS = keys_of("status_code")
_NO_ERROR = ("", "none", "null", "nan", "false", "0", "{}")
_FAILED_STATUSES = (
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
# For each key, the values with which it reports a failure.
_FAILURE_VALUES = {
    "finishreason": (
        "abort",
        "error",
        "content_filter",
        "safety",
        "recitation",
        "blocklist",
        "prohibited_content",
        "spii",
        "malformed_function_call",
    ),
    "stopreason": ("guardrail_intervened", "content_filtered"),
    "type": ("expired", "canceled"),
    **dict.fromkeys(_STATUS_KEYS, _FAILED_STATUSES),
    **dict.fromkeys(keys_of("success"), ("false", "0")),
}


@dataclass
class Reply:
    """A reply's messages, and what the API says about them."""

    messages: list[Any] = field(default_factory=list)
    """The messages as they were logged, which ``read_entries`` takes."""
    other_choices: list[Any] = field(default_factory=list)
    """The choices after the first, which are not used."""
    cut: bool = False
    """Whether a token limit or a stop string ended it."""
    continues_prefill: bool = False
    """Whether its API takes an assistant's message at a request's end as the start of the reply.

    Such a start is a *prefill*. Other APIs continue one only if the request has a flag for that.
    """
    prompt_ids: Any = None
    ids: Any = None
    """The token ids that the target wrote. Like ``prompt_ids``, they have not been checked."""
    id: str = ""
    previous_id: str = ""
    """The ``previous_response_id`` of OpenAI's Responses API. ``id`` is the reply's own id."""


def is_api_reply(value: Any) -> bool:
    """Whether a value is plainly what an API sent, or the list of choices in that."""
    if isinstance(value, list):
        first = value[0] if value and isinstance(value[0], dict) else {}
        is_choice = not _CHOICE_KEYS.isdisjoint(first) or isinstance(first.get("content"), dict)
        return is_choice and "role" not in first
    if not isinstance(value, dict):
        return False
    return (
        not _REPLY_KEYS.isdisjoint(value)
        or value.get("type") in ("message", "succeeded", "errored", "expired", "canceled")
        or value.get("object") == "response"
        or ("done" in value and "message" in value)
        or (isinstance(value.get("candidates"), list) and is_api_reply(value["candidates"]))
    )


def read_reply(value: Any) -> Reply:
    """Unwrap a reply down to its messages. Raises ``RecordError`` for a failed or streamed one."""
    reply = Reply()
    for _ in range(_MAX_WRAPPERS):
        if isinstance(value, list) and is_api_reply(value):
            value, *reply.other_choices = value
            continue
        if not isinstance(value, dict):
            reply.messages = _bare_messages(value)
            return reply
        level = normalise_keys(value)
        _read_metadata(level, reply)
        if "role" in level or "from" in level:
            reply.messages = [{key: item for key, item in level.items() if key not in _API_KEYS}]
            return reply
        inner = _unwrap(level)
        if inner is not None:
            value = inner
        elif level.keys().isdisjoint(("content", "tool_calls", "parts")):
            break
        else:
            reply.messages = [{**level, "role": "assistant"}]
            return reply
    if isinstance(value, dict) and "delta" in value:
        raise RecordError(_STREAMED)
    raise RecordError(
        "the response must be text, a message or an API's reply; else name its text in "
        f"{setting_name('data.columns')}"
    )


def _bare_messages(value: Any) -> list[Any]:
    """Make messages of a reply that is text, a list of parts or a list of messages."""
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        if value and value[0].get("type") in ("text", "thinking", "tool_use"):
            return [{"role": "assistant", "content": value}]
        return as_list(value, "the response")
    if isinstance(value, str) and _STREAM_EVENTS.match(value):
        raise RecordError(_STREAMED)
    return [{"role": "assistant", "content": as_text(value, "the response")}]


def _unwrap(level: dict[str, Any]) -> Any:
    """Find what is one level nearer to the message, or None."""
    for key in _WRAPPER_KEYS:
        inner = parse_if_messages(level.get(key) or None)
        # Plain text under such a key may be one field of a structured answer.
        if isinstance(inner, dict | list):
            return inner
    if isinstance(level.get("content"), dict):
        return level["content"]
    if "finish_reason" in level or "meta_info" in level:
        return level.get("text")
    if "done" in level:
        return level.get("response")
    return None


def _read_metadata(level: dict[str, Any], reply: Reply) -> None:
    """Add to ``reply`` what one level of its wrapping says about it."""
    require_success(level)
    if level.get("done") is False:
        raise RecordError(_STREAMED)
    details = level.get("incomplete_details")
    if isinstance(details, dict):
        require_success({"finish_reason": details.get("reason")})
    meta_info = level.get("meta_info")
    if isinstance(meta_info, dict) and was_cut(meta_info):
        reply.cut = True
    if was_cut(level) or level.get("status") == "incomplete":
        reply.cut = True
    # These show the APIs of Anthropic, Bedrock, Ollama and Gemini.
    if level.get("type") == "message" or level.keys() & {"stopreason", "done", "candidates"}:
        reply.continues_prefill = True
    reply.prompt_ids = level.get("prompt_token_ids", reply.prompt_ids)
    reply.ids = first_of(level, ("token_ids", "response_token_ids", "output_ids")) or reply.ids
    if isinstance(level.get("output"), list):
        reply.id = as_text(level.get("id", ""), "a response's id")
        reply.previous_id = as_text(level.get("previous_response_id", ""), "'previous_response_id'")


def was_cut(metadata: Mapping[str, Any]) -> bool:
    """Whether the keys of a reply, or those beside it, say that a limit or stop string ended it."""
    by_key = {leaf_key(name): value for name, value in metadata.items() if isinstance(name, str)}
    for key in ("finishreason", "stopreason", "donereason"):
        if _finish_reason(by_key.get(key)) in _CUT_REASONS:
            return True
    # SGLang's matched_stop is what ended the reply: a stop string, or a token's id.
    if _is_stop_string(by_key.get("matchedstop")):
        return True
    # Beside a finish_reason, vLLM's stop_reason is what matched: a stop string, or a token's id.
    has_stopped = _finish_reason(by_key.get("finishreason")) == "stop"
    return has_stopped and _is_stop_string(by_key.get("stopreason"))


def _finish_reason(value: Any) -> str:
    """Normalise a reason, which may be an enum's dotted name, or an object in SGLang's own API."""
    if isinstance(value, dict):
        value = value.get("type")
    return leaf_key(value[:80]) if isinstance(value, str) else ""


def _is_stop_string(value: Any) -> bool:
    if not isinstance(value, str) or _TOKEN_ID.fullmatch(value):
        return False
    return value.lower().replace("_", "") not in _NOT_STOP_STRINGS


def require_success(metadata: Mapping[str, Any], is_logged: bool = True) -> None:
    """Raise ``RecordError`` if the keys of a reply, or those beside it, report a failed request.

    Otherwise a server's complaint would be taken for an answer. Unless the record is a server's log
    (``is_logged``), only an HTTP code or a finish reason counts, since an error or a status in
    words may be the subject of the task.
    """
    items = list(metadata.items())
    if isinstance(metadata.get("metadata"), dict):
        items += metadata["metadata"].items()
    keyed = [(name, leaf_key(name), value) for name, value in items if isinstance(name, str)]
    for _, key, value in keyed:
        if is_logged and key in _ERROR_KEYS and value and _lowered(value) not in _NO_ERROR:
            message = value.get("message") if isinstance(value, dict) else None
            raise _failure(message or value)
    for name, key, value in keyed:
        code = _FAILED_HTTP_CODE.fullmatch(_lowered(value)) if key in _STATUS_KEYS else None
        if code:
            raise _failure(f"HTTP {code[1]}")
        is_checked = key in _FAILURE_VALUES and (is_logged or key == "finishreason")
        if is_checked and _lowered(value) in _FAILURE_VALUES[key]:
            raise _failure(f"{name} is {value}")


def _lowered(value: Any) -> str:
    """The start of a text or number in lower case. Any other value matches no known word."""
    return str(value)[:80].lower() if isinstance(value, str | int | float) else "?"


def _failure(cause: Any) -> RecordError:
    text = " ".join(texts_in(cause)) or "no cause is given"
    return RecordError(f"its request failed ({printable(text, 80)})")
