"""Recognising a row's layout from its fields, and making a conversation of them."""

import re
from contextlib import suppress
from dataclasses import replace
from itertools import compress
from typing import Any

from ds_dflash.config.data import RESERVED_ARGS
from ds_dflash.data.conversations.cells import as_ids, as_json, as_list, as_switch, as_text, structured, unpacked
from ds_dflash.data.conversations.column_names import LABEL_KEYS, MAIN_KEYS, Columns, column_key
from ds_dflash.data.conversations.conversation import Conversation, Message, RowError
from ds_dflash.data.conversations.endings import was_cut
from ds_dflash.data.conversations.failures import require_success
from ds_dflash.data.conversations.fields import REFERENCES, Fields
from ds_dflash.data.conversations.logged_replies import is_logged_reply, reply_messages
from ds_dflash.data.conversations.messages import normalise_messages, normalise_tools
from ds_dflash.errors import UserError
from ds_dflash.reporting.text import printable

# The fields that make up each layout. The first layout that a row has wins.
_LAYOUTS = {
    "messages": ("messages",),
    "input_ids": ("input_ids", "loss_mask"),
    "turns": ("turns",),
    "prompt": ("prompt", "input", "response"),
    "text": ("text",),
}
_TEXT_PARTS = re.compile(r"""\[\s*\{\s*["'](type|text|cache_control)["']""")
_OBJECT_LIST = re.compile(r"\[\s*\{")
_SPEAKER = re.compile(r"\n\n(Human|Assistant): ?")


def to_conversation(record: Any, location: str, columns: Columns) -> Conversation:
    """Interpret one row, or raise ``RowError``."""
    return interpret(record, location, columns)[0]


def interpret(
    record: Any, location: str, columns: Columns, prompts_only: bool = False
) -> tuple[Conversation, str, Fields]:
    """The conversation, the name of its layout, and the fields with a record of their use."""
    if isinstance(record, list):
        record = {"messages": record}
    if not isinstance(record, dict):
        raise RowError(f"a row must be an object with named columns, not {type(record).__name__}")
    fields = Fields(record, location, columns, prompts_only)
    layout = _layout(fields)
    if layout is None:
        raise _no_layout(record)
    category = _category(fields)
    if layout == "text":
        text = as_text(fields.take("text"), "the text")
        return Conversation(location=location, text=text, category=category), "plain text", fields
    tokenizer = fields.take("tokenizer") if isinstance(fields.peek("tokenizer"), str) else None
    if layout == "input_ids":
        ids, mask = _token_row(fields)
        row = Conversation(location=location, input_ids=ids, loss_mask=mask, tokenizer=tokenizer, category=category)
        return row, "token ids", fields
    messages, layout, history = _chat(layout, fields)
    tools, args = normalise_tools(fields.take("tools")), _template_args(fields)
    row = Conversation(messages, tools, location, tokenizer=tokenizer, category=category, template_args=args)
    return replace(row, history=history, rejected=_is_rejected(fields)), layout, fields


def _is_rejected(fields: Fields) -> bool:
    labels = (value for name, value in fields.cells.items() if column_key(name) in LABEL_KEYS)
    return not fields.prompts_only and any(str(value).strip().lower() == "false" for value in labels)


def _layout(fields: Fields) -> str | None:
    # `turns` is also a common name for a count of turns.
    if isinstance(turns := fields.peek("turns"), int | float) or (isinstance(turns, str) and turns.isdecimal()):
        fields.forget("turns")
    named = [layout for layout, parts in _LAYOUTS.items() if any(fields.columns.get(part) for part in parts)]
    for layout in named or _LAYOUTS:
        if layout in fields or (layout == "prompt" and "input" in fields):
            return layout
    if "messages" in fields and named == ["prompt"]:
        return "messages"
    whole = structured(fields.peek("response"))
    has_prompt = isinstance(whole, list | RowError) or (isinstance(whole, str) and _SPEAKER.match(whole))
    return "preference" if has_prompt and column_key(fields.name("response")) == "chosen" else None


def _category(fields: Fields) -> str | None:
    if type(fields.peek("category")) not in (str, int):
        return None
    # It is only a label, so bytes that were not decoded need not cost the row.
    return str(fields.take("category")).strip().encode(errors="backslashreplace").decode() or None


def _no_layout(record: dict[Any, Any]) -> RowError:
    for name in record:
        if column_key(str(name)) in MAIN_KEYS:
            return RowError(f"its '{printable(name)}' is empty")
    names = printable(", ".join(map(str, record)))
    return RowError(f"no messages, prompt or text is found in its columns ({names}); name them in data.columns")


def _chat(layout: str, fields: Fields) -> tuple[list[Message], str, int]:
    if layout == "preference":
        messages = _messages(fields, "response", _transcript(fields.take("response")))
    elif layout == "prompt":
        messages = _prompt(fields)
    elif layout == "turns":
        messages = _messages(fields, "turns", _turns(as_list(fields.take("turns"), "'turns'")))
    else:
        messages = _messages(fields, "messages", fields.take("messages"))
    history = 0
    if layout in ("messages", "prompt") and (answered := _answered(messages, fields, layout)):
        if "history" not in fields and len(answered) > len(messages):
            history = len(messages)
        messages = answered
        layout += "" if fields.prompts_only else " and response"
    if not any(message["role"] == "user" for message in messages):
        raise RowError("it has no user message")
    # OpenAI's Responses API has `instructions` beside `input`.
    system = "instructions" if "system" not in fields and "input" in fields and "prompt" not in fields else "system"
    if system in fields and messages[0]["role"] != "system":
        messages[:0] = normalise_messages([{"role": "system", "content": _system(fields.take(system))}])
        if history:
            history += 1
    if not fields.prompts_only and messages[-1]["role"] == "assistant" and was_cut(fields.cells):
        messages[-1]["stopped"] = False
    return messages, layout, history


def _messages(fields: Fields, field: str, given: Any, before: list[Message] | None = None) -> list[Message]:
    """Normalised. Keys of a message that mean nothing to us count as columns that are left."""
    unread: dict[str, Any] = {}
    messages = normalise_messages(given, unread, before)
    fields.cells |= {f"{fields.name(field)}.*.{key}": value for key, value in unread.items()}
    return messages


def _prompt(fields: Fields) -> list[Message]:
    history = []
    for pair in as_list(fields.take("history") or [], "'history'"):
        if isinstance(pair, list) and len(pair) == 2:
            history += [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]
        else:
            history.append(pair)
    parts = [field for field in ("prompt", "input") if field in fields]
    if isinstance(turns := structured(fields.take(parts[0])), RowError):
        raise RowError(f"the prompt {turns}")
    if isinstance(turns, list):
        return _messages(fields, parts[0], history + _turns(turns))
    text = "\n\n".join(as_text(fields.take(field), f"the {field}") for field in parts)
    return _messages(fields, "history" if history else parts[0], [*history, {"role": "user", "content": text}])


def _answered(messages: list[Message], fields: Fields, layout: str) -> list[Message] | None:
    """The messages with the reply that stands beside them, if there is one to use."""
    if fields.prompts_only:
        if layout == "prompt" and "response" in fields:
            # It is of no use but that `chosen` may hold the whole chat, and that journals have a hash of it.
            with suppress(RowError):
                return _with_reply(messages, fields, "response", fields.peek("response"))
        return None
    waits = not messages or messages[-1]["role"] != "assistant"
    if waits:
        require_success(fields.cells, surely_a_log=layout != "prompt" or "response" not in fields)
    for field in ("response", "reply", "result"):
        trusted = field == "response" or (field == "reply" and layout == "messages" and waits)
        if field in fields and (trusted or is_logged_reply(structured(fields.peek(field)))):
            if waits or layout == "prompt":
                return _with_reply(messages, fields, field, fields.take(field), _calls(fields))
            return _with_second_reply(messages, fields, field)
    return _with_reply(messages, fields, "calls", "", calls) if waits and (calls := _calls(fields)) else None


def _calls(fields: Fields) -> Any:
    """Those that a flat log has beside the reply's text. The column may also hold a count, or names."""
    calls = fields.peek("calls")
    if isinstance(calls, str) and _OBJECT_LIST.match(calls):
        return fields.take("calls")
    return fields.take("calls") if isinstance(calls, list) and calls and isinstance(calls[0], dict) else None


def _with_reply(messages: list[Message], fields: Fields, field: str, value: Any, calls: Any = None) -> list[Message]:
    said, others, cut = reply_messages(structured(value))
    if others:
        fields.cells[f"{fields.name(field)}.choices after the first"] = others
    # Preference data repeats the prompt at the start of `chosen`, or leaves it out.
    if not (reply := normalise_messages(said)):
        raise RowError("its response is empty")
    if reply[0]["role"] != "assistant":
        return _messages(fields, field, said)
    beside = {"tool_calls": calls} if calls and not any("tool_calls" in message for message in reply) else {}
    if "reasoning" in fields and "reasoning_content" not in reply[0] and not isinstance(fields.peek("reasoning"), dict):
        beside["reasoning_content"] = fields.take("reasoning")
    messages = _messages(fields, field, [reply[0] | beside, *reply[1:]] if beside else said, messages)
    if cut and not fields.prompts_only:
        messages[-1]["stopped"] = False
    return messages


def _with_second_reply(messages: list[Message], fields: Fields, field: str) -> list[Message] | None:
    """For a chat that ends with an answer already."""
    last, value = messages[-1], fields.peek(field)
    if fields.columns.get("response") or not (last["content"] or "tool_calls" in last or "token_ids" in last):
        return _with_reply(messages[:-1], fields, field, fields.take(field))
    if column_key(fields.name(field)) in REFERENCES or type(value) in (int, float):
        return None
    try:
        reply = normalise_messages(reply_messages(structured(value))[0])[-1]
    except (RowError, IndexError):
        return None
    if reply["content"].strip() in last["content"] and (reply["content"] or "tool_calls" in last):
        fields.used[fields.name(field)] = None
        return None
    chat, other = printable(fields.name("messages")), printable(fields.name(field))
    problem = (
        f"'{chat}' ends with an answer, and '{other}' holds another. Set data.columns to {{response: null}} to keep"
        f" the first, or to {{messages: {chat}, response: {other}}} to put the second in its place"
    )
    # Any log has a few requests that begin the answer for the model.
    if is_logged_reply(structured(value)):
        raise RowError(problem)
    raise UserError(f"{fields.location}: {problem}.")


def _turns(turns: list[Any]) -> list[Message]:
    return [turn if isinstance(turn, dict) else {"role": "user", "content": turn} for turn in as_list(turns, "a chat")]


def _system(value: Any) -> Any:
    """Anthropic's is a list of text parts, which a table holds as text."""
    return unpacked(value, "the system prompt") if isinstance(value, str) and _TEXT_PARTS.match(value) else value


def _transcript(value: Any) -> Any:
    """Messages as they are, or from a text in which each starts with ``Human:`` or ``Assistant:``."""
    if not isinstance(value := structured(value), str):
        return value
    pieces = _SPEAKER.split(value)
    return [{"role": role, "content": text} for role, text in zip(pieces[1::2], pieces[2::2], strict=True)]


def _template_args(fields: Fields) -> dict[str, Any]:
    args: dict[str, Any] = {}
    if "enable_thinking" in fields:
        args["enable_thinking"] = as_switch(fields.take("enable_thinking"), "'enable_thinking'")
    if "reasoning_effort" in fields:
        args["reasoning_effort"] = as_text(fields.take("reasoning_effort"), "'reasoning_effort'")
    if "template_args" in fields:
        given = as_json(fields.take("template_args") or {}, f"'{printable(fields.name('template_args'))}'")
        args |= {str(key): item for key, item in given.items() if item is not None}
    if reserved := sorted(RESERVED_ARGS & args.keys()):
        raise RowError(f"its template arguments set '{reserved[0]}', which only the trainer may")
    return args


def _token_row(fields: Fields) -> tuple[list[int], list[bool] | None]:
    ids = as_ids(fields.take("input_ids"), "'input_ids'")

    def beside_ids(field: str) -> list[Any]:
        values = as_list(fields.take(field), f"'{field}'", None)
        if len(values) != len(ids):
            raise RowError(f"'{field}' has {len(values)} entries, but 'input_ids' has {len(ids)}")
        if field != "labels" and not all(value in (0, 1) for value in values):
            raise RowError(f"'{field}' must hold only 0 and 1")
        return values

    mask = None
    if "loss_mask" in fields:
        mask = [bool(flag) for flag in beside_ids("loss_mask")]
    elif "labels" in fields:
        labels = beside_ids("labels")
        if any(label not in (-100, token) for label, token in zip(labels, ids, strict=True)):
            raise RowError("each of 'labels' must be -100 or the token at the same place in 'input_ids'")
        mask = [label != -100 for label in labels]
    if "attention_mask" in fields:
        real = beside_ids("attention_mask")
        ids, mask = list(compress(ids, real)), None if mask is None else list(compress(mask, real))
    return ids, mask
