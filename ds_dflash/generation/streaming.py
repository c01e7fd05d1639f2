"""Puts a chat completion together from the chunks in which a server streams it."""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

_TEXT_KEYS = ("content", "reasoning_content", "reasoning")
_MIN_CHUNKS_BETWEEN_LOOKS = 256
_GROWTH_BETWEEN_LOOKS = 1 / 8
"""A look reads the whole reply, so a long one is looked at less often."""

Reply = dict[str, Any]
"""A chat completion, as a server would send it in one piece."""


def read_stream(pieces: Iterable[bytes], is_enough: Callable[[Reply], bool]) -> Reply:
    """Read server-sent events until they end, or until the reply so far ``is_enough``.

    The ``finish_reason`` is then "length". It is "error" if the events end before the answer does.
    """
    choice: dict[str, Any] = {"message": {}, "finish_reason": "error"}
    reply: Reply = {"choices": [choice]}
    next_look = _MIN_CHUNKS_BETWEEN_LOOKS
    for count, payload in enumerate(_payloads(pieces), 1):
        if payload == b"[DONE]":
            break
        _add_chunk(reply, json.loads(payload))
        if count == next_look and choice["finish_reason"] == "error":
            next_look += max(_MIN_CHUNKS_BETWEEN_LOOKS, int(count * _GROWTH_BETWEEN_LOOKS))
            so_far = reply | {"choices": [choice | {"finish_reason": "length"}]}
            if is_enough(so_far):
                return so_far
    # Some versions of vLLM leave out the ids of the tokens that a tool call's parser holds back.
    written = (reply.get("usage") or {}).get("completion_tokens")
    if written and written != len(choice.get("token_ids", ())):
        choice.pop("token_ids", None)
    return reply


def _payloads(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Each event's data. The HTTP library's own lines would also end at a U+2028 in the text."""
    unfinished = b""
    for piece in pieces:
        *lines, unfinished = (unfinished + piece).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                yield line.removeprefix(b"data:").strip()


def _add_chunk(reply: Reply, chunk: dict[str, Any]) -> None:
    reply |= {key: chunk[key] for key in ("prompt_token_ids", "usage") if chunk.get(key)}
    (choice,) = reply["choices"]
    for part in chunk.get("choices") or ():
        if part.get("index"):
            continue
        for key, value in part.items():
            if value is None:
                continue
            if key == "delta":
                _add_delta(choice["message"], value)
            elif key == "token_ids":
                choice.setdefault(key, []).extend(value)
            else:
                choice[key] = value


def _add_delta(message: dict[str, Any], delta: dict[str, Any]) -> None:
    for key in _TEXT_KEYS:
        if delta.get(key):
            message[key] = message.get(key, "") + delta[key]
    for part in delta.get("tool_calls") or ():
        calls = message.setdefault("tool_calls", [])
        if part["index"] == len(calls):
            calls.append({"type": "function", "function": {"name": "", "arguments": ""}})
        call = calls[part["index"]]
        if part.get("id"):
            call["id"] = part["id"]
        function = part.get("function") or {}
        call["function"]["name"] = function.get("name") or call["function"]["name"]
        call["function"]["arguments"] += function.get("arguments") or ""
