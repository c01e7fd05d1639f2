"""The entries of a chat in any layout, divided into those that a request carried and those written in reply."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from ds_dflash.data.conversations.cells import as_list, as_text, structured, unpacked
from ds_dflash.data.conversations.column_names import column_key
from ds_dflash.data.conversations.conversation import Message
from ds_dflash.data.conversations.entries import ChatEntry, read_entries
from ds_dflash.data.conversations.fields import REFERENCES, Fields
from ds_dflash.data.conversations.replies import (
    Reply,
    is_logged_reply,
    read_reply,
    require_success,
    was_cut,
)
from ds_dflash.data.conversations.token_rows import reply_ids
from ds_dflash.data.conversations.turns import listed_turns
from ds_dflash.data.files.records import RecordError
from ds_dflash.errors import UserError
from ds_dflash.terminal import printable

SPEAKER = re.compile(r"\n\n(Human|Assistant): ?")
_TEXT_PARTS = re.compile(r"""\[\s*\{\s*["'](type|text|cache_control)["']""")
_OBJECT_LIST = re.compile(r"\[\s*\{")


@dataclass(frozen=True)
class Exchange:
    sent: list[ChatEntry]
    """Empty for a whole chat, all of whose answers count as written."""
    written: list[ChatEntry]
    replied: bool = False
    """A reply stood beside the messages."""
    response_id: str = ""
    previous_id: str = ""
    """That of a response whose conversation the server put before the request."""


def read_exchange(layout: str, fields: Fields) -> Exchange:
    if layout == "preference":
        entries = _entries(fields, "response", _transcript(fields.take("response")))
    elif layout == "prompt":
        entries = _prompt(fields)
    elif layout == "turns":
        entries = _entries(fields, "turns", _turns(as_list(fields.take("turns"), "'turns'")))
    else:
        entries = _entries(fields, "messages", fields.take("messages"))
    exchange = Exchange([], entries)
    if layout in ("messages", "prompt"):
        exchange = (
            _asked(entries, fields, layout)
            if fields.prompts_only
            else _answered(entries, fields, layout)
        )
    if exchange.written and was_cut(fields.cells):
        exchange = replace(exchange, written=_cut(exchange.written))
    if "history" in fields and layout == "prompt" and fields.peek("history") not in ([], "[]"):
        # Alpaca's pairs are turns to train on.
        exchange = replace(exchange, sent=[], written=exchange.sent + exchange.written)
    if previous := fields.sign("previousresponseid"):
        fields.used[fields.column("previousresponseid")] = None
        exchange = replace(exchange, previous_id=as_text(previous, "'previous_response_id'"))
    return exchange


def with_system(exchange: Exchange, fields: Fields) -> Exchange:
    """With the system prompt that stands beside the messages, and that of a developer, in one first message."""
    entries = exchange.sent or exchange.written
    roles = [entry.role for entry in entries]
    # OpenAI's Responses API has `instructions` beside `input`, and sends them before any other system message.
    instructed = (
        "system" not in fields
        and "input" in fields
        and "prompt" not in fields
        and "instructions" in fields
    )
    has_own = roles[:1] == ["system"] and entries[0].kind != "developer"
    if instructed or ("system" in fields and not has_own):
        given = _system(fields.take("instructions" if instructed else "system"))
        entries = read_entries([{"role": "system", "content": given}]) + entries
    # A later one would change the prompts of the answers before it.
    end = next((at for at, entry in enumerate(entries) if entry.role == "assistant"), len(entries))
    systems = [entry for entry in entries[:end] if entry.role == "system"]
    if len(systems) > 1 and (instructed or any(entry.kind == "developer" for entry in systems)):
        text = "\n\n".join(
            entry.message["content"] for entry in systems if entry.message["content"]
        )
        others = [entry for entry in entries[:end] if entry.role != "system"]
        entries = [ChatEntry({"role": "system", "content": text}), *others, *entries[end:]]
    return replace(exchange, sent=entries) if exchange.sent else replace(exchange, written=entries)


def _entries(fields: Fields, field: str, given: Any) -> list[ChatEntry]:
    """Keys of a message that mean nothing to us count as columns that are left."""
    unread: dict[str, Any] = {}
    entries = read_entries(given, unread)
    fields.unread |= {f"{fields.name(field)}.*.{key}": value for key, value in unread.items()}
    return entries


def _prompt(fields: Fields) -> list[ChatEntry]:
    history = []
    for pair in as_list(fields.take("history") or [], "'history'"):
        if isinstance(pair, list) and len(pair) == 2:
            history += [
                {"role": "user", "content": pair[0]},
                {"role": "assistant", "content": pair[1]},
            ]
        else:
            history.append(pair)
    parts = [field for field in ("prompt", "input") if field in fields]
    if isinstance(turns := structured(fields.take(parts[0])), RecordError):
        raise RecordError(f"the prompt {turns}")
    if isinstance(turns, list):
        return _entries(fields, parts[0], history + _turns(turns))
    text = "\n\n".join(as_text(fields.take(field), f"the {field}") for field in parts)
    return _entries(
        fields, "history" if history else parts[0], [*history, {"role": "user", "content": text}]
    )


def _reply_field(fields: Fields, expected: bool) -> str | None:
    """``expected``: a chat waits for its answer, so a column with a common name can be trusted to hold it."""
    for field in ("response", "reply", "result"):
        trusted = field == "response" or (field == "reply" and expected)
        if field in fields and (trusted or is_logged_reply(fields.parsed(field))):
            return field
    return None


def _asked(entries: list[ChatEntry], fields: Fields, layout: str) -> Exchange:
    """For a reader of prompts, to which a reply need not be sound."""
    if layout == "prompt" and "response" in fields:
        # It is of no use but that `chosen` may hold the whole chat, and that journals have a hash of it.
        with suppress(RecordError):
            return _with_reply(entries, fields, "response", fields.reply("response"))
    waits = not entries or entries[-1].role != "assistant"
    field = _reply_field(fields, expected=layout == "messages" and waits)
    if field and waits:
        return Exchange(entries, [])
    return Exchange([], entries)


def _answered(entries: list[ChatEntry], fields: Fields, layout: str) -> Exchange:
    """With the reply that stands beside the entries, if there is one to use."""
    prefilled = _asks_to_continue(entries, fields)
    waits = prefilled or not entries or entries[-1].role != "assistant"
    if waits:
        require_success(fields.cells, surely_a_log=layout != "prompt" or "response" not in fields)
    field = _reply_field(fields, expected=layout == "messages" and waits)
    if field and (waits or layout == "prompt"):
        reply = _take_reply(fields, field)
        exchange = _with_reply(entries, fields, field, reply, _calls(fields))
        # TRL continues a prompt that ends with an answer.
        implied = _ends_with_text(exchange.sent) and (
            reply.continues or not is_logged_reply(fields.parsed(field))
        )
        return _continued(exchange, fields) if prefilled or implied else exchange
    if field:
        return _with_second_reply(entries, fields, field)
    if prefilled:
        raise RecordError(
            "it ends with the start of an answer for the target to continue, and has no reply"
        )
    if waits and (calls := _calls(fields)):
        return _with_reply(entries, fields, "calls", read_reply(""), calls)
    return Exchange([], entries)


def _take_reply(fields: Fields, field: str) -> Reply:
    fields.take(field)
    return fields.reply(field)


def _calls(fields: Fields) -> Any:
    """Those that a flat log has beside the reply's text. The column may also hold a count, or names."""
    calls = fields.peek("calls")
    if isinstance(calls, str) and _OBJECT_LIST.match(calls):
        return fields.take("calls")
    return (
        fields.take("calls")
        if isinstance(calls, list) and calls and isinstance(calls[0], dict)
        else None
    )


def _with_reply(
    sent: list[ChatEntry], fields: Fields, field: str, reply: Reply, calls: Any = None
) -> Exchange:
    if reply.others:
        fields.unread[f"{fields.name(field)}.choices after the first"] = reply.others
    written = _entries(fields, field, reply.said)
    if not written:
        raise RecordError("its response is empty")
    # Preference data repeats the prompt at the start of `chosen`, or leaves it out.
    if written[0].role != "assistant":
        repeats = [entry.message for entry in written[: len(sent)]] == [
            entry.message for entry in sent
        ]
        start = len(sent) if repeats else 0
        return Exchange(written[:start], written[start:], replied=True)
    said = {key for entry in written for key in entry.message}
    beside: Message = {"tool_calls": calls} if calls and "tool_calls" not in said else {}
    if (
        "reasoning" in fields
        and "reasoning_content" not in said
        and not isinstance(fields.peek("reasoning"), dict)
    ):
        beside["reasoning_content"] = fields.take("reasoning")
    if len(written) == 1 and not fields.prompts_only and (ids := reply_ids(fields, reply)):
        beside["token_ids"] = ids
    if beside:
        written[0] = replace(
            written[0], message=read_entries([written[0].message | beside])[0].message
        )
    if reply.cut or fields.sign("status") == "incomplete":
        written = _cut(written)
    return Exchange(sent, written, True, reply.id, reply.previous_id)


def _cut(written: list[ChatEntry]) -> list[ChatEntry]:
    return [*written[:-1], replace(written[-1], cut=True)]


def _with_second_reply(entries: list[ChatEntry], fields: Fields, field: str) -> Exchange:
    """For a chat that ends with an answer already."""
    whole = Exchange([], entries)
    last = listed_turns(entries)[-1]
    value = fields.parsed(field)
    logged = is_logged_reply(value)
    if fields.columns.get("response") or not (
        last["content"] or "tool_calls" in last or "token_ids" in last
    ):
        return _with_reply(
            entries[: _last_turn(entries)], fields, field, _take_reply(fields, field)
        )
    if column_key(fields.name(field)) in REFERENCES or type(value) in (int, float):
        return whole
    try:
        reply = fields.reply(field)
        turns = listed_turns(read_entries(reply.said))
        if not turns:
            raise RecordError("its response is empty")
    except RecordError:
        # The chat's last message may be a prefill whose request failed.
        if logged or (isinstance(value, dict) and "error" in value):
            raise
        return whole
    said = turns[-1]
    text = said["content"].strip()
    repeats = text == last["content"].strip() if reply.continues else text in last["content"]
    if repeats and (text or "tool_calls" in last):
        fields.used[fields.name(field)] = None
        return _with_copy(entries, said, reply) if logged else whole
    if reply.continues and _ends_with_text(entries):
        return _continued(_with_reply(entries, fields, field, _take_reply(fields, field)), fields)
    if logged and _is_set(fields.sign("continuefinalmessage"), "false"):
        return _with_reply(entries, fields, field, _take_reply(fields, field))
    chat = printable(fields.name("messages"))
    other = printable(fields.name(field))
    problem = (
        f"'{chat}' ends with an answer, and '{other}' holds another. Set data.columns to {{response: null}} to keep"
        f" the first, or to {{messages: {chat}, response: {other}}} to put the second in its place"
    )
    # In a log, such requests are a few among many.
    if logged:
        raise RecordError(problem)
    raise UserError(f"{fields.location}: {problem}.")


def _last_turn(entries: list[ChatEntry]) -> int:
    """Where the answer at the end starts."""
    return max((at + 1 for at, entry in enumerate(entries) if entry.role != "assistant"), default=0)


def _with_copy(entries: list[ChatEntry], said: Message, reply: Reply) -> Exchange:
    """The logger has added the reply to the request's messages, maybe without its reasoning."""
    start = _last_turn(entries)
    written = entries[start:]
    if len(written) == 1:
        written = [replace(written[0], message=said | written[0].message)]
    return Exchange(
        entries[:start], _cut(written) if reply.cut else written, True, reply.id, reply.previous_id
    )


def _is_set(value: Any, to: str = "true") -> bool:
    return isinstance(value, bool | str) and str(value).lower() == to


def _ends_with_text(entries: list[ChatEntry]) -> bool:
    return (
        bool(entries)
        and entries[-1].role == "assistant"
        and "tool_calls" not in entries[-1].message
    )


def _asks_to_continue(entries: list[ChatEntry], fields: Fields) -> bool:
    if not entries or entries[-1].role != "assistant":
        return False
    return entries[-1].prefix or _is_set(fields.sign("continuefinalmessage"))


def _continued(exchange: Exchange, fields: Fields) -> Exchange:
    """The request's last message is the start of the reply."""
    if not exchange.sent or not exchange.written or exchange.written[0].role != "assistant":
        return exchange
    *sent, start = exchange.sent
    first, *rest = exchange.written
    text = "\n".join(start.texts)
    # Mistral's API sends the start back, and so does vLLM where it is asked to.
    echoed = start.prefix or _is_set(fields.sign("echo"))
    content = first.message["content"].removeprefix(text) if echoed else first.message["content"]
    written = [
        ChatEntry(start.message | {"content": text}, prefix=True),
        replace(first, message=first.message | {"content": content}),
    ]
    return replace(exchange, sent=sent, written=written + rest)


def _turns(turns: list[Any]) -> list[Message]:
    return [
        turn if isinstance(turn, dict) else {"role": "user", "content": turn}
        for turn in as_list(turns, "a chat")
    ]


def _system(value: Any) -> Any:
    """Anthropic's is a list of text parts, which a table holds as text. Gemini's is a message."""
    if isinstance(message := structured(value), dict) and "parts" in message:
        return message["parts"]
    return (
        unpacked(value, "the system prompt")
        if isinstance(value, str) and _TEXT_PARTS.match(value)
        else value
    )


def _transcript(value: Any) -> Any:
    """Messages as they are, or from a text in which each starts with ``Human:`` or ``Assistant:``."""
    if not isinstance(value := structured(value), str):
        return value
    pieces = SPEAKER.split(value)
    return [
        {"role": role, "content": text}
        for role, text in zip(pieces[1::2], pieces[2::2], strict=True)
    ]
