"""Where the target stops. A chat template may add text after that token, or have no such token."""

from functools import cached_property

from ds_dflash.data.conversations.conversation import Message
from ds_dflash.data.rows.chat_template import Template
from ds_dflash.data.rows.marks import ANSWER, INPUT, QUESTION, TEXT, Marks, probe_call
from ds_dflash.errors import UserError


class TurnEnds:
    def __init__(self, template: Template, marks: Marks, eos: str) -> None:
        self._template = template
        self._marks = marks
        self._eos = eos

    def stopped(self, text: str, calls: bool) -> str:
        """The rendering of a last answer, made to end with the token at which the target stops."""
        closing, surplus = self.after_text
        if closing:
            return text.removesuffix(surplus).rstrip()
        # With no end-of-turn token, the model stops by opening the next turn.
        following = self._after_call if calls else self.between_turns.removeprefix(surplus)
        opener = self._marks.control.match(following.lstrip())
        return text.removesuffix(surplus) + (opener[0] if opener else self._eos)

    @cached_property
    def after_text(self) -> tuple[str, str]:
        """What the template puts after the last answer's text: the part that the model writes, and the rest."""
        whole = self._template.render([QUESTION, ANSWER], None, prompt=False)
        _, found, tail = whole.rpartition(TEXT)
        if not found:
            raise UserError(
                "The chat template does not show an answer's text; give another in data.chat_template."
            )
        controls = list(self._marks.control.finditer(tail))
        if not controls:
            return tail.rstrip(), tail[len(tail.rstrip()) :]
        # What closes an answer in mid-conversation too ends the turn. What follows only ends the document.
        shared = [
            token for token in controls if self.between_turns.startswith(tail[: token.end()])
        ] or controls
        # Some templates open another answer whether or not they are asked to.
        always_opens = whole == self._template.render([QUESTION, ANSWER], None, prompt=True)
        end = next(
            (token for token in shared if token[0] == self._eos), shared[0 if always_opens else -1]
        ).end()
        return tail[:end], tail[end:]

    @cached_property
    def between_turns(self) -> str:
        """What the template puts between an answer's text and the next question's."""
        chat = [QUESTION, ANSWER, {"role": "user", "content": INPUT}]
        return self._template.render(chat, None, prompt=True).partition(TEXT)[2].partition(INPUT)[0]

    @cached_property
    def _after_call(self) -> str:
        call = probe_call()
        chat: list[Message] = [QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}]
        result = {
            "role": "tool",
            "name": call["function"]["name"],
            "tool_call_id": call["id"],
            "content": INPUT,
        }
        before = self._template.render(chat, None, prompt=False)
        after = self._template.render([*chat, result], None, prompt=False)
        return after[self._marks.shared_length(before, after) :]
