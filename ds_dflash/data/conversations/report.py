"""Reporting how a source was read: its layouts, the columns that were used, and those left out."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any, Self

from ds_dflash.data.conversations.column_names import (
    IMAGE_KEYS,
    Columns,
    keys_of,
    leaf_key,
    suggests_chat_text,
)
from ds_dflash.data.conversations.conversation import Conversation, images_in
from ds_dflash.data.conversations.fields import Fields
from ds_dflash.data.conversations.layouts import PLAIN_TEXT
from ds_dflash.data.conversations.values import parse_if_messages, texts_in
from ds_dflash.data.files.records import NOT_DECODED
from ds_dflash.errors import UserError, setting_name
from ds_dflash.terminal import plural, printable

_MAX_NAMES_COUNTED = 200
_MAX_NAMES_LISTED = 20
_MIN_SPACES_IN_PROSE = 12
_MAX_TEXTS_COMPARED = 20
_IMAGE = re.compile(r"data:image/|.{1,500}\.(png|jpe?g|webp|gif|bmp)$", re.IGNORECASE)
_REPLY_KEYS = keys_of("response", "reply", "result", "reasoning") - {"choices"}
_CHAT_KEYS = _REPLY_KEYS | keys_of(
    "messages", "system", "instructions", "prompt", "input", "result"
)
# No warning is given for these: the rejected answers of preference data, and error messages.
_LEFT_ON_PURPOSE = ("rejected", "rejectedresponse", "nonpreferredoutput", "error", "errorstr")


@dataclass
class ReadReport:
    """Counts, by name, the layouts and columns of a source's usable records.

    The cache of prepared rows stores these members as JSON, so their names must not change.
    """

    layouts: dict[str, int] = field(default_factory=dict)
    """How many records had each layout."""
    used: dict[str, int] = field(default_factory=dict)
    """How many records had each column used."""
    left: dict[str, int] = field(default_factory=dict)
    """How many records had each column left unused."""
    overlooked: list[str] = field(default_factory=list)
    """The columns in ``left`` whose text looks like a prompt, a system message or a reply."""
    absent: list[str] = field(default_factory=list)
    """The names in ``data.columns`` that no record has had."""
    with_images: list[str] = field(default_factory=list)
    """The columns in ``left`` that name images, in records that have no other."""

    @classmethod
    def begin(cls, columns: Columns) -> Self:
        """Start the report of a source that is read with these ``data.columns``."""
        return cls(absent=[name for key, name in columns.items() if name and key != "response"])

    def add(self, conversation: Conversation, layout: str, fields: Fields) -> None:
        """Count one record, after it has been read."""
        unused = fields.unused()
        _count(self.layouts, [layout])
        _count(self.used, fields.used)
        # An empty list, as of the images of a record without any, leaves nothing out.
        _count(self.left, [name for name, value in unused.items() if value != []])
        if self.absent:
            missing = [name for key, name in fields.columns.items() if key not in fields]
            self.absent = [name for name in missing if name and name in self.absent]
        for name, value in unused.items():
            is_undecided = name in self.left and name not in self.overlooked
            if is_undecided and _is_overlooked(name, value, conversation, fields):
                self.overlooked.append(name)
            is_undecided = name in self.left and name not in self.with_images
            if is_undecided and _is_overlooked_image(value, conversation, fields):
                self.with_images.append(name)

    def describe(self, source: str) -> str:
        """Sum the report up in one line."""
        return (
            f"{printable(source, 4096)} as {self._listed(self.layouts)}; "
            f"columns used: {self._listed(self.used)}; left: {self._listed(self.left) or 'none'}"
        )

    def warnings(self, source: str) -> list[str]:
        """Warn of the overlooked and the absent columns."""
        source = printable(source, 4096)
        warnings = []
        if self.overlooked:
            names = ", ".join(
                f"'{printable(name, 60)}'" for name in self.overlooked[:_MAX_NAMES_LISTED]
            )
            records = plural(max(self.left[name] for name in self.overlooked), "record")
            advice = "To use it, name it in data.columns."
            if PLAIN_TEXT.name in self.layouts:
                example = f"{{prompt: text, response: {printable(self.overlooked[0], 60)}}}"
                advice = f"If 'text' is a task and no document, set data.columns, as in {example}."
            warnings.append(
                f"{source}: left out {names} in {records}, which looks like a prompt, "
                f"a system message or a reply. {advice}"
            )
        if self.with_images:
            name = printable(self.with_images[0], 60)
            warnings.append(
                f"{source}: left out '{name}', which names images. To show them to the target, "
                f"set data.columns to {{images: {name}}}."
            )
        if self.layouts:
            warnings += [
                f"{source}: data.columns names '{printable(name)}', which no record has."
                for name in self.absent
            ]
        return warnings

    def require_images(self, source: str, columns: Columns) -> None:
        """Refuse a source that lacks the named column of images, and has the one that was meant.

        The same ``columns`` may hold for a source of text, so the lack alone is no mistake.
        """
        named = columns.get("images")
        if not named or named not in self.absent:
            return
        meant = get_close_matches(named, self.left, cutoff=0.8)
        meant += [name for name in self.left if leaf_key(name) in IMAGE_KEYS]
        if meant:
            raise UserError(
                f"{printable(source, 4096)}: {setting_name('data.columns')} names '{named}' for "
                f"the images, which no record has. Did you mean '{printable(meant[0], 60)}'?"
            )

    def _listed(self, counts: dict[str, int]) -> str:
        """List names, each with its count unless all records have it."""
        total = sum(self.layouts.values())
        listed = []
        for name, count in list(counts.items())[:_MAX_NAMES_LISTED]:
            share = "" if count == total else f" ({plural(count, 'record')})"
            listed.append(printable(name, 60) + share)
        rest = f" and {len(counts) - len(listed)} more" if len(counts) > len(listed) else ""
        return ", ".join(listed) + rest


def _count(counts: dict[str, int], names: Iterable[str]) -> None:
    for name in names:
        # Each record may bring new names, which must not crowd out one that may hold a prompt.
        limit = 2 * _MAX_NAMES_COUNTED if suggests_chat_text(name) else _MAX_NAMES_COUNTED
        if name in counts or len(counts) < limit:
            counts[name] = counts.get(name, 0) + 1


def _is_overlooked(name: str, value: Any, conversation: Conversation, fields: Fields) -> bool:
    """Whether an unused column holds what the user would expect to be trained on."""
    key = leaf_key(name)
    if key in _LEFT_ON_PURPOSE or (fields.prompts_only and key in _REPLY_KEYS):
        return False
    turned_off = [each for each, column in fields.columns.items() if column is None]
    if turned_off and key in keys_of(*turned_off):
        return False
    # Beside token ids with a mask, these columns only repeat the example as text.
    if conversation.loss_mask is not None and key in _CHAT_KEYS:
        return False
    if value is NOT_DECODED:
        return suggests_chat_text(name)
    value = parse_if_messages(value)
    if suggests_chat_text(name) or "choices" in key or _is_prose_or_chat(value):
        return not _repeats_conversation(key, value, conversation)
    return False


def _is_overlooked_image(value: Any, conversation: Conversation, fields: Fields) -> bool:
    """Whether an unused column names an image, where a chat has none."""
    first = value[0] if isinstance(value, list) and value else value
    if not (isinstance(first, str) and _IMAGE.match(first)) or fields.ignores_images:
        return False
    return bool(conversation.messages) and not images_in(conversation.messages)


def _is_prose_or_chat(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and isinstance(value[0], dict) and "role" in value[0]
    return isinstance(value, str) and value.count(" ") >= _MIN_SPACES_IN_PROSE


def _repeats_conversation(key: str, value: Any, conversation: Conversation) -> bool:
    """Whether a column only copies what was used."""
    used = [conversation.text] if conversation.text else texts_in(conversation.messages)
    # `text` often holds the whole example in some framework's own chat template.
    is_text = key == "text" and isinstance(value, str)
    if is_text and (conversation.input_ids or (len(used) > 1 and used[-1] in value)):
        return True
    exact = set(used)
    others = [text for text in texts_in(value) if text not in exact]
    whole = "\n".join(used)
    return len(others) <= _MAX_TEXTS_COMPARED and all(text in whole for text in others)
