"""The text that the target would have written for an answer: its parts, put into the template's layout for them."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from ds_dflash.data.conversations.conversation import Message
from ds_dflash.data.rows.answer_layout import (
    THOUGHT_CLOSING,
    THOUGHT_OPENING,
    AnswerContext,
    Layouts,
)
from ds_dflash.data.rows.chat_template import Template, TemplateRejection, Tools
from ds_dflash.data.rows.marks import QUESTION, REASONING, TEXT, Marks, probe_call, stand_in
from ds_dflash.data.rows.turn_ends import TurnEnds

_STAND_INS = re.compile(f"{REASONING}|{TEXT}")


class UnshownCall(TemplateRejection):
    """The template passes over tool calls, as those of models with no tool use do."""


class AnswerText(NamedTuple):
    """What follows an answer's prompt."""

    given: str
    """The start of the answer, where the request carried that."""
    written: str
    """What the target wrote, with the stop token if it stopped."""
    dropped_reasoning: bool
    replaces_prompt: bool = False
    """``given`` is all that the target was fed, since the template shows a begun answer behind another prompt."""


class _Parts(NamedTuple):
    reasoning: str | None
    content: str
    inline: bool = False
    """The reasoning stood in the message's content."""


class Answers:
    def __init__(self, template: Template, tokenizer: Any) -> None:
        self._template = template
        self._marks = Marks(tokenizer)
        self._layouts = Layouts(template, self._marks)
        self.ends = TurnEnds(template, self._marks, tokenizer.eos_token or "")
        self._probed_calls: dict[tuple[int, bool, bool], str] = {}

    def text(
        self, history: Sequence[Message], answer: Message, tools: Tools, prompt: str
    ) -> AnswerText:
        """Raises ``TemplateRejection`` where it cannot be known."""
        context = AnswerContext(history, tools, prompt)
        self.require_shown(answer, tools)
        answer = {**answer, "content": self._without_ending(answer["content"])}
        if answer.get("prefill"):
            return self._continued(context, answer)
        parts = self._split(answer, prompt)
        layout = self._layout(context, answer, parts)
        if parts.inline and self._stays_inline(layout, prompt):
            parts = _Parts(None, answer["content"])
            layout = self._layout(context, answer, parts)
        dropped = bool((parts.reasoning or "").strip()) and REASONING not in layout
        return AnswerText("", _filled(self._ended(context, answer, parts, layout), parts), dropped)

    def given(
        self, history: Sequence[Message], answer: Message, tools: Tools, prompt: str
    ) -> AnswerText:
        """The prefill alone, as a server feeds it with ``continue_final_message``."""
        if not answer.get("prefill"):
            return AnswerText("", "", False)
        reasoning = answer.get("reasoning_content") or None
        begun = {"role": "assistant", "content": answer["prefill"], "reasoning_content": reasoning}
        fed = self._template.render_begun([*history, begun], tools)
        return AnswerText(
            fed.removeprefix(prompt), "", False, replaces_prompt=not fed.startswith(prompt)
        )

    def require_shown(self, answer: Message, tools: Tools) -> None:
        """Refuse an answer of which the template would leave out a call, or the text beside its calls."""
        count = len(answer.get("tool_calls", ()))
        if not count:
            return
        has_text = bool(answer["content"].strip())
        calls = [probe_call(number) for number in range(count)]
        key = (count, has_text, bool(tools))
        if key not in self._probed_calls:
            probe = {"role": "assistant", "content": TEXT if has_text else "", "tool_calls": calls}
            self._probed_calls[key] = self._template.render([QUESTION, probe], tools, prompt=False)
        text = self._probed_calls[key]
        functions = [call["function"] for call in calls]
        shown = sum(
            function["name"] in text and function["arguments"]["value"] in text
            for function in functions
        )
        if not shown:
            raise UnshownCall("the chat template has no form for its tool calls")
        if shown < count:
            raise TemplateRejection(
                "an answer has several tool calls, and the chat template leaves some out"
            )
        if has_text and TEXT not in text:
            raise TemplateRejection(
                "an answer has text beside its tool call, and the chat template leaves that out"
            )

    def _layout(self, context: AnswerContext, answer: Message, parts: _Parts) -> str:
        sample = {**answer, "content": stand_in(parts.content, TEXT), "reasoning_content": None}
        if self._marks.control.search(parts.content) or self._marks.control.search(
            parts.reasoning or ""
        ):
            # A template may refuse text that holds its marks, which it cannot see in a stand-in.
            real = {
                **answer,
                "content": parts.content,
                "reasoning_content": parts.reasoning or None,
            }
            self._template.render([*context.history, real], context.tools, prompt=False)
        layout = self._layouts.of(context, sample, self._reasoning_stand_in(parts))
        if any(call["function"]["name"] not in layout for call in answer.get("tool_calls", ())):
            raise UnshownCall("the chat template has no form for its tool calls")
        if parts.content.strip() and TEXT not in layout:
            raise TemplateRejection("the chat template leaves out the text of an answer")
        return layout

    def _reasoning_stand_in(self, parts: _Parts) -> str | None:
        reasoning = parts.reasoning or ""
        if parts.inline:
            # Its marks were written even if they hold nothing.
            return (
                stand_in(reasoning.lstrip(), REASONING) if self._layouts.has_thoughts else REASONING
            )
        if not reasoning.strip():
            return None
        return f"{REASONING}\n" if self._layouts.has_thoughts else stand_in(reasoning, REASONING)

    def _continued(self, context: AnswerContext, answer: Message) -> AnswerText:
        """The target went on from the end of the prefill, so of the layout it wrote what follows the text."""
        rest = answer["content"].removeprefix(answer["prefill"])
        parts = _Parts(None, TEXT + rest[len(rest.rstrip()) :])
        layout = self._layout(context, answer, parts)
        if _first_call(answer, layout) < layout.find(TEXT):
            raise TemplateRejection(
                "its answer was begun with text, and the chat template puts tool calls before that"
            )
        closing = self._ended(context, answer, parts, layout).partition(TEXT)[2]
        given = self.given(context.history, answer, context.tools, context.prompt)
        return given._replace(written=rest.rstrip() + closing)

    def _ended(self, context: AnswerContext, answer: Message, parts: _Parts, layout: str) -> str:
        """The layout as far as it is supervised."""
        has_calls = bool(answer.get("tool_calls"))
        if has_calls and answer.get("calls_masked"):
            return self._before_calls(context, answer, parts, layout)
        if answer.get("stopped", True):
            return self.ends.stopped(layout, has_calls)
        if has_calls:
            raise TemplateRejection(
                "its answer was cut off in or after a tool call, at a place that cannot be known"
            )
        return _cut_off(layout, parts)

    def _before_calls(
        self, context: AnswerContext, answer: Message, parts: _Parts, layout: str
    ) -> str:
        """Up to the last text before the calls, and the marks that would follow that text without them too."""
        found = list(_STAND_INS.finditer(layout, 0, _first_call(answer, layout)))
        if not found:
            return ""
        last = found[-1]
        no_calls = {key: value for key, value in answer.items() if key != "tool_calls"}
        closing = self._layout(context, no_calls, parts).partition(last[0])[2]
        return layout[: last.end() + self._marks.shared_length(layout[last.end() :], closing)]

    def _without_ending(self, content: str) -> str:
        """Text that was decoded with its special tokens has the end of its turn already."""
        ending = self.ends.after_text[0].strip()
        # A server leaves out the stop token, but not the marks before it.
        for mark in reversed(list(self._marks.control.finditer(ending))):
            if content.rstrip().endswith(ending[: mark.end()]):
                return content.rstrip().removesuffix(ending[: mark.end()])
        return content

    def _split(self, answer: Message, prompt: str) -> _Parts:
        """The reasoning is a field, or else it may stand between marks at the start of the content."""
        content = answer["content"]
        if answer.get("reasoning_content"):
            return _Parts(answer["reasoning_content"], content)
        for opening, closing in self._inline_marks:
            starts = bool(opening) and content.lstrip().startswith(opening)
            # The opening mark is missing where the prompt had it.
            may_be_open = (
                not opening or prompt.rstrip().endswith(opening) or self._splits_at(closing)
            )
            is_closed = closing in content and (starts or may_be_open)
            if is_closed or (starts and not answer.get("stopped", True)):
                reasoning, _, rest = content.lstrip().removeprefix(opening).partition(closing)
                return _Parts(reasoning, rest.lstrip(), inline=True)
        return _Parts(None, content)

    def _splits_at(self, closing: str) -> bool:
        return closing == "</think>" and "think>" in str(self._template.source)

    @cached_property
    def _inline_marks(self) -> list[tuple[str, str]]:
        if self._layouts.has_thoughts:
            return [(THOUGHT_OPENING.strip(), THOUGHT_CLOSING), ("<think>", "</think>")]
        own = self._layouts.reasoning_marks
        return [("<think>", "</think>"), *([own] if own else [])]

    def _stays_inline(self, layout: str, prompt: str) -> bool:
        """Whether reasoning in the content is just text: the template has no place for it, and does not turn it off."""
        return not (
            REASONING in layout
            or self._layouts.has_thoughts
            or prompt.rstrip().endswith("</think>")
        )


def _first_call(answer: Message, layout: str) -> int:
    """Where the name of the first call stands, or else the layout's end."""
    if not answer.get("tool_calls"):
        return len(layout)
    name = re.escape(answer["tool_calls"][0]["function"]["name"])
    found = re.search(rf"(?<![A-Za-z]){name}(?![A-Za-z])", layout)
    return found.start() if found else 0


def _cut_off(layout: str, parts: _Parts) -> str:
    """Up to the last character that was written, be it white space that the template would trim."""
    if parts.content.strip():
        name, text = TEXT, parts.content
    elif REASONING in layout:
        name, text = REASONING, parts.reasoning or ""
    else:
        return ""
    return layout[: layout.rindex(name) + len(name)] + text[len(text.rstrip()) :]


def _filled(layout: str, parts: _Parts) -> str:
    texts = {REASONING: (parts.reasoning or "").strip(), TEXT: parts.content.strip()}
    return _STAND_INS.sub(lambda name: texts[name[0]], layout)
