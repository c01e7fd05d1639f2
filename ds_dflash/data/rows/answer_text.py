"""The text that the target would have written for an answer, found by probing the chat template.

A template says how a finished conversation is shown, which is not always how it was written: it may drop reasoning,
leave out the end of the generation prompt, or add text after the token at which the model stops.
"""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from ds_dflash.data.conversations.conversation import Message
from ds_dflash.data.rows.chat_template import Template, TemplateRejection, Tools
from ds_dflash.errors import UserError

MARK = "ProbeAnswer7f3a"
_NEXT = "ProbeNext7f3a"
QUESTION = {"role": "user", "content": "Hello"}
_MARKED = {"role": "assistant", "content": MARK}
CALL = {"id": "call00001", "type": "function", "function": {"name": "probe", "arguments": {"value": 1}}}
_OPEN_TAG = re.compile(r"<([\w:]*(?:think|thought|reason)\w*)>\s*\Z")
THOUGHT_OPENING, THOUGHT_CLOSING = "<|channel>thought\n", "<channel|>"
"""Gemma 4's tags around reasoning."""
THINKING_IS_ON = "<|think|>"


class UnshownCall(TemplateRejection):
    """The template passes over tool calls, as those of models with no tool use do."""


class AnswerText(NamedTuple):
    """What follows an answer's prompt."""

    given: str
    """The start of the answer, where the request carried that."""
    written: str
    """What the target wrote, with the stop token if it stopped."""
    dropped_reasoning: bool


class Answers:
    def __init__(self, template: Template, tokenizer: Any) -> None:
        self._template = template
        self._eos = tokenizer.eos_token or ""
        controls = sorted((token for token in tokenizer.get_added_vocab() if token.strip()), key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, controls)) or "(?!)")
        self._knows_tags = "think>" in str(template.source)
        self._has_thoughts = THOUGHT_CLOSING in str(template.source)

    def text(self, history: Sequence[Message], answer: Message, tools: Tools, prompt: str) -> AnswerText:
        write = self._with_thought if self._has_thoughts else self._with_reasoning
        text, dropped = write(history, answer, tools, prompt)
        calls = answer.get("tool_calls", ())
        if any(call["function"]["name"] not in text for call in calls):
            raise UnshownCall("the chat template has no form for its tool calls")
        return AnswerText("", self._stopped(text, bool(calls)), dropped)

    def _with_thought(self, history: Sequence[Message], answer: Message, tools: Tools, prompt: str) -> tuple[str, bool]:
        """Gemma 4's templates cut a thought out of the content, and most show a reasoning field only before a call."""
        _, reasoning, plain = self._split_reasoning(answer)
        thought, content = reasoning and f"{reasoning}\n", plain["content"].lstrip()
        opened = prompt.endswith(THOUGHT_OPENING)
        if tagged := content.startswith(THOUGHT_OPENING) or (opened and THOUGHT_CLOSING in content):
            thought, _, plain["content"] = content.removeprefix(THOUGHT_OPENING).partition(THOUGHT_CLOSING)
        _, text = self._around(history, plain, tools, prompt)
        if opened:
            return thought + THOUGHT_CLOSING + text, False
        if (thought or tagged) and THINKING_IS_ON in prompt:
            return THOUGHT_OPENING + thought + THOUGHT_CLOSING + text, False
        return text, bool(thought.strip())

    def _with_reasoning(
        self, history: Sequence[Message], answer: Message, tools: Tools, prompt: str
    ) -> tuple[str, bool]:
        inline, reasoning, plain = self._split_reasoning(answer)
        apart = {**plain, "reasoning_content": reasoning} if inline and reasoning else answer
        whole = self._template.render([*history, apart], tools, prompt=False)
        text, dropped = whole[len(prompt) :], False
        # The content may repeat a short reasoning, which must then be there once more.
        if not whole.startswith(prompt) or (reasoning and text.count(reasoning) <= plain["content"].count(reasoning)):
            head, text = self._around(history, plain, tools, prompt)
            if opened := _OPEN_TAG.search(prompt[-64:]):
                # The prompt has opened the reasoning, so the model has to close it before it answers.
                tag = f"</{opened[1]}>"
                closing = re.search(rf"\s*{re.escape(tag)}\s*\Z", head[-64:])
                text = reasoning + (closing[0] if closing else f"\n{tag}\n\n") + text
            elif inline and not prompt.rstrip().endswith("</think>"):
                text = inline + text
            else:
                dropped = bool(reasoning)
        return text, dropped

    def _split_reasoning(self, answer: Message) -> tuple[str, str, Message]:
        """The start of the content if that is reasoning in tags, the reasoning itself, and the answer without it."""
        reasoning, content, inline = answer.get("reasoning_content", ""), answer["content"], ""
        # The opening tag is missing where the prompt had it.
        tagged = "</think>" in content and (self._knows_tags or content.lstrip().startswith("<think>"))
        if tagged and not reasoning:
            reasoning, _, rest = content.partition("</think>")
            reasoning = reasoning.strip().removeprefix("<think>")
            inline, content = content[: len(content) - len(rest.lstrip())], rest.lstrip()
        plain = {key: value for key, value in answer.items() if key != "reasoning_content"}
        return inline, reasoning.strip(), {**plain, "content": content}

    def _around(self, history: Sequence[Message], plain: Message, tools: Tools, prompt: str) -> tuple[str, str]:
        """The rendered conversation, split where an answer without reasoning starts."""
        whole = self._template.render([*history, plain], tools, prompt=False)
        if whole.startswith(prompt):
            return prompt, whole[len(prompt) :]
        head, found, _ = self._template.render([*history, _MARKED], tools, prompt=False).rpartition(MARK)
        # The space that leads into text may be missing before a tool call.
        if not found or not whole.startswith(head.rstrip()):
            raise TemplateRejection("the chat template shows its answer in a way that does not follow the prompt")
        start = _shared_length(head, whole)
        if not prompt[-1:].isspace() and head.endswith(" "):
            # A tokenizer joins this space to the first word, so the model writes it.
            start = len(head.rstrip(" "))
        return whole[:start], whole[start:]

    def _stopped(self, text: str, calls: bool) -> str:
        closing, surplus = self._ending
        if closing:
            return text.removesuffix(surplus).rstrip()
        # With no end-of-turn token, the model stops by opening the next turn.
        following = self._after_call if calls else self.between_turns.removeprefix(surplus)
        opener = self._control.match(following.lstrip())
        return text.removesuffix(surplus) + (opener[0] if opener else self._eos)

    @cached_property
    def _ending(self) -> tuple[str, str]:
        """What the template puts after the last answer: the part that the model writes, and the rest."""
        whole = self._template.render([QUESTION, _MARKED], None, prompt=False)
        _, found, tail = whole.rpartition(MARK)
        if not found:
            raise UserError("The chat template does not show an answer's text; give another in data.chat_template.")
        controls = list(self._control.finditer(tail))
        if not controls:
            return tail.rstrip(), tail[len(tail.rstrip()) :]
        # What closes an answer in mid-conversation too ends the turn. What follows only ends the document.
        shared = [token for token in controls if self.between_turns.startswith(tail[: token.end()])] or controls
        # Some templates open another answer whether or not they are asked to.
        always_opens = whole == self._template.render([QUESTION, _MARKED], None, prompt=True)
        end = next((token for token in shared if token[0] == self._eos), shared[0 if always_opens else -1]).end()
        return tail[:end], tail[end:]

    @cached_property
    def between_turns(self) -> str:
        """What the template puts between an answer's text and the next question's."""
        chat = [QUESTION, _MARKED, {"role": "user", "content": _NEXT}]
        return self._template.render(chat, None, prompt=True).partition(MARK)[2].partition(_NEXT)[0]

    @cached_property
    def _after_call(self) -> str:
        chat: list[Message] = [QUESTION, {"role": "assistant", "content": "", "tool_calls": [CALL]}]
        result = {"role": "tool", "name": "probe", "tool_call_id": CALL["id"], "content": _NEXT}
        before = self._template.render(chat, None, prompt=False)
        after = self._template.render([*chat, result], None, prompt=False)
        return after[_shared_length(before, after) :]


def _shared_length(first: str, second: str) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (one, other) in pairs if one != other), min(len(first), len(second)))
