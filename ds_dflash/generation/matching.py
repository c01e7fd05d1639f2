"""Whether stored responses answer a file of prompts, where no hash can tell.

That is so if their journal was left behind, or if an earlier release, which read some records otherwise, wrote it.
"""

import json
import re
from collections.abc import Hashable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from ds_dflash.data.conversations.conversation import BadRecord, Conversation, Message
from ds_dflash.generation.backend import Question
from ds_dflash.generation.dialogues import Turns
from ds_dflash.generation.journal_log import Entry
from ds_dflash.generation.prompt_file import PromptFile
from ds_dflash.redaction import texts_in

Response = dict[str, Any]
"""One line of the output."""
_KINDS = ("role", "from", "type")
_CONTINUED = re.compile("previous_?response_?id", re.IGNORECASE)


class Matcher:
    """``in_journal`` and ``in_output`` return the first sign that the prompts have changed, or None."""

    def __init__(self, prompts: PromptFile, turns: Turns, served: bool) -> None:
        self._prompts = prompts
        self._turns = turns
        self._served = served
        """A server may have failed any request, so a missing answer says nothing."""
        self.unanswered = 0
        """The prompts that ``in_output`` has let pass without a response, and that could have one."""

    def fits(self, entry: Entry) -> bool:
        """Whether it answers its row as that is read today."""
        return self._prompts.is_answered_by(entry)

    def in_journal(self, entries: Iterable[Entry]) -> str | None:
        """The entries are in the order of their rows."""
        rows = enumerate(self._rows())
        for entry in entries:
            row, record = next(found for index, found in rows if index == entry.index)
            if entry.row and not self._may_answer(entry.row, row, record):
                return f"it answers another prompt than {row.location}"
        return None

    def is_output(self, out: Path) -> bool:
        """Whether it is what ``generate`` writes with this tokenizer, as ``in_output`` needs."""
        return all(map(self._is_response, _lines(out)))

    def in_output(self, out: Path) -> str | None:
        """It has the responses in the prompts' order, and none for a row that was skipped."""
        responses = map(json.loads, _lines(out))
        # A row that is bad today may have been answered, so the next prompt's response is one of the first few.
        waiting: list[Response] = []
        spare = 0
        answered_forms: set[Hashable] = set()
        unanswered_forms: dict[Hashable, str] = {}
        self.unanswered = 0
        for row, record in self._rows():
            waiting += islice(responses, max(0, spare + 1 - len(waiting)))
            if isinstance(row, BadRecord):
                if any(
                    self._may_answer(each, row, record) for each in reversed(waiting[: spare + 1])
                ):
                    spare += 1
                continue
            matches = [
                at
                for at, each in enumerate(waiting[: spare + 1])
                if self._may_answer(each, row, record)
            ]
            if matches:
                del waiting[: matches[0] + 1]
                spare = matches[-1] - matches[0]
                answered_forms.add(self._form(row, record))
            elif self._can_go_on([], row):
                self.unanswered += 1
                unanswered_forms.setdefault(self._form(row, record), row.location)
        # A record of another form may have been refused then. One like those that were answered was not there.
        new = [location for form, location in unanswered_forms.items() if form in answered_forms]
        if len(waiting) > spare or next(responses, None) is not None:
            first = next(iter(unanswered_forms.values()), None)
            return f"it answers other prompts{f', and not {first}' if first else ' too'}"
        return f"it has no response to {new[0]}" if new and not self._served else None

    def _is_response(self, line: bytes) -> bool:
        try:
            response = json.loads(line)
            has_text = all(isinstance(message["content"], str) for message in response["messages"])
            has_prompt = bool(_contents(response["messages"], "user"))
            return has_text and has_prompt and response["tokenizer"] == self._turns.tokenizer_id
        except (ValueError, KeyError, TypeError):
            return False

    def _rows(self) -> Iterator[tuple[Conversation | BadRecord, Any]]:
        records = self._prompts.records()
        for _, row in self._prompts.rows():
            yield row, next(record for location, record in records if location == row.location)

    def _may_answer(self, response: Response, row: Conversation | BadRecord, record: Any) -> bool:
        """As any release may have read the record."""
        users = _contents(response["messages"], "user")
        if isinstance(row, BadRecord):
            return _is_made_from(users[0], record)
        # Bedrock's toolConfig was left.
        tools_were_left = not response.get("tools") and "tools" not in record
        if (response.get("tools") or None) != (row.tools or None) and not tools_were_left:
            return False
        if response.get("chat_template_kwargs", {}) != row.template_args:
            return False
        asked = _contents(row.messages, "user")
        if (
            len(asked) > len(users)
            and _CONTINUED.search(repr(record))
            and users == asked[-len(users) :]
        ):
            return True
        verbatim = self._verbatim(record)
        if len(users) > len(asked):
            return False
        for then, now in zip(users, asked, strict=False):
            # Text parts were joined without a newline.
            if then != now and (now in verbatim or _one_line(then) != _one_line(now)):
                return False
        if not _same_system(response["messages"], row.messages, verbatim):
            return False
        return (
            len(users) == len(asked)
            or self._served
            or not self._can_go_on(response["messages"], row)
        )

    def _can_go_on(self, written: list[Message], row: Conversation) -> bool:
        """Whether the target can answer the first user turn that is not among the ``written`` ones."""
        kept = [message for message in row.messages if message["role"] in ("system", "user")]
        ends = [0, *(at + 1 for at, message in enumerate(kept) if message["role"] == "user")]
        done = len(_contents(written, "user"))
        if done + 1 >= len(ends):
            return False
        messages = written + kept[ends[done] : ends[done + 1]]
        return isinstance(
            self._turns.question(messages, row.tools, "", row.template_args), Question
        )

    def _verbatim(self, record: Any) -> set[str | None]:
        """A message that is one of these texts was not put together, so every release read it alike."""
        return {*texts_in(record), self._turns.config.data.system}

    def _form(self, row: Conversation, record: Any) -> Hashable:
        verbatim = self._verbatim(record)
        return _outline(record), tuple(message["content"] in verbatim for message in row.messages)


def _is_made_from(message: str, record: Any) -> bool:
    """Roughly, since words were joined where its parts meet, and escapes in its cells were decoded."""
    words = message.split()
    text = " ".join(texts_in(record))
    return bool(text) and sum(word in text for word in words) >= len(words) // 2


def _same_system(then: list[Message], now: list[Message], verbatim: set[str | None]) -> bool:
    old = _contents(then, "system")
    new = _contents(now, "system")
    if verbatim.issuperset(new):
        # Those after the last answer are not stored.
        return old == new[: len(old)] and (then[0]["role"] == "system") == (
            now[0]["role"] == "system"
        )
    # A developer's message and the system prompt were kept apart, or one of them was left.
    return all(_one_line(text) in _one_line("".join(new)) for text in old)


def _outline(value: Any, key: str = "") -> Hashable:
    """A record's keys, roles and types, without its text."""
    if isinstance(value, dict):
        return frozenset((name, _outline(item, name)) for name, item in value.items())
    if isinstance(value, list):
        return tuple(map(_outline, value))
    return value if key in _KINDS and isinstance(value, str) else type(value).__name__


def _contents(messages: Iterable[Message], role: str) -> list[str]:
    return [message["content"] for message in messages if message["role"] == role]


def _one_line(text: str) -> str:
    return text.replace("\n", "")


def _lines(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from file
