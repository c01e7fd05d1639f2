"""Adding to an exchange the images and the system prompt that its record has in other columns."""

import re
from dataclasses import replace
from typing import Any

from ds_dflash.data.conversations.conversation import MediaError
from ds_dflash.data.conversations.entries import ChatEntry, read_entries
from ds_dflash.data.conversations.exchanges import Exchange
from ds_dflash.data.conversations.fields import Fields
from ds_dflash.data.conversations.image_places import (
    LoadImage,
    has_image_mark,
    load_images,
    place_images,
    read_sources,
)
from ds_dflash.data.conversations.sampling import read_sampling
from ds_dflash.data.conversations.values import parse_cell, parse_if_messages
from ds_dflash.errors import setting_name

_STARTS_AS_TEXT_PARTS = re.compile(r"""\[\s*\{\s*["'](type|text|cache_control)["']""")


def with_images(exchange: Exchange, fields: Fields, load: LoadImage) -> Exchange:
    """Put the images of the record's column into the messages, and load all images."""
    column = fields.image_column()
    entries = exchange.sent + exchange.written
    messages = [entry.message for entry in entries]
    if not column and not any("parts" in message for message in messages):
        # The target would invent what a missing image shows.
        if has_image_mark(messages) and not (fields.ignores_images or _is_as_sent(fields)):
            raise MediaError(
                "it has an <image> placeholder and no image; name the images' column in "
                f'{setting_name("data.columns")}, or keep the text with {{"images": null}} there'
            )
        return exchange
    if column:
        fields.mark_used(column)
        messages = place_images(messages, read_sources(fields.cells[column], column), column)
    pairs = zip(entries, load_images(messages, load), strict=True)
    entries = [replace(entry, message=message) for entry, message in pairs]
    sent = len(exchange.sent)
    return replace(exchange, sent=entries[:sent], written=entries[sent:])


def _is_as_sent(fields: Fields) -> bool:
    """Whether the text is what a model was really given, as in a log or ``generate``'s output."""
    stated_sampling, _ = read_sampling(fields.copy())
    return bool(stated_sampling or fields.find_column("model", "tokenizer"))


def with_system_prompt(exchange: Exchange, fields: Fields) -> Exchange:
    """Put the system prompt that stands beside the messages before them.

    A message with OpenAI's role ``developer``, or the Responses API's ``instructions``, is merged
    with any other system message.
    """
    entries = exchange.sent or exchange.written
    # The Responses API has `instructions` beside `input`, and puts them before any system message.
    has_instructions = (
        "instructions" in fields
        and "input" in fields
        and "system" not in fields
        and "prompt" not in fields
    )
    starts_with_system = (
        bool(entries) and entries[0].role == "system" and entries[0].kind != "developer"
    )
    if has_instructions or ("system" in fields and not starts_with_system):
        content = _system_content(fields.take("instructions" if has_instructions else "system"))
        system, _ = read_entries([{"role": "system", "content": content}])
        entries = system + entries
    entries = _merge_system_messages(entries, always=has_instructions)
    return replace(exchange, sent=entries) if exchange.sent else replace(exchange, written=entries)


def _system_content(value: Any) -> Any:
    """Unwrap Gemini's system message, or Anthropic's text parts that a table holds as text."""
    message = parse_if_messages(value)
    if isinstance(message, dict) and "parts" in message:
        return message["parts"]
    if isinstance(value, str) and _STARTS_AS_TEXT_PARTS.match(value):
        return parse_cell(value, "the system prompt")
    return value


def _merge_system_messages(entries: list[ChatEntry], always: bool) -> list[ChatEntry]:
    """Merge the system messages before the first answer, if ``always`` or one is a developer's."""
    # Moving one from after an answer would change that answer's prompt.
    roles = [entry.role for entry in entries]
    end = roles.index("assistant") if "assistant" in roles else len(entries)
    systems = [entry for entry in entries[:end] if entry.role == "system"]
    if len(systems) < 2 or not (always or any(entry.kind == "developer" for entry in systems)):
        return entries
    text = "\n\n".join(entry.message["content"] for entry in systems if entry.message["content"])
    others = [entry for entry in entries[:end] if entry.role != "system"]
    return [ChatEntry({"role": "system", "content": text}), *others, *entries[end:]]
