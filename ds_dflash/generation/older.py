"""Journals of ``generate`` that earlier releases wrote."""

import json
import re
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import xxhash

from ds_dflash.redaction import comparable, texts_in

# The journals and responses of `generate`

Messages = Sequence[Mapping[str, Any]]
_PREVIOUS_RESPONSE_ID = re.compile("previous_?response_?id", re.IGNORECASE)


def upgrade_journal_settings(stored: dict[str, Any], current: Mapping[str, Any]) -> dict[str, Any]:
    """Bring a journal's settings file to today's form.

    What an earlier release did not record is taken from the ``current`` job's settings.
    """
    upgraded = dict(stored)
    unrecorded = ["the target's config or EOS tokens"]
    if "job" not in stored:
        # The first release recorded no job ID and no template, and extra_body as it was given.
        upgraded["job"] = xxhash.xxh64_hexdigest(json.dumps(stored, sort_keys=True).encode())
        upgraded["reading"] = 0
        unrecorded.append("the chat template")
        if "generate.extra_body" in stored:
            upgraded["generate.extra_body"] = comparable(stored["generate.extra_body"])
    upgraded.setdefault("reading", 1)
    return {key: current.get(key) for key in unrecorded} | upgraded


def journal_note_blames_server(note: str) -> bool:
    """Whether a server caused a record's problem, which earlier journals say only in words."""
    return ": the endpoint" in note


def lost_its_tools(output: Mapping[str, Any], raw_record: Any) -> bool:
    """Whether an earlier release may have missed the record's tools, as in Bedrock's toolConfig."""
    return not output.get("tools") and "tools" not in raw_record


def lost_its_history(then: list[str], now: list[str], raw_record: Any) -> bool:
    """Whether the user turns ``then`` lack only those that a ``previous_response_id`` leads to."""
    if len(now) <= len(then) or then != now[-len(then) :]:
        return False
    return bool(_PREVIOUS_RESPONSE_ID.search(repr(raw_record)))


def same_user_text(then: str, now: str, verbatim: Collection[str | None]) -> bool:
    """Whether an earlier release may have read the message ``now`` as ``then``.

    Every release read a ``verbatim`` text alike, but parts of text were joined without a newline.
    """
    if then == now:
        return True
    return now not in verbatim and _without_newlines(then) == _without_newlines(now)


def same_system_messages(then: Messages, now: Messages, verbatim: Collection[str | None]) -> bool:
    """Whether an earlier release may have read the system messages of ``now`` as in ``then``."""
    old = [message["content"] for message in then if message["role"] == "system"]
    new = [message["content"] for message in now if message["role"] == "system"]
    if all(text in verbatim for text in new):
        same_start = (then[0]["role"] == "system") == (now[0]["role"] == "system")
        # System messages after the last answer are not stored.
        return same_start and old == new[: len(old)]
    # A developer's message and the system prompt were kept apart, or one of them was left out.
    return all(_without_newlines(text) in _without_newlines("".join(new)) for text in old)


def may_be_read_from(message: str, raw_record: Any) -> bool:
    """Whether an earlier release may have made the message from a record that is refused today.

    Half of the words suffice, since words were joined where the record's parts meet, and escapes
    in its cells were decoded.
    """
    words = message.split()
    text = " ".join(texts_in(raw_record))
    return bool(text) and sum(word in text for word in words) >= len(words) // 2


def record_structure(value: Any, key: str = "") -> Hashable:
    """A record's keys, roles and types without its text: what decided if a release refused it."""
    if isinstance(value, dict):
        return frozenset((name, record_structure(item, name)) for name, item in value.items())
    if isinstance(value, list):
        return tuple(record_structure(item) for item in value)
    if key in ("role", "from", "type") and isinstance(value, str):
        return value
    return type(value).__name__


def _without_newlines(text: str) -> str:
    return text.replace("\n", "")
