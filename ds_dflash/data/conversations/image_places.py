"""Putting a record's images in their places in its messages, and loading them.

Images may stand apart from the messages, in a column or in a message's key. Their places are then
marked by *placeholders*: image parts that have no source, or else ``<image>`` in the texts.
"""

import re
from collections.abc import Callable
from typing import Any

from ds_dflash.data.conversations.conversation import MediaError, Message, image_part, text_part
from ds_dflash.data.conversations.image_parts import read_source, reference
from ds_dflash.data.conversations.values import as_list, parse_cell
from ds_dflash.data.files.image_loader import ImageSource
from ds_dflash.data.files.records import MAX_IMAGE_BYTES, MAX_IMAGE_CHARS, RecordError
from ds_dflash.terminal import plural, printable

LoadImage = Callable[[ImageSource], str]
"""Gives the data URL of a source, or raises ``RecordError``."""

ROLES_WITH_IMAGES = ("user", "tool")
# LLaVA puts a newline between the placeholder and the text, which a request's parts do not have.
_PLACEHOLDER = re.compile(r"\n?<image>\n?")
# At the start, unless a sentence goes on from it; or at the end, after a line or a sentence.
_OUTSIDE_A_SENTENCE = re.compile(r"\A<image>(\w|<image>| *(\r?\n|\Z))|[\n.?!]<image>\s*\Z")
_STARTS_AS_LIST_OR_OBJECT = re.compile(r"""\s*[\[{]\s*["'{]""")


def read_sources(value: Any, name: str) -> list[ImageSource]:
    """Read the image, or the list of images, in the column or key ``name``."""
    what = f"'{printable(name, 60)}'"
    if isinstance(value, RecordError):
        raise MediaError(f"its {what} {value}")
    if isinstance(value, str) and _STARTS_AS_LIST_OR_OBJECT.match(value):
        value = parse_cell(value, what)
    sources = []
    for item in as_list(value, what) if isinstance(value, list) else [value]:
        source = None if item is None else read_source(item)
        if source is None:
            raise MediaError(f"an entry of {what} holds no image")
        sources.append(source)
    return sources


def place_images(messages: list[Message], sources: list[ImageSource], name: str) -> list[Message]:
    """Put the images of the column or key ``name`` in place of the messages' placeholders.

    If there is none, they go before the first user's text.
    """
    if not _placeholders(messages):
        messages = [_with_marked_places(message) for message in messages]
    placeholders = _placeholders(messages)
    has_own_images = any("parts" in message for message in messages)
    if not placeholders and not has_own_images:
        return _with_leading_images(messages, sources)
    indices = [part["index"] for part in placeholders]
    if None in indices or sorted(indices) != list(range(len(indices))):
        indices = list(range(len(placeholders)))
    if len(placeholders) != len(sources):
        raise MediaError(
            f"it has {plural(len(sources), 'image')} in '{printable(name, 60)}', and "
            f"{plural(len(placeholders), 'placeholder')} for them"
        )
    in_order = (reference(sources[index]) for index in indices)
    return [
        _with_parts(
            message,
            [next(in_order) if _is_placeholder(part) else part for part in message["parts"]],
        )
        if "parts" in message
        else message
        for message in messages
    ]


def has_image_mark(messages: list[Message]) -> bool:
    """Whether a user's text has an ``<image>`` that stands for one, and is no tag in the text."""
    texts = (message["content"] for message in messages if message["role"] == "user")
    return any(
        "<image>" in text and "</image>" not in text and _OUTSIDE_A_SENTENCE.search(text)
        for text in texts
    )


def load_images(messages: list[Message], load: LoadImage) -> list[Message]:
    """Replace each reference by the image itself."""
    chars = 0

    def loaded(part: dict[str, Any]) -> dict[str, Any]:
        nonlocal chars
        if _is_placeholder(part):
            raise MediaError("an image part holds no image, and the record has no column of images")
        if part["type"] == "image":
            part = image_part(load(part["source"]))
        if part["type"] == "image_url":
            chars += len(part["image_url"]["url"])
        if chars > MAX_IMAGE_CHARS:
            raise MediaError(
                f"its images together are larger than the limit of {MAX_IMAGE_BYTES >> 20} MiB"
            )
        return part

    return [
        message | {"parts": list(map(loaded, message["parts"]))} if "parts" in message else message
        for message in messages
    ]


def _is_placeholder(part: dict[str, Any]) -> bool:
    return part["type"] == "image" and part["source"] is None


def _placeholders(messages: list[Message]) -> list[dict[str, Any]]:
    parts = (part for message in messages for part in message.get("parts", ()))
    return list(filter(_is_placeholder, parts))


def _with_parts(message: Message, parts: list[dict[str, Any]]) -> Message:
    text = "\n".join(part["text"] for part in parts if part["type"] == "text")
    return message | {"content": text, "parts": parts}


def _with_marked_places(message: Message) -> Message:
    """Turn each ``<image>`` in a message's text into a part."""
    if message["role"] not in ROLES_WITH_IMAGES or "<image>" not in message["content"]:
        return message
    parts = []
    for part in message.get("parts") or [text_part(message["content"])]:
        if part["type"] != "text":
            parts.append(part)
            continue
        for number, text in enumerate(_PLACEHOLDER.split(part["text"])):
            if number:
                parts.append(reference(None))
            if text:
                parts.append(text_part(text))
    return _with_parts(message, parts)


def _with_leading_images(messages: list[Message], sources: list[ImageSource]) -> list[Message]:
    roles = [message["role"] for message in messages]
    first = next((roles.index(role) for role in ROLES_WITH_IMAGES if role in roles), None)
    if first is None:
        raise MediaError("it has images, and no user message to hold them")
    text = messages[first]["content"]
    parts = [*map(reference, sources), *([text_part(text)] if text else [])]
    return [*messages[:first], _with_parts(messages[first], parts), *messages[first + 1 :]]
