"""Pairing a record's messages with the reply that is logged beside them, in another column.

The result is an *exchange*: the entries that a request carried, which are only context, and those
that were written in reply, which are trained on. An entry (``ChatEntry``) is one item of a list of
messages. A *prefill* is the start of an answer, which a request gives the target to continue.
"""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from ds_dflash.data.conversations.column_names import (
    REFERENCE_KEYS,
    REPLY_FIELDS,
    SERVER_STATE_KEYS,
)
from ds_dflash.data.conversations.conversation import Message
from ds_dflash.data.conversations.entries import ChatEntry, read_entries
from ds_dflash.data.conversations.fields import Fields
from ds_dflash.data.conversations.replies import (
    Reply,
    is_api_reply,
    read_reply,
    require_success,
    was_cut,
)
from ds_dflash.data.conversations.token_ids import reply_ids
from ds_dflash.data.conversations.turns import listed_turns
from ds_dflash.data.conversations.values import as_text
from ds_dflash.data.files.records import RecordError, column_key
from ds_dflash.errors import UserError, setting_name
from ds_dflash.terminal import printable

_STARTS_AS_OBJECT_LIST = re.compile(r"\[\s*\{")
_EMPTY_RESPONSE = "its response is empty"


@dataclass(frozen=True)
class Exchange:
    """A chat's entries, divided into a request and its reply."""

    sent: list[ChatEntry]
    """The request. It is empty for a whole chat, all of whose answers count as written."""
    written: list[ChatEntry]
    """The reply, or the whole chat."""
    has_reply: bool = False
    """Whether a reply stood beside the messages."""
    response_id: str = ""
    """The reply's id in OpenAI's Responses API, by which a later request may continue it."""
    previous_id: str = ""
    """The id of a response whose conversation the server put before the request."""


def whole_chat(entries: list[ChatEntry], fields: Fields) -> Exchange:
    """Make an exchange of a chat that holds all its answers itself."""
    return _with_metadata(Exchange([], entries), fields)


def with_reply(entries: list[ChatEntry], fields: Fields, is_prompt: bool = False) -> Exchange:
    """Make an exchange of a chat and the reply beside it, if there is one to use.

    ``is_prompt`` says that the entries come from a prompt column and not from a list of messages.
    Such a record need not be a log, and its response is read even if the prompt ends with an
    answer.
    """
    pair = _pair_for_prompts if fields.prompts_only else _pair_for_training
    return _with_metadata(pair(entries, fields, is_prompt), fields)


def _with_metadata(exchange: Exchange, fields: Fields) -> Exchange:
    """Apply the record's finish reason and ``previous_response_id``."""
    if exchange.written and was_cut(fields.cells):
        exchange = replace(exchange, written=_mark_cut(exchange.written))
    previous_id = fields.find_value("previousresponseid")
    if previous_id:
        fields.mark_used(fields.find_column("previousresponseid"))
        exchange = replace(exchange, previous_id=as_text(previous_id, "'previous_response_id'"))
    return exchange


def require_no_server_state(fields: Fields) -> None:
    """Refuse a request that refers to earlier turns which only the server has."""
    name = fields.find_column(*SERVER_STATE_KEYS)
    # In OpenAI's Responses API, `conversation` is an id and not a list of messages.
    chat = fields.peek("messages")
    chat_id = chat.get("id") if isinstance(chat, dict) else chat
    if "input" in fields and isinstance(chat_id, str) and chat_id.startswith("conv_"):
        name = fields.name("messages")
    if name:
        raise RecordError(
            f"its '{printable(name, 60)}' refers to what the server kept, "
            "so its prompt is not whole"
        )


def _reply_field(fields: Fields, expected: bool) -> str | None:
    """Find the field that holds the reply.

    The field ``response`` always counts, and any other if it holds an API's reply. The columns of
    ``reply`` have common names, so their plain text counts only where a reply is ``expected``.
    """
    for field in REPLY_FIELDS:
        is_trusted = field == "response" or (field == "reply" and expected)
        if field in fields and (is_trusted or is_api_reply(fields.parsed(field))):
            return field
    return None


def _pair_for_prompts(entries: list[ChatEntry], fields: Fields, is_prompt: bool) -> Exchange:
    """Pair for ``generate`` and ``eval``, to which a broken reply does not matter."""
    if is_prompt and "response" in fields:
        # The response is read all the same: in preference data, the column `chosen` may hold the
        # whole chat, and a journal's hash of the prompts covers the response too.
        with suppress(RecordError):
            return _pair(entries, fields, "response", fields.reply("response"))
    awaits_answer = not _ends_with_answer(entries)
    if awaits_answer and _reply_field(fields, expected=not is_prompt):
        return Exchange(entries, [])
    return Exchange([], entries)


def _pair_for_training(entries: list[ChatEntry], fields: Fields, is_prompt: bool) -> Exchange:
    is_prefilled = _asks_to_continue(entries, fields)
    awaits_answer = is_prefilled or not _ends_with_answer(entries)
    if awaits_answer:
        require_success(fields.cells, is_logged=not (is_prompt and "response" in fields))
    field = _reply_field(fields, expected=awaits_answer and not is_prompt)
    if field and (awaits_answer or is_prompt):
        reply = _take_reply(fields, field)
        exchange = _pair(entries, fields, field, reply, _take_calls(fields))
        # Some APIs continue a request that ends with an answer. In the data format of Hugging
        # Face's TRL library, a plain response continues such a prompt too.
        continues = reply.continues_prefill or not is_api_reply(fields.parsed(field))
        if is_prefilled or (continues and _ends_with_text(exchange.sent)):
            return _with_prefill(exchange, fields)
        return exchange
    if field:
        return _pair_answered_chat(entries, fields, field)
    if is_prefilled:
        raise RecordError(
            "it ends with the start of an answer for the target to continue, and has no reply"
        )
    calls = _take_calls(fields) if awaits_answer else None
    if calls:
        return _pair(entries, fields, "calls", read_reply(""), calls)
    return Exchange([], entries)


def _take_reply(fields: Fields, field: str) -> Reply:
    """Read a field as the reply, and count its column as used."""
    fields.take(field)
    return fields.reply(field)


def _take_calls(fields: Fields) -> Any:
    """Take the tool calls beside a reply's text, unless their column holds a count or names."""
    calls = fields.peek("calls")
    is_text_of_objects = isinstance(calls, str) and _STARTS_AS_OBJECT_LIST.match(calls)
    is_objects = isinstance(calls, list) and calls and isinstance(calls[0], dict)
    return fields.take("calls") if is_text_of_objects or is_objects else None


def _pair(
    sent: list[ChatEntry], fields: Fields, field: str, reply: Reply, calls: Any = None
) -> Exchange:
    """Make an exchange of a request and the reply that was read from ``field``."""
    if reply.other_choices:
        fields.skipped[f"{fields.name(field)}.choices after the first"] = reply.other_choices
    written = fields.entries(field, reply.messages)
    if not written:
        raise RecordError(_EMPTY_RESPONSE)
    # Preference data may have the whole chat in `chosen`, with or without the prompt beside it.
    if written[0].role != "assistant":
        start = written[: len(sent)]
        if [entry.message for entry in start] == [entry.message for entry in sent]:
            return Exchange(start, written[len(sent) :], has_reply=True)
        return Exchange([], written, has_reply=True)
    extra_keys = _keys_beside_reply(written, fields, reply, calls)
    if extra_keys:
        completed, _ = read_entries([written[0].message | extra_keys])
        written[0] = replace(written[0], message=completed[0].message)
    if reply.cut or fields.find_value("status") == "incomplete":
        written = _mark_cut(written)
    return _exchange_with_reply(sent, written, reply)


def _keys_beside_reply(
    written: list[ChatEntry], fields: Fields, reply: Reply, calls: Any
) -> Message:
    """Gather the calls, reasoning and token ids that a log has in columns of their own."""
    present = {key for entry in written for key in entry.message}
    extra_keys: Message = {}
    if calls and "tool_calls" not in present:
        extra_keys["tool_calls"] = calls
    # An object under `reasoning` holds a request's settings.
    has_reasoning = "reasoning" in fields and not isinstance(fields.peek("reasoning"), dict)
    if has_reasoning and "reasoning_content" not in present:
        extra_keys["reasoning_content"] = fields.take("reasoning")
    if len(written) == 1 and not fields.prompts_only:
        ids = reply_ids(fields, reply)
        if ids:
            extra_keys["token_ids"] = ids
    return extra_keys


def _exchange_with_reply(sent: list[ChatEntry], written: list[ChatEntry], reply: Reply) -> Exchange:
    return Exchange(
        sent, written, has_reply=True, response_id=reply.id, previous_id=reply.previous_id
    )


def _mark_cut(written: list[ChatEntry]) -> list[ChatEntry]:
    return [*written[:-1], replace(written[-1], cut=True)]


def _pair_answered_chat(entries: list[ChatEntry], fields: Fields, field: str) -> Exchange:
    """Decide what a reply means beside a chat that ends with an answer already.

    It may replace that answer, repeat it, continue it, or be a reference to grade it against.
    """
    chat_alone = Exchange([], entries)
    last = listed_turns(entries)[-1]
    value = fields.parsed(field)
    is_logged = is_api_reply(value)
    last_is_empty = not (last["content"] or "tool_calls" in last or "token_ids" in last)
    if last_is_empty or fields.columns.get("response"):
        request = entries[: _last_answer_start(entries)]
        return _pair(request, fields, field, _take_reply(fields, field))
    if column_key(fields.name(field)) in REFERENCE_KEYS or type(value) in (int, float):
        return chat_alone
    try:
        reply = fields.reply(field)
        answer = _last_message(reply)
    except RecordError:
        # The chat's last message may be a prefill whose request failed.
        if is_logged or (isinstance(value, dict) and "error" in value):
            raise
        return chat_alone

    text = answer["content"].strip()
    if reply.continues_prefill:
        repeats = text == last["content"].strip()
    else:
        repeats = text in last["content"]
    if repeats and (text or "tool_calls" in last):
        fields.mark_used(fields.name(field))
        return _pair_repeated_answer(entries, answer, reply) if is_logged else chat_alone
    if reply.continues_prefill and _ends_with_text(entries):
        return _with_prefill(_pair(entries, fields, field, _take_reply(fields, field)), fields)
    if is_logged and _flag_is(fields.find_value("continuefinalmessage"), "false"):
        return _pair(entries, fields, field, _take_reply(fields, field))

    chat_name = printable(fields.name("messages"))
    reply_name = printable(fields.name(field))
    problem = (
        f"'{chat_name}' ends with an answer, and '{reply_name}' holds another. "
        f"Set {setting_name('data.columns')} to {{response: null}} to keep the first, "
        f"or to {{messages: {chat_name}, response: {reply_name}}} to put the second in its place"
    )
    # In a log, such requests are a few among many, so they need not stop the reading.
    if is_logged:
        raise RecordError(problem)
    raise UserError(f"{fields.location}: {problem}.")


def _last_message(reply: Reply) -> Message:
    entries, _ = read_entries(reply.messages)
    turns = listed_turns(entries)
    if not turns:
        raise RecordError(_EMPTY_RESPONSE)
    return turns[-1]


def _last_answer_start(entries: list[ChatEntry]) -> int:
    """The index of the first of the assistant's entries that end the chat."""
    start = len(entries)
    while start and entries[start - 1].role == "assistant":
        start -= 1
    return start


def _pair_repeated_answer(entries: list[ChatEntry], answer: Message, reply: Reply) -> Exchange:
    """Split a chat into request and reply, where the logger has appended the reply to the chat.

    That copy may lack the reasoning, so it is completed from ``answer``, the reply's own message.
    """
    start = _last_answer_start(entries)
    written = entries[start:]
    if len(written) == 1:
        written = [replace(written[0], message=answer | written[0].message)]
    if reply.cut:
        written = _mark_cut(written)
    return _exchange_with_reply(entries[:start], written, reply)


def _flag_is(value: Any, word: str) -> bool:
    """Whether a flag, as a bool or as text, equals ``word``, which is ``true`` or ``false``."""
    return isinstance(value, bool | str) and str(value).lower() == word


def _ends_with_answer(entries: list[ChatEntry]) -> bool:
    return bool(entries) and entries[-1].role == "assistant"


def _ends_with_text(entries: list[ChatEntry]) -> bool:
    return _ends_with_answer(entries) and "tool_calls" not in entries[-1].message


def _asks_to_continue(entries: list[ChatEntry], fields: Fields) -> bool:
    """Whether the last entry is a prefill, by its own flag or vLLM's ``continue_final_message``."""
    if not _ends_with_answer(entries):
        return False
    return entries[-1].is_prefill or _flag_is(fields.find_value("continuefinalmessage"), "true")


def _with_prefill(exchange: Exchange, fields: Fields) -> Exchange:
    """Move the request's last message into the reply, as the start that the target was given."""
    if not exchange.sent or not exchange.written or exchange.written[0].role != "assistant":
        return exchange
    *sent, start = exchange.sent
    first, *rest = exchange.written
    prefill = "\n".join(start.texts)
    continuation = first.message["content"]
    # Mistral's API sends the prefill back, and so does vLLM with `echo`.
    if start.is_prefill or _flag_is(fields.find_value("echo"), "true"):
        continuation = continuation.removeprefix(prefill)
    written = [
        ChatEntry(start.message | {"content": prefill}, is_prefill=True),
        replace(first, message=first.message | {"content": continuation}),
        *rest,
    ]
    return replace(exchange, sent=sent, written=written)
