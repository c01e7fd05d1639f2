"""The prompts of a chat's answers, one after another, at a cost in proportion to the chat's length.

Each prompt holds all turns before it. While a template only adds to its last prompt, the middle of the chat can be left
out to see what it adds. A template is a program, so that is a guess, which one rendering of the whole has to confirm.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from ds_dflash.data.conversations.conversation import Message
from ds_dflash.data.rows.answer_layout import THINKING_IS_ON
from ds_dflash.data.rows.chat_template import Template, Tools

_WHOLE_ANSWERS = 4
"""Up to this many, leaving out the middle would save nothing."""


class NeedsWholeChat(Exception):
    """The template rewrites its history, or shows a turn by what stands long before it."""


@dataclass(frozen=True)
class Prompt:
    history: Sequence[Message]
    """The messages before the answer, perhaps without those in the middle."""
    text: str
    """Of that history."""
    continues: bool
    """Whether the true prompt starts with the one before."""
    new: str
    """What the true prompt adds to that one, or else all of it."""
    chars: int
    """Of the true prompt."""


class Prompts:
    """``opening`` is how many messages stand before the first answer. They are never left out."""

    def __init__(
        self, template: Template, messages: list[Message], tools: Tools, opening: int, shorten: bool
    ) -> None:
        self._template, self._messages, self._tools, self._shorten = (
            template,
            messages,
            tools,
            shorten,
        )
        self._opening = messages[:opening]
        self._added: list[str] = []
        """What each prompt added, back to the last one that did not continue."""
        self._index = self._chars = 0
        self._unconfirmed = self.guessed = False

    def before(self, index: int, final: bool) -> Prompt:
        """The prompt for the answer at this index, which must be later than the last one asked for."""
        # The final answer is rendered whole, since no later prompt would show that it rewrites the middle.
        self._unconfirmed = self._shorten and len(self._added) >= _WHOLE_ANSWERS and not final
        self.guessed |= self._unconfirmed
        if self._unconfirmed:
            history, last = self._opening + self._messages[self._index : index], self._first
        else:
            history, last = self._messages[:index], "".join(self._added)
        text = self._render(history)
        if not (continues := text.startswith(last)):
            last, self._chars, self._added = "", 0, []
        new = text[len(last) :]
        # An answer's form goes by that mark wherever in the prompt it stands.
        if not continues or (self._added and THINKING_IS_ON in new):
            if self.guessed:
                raise NeedsWholeChat
            self._shorten = False
        self._index, self._chars = index, self._chars + len(new)
        self._added.append(new)
        return Prompt(history, text, continues, new, self._chars)

    def confirm(self) -> None:
        """For a chat that is left before its final answer: check that the prompts so far add up to the true one."""
        if self._unconfirmed and "".join(self._added) != self._render(
            self._messages[: self._index]
        ):
            raise NeedsWholeChat

    @cached_property
    def _first(self) -> str:
        return self._render(self._opening)

    def _render(self, history: list[Message]) -> str:
        return self._template.render(history, self._tools, prompt=True)
