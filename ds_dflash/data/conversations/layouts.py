"""Recognising a row's layout from the names of its columns."""

from collections.abc import Mapping
from itertools import compress
from typing import Any

from ds_dflash.config.data import RESERVED_ARGS, Column
from ds_dflash.data.conversations.cells import as_ids, as_json, as_list, as_text, present
from ds_dflash.data.conversations.conversation import Conversation, Message, RowError
from ds_dflash.data.conversations.messages import normalise_messages, normalise_tools
from ds_dflash.reporting.text import printable

Columns = Mapping[Column, str]

# Each field, and the columns that may hold it, best first.
_NAMES = {
    "messages": ("messages", "conversations", "conversation"),
    "turns": ("turns",),
    "tools": ("tools", "functions"),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "prompt": ("instruction", "prompt", "question", "query", "problem"),
    "input": ("input", "context"),
    "response": ("response", "completion", "output", "solution", "answer", "chosen"),
    "reasoning": ("reasoning_content", "reasoning", "thinking"),
    "text": ("text",),
    "input_ids": ("input_ids", "token_ids"),
    "loss_mask": ("loss_mask", "assistant_masks", "completion_mask"),
    "labels": ("labels",),
    "attention_mask": ("attention_mask",),
    "tokenizer": ("tokenizer",),
    "category": ("category",),
    "template_args": ("chat_template_kwargs", "chat_template_args", "template_kwargs", "template_args"),
}
_FIELDS = {name: (field, rank) for field, names in _NAMES.items() for rank, name in enumerate(names)}
# The fields that make up each layout. The first layout that a row has wins.
_LAYOUTS = {
    "messages": ("messages",),
    "input_ids": ("input_ids", "loss_mask"),
    "turns": ("turns",),
    "prompt": ("prompt", "input", "response"),
    "text": ("text",),
}
_OPTIONAL = ("tools", "system", "input", "reasoning", "category")


def known_columns(columns: Columns) -> set[str]:
    """The lower-case names of all columns that are read."""
    mapped = [name.strip().lower() for name in columns.values()]
    return {*_FIELDS, *mapped, *(name.partition(".")[0] for name in mapped)}


def to_conversation(record: Any, location: str, columns: Columns) -> Conversation:
    """Interpret one row, or raise ``RowError``."""
    if isinstance(record, list):
        record = {"messages": record}
    if not isinstance(record, dict):
        raise RowError(f"a row must be an object with named columns, not {type(record).__name__}")
    fields = _fields(record, columns)
    layout = _layout(fields, columns)
    if layout is None:
        for name in record:
            if _FIELDS.get(str(name).strip().lower(), ("", 0))[0] in _LAYOUTS:
                raise RowError(f"its '{printable(name)}' is empty")
        names = printable(", ".join(map(str, record)))
        raise RowError(f"no messages, prompt or text is found in its columns ({names}); name them in data.columns")
    category = str(fields["category"]) if type(fields.get("category")) in (str, int) else None
    if layout == "text":
        return Conversation(location=location, text=as_text(fields["text"], "the text"), category=category)
    tokenizer = fields["tokenizer"] if isinstance(fields.get("tokenizer"), str) else None
    if layout == "input_ids":
        ids, mask = _token_row(fields)
        return Conversation(location=location, input_ids=ids, loss_mask=mask, tokenizer=tokenizer, category=category)
    messages = normalise_messages(_raw_messages(layout, fields))
    if not any(message["role"] == "user" for message in messages):
        raise RowError("it has no user message")
    if "system" in fields and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": as_text(fields["system"], "the system prompt")})
    tools, args = normalise_tools(fields.get("tools")), _template_args(fields.get("template_args", {}))
    return Conversation(messages, tools, location, tokenizer=tokenizer, category=category, template_args=args)


def _template_args(value: Any) -> dict[str, Any]:
    args = {str(key): item for key, item in as_json(value, "'chat_template_kwargs'").items() if item is not None}
    if reserved := sorted(RESERVED_ARGS & args.keys()):
        raise RowError(f"its template arguments set '{reserved[0]}', which only the trainer may")
    return args


def _fields(record: dict[str, Any], columns: Columns) -> dict[str, Any]:
    # An empty cell is an absent one, and a flag such as `thinking: true` is not content.
    cells = {name: value for name, value in present(record).items() if value != "" and not isinstance(value, bool)}
    taken = {name.strip().lower() for name in columns.values()}
    found = sorted((_FIELDS[name], name) for name in cells if name in _FIELDS and name not in taken)
    fields = {field: cells[name] for (field, _), name in reversed(found) if field not in columns}
    for field, name in columns.items():
        value = _look_up(cells, name.strip().lower())
        if value is not None:
            fields[field] = value
        elif field not in _OPTIONAL:
            names = printable(", ".join(cells))
            raise RowError(f"data.columns names '{name}', but the columns with a value are: {names}")
    return fields


def _look_up(cells: dict[str, Any], name: str) -> Any:
    if name in cells:
        return cells[name]
    value: Any = cells
    for step in name.split("."):
        if isinstance(value, list) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        else:
            value = present(value).get(step) if isinstance(value, dict) else None
    return value


def _layout(fields: dict[str, Any], columns: Columns) -> str | None:
    if "prompt" not in fields and "input" in fields:
        fields["prompt"] = fields.pop("input")
    named = [layout for layout, parts in _LAYOUTS.items() if any(part in columns for part in parts)]
    # `turns` is also a common name for a count of turns.
    if isinstance(fields.get("turns"), int | float):
        del fields["turns"]
    return next((layout for layout in named or _LAYOUTS if layout in fields), None)


def _raw_messages(layout: str, fields: dict[str, Any]) -> Any:
    if layout == "messages":
        return fields["messages"]
    if layout == "turns":
        return _turns(as_list(fields["turns"], "'turns'"))
    messages = []
    for pair in as_list(fields.get("history", []), "'history'"):
        if isinstance(pair, list) and len(pair) == 2:
            messages += [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]
        else:
            messages.append(pair)
    prompt, response = fields["prompt"], fields.get("response")
    if isinstance(prompt, list):
        messages += _turns(prompt)
    else:
        parts = [as_text(fields[field], f"the {field}") for field in ("prompt", "input") if field in fields]
        messages.append({"role": "user", "content": "\n\n".join(parts)})
    if isinstance(response, list) and response and all(isinstance(item, dict) for item in response):
        # Preference data repeats the prompt at the start of `chosen`, or leaves it out.
        return response if normalise_messages(response)[0]["role"] != "assistant" else messages + response
    if response is not None:
        messages.append(
            {"role": "assistant", "content": as_text(response, "the response"), "reasoning": fields.get("reasoning")}
        )
    return messages


def _turns(turns: list[Any]) -> list[Message]:
    return [turn if isinstance(turn, dict) else {"role": "user", "content": turn} for turn in turns]


def _token_row(fields: dict[str, Any]) -> tuple[list[int], list[bool] | None]:
    ids = as_ids(fields["input_ids"], "'input_ids'")

    def beside_ids(field: str) -> list[Any]:
        values = as_list(fields[field], f"'{field}'")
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
