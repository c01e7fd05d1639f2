"""Recognising a row's layout from its fields, and making a conversation of them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ds_dflash.config.data import RESERVED_ARGS
from ds_dflash.data.conversations.cells import as_json, as_switch, as_text
from ds_dflash.data.conversations.column_names import LABEL_KEYS, MAIN_KEYS, Columns, column_key
from ds_dflash.data.conversations.conversation import Conversation, MediaError, Message
from ds_dflash.data.conversations.entries import ChatEntry, read_entries
from ds_dflash.data.conversations.exchanges import SPEAKER, read_exchange, with_system
from ds_dflash.data.conversations.fields import Fields
from ds_dflash.data.conversations.messages import normalise_tools
from ds_dflash.data.conversations.omissions import (
    require_no_media,
    require_no_server_state,
    require_whole_text,
)
from ds_dflash.data.conversations.token_rows import Tokens, exact_tokens, unmasked_tokens
from ds_dflash.data.conversations.turns import link_results, listed_turns, sent_turns, written_turns
from ds_dflash.data.files.records import RecordError
from ds_dflash.errors import UserError
from ds_dflash.terminal import printable

# The fields that make up each layout. The first layout that a row has wins, unless it has exact ids.
_LAYOUTS = {
    "messages": ("messages",),
    "turns": ("turns",),
    "prompt": ("prompt", "input", "response"),
    "input_ids": ("input_ids", "loss_mask"),
    "text": ("text",),
}
CHAT_LAYOUTS = ("messages", "turns", "prompt", "preference")
Earlier = Callable[[str], list[ChatEntry]]
"""Gives the conversation up to the end of the response that has this id."""


def read_record(
    record: Any,
    location: str,
    columns: Columns,
    prompts_only: bool = False,
    earlier: Earlier | None = None,
) -> tuple[Conversation, str, Fields]:
    """The conversation, the name of its layout, and the fields with a record of their use."""
    if isinstance(record, list):
        record = {"messages": record}
    if not isinstance(record, dict):
        raise RecordError(
            f"a row must be an object with named columns, not {type(record).__name__}"
        )
    fields = Fields(record, location, columns, prompts_only)
    layout = find_layout(fields)
    if tokens := _tokens(layout, fields):
        copy = (
            _readable_copy(layout, Fields(record, location, columns), earlier)
            if layout in CHAT_LAYOUTS
            else []
        )
        row = Conversation(input_ids=tokens.ids, loss_mask=tokens.mask, readable_copy=copy)
        layout = "token ids"
    elif layout == "text":
        row = Conversation(text=as_text(fields.take("text"), "the text"))
        layout = "plain text"
    elif layout:
        row, layout = _chat(layout, fields, earlier)
    else:
        raise _no_layout(record)
    tokenizer = (
        fields.take("tokenizer")
        if row.text is None and isinstance(fields.peek("tokenizer"), str)
        else None
    )
    rejected = not prompts_only and _is_rejected(row, fields)
    row = replace(
        row, location=location, tokenizer=tokenizer, category=_category(fields), rejected=rejected
    )
    return row, layout, fields


def find_layout(fields: Fields) -> str | None:
    # `turns` is also a common name for a count of turns.
    if isinstance(turns := fields.peek("turns"), int | float) or (
        isinstance(turns, str) and turns.isdecimal()
    ):
        fields.forget("turns")
    require_no_server_state(fields)
    named = _named_layouts(fields)
    for layout in named or _LAYOUTS:
        if layout in fields or (layout == "prompt" and "input" in fields):
            return layout
    if "messages" in fields and named == ["prompt"]:
        return "messages"
    whole = fields.parsed("response")
    has_prompt = isinstance(whole, list | RecordError) or (
        isinstance(whole, str) and SPEAKER.match(whole)
    )
    return "preference" if has_prompt and column_key(fields.name("response")) == "chosen" else None


def _named_layouts(fields: Fields) -> list[str]:
    named = [
        layout
        for layout, parts in _LAYOUTS.items()
        if any(fields.columns.get(part) for part in parts)
    ]
    # Whoever names ids means them to be used, but `generate` needs the chat.
    if "input_ids" in named and not (fields.prompts_only and named[0] in CHAT_LAYOUTS):
        return ["input_ids"]
    return named


def _tokens(layout: str | None, fields: Fields) -> Tokens | None:
    """The ids that are used in place of any text."""
    has_chat = layout in CHAT_LAYOUTS
    if _named_layouts(fields) not in ([], ["input_ids"]) or (has_chat and fields.prompts_only):
        return None
    tokens = exact_tokens(fields, has_chat)
    if tokens is None and layout == "input_ids":
        tokens = unmasked_tokens(fields)
    if tokens:
        require_no_media(fields.cells)
        _require_text_parts(fields.parsed("messages"))
    return tokens


def _require_text_parts(copy: Any) -> None:
    """Nothing else that is wrong with the readable copy of ids matters."""
    try:
        read_entries(copy or [])
    except MediaError:
        raise
    except RecordError:
        return


def _readable_copy(layout: str, fields: Fields, earlier: Earlier | None) -> list[Message]:
    try:
        return _chat(layout, fields, earlier)[0].messages
    except (RecordError, UserError):
        return []


def _chat(layout: str, fields: Fields, earlier: Earlier | None) -> tuple[Conversation, str]:
    require_no_media(fields.cells)
    exchange = read_exchange(layout, fields)
    if exchange.replied and not fields.prompts_only:
        layout += " and response"
    if exchange.previous_id:
        if earlier is None:
            raise RecordError("it continues a previous_response_id, so its prompt is not whole")
        exchange = replace(exchange, sent=earlier(exchange.previous_id) + exchange.sent)
    exchange = with_system(exchange, fields)
    if fields.prompts_only:
        sent = listed_turns(exchange.sent)
        written = listed_turns(exchange.written)
    else:
        sent = sent_turns(exchange.sent)
        written = written_turns(exchange.written)
    messages = link_results(sent + written)
    if not any(message["role"] == "user" for message in messages):
        raise RecordError("it has no user message")
    # Where only the prompts are read, the answers and the results of their calls are replaced.
    kept = [
        message
        for message in messages
        if not fields.prompts_only or message["role"] in ("system", "user")
    ]
    require_whole_text(kept, logged=bool(sent))
    tools = normalise_tools(fields.take("tools"))
    return Conversation(
        messages, tools, template_args=_template_args(fields), history=len(sent)
    ), layout


def _is_rejected(row: Conversation, fields: Fields) -> bool:
    """Whether its label is the false of an unpaired preference set. A number or a word is the name of a class."""
    label = fields.sign(*LABEL_KEYS)
    if not isinstance(label, bool | str) or str(label).strip().lower() != "false":
        return False
    if row.messages:
        last = row.messages[-1]
        # An answer of "No" is what a classification's false asks for, and `chosen` is good by its name.
        gives_label = last["content"].strip(" \n.").lower() in ("false", "no")
        chosen = "response" in fields and column_key(fields.name("response")) == "chosen"
        rejected = last["role"] == "assistant" and not gives_label and not chosen
    else:
        rejected = row.loss_mask is not None
    if rejected:
        fields.used[fields.column(*LABEL_KEYS)] = None
    return rejected


def _category(fields: Fields) -> str | None:
    if type(fields.peek("category")) not in (str, int):
        return None
    # It is only a label, so bytes that were not decoded need not cost the row.
    return str(fields.take("category")).strip().encode(errors="backslashreplace").decode() or None


def _no_layout(record: dict[Any, Any]) -> RecordError:
    for name in record:
        if column_key(str(name)) in MAIN_KEYS:
            return RecordError(f"its '{printable(name)}' is empty")
    names = printable(", ".join(map(str, record)))
    return RecordError(
        f"no messages, prompt or text is found in its columns ({names}); name them in data.columns"
    )


def _template_args(fields: Fields) -> dict[str, Any]:
    args: dict[str, Any] = {}
    if "enable_thinking" in fields:
        args["enable_thinking"] = as_switch(fields.take("enable_thinking"), "'enable_thinking'")
    if "reasoning_effort" in fields:
        args["reasoning_effort"] = as_text(fields.take("reasoning_effort"), "'reasoning_effort'")
    if "template_args" in fields:
        given = as_json(
            fields.take("template_args") or {}, f"'{printable(fields.name('template_args'))}'"
        )
        args |= {str(key): item for key, item in given.items() if item is not None}
    if reserved := sorted(RESERVED_ARGS & args.keys()):
        raise RecordError(f"its template arguments set '{reserved[0]}', which only the trainer may")
    return args
