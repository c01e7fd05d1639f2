"""The signs that a row lacks some of what the target was given or wrote: media, redacted text, a server's state."""

import mimetypes
import re
from collections.abc import Mapping
from typing import Any

from ds_dflash.data.conversations.column_names import MEDIA_KEYS, SERVER_STATE_KEYS, column_key
from ds_dflash.data.conversations.conversation import MediaError, Message
from ds_dflash.data.conversations.fields import Fields
from ds_dflash.data.files.records import RecordError
from ds_dflash.terminal import printable

_NOTHING = ("", "[]", "{}", "none", "null", "nan", "false", "0", "0.0")
_CONTAINER = re.compile(r"[\w.-]+([/:@][\w.-]+)+")
_REDACTED = re.compile(
    r"redacted.by.litell?m|[\[<({_*]+\s*(redacted|filtered|masked|omitted|truncated)( [\w ]{1,60})?\s*[\]>)}_*]+"
    r"|(?-i:REDACTED)",
    re.IGNORECASE,
)
_LONGEST_MARK = 80
_SHORTENED_BY_LITELLM = "... (litellm_truncated"
_SHORTENED = re.compile(
    r"(\.\.\.|…)\s?[\[<(](truncated[\w ,]*|\+?[\d,]+ (more )?(chars|characters|bytes)[\w ]*)[\]>)]\Z",
    re.I,
)


def require_no_media(cells: Mapping[str, Any]) -> None:
    """For the columns of a row, or the keys of a message."""
    for name, value in cells.items():
        key = column_key(name.rpartition(".")[2])
        if (
            key in MEDIA_KEYS
            and _holds_something(value)
            and not (key == "image" and _names_a_container(value))
        ):
            raise MediaError(f"it has media in '{printable(name, 60)}', and only text is supported")


def require_no_server_state(fields: Fields) -> None:
    name = fields.column(*SERVER_STATE_KEYS)
    # In the Responses API, `conversation` is an id.
    chat = fields.peek("messages")
    identifier = chat.get("id") if isinstance(chat, dict) else chat
    if "input" in fields and isinstance(identifier, str) and identifier.startswith("conv_"):
        name = fields.name("messages")
    if name:
        raise RecordError(
            f"its '{printable(name, 60)}' refers to what the server kept, so its prompt is not whole"
        )


def require_whole_text(messages: list[Message], logged: bool) -> None:
    """Raise ``RecordError`` if a logger has put a mark in place of a text, or of some of it."""
    for message in messages:
        for text in (message["content"], message.get("reasoning_content", "")):
            if len(text) <= _LONGEST_MARK and _REDACTED.fullmatch(text.strip()):
                raise RecordError(
                    f"a logger has put '{printable(text.strip())}' in place of a message's text"
                )
            # An agent shortens the results of tools before the target sees them.
            may_be_shortened = (
                logged and message["role"] != "tool" and text.endswith(("]", ">", ")"))
            )
            at_end = may_be_shortened and _SHORTENED.search(text[-_LONGEST_MARK:])
            if at_end or _SHORTENED_BY_LITELLM in text:
                raise RecordError("a logger has shortened a message's text")


def _holds_something(value: Any, depth: int = 3) -> bool:
    if isinstance(value, dict | list) and depth:
        items = value.values() if isinstance(value, dict) else value
        return any(_holds_something(item, depth - 1) for item in items)
    return value.strip().lower() not in _NOTHING if isinstance(value, str) else bool(value)


def _names_a_container(value: Any) -> bool:
    """Coding tasks have the Docker image that they run in."""
    if not isinstance(value, str) or len(value) > 300 or not _CONTAINER.fullmatch(value):
        return False
    return not (mimetypes.guess_type(value)[0] or "").startswith(
        "image/"
    ) and not value.lower().endswith(".webp")
