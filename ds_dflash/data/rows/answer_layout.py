"""The marks that the target writes around the parts of an answer, found by rendering stand-ins for those parts.

A template says how a finished conversation is shown, which is not always how it was written: it may rewrite earlier
turns, drop reasoning, or leave out the end of the generation prompt.
"""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from ds_dflash.data.conversations.conversation import Message
from ds_dflash.data.rows.chat_template import Template, TemplateRejection, Tools
from ds_dflash.data.rows.marks import ANSWER, INPUT, QUESTION, REASONING, TAG, TEXT, Marks

THOUGHT_OPENING = "<|channel>thought\n"
THOUGHT_CLOSING = "<channel|>"
"""Gemma 4's marks around reasoning, which most of its templates show only before a call."""
THINKING_IS_ON = "<|think|>"
_LAST_TAG = re.compile(rf"({TAG})\s*\Z")
_NAMES_REASONING = re.compile(r"(?<!no)(?<!no_)(think|thought|reason)", re.IGNORECASE)
_NAMES_AN_END = re.compile(r"/|end|close", re.IGNORECASE)
_PROMPT_END_CHARS = 64


class AnswerContext(NamedTuple):
    history: Sequence[Message]
    tools: Tools
    prompt: str


class _Shown(NamedTuple):
    """A prompt and the finished conversation, each from where the two part."""

    prompt_rest: str
    answer: str
    gap: str = ""
    """The white space before that place."""

    @property
    def follows_prompt(self) -> bool:
        return not self.prompt_rest.strip()


class Layouts:
    """A layout is the text that follows a prompt, with ``REASONING`` and ``TEXT`` in place of the answer's own."""

    def __init__(self, template: Template, marks: Marks) -> None:
        self._template = template
        self._marks = marks
        self._source = str(template.source)
        self.has_thoughts = THOUGHT_CLOSING in self._source

    def of(self, context: AnswerContext, answer: Message, reasoning: str | None) -> str:
        """For an answer with stand-ins. The reasoning is missing if the target cannot have written any."""
        if self.has_thoughts:
            return _with_thought(context.prompt, reasoning, self._shown(context, answer).answer)
        shown = self._shown(context, {**answer, "reasoning_content": reasoning})
        if REASONING in shown.answer:
            if shown.follows_prompt:
                return shown.answer
            shown = self._shown(context, answer)
        if not shown.follows_prompt and self._lacks_own_closing(shown.answer):
            reasoned = self._shown(context, {**answer, "reasoning_content": REASONING})
            if reasoned.follows_prompt and REASONING in reasoned.answer:
                return reasoned.answer.replace(REASONING, "")
        closing = self._closing_for(context.prompt, shown)
        if not closing:
            return shown.answer
        if closing.strip() in shown.answer.partition(TEXT)[0]:
            closing = shown.gap
        return (reasoning or "").strip() + closing + shown.answer

    @cached_property
    def reasoning_marks(self) -> tuple[str, str] | None:
        """What the template shows between prompt and reasoning, and between reasoning and text, if it shows any."""
        shown = self._shown(
            AnswerContext([QUESTION], None, self._first_prompt),
            {**ANSWER, "reasoning_content": REASONING},
        )
        opening, found, closing = shown.answer.partition(TEXT)[0].partition(REASONING)
        if found and shown.follows_prompt and self._marks.any.search(closing):
            return opening.strip(), closing.strip()
        return None

    def _shown(self, context: AnswerContext, answer: Message) -> _Shown:
        whole = self._template.render([*context.history, answer], context.tools, prompt=False)
        if whole.startswith(context.prompt):
            return _Shown("", whole[len(context.prompt) :])
        # Earlier turns may change once an answer follows. After the usual header, an answer is like a first one.
        has_usual_header = self._answer_header and context.prompt.endswith(self._answer_header)
        shown = (
            None
            if has_usual_header
            else self._after_last_input(context.history, answer, context.tools)
        )
        shown = shown or self._after_last_input([QUESTION], answer, context.tools)
        if shown is None:
            raise TemplateRejection(
                "the chat template shows its answer in a way that does not follow the prompt"
            )
        return shown

    def _after_last_input(
        self, history: Sequence[Message], answer: Message, tools: Tools
    ) -> _Shown | None:
        """None if, even after the last text of a user or a tool, more differs than the end of the generation prompt."""
        marked = _up_to_marked_input(history)
        _, in_prompt, prompt = self._template.render(marked, tools, prompt=True).rpartition(INPUT)
        _, in_whole, whole = self._template.render(
            [*marked, answer], tools, prompt=False
        ).rpartition(INPUT)
        start = self._marks.shared_length(prompt, whole)
        rest = prompt[start:]
        is_generation_prompt = (
            self._first_prompt.endswith(rest) or _NAMES_REASONING.search(rest) or not rest.strip()
        )
        if not (in_prompt and in_whole and is_generation_prompt and whole[start:]):
            return None
        gap = whole[len(whole[:start].rstrip()) : start]
        return _Shown(rest, whole[start:].removeprefix(self._answer_header), gap)

    @cached_property
    def _first_prompt(self) -> str:
        return self._template.render([QUESTION], None, prompt=True)

    @cached_property
    def _answer_header(self) -> str:
        """What the generation prompt adds to a question. The target never writes it."""
        return self._first_prompt.removeprefix(
            self._template.render([QUESTION], None, prompt=False)
        )

    def _lacks_own_closing(self, layout: str) -> bool:
        """Whether the template's prompt opens the reasoning, and the layout is without the mark that closes that."""
        if self.reasoning_marks is None:
            return False
        opening, closing = self.reasoning_marks
        return not opening and self._marks.any.findall(closing)[0] not in layout.partition(TEXT)[0]

    def _closing_for(self, prompt: str, shown: _Shown) -> str:
        """What closes the reasoning, if the prompt ends with a tag that opens it. It is told from that tag's name."""
        last = _LAST_TAG.search(prompt[-_PROMPT_END_CHARS:])
        if not last or _NAMES_AN_END.search(last[1]):
            return ""
        opening = last[1]
        names_reasoning = _NAMES_REASONING.search(opening)
        if not names_reasoning and shown.follows_prompt:
            return ""
        is_xml = re.fullmatch(r"<[\w:]+>", opening)
        for closing in _closing_tags(opening):
            if (
                closing in self._source
                or self._marks.control.fullmatch(closing)
                or (is_xml and names_reasoning)
            ):
                return f"\n{closing}\n\n" if is_xml else closing
        if names_reasoning and not shown.follows_prompt:
            raise TemplateRejection(
                f"its prompt opens the reasoning with {opening}, and no mark is known to close it"
            )
        return ""


def _up_to_marked_input(history: Sequence[Message]) -> list[Message]:
    """The history without the answers at its end, and with ``INPUT`` after each text of a user or a tool."""
    marked = [
        {**message, "content": message["content"] + INPUT}
        if message["role"] in ("user", "tool")
        else message
        for message in history
    ]
    while marked[-1]["role"] == "assistant":
        marked.pop()
    return marked


def _with_thought(prompt: str, reasoning: str | None, layout: str) -> str:
    if prompt.endswith(THOUGHT_OPENING):
        return (reasoning or "") + THOUGHT_CLOSING + layout
    if reasoning is not None and THINKING_IS_ON in prompt:
        return THOUGHT_OPENING + reasoning + THOUGHT_CLOSING + layout
    return layout


def _closing_tags(opening: str) -> list[str]:
    """The ways in which vocabularies name the partner of a tag."""
    tags = [
        re.sub(r"^(<\|?|\[)", r"\1/", opening),
        re.sub("START|BEGIN", "END", opening),
        re.sub("start|begin", "end", opening),
    ]
    return [tag for tag in tags if tag != opening]
