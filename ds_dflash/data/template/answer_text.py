"""Converting between an answer's parts and the text that the target writes for it.

The parts are the reasoning, the content and the tool calls. Training needs the text, which
``AnswerRenderer`` makes by filling the answer's *layout*: what the chat template puts after the
prompt, with the placeholders ``REASONING`` and ``TEXT`` for the reasoning and the content.
Generation goes the other way. ``AnswerForm`` gives it the markers around the parts (control strings
such as ``<think>``), and the tokens that end a turn.

A *prefill* is here the start of an answer that the request supplied, for the target to continue.
Beside OpenAI's keys, an answer's message may have three of our own: ``prefill``, ``stopped`` (False
if it was cut off before its stop token) and ``calls_masked`` (its tool calls are not supervised).
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from ds_dflash.config.data import DataConfig
from ds_dflash.data.conversations.conversation import Message
from ds_dflash.data.template.answer_layout import (
    TAG,
    THOUGHT_CLOSING,
    THOUGHT_OPENING,
    AnswerContext,
    AnswerLayouts,
    Markers,
    TurnEnds,
    placeholder,
    probe_call,
)
from ds_dflash.data.template.chat_template import (
    QUESTION,
    REASONING,
    TEXT,
    Template,
    TemplateRejection,
    Tools,
    encode,
)
from ds_dflash.errors import UserError, reason

_PLACEHOLDERS = re.compile(f"{REASONING}|{TEXT}")


class UnsupportedToolCall(TemplateRejection):
    """The template leaves out tool calls, as those of models with no tool use do."""


class AnswerText(NamedTuple):
    """What follows an answer's prompt."""

    prefill: str
    """The start of the answer, if the request carried that."""
    written: str
    """What the target wrote, with the stop token if it stopped."""
    dropped_reasoning: bool
    """Whether the answer has reasoning that the template has no place for."""
    replaces_prompt: bool = False
    """Whether ``prefill`` holds the whole prompt, which the template changes for a prefill."""


class _AnswerParts(NamedTuple):
    """An answer's reasoning and its content."""

    reasoning: str | None
    content: str
    inline: bool = False
    """Whether the reasoning stood in the message's content."""


class AnswerRenderer:
    """Renders an answer as the target would have written it after its prompt."""

    def __init__(self, template: Template, tokenizer: Any) -> None:
        self._template = template
        self._markers = Markers(tokenizer)
        self._layouts = AnswerLayouts(template, self._markers)
        self.ends = TurnEnds(template, self._markers, tokenizer.eos_token or "")
        self._probed_calls: dict[tuple[int, bool, bool], str] = {}

    def text(
        self, history: Sequence[Message], answer: Message, tools: Tools, prompt: str
    ) -> AnswerText:
        """Return what follows the prompt. Raises ``TemplateRejection`` if that cannot be known."""
        context = AnswerContext(history, tools, prompt)
        self.require_calls_shown(answer, tools)
        answer = {**answer, "content": self._without_ending(answer["content"])}
        if answer.get("prefill"):
            return self._continued(context, answer)
        parts = self._split(answer, prompt)
        layout = self._layout(context, answer, parts)
        if parts.inline and self._stays_inline(layout, prompt):
            parts = _AnswerParts(None, answer["content"])
            layout = self._layout(context, answer, parts)
        dropped = bool((parts.reasoning or "").strip()) and REASONING not in layout
        supervised = self._supervised_layout(context, answer, parts, layout)
        return AnswerText("", _filled(supervised, parts), dropped)

    def prefill(
        self, history: Sequence[Message], answer: Message, tools: Tools, prompt: str
    ) -> AnswerText:
        """Return the prefill alone, as a server feeds it under vLLM's continue_final_message."""
        if not answer.get("prefill"):
            return AnswerText("", "", False)
        reasoning = answer.get("reasoning_content") or None
        begun = {"role": "assistant", "content": answer["prefill"], "reasoning_content": reasoning}
        fed = self._template.render_prefilled([*history, begun], tools)
        return AnswerText(
            fed.removeprefix(prompt), "", False, replaces_prompt=not fed.startswith(prompt)
        )

    def require_calls_shown(self, answer: Message, tools: Tools) -> None:
        """Refuse an answer if the template would leave out a call, or the text beside its calls."""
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
        calls_shown = sum(
            function["name"] in text and function["arguments"]["value"] in text
            for function in functions
        )
        if not calls_shown:
            raise UnsupportedToolCall("the chat template cannot render its tool calls")
        if calls_shown < count:
            raise TemplateRejection(
                "an answer has several tool calls, and the chat template leaves some out"
            )
        if has_text and TEXT not in text:
            raise TemplateRejection(
                "an answer has text beside its tool call, and the chat template leaves that out"
            )

    def _layout(self, context: AnswerContext, answer: Message, parts: _AnswerParts) -> str:
        """Return the answer's layout, and refuse one that lacks its text or its calls."""
        sample = {**answer, "content": placeholder(parts.content, TEXT), "reasoning_content": None}
        control = self._markers.control
        if control.search(parts.content) or control.search(parts.reasoning or ""):
            # A template may refuse text that holds its markers, which a placeholder would hide.
            real = {
                **answer,
                "content": parts.content,
                "reasoning_content": parts.reasoning or None,
            }
            # This rendering is only a check: it raises TemplateRejection.
            self._template.render([*context.history, real], context.tools, prompt=False)
        layout = self._layouts.of(context, sample, self._reasoning_placeholder(parts))
        if any(call["function"]["name"] not in layout for call in answer.get("tool_calls", ())):
            raise UnsupportedToolCall("the chat template cannot render its tool calls")
        if parts.content.strip() and TEXT not in layout:
            raise TemplateRejection("the chat template leaves out the text of an answer")
        return layout

    def _reasoning_placeholder(self, parts: _AnswerParts) -> str | None:
        """Return what stands for the reasoning in the layout, or None if the answer has none."""
        reasoning = parts.reasoning or ""
        if parts.inline:
            # The target wrote the markers around the reasoning even if nothing is between them.
            if self._layouts.has_gemma_reasoning:
                return placeholder(reasoning.lstrip(), REASONING)
            return REASONING
        if not reasoning.strip():
            return None
        return (
            f"{REASONING}\n"
            if self._layouts.has_gemma_reasoning
            else placeholder(reasoning, REASONING)
        )

    def _continued(self, context: AnswerContext, answer: Message) -> AnswerText:
        """Render an answer with a prefill.

        The target wrote only the rest of the content, and what the layout has after the content.
        """
        rest = answer["content"].removeprefix(answer["prefill"])
        parts = _AnswerParts(None, TEXT + rest[len(rest.rstrip()) :])
        layout = self._layout(context, answer, parts)
        if _first_call(answer, layout) < layout.find(TEXT):
            raise TemplateRejection(
                "its answer was begun with text, and the chat template puts tool calls before that"
            )
        closing = self._supervised_layout(context, answer, parts, layout).partition(TEXT)[2]
        prefill = self.prefill(context.history, answer, context.tools, context.prompt)
        return prefill._replace(written=rest.rstrip() + closing)

    def _supervised_layout(
        self, context: AnswerContext, answer: Message, parts: _AnswerParts, layout: str
    ) -> str:
        """Cut the layout where supervision ends."""
        has_calls = bool(answer.get("tool_calls"))
        if has_calls and answer.get("calls_masked"):
            return self._before_calls(context, answer, parts, layout)
        if answer.get("stopped", True):
            return self.ends.with_stop_token(layout, has_calls)
        if has_calls:
            raise TemplateRejection(
                "its answer was cut off in or after a tool call, at a place that cannot be known"
            )
        return _cut_off(layout, parts)

    def _before_calls(
        self, context: AnswerContext, answer: Message, parts: _AnswerParts, layout: str
    ) -> str:
        """Cut the layout after the last text before the calls.

        The markers that would follow that text in an answer without calls are kept too.
        """
        found = list(_PLACEHOLDERS.finditer(layout, 0, _first_call(answer, layout)))
        if not found:
            return ""
        last = found[-1]
        no_calls = {key: value for key, value in answer.items() if key != "tool_calls"}
        closing = self._layout(context, no_calls, parts).partition(last[0])[2]
        return layout[: last.end() + self._markers.shared_length(layout[last.end() :], closing)]

    def _without_ending(self, content: str) -> str:
        """Remove end-of-turn markers, which content has if it was decoded with special tokens."""
        ending = self.ends.after_text[0].strip()
        # A server leaves out the stop token, but not the markers before it.
        for marker in reversed(list(self._markers.control.finditer(ending))):
            if content.rstrip().endswith(ending[: marker.end()]):
                return content.rstrip().removesuffix(ending[: marker.end()])
        return content

    def _split(self, answer: Message, prompt: str) -> _AnswerParts:
        """Find the reasoning in its own field, or else between markers at the content's start."""
        content = answer["content"]
        if answer.get("reasoning_content"):
            return _AnswerParts(answer["reasoning_content"], content)
        for opening, closing in self._inline_markers:
            starts = bool(opening) and content.lstrip().startswith(opening)
            # The opening marker is missing where the prompt had it.
            may_be_open = (
                not opening or prompt.rstrip().endswith(opening) or self._splits_at(closing)
            )
            is_closed = closing in content and (starts or may_be_open)
            if is_closed or (starts and not answer.get("stopped", True)):
                reasoning, _, rest = content.lstrip().removeprefix(opening).partition(closing)
                return _AnswerParts(reasoning, rest.lstrip(), inline=True)
        return _AnswerParts(None, content)

    def _splits_at(self, closing: str) -> bool:
        """Whether the template itself treats all content before this marker as reasoning."""
        return closing == "</think>" and "think>" in str(self._template.source)

    @cached_property
    def _inline_markers(self) -> list[tuple[str, str]]:
        """The pairs of markers that may stand around reasoning in an answer's content."""
        if self._layouts.has_gemma_reasoning:
            return [(THOUGHT_OPENING.strip(), THOUGHT_CLOSING), ("<think>", "</think>")]
        own = self._layouts.reasoning_markers
        return [("<think>", "</think>"), *([own] if own else [])]

    def _stays_inline(self, layout: str, prompt: str) -> bool:
        """Whether reasoning in the content is just text.

        It is if the template has no place for reasoning, and does not turn it off.
        """
        return not (
            REASONING in layout
            or self._layouts.has_gemma_reasoning
            or prompt.rstrip().endswith("</think>")
        )


def _first_call(answer: Message, layout: str) -> int:
    """Return where the first call's name stands in the layout, or its end if there is no call."""
    if not answer.get("tool_calls"):
        return len(layout)
    name = re.escape(answer["tool_calls"][0]["function"]["name"])
    found = re.search(rf"(?<![A-Za-z]){name}(?![A-Za-z])", layout)
    return found.start() if found else 0


def _cut_off(layout: str, parts: _AnswerParts) -> str:
    """End the layout with the last character written, even white space that a template trims."""
    if parts.content.strip():
        name = TEXT
        text = parts.content
    elif REASONING in layout:
        name = REASONING
        text = parts.reasoning or ""
    else:
        return ""
    return layout[: layout.rindex(name) + len(name)] + text[len(text.rstrip()) :]


def _filled(layout: str, parts: _AnswerParts) -> str:
    """Replace the layout's placeholders with the answer's texts."""
    texts = {REASONING: (parts.reasoning or "").strip(), TEXT: parts.content.strip()}
    return _PLACEHOLDERS.sub(lambda name: texts[name[0]], layout)


@dataclass(frozen=True)
class AnswerForm:
    """What the target writes around an answer's content.

    An answer is, in order: any reasoning between its tags, ``before_content``, the content,
    ``after_content``, and one of ``end_ids``.
    """

    before_content: str = ""
    after_content: str = ""
    reasoning_tags: tuple[tuple[str, str], ...] = ()
    """The template's pair of markers that open and close the reasoning, if it has one."""
    end_ids: frozenset[int] = frozenset()
    """The tokens with which the template ends a turn."""
    notes: tuple[str, ...] = ()
    """Warnings for the user."""

    def turn(self, ids: list[int]) -> list[int]:
        """Cut the ids after the first one that ends the turn."""
        if self.end_ids.isdisjoint(ids[:-1]):
            return ids
        return ids[: 1 + next(index for index, token in enumerate(ids) if token in self.end_ids)]


def read_answer_form(tokenizer: Any, config: DataConfig) -> AnswerForm:
    """Find the target's ``AnswerForm`` by rendering three trial answers as training would.

    One has only text, one has reasoning too, and one is a tool call.
    """
    template = Template(tokenizer, config)
    if not template.source:
        return AnswerForm()
    answers = AnswerRenderer(template, tokenizer)
    control_ids = set(tokenizer.get_added_vocab().values())

    def written(content: str, **more: Any) -> str:
        message: Message = {"role": "assistant", "content": content, **more}
        return answers.text([QUESTION], message, None, prompt).written

    try:
        prompt = template.render([QUESTION], None, prompt=True)
        plain = written(TEXT)
        reasoned = written(TEXT, reasoning_content=REASONING)
    except (TemplateRejection, UserError) as error:
        note = f"Only the listed EOS tokens end a turn, since a trial chat fails: {reason(error)}."
        return AnswerForm(notes=(note,))
    before_content, _, ending = plain.partition(TEXT)
    texts = [ending, reasoned.replace(TEXT, "")]
    with suppress(TemplateRejection):  # by a template with no tool use
        texts.append(written("", tool_calls=[probe_call()]))
    samples = [ids for ids in encode(tokenizer, texts) if ids]
    ends = {ids[-1] for ids in samples}
    has_preamble = bool(before_content.replace("</think>", "").strip())
    if not has_preamble and not answers.ends.between_turns.startswith(ending):
        # OLMo's template closes only the last answer with the EOS, so a model may have learnt
        # either ending.
        ends.update(encode(tokenizer, [answers.ends.between_turns])[0][:1])
    # A token that also stands inside a turn, as between reasoning and content, cannot end it.
    ends = (ends & control_ids) - {token for ids in samples for token in ids[:-1]}
    for end in tokenizer.convert_ids_to_tokens(sorted(ends)):
        ending = ending.removesuffix(end)

    opening, found, closing = reasoned.partition(TEXT)[0].partition(REASONING)
    tags = opening.strip(), closing.removesuffix(before_content).strip()
    opened = re.findall(TAG, prompt)[-1:]
    closed = re.search(TAG, closing)
    if found and not opening.strip() and opened and closed and closed[0] != "</think>":
        # The prompt opens the reasoning, with a marker of this template's own.
        tags = opened[0], closed[0]
        before_content = closing[closed.end() :]
    reasoning_tags = (tags,) if found and all(tags) else ()
    return AnswerForm(before_content, ending, reasoning_tags, frozenset(ends))
