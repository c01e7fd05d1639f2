"""How a source was read: its layouts, the columns that were used, and all that was left."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from ds_dflash.data.conversations.cells import UNREAD, structured, texts_in
from ds_dflash.data.conversations.column_names import Columns, column_key, keys_of, names_speech
from ds_dflash.data.conversations.conversation import Conversation
from ds_dflash.data.conversations.fields import Fields
from ds_dflash.terminal import plural, printable

_NAMES_KEPT = 200
_NAMES_SHOWN = 20
_WORDS_OF_PROSE = 12
_REPLY_KEYS = keys_of("response", "reply", "result", "reasoning") - {"choices"}
_COPIED_KEYS = (
    keys_of("messages", "system", "instructions", "prompt", "input", "result") | _REPLY_KEYS
)
_LEFT_ON_PURPOSE = ("rejected", "rejectedresponse", "nonpreferredoutput", "error", "errorstr")


@dataclass
class ReadReport:
    """Each name with the number of rows that it holds for. Rows that could not be read are not counted."""

    layouts: dict[str, int] = field(default_factory=dict)
    used: dict[str, int] = field(default_factory=dict)
    left: dict[str, int] = field(default_factory=dict)
    overlooked: list[str] = field(default_factory=list)
    """Those of ``left`` whose text looks like a prompt, a system message or a reply."""
    absent: list[str] = field(default_factory=list)
    """The names in ``data.columns`` that no row has."""

    @classmethod
    def begin(cls, columns: Columns) -> "ReadReport":
        return cls(absent=[name for key, name in columns.items() if name and key != "response"])

    def add(self, row: Conversation, layout: str, fields: Fields) -> None:
        left = fields.left()
        for counts, names in (
            (self.layouts, [layout]),
            (self.used, fields.used),
            (self.left, left),
        ):
            _count(counts, names)
        if self.absent:
            self.absent = [
                name
                for key, name in fields.columns.items()
                if name in self.absent and key not in fields
            ]
        for name, value in left.items():
            if (
                name in self.left
                and name not in self.overlooked
                and _is_overlooked(name, value, row, fields)
            ):
                self.overlooked.append(name)

    def describe(self, source: str) -> str:
        """One line."""
        layouts, used, left = (
            self._listed(counts) for counts in (self.layouts, self.used, self.left)
        )
        return (
            f"{printable(source, 4096)} as {layouts}; columns used: {used}; left: {left or 'none'}"
        )

    def warnings(self, source: str) -> list[str]:
        source, found = printable(source, 4096), []
        if self.overlooked:
            names = ", ".join(f"'{printable(name, 60)}'" for name in self.overlooked[:_NAMES_SHOWN])
            rows = plural(max(self.left[name] for name in self.overlooked), "row")
            advice = "To use it, name it in data.columns."
            if "plain text" in self.layouts:
                example = f"{{prompt: text, response: {printable(self.overlooked[0], 60)}}}"
                advice = f"If 'text' is a task and no document, set data.columns, as in {example}."
            looks = "which looks like a prompt, a system message or a reply"
            found.append(f"{source}: left out {names} in {rows}, {looks}. {advice}")
        absent = self.absent if self.layouts else []
        return found + [
            f"{source}: data.columns names '{printable(name)}', which no row has."
            for name in absent
        ]

    def _listed(self, counts: dict[str, int]) -> str:
        rows = sum(self.layouts.values())
        shown = [
            printable(name, 60) + ("" if count == rows else f" ({plural(count, 'row')})")
            for name, count in list(counts.items())[:_NAMES_SHOWN]
        ]
        return ", ".join(shown) + (
            f" and {len(counts) - len(shown)} more" if len(counts) > len(shown) else ""
        )


def _count(counts: dict[str, int], names: Iterable[str]) -> None:
    for name in names:
        # Each row may bring names of its own, but one that may hold speech must not be crowded out so soon.
        if name in counts or len(counts) < _NAMES_KEPT * (2 if names_speech(name) else 1):
            counts[name] = counts.get(name, 0) + 1


def _is_overlooked(name: str, value: Any, row: Conversation, fields: Fields) -> bool:
    key = column_key(name.rpartition(".")[2])
    if key in _LEFT_ON_PURPOSE or (fields.prompts_only and key in _REPLY_KEYS):
        return False
    if any(given is None and key in keys_of(field) for field, given in fields.columns.items()):
        return False
    # Beside ids, these hold the readable copy.
    if row.loss_mask is not None and key in _COPIED_KEYS:
        return False
    if value is UNREAD:
        return names_speech(name)
    value = structured(value)
    prose = isinstance(value, str) and value.count(" ") >= _WORDS_OF_PROSE
    chat = isinstance(value, list) and any(
        isinstance(item, dict) and "role" in item for item in value[:1]
    )
    if not (prose or chat or names_speech(name) or "choices" in key):
        return False
    # A copy of what was used is no loss, and nor is the whole example in some trainer's own template.
    said = [row.text] if row.text else texts_in(row.messages)
    if (
        key == "text"
        and isinstance(value, str)
        and (row.input_ids or (len(said) > 1 and said[-1] in value))
    ):
        return False
    whole, exact = "\n".join(said), set(said)
    lacking = [text for text in texts_in(value) if text not in exact]
    return len(lacking) > _NAMES_SHOWN or any(text not in whole for text in lacking)
