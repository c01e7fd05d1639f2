"""The prompts of a chat's answers, one after another, at a cost in proportion to the chat's length.

Each prompt holds all turns before it. While a template only adds to its last prompt, the middle of the chat can be left
out to see what it adds. A template is a program, so that is a guess, which one rendering of the whole has to confirm.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ds_dflash.data.conversations.conversation import Message
from ds_dflash.data.rows.answer_text import THINKING_IS_ON
from ds_dflash.data.rows.chat_template import Template, Tools

_WINDOW = 4
"""Answers after which the middle is left out anew."""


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

    def __init__(self, template: Template, messages: list[Message], tools: Tools, opening: int, shorten: bool) -> None:
        self._template, self._messages, self._tools, self._shorten = template, messages, tools, shorten
        self._opening = self._resumes = opening
        self._last, self._chars = "", 0
        self._answers: list[int] = []
        self._added: list[str] = []
        self.guessed = False

    def before(self, index: int, final: bool) -> Prompt:
        """The prompt for the answer at this index, which must be later than the last one asked for."""
        if final:
            # No later prompt would show that its answer rewrites the middle.
            self._resumes, self._last = self._opening, "".join(self._added)
        elif self._shorten and self._answers and len(self._answers) % _WINDOW == 0:
            # From one answer further back, since a template may show a turn by its neighbour.
            self._resumes, self.guessed = self._answers[-2], True
            self._last = self._render(self._history(self._answers[-1]))
            if not self._last.endswith(self._added[-1]):
                raise NeedsWholeChat
        history = self._history(index)
        text = self._render(history)
        if not (continues := text.startswith(self._last)):
            self._last, self._chars, self._added = "", 0, []
        new = text[len(self._last) :]
        # An answer's form goes by that mark wherever in the prompt it stands.
        if not continues or (self._answers and THINKING_IS_ON in new):
            if self.guessed:
                raise NeedsWholeChat
            self._shorten = False
        self._last, self._chars = text, self._chars + len(new)
        self._answers.append(index)
        self._added.append(new)
        return Prompt(history, text, continues, new, self._chars)

    def confirm(self) -> None:
        """For a chat that is left before its final answer: check that the prompts so far add up to the true one."""
        if self._resumes > self._opening and "".join(self._added) != self._render(self._messages[: self._answers[-1]]):
            raise NeedsWholeChat

    def _history(self, index: int) -> list[Message]:
        return self._messages[: self._opening] + self._messages[self._resumes : index]

    def _render(self, history: list[Message]) -> str:
        return self._template.render(history, self._tools, prompt=True)
