"""Refusing records in which a logger has redacted or shortened a text."""

import re

from ds_dflash.data.conversations.conversation import Message
from ds_dflash.data.files.records import RecordError
from ds_dflash.terminal import printable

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
