"""Refusing records that lack some of what the target was given or wrote.

Media cannot be trained on, and a logger may have redacted or shortened a text.
"""

import mimetypes
import re
from collections.abc import Mapping
from typing import Any

from ds_dflash.data.conversations.column_names import MEDIA_KEYS, leaf_key
from ds_dflash.data.conversations.conversation import MediaError, Message
from ds_dflash.data.files.records import RecordError
from ds_dflash.terminal import printable

_EMPTY_TEXTS = ("", "[]", "{}", "none", "null", "nan", "false", "0", "0.0")
_DOCKER_IMAGE = re.compile(r"[\w.-]+([/:@][\w.-]+)+")
_LONGEST_PLACEHOLDER = 80
_REDACTED = re.compile(
    r"redacted.by.litell?m"
    r"|[\[<({_*]+\s*(redacted|filtered|masked|omitted|truncated)( [\w ]{1,60})?\s*[\]>)}_*]+"
    r"|(?-i:REDACTED)",
    re.IGNORECASE,
)
_SHORTENED_BY_LITELLM = "... (litellm_truncated"
_SHORTENED_AT_END = re.compile(
    r"(\.\.\.|…)\s?[\[<(]"
    r"(truncated[\w ,]*|\+?[\d,]+ (more )?(chars|characters|bytes)[\w ]*)"
    r"[\]>)]\Z",
    re.IGNORECASE,
)


def require_no_media(cells: Mapping[str, Any]) -> None:
    """Raise ``MediaError`` if a column of a record, or a key of a message, holds media."""
    for name, value in cells.items():
        key = leaf_key(name)
        if key not in MEDIA_KEYS or not _holds_something(value):
            continue
        # Coding tasks name the Docker image that they run in.
        if key == "image" and _is_docker_image(value):
            continue
        raise MediaError(f"it has media in '{printable(name, 60)}', and only text is supported")


def _holds_something(value: Any, depth: int = 3) -> bool:
    if isinstance(value, dict | list) and depth:
        items = value.values() if isinstance(value, dict) else value
        return any(_holds_something(item, depth - 1) for item in items)
    return value.strip().lower() not in _EMPTY_TEXTS if isinstance(value, str) else bool(value)


def _is_docker_image(value: Any) -> bool:
    if not isinstance(value, str) or len(value) > 300 or not _DOCKER_IMAGE.fullmatch(value):
        return False
    media_type = mimetypes.guess_type(value)[0] or ""
    return not media_type.startswith("image/") and not value.lower().endswith(".webp")


def require_whole_text(messages: list[Message], is_logged: bool) -> None:
    """Raise ``RecordError`` if a logger has put a placeholder for a text, or for some of it.

    An ending such as ``... [truncated]`` counts only if the record is a logged request
    (``is_logged``).
    """
    for message in messages:
        # An agent shortens a tool's result before the target sees it, so the record still has all
        # that the target read.
        checks_end = is_logged and message["role"] != "tool"
        for text in (message["content"], message.get("reasoning_content", "")):
            if len(text) <= _LONGEST_PLACEHOLDER and _REDACTED.fullmatch(text.strip()):
                raise RecordError(
                    f"a logger has put '{printable(text.strip())}' in place of a message's text"
                )
            if _SHORTENED_BY_LITELLM in text or (checks_end and _ends_shortened(text)):
                raise RecordError("a logger has shortened a message's text")


def _ends_shortened(text: str) -> bool:
    if not text.endswith(("]", ">", ")")):
        return False
    return bool(_SHORTENED_AT_END.search(text[-_LONGEST_PLACEHOLDER:]))
