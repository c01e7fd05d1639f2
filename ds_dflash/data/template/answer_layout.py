"""The markers that the target writes around the parts of an answer, and the one at which it stops.

A marker is a control string of the chat template, such as ``<think>`` or ``<|im_end|>``. Markers
are found by rendering answers with placeholders for their parts: ``TEXT`` for the content and
``REASONING`` for the reasoning. ``INPUT`` stands for what a user or a tool says.

An answer's *layout* is all that follows its prompt, with those placeholders in it, such as
``<think>REASONING</think>TEXT<|im_end|>``. It is unrelated to the layout of a record's columns.

A template says how a finished conversation is shown, which is not always how it was written: it may
rewrite earlier turns, drop reasoning, or leave out the end of the generation prompt (the text that
transformers' ``add_generation_prompt`` appends to open an answer).
"""

import re
from collections.abc import Sequence
from functools import cached_property
from os.path import commonprefix
from typing import Any, NamedTuple

from ds_dflash.data.conversations.conversation import Message
from ds_dflash.data.template.chat_template import (
    ANSWER,
    INPUT,
    QUESTION,
    REASONING,
    TEXT,
    Template,
    TemplateRejection,
    Tools,
)
from ds_dflash.errors import UserError, setting_name

TAG = r"<[^<>\s]{1,48}>|\[/?[A-Z_]{3,48}\]"
"""A pattern for what looks like a marker, even if the vocabulary spells it with several tokens."""
THOUGHT_OPENING = "<|channel>thought\n"
THOUGHT_CLOSING = "<channel|>"
"""Gemma 4's markers around reasoning, which most of its templates show only before a tool call."""
THINKING_IS_ON = "<|think|>"
"""Gemma 4's marker in a prompt that asks for reasoning."""
_LAST_TAG = re.compile(rf"({TAG})\s*\Z")
_NAMES_REASONING = re.compile(r"(?<!no)(?<!no_)(think|thought|reason)", re.IGNORECASE)
_NAMES_AN_END = re.compile(r"/|end|close", re.IGNORECASE)
_PROMPT_END_CHARS = 64
_LONGEST_MARKER = 64


def probe_call(number: int = 0) -> dict[str, Any]:
    """Make a tool call whose name and argument can be found in a rendered chat."""
    function = {"name": f"probe_{number}_tool", "arguments": {"value": f"Probe{number}Value"}}
    return {"id": f"call{number:05}", "type": "function", "function": function}


def placeholder(text: str, name: str) -> str:
    """Replace the text by ``name`` but keep its outer white space, which a template may trim."""
    core = text.strip()
    return text.replace(core, name, 1) if core else text


class Markers:
    """Patterns that find a tokenizer's markers in a text."""

    def __init__(self, tokenizer: Any) -> None:
        controls = sorted(
            (token for token in tokenizer.get_added_vocab() if token.strip()), key=len, reverse=True
        )
        self.control = re.compile("|".join(map(re.escape, controls)) or "(?!)")
        """Matches the tokens that were added to the vocabulary."""
        # Some vocabularies have thousands of tags, which one pattern finds sooner than their list.
        others = [re.escape(token) for token in controls if not re.fullmatch(TAG, token)]
        self.any = re.compile("|".join([*others, TAG]))
        """Matches those tokens, and all else that looks like a marker."""
        # A placeholder is a word of its own even where a template joins it to another.
        placeholders = f"{TEXT}|{REASONING}"
        self._marker_or_word = re.compile(
            rf"{self.any.pattern}|{placeholders}|(?:(?!{placeholders})\w)+"
        )

    def shared_length(self, first: str, second: str) -> int:
        """Return the length of two texts' common prefix, without splitting a marker or word."""
        length = len(commonprefix([first, second]))  # noqa: RUF071 - these are texts, not paths
        for text in (first, second):
            for unit in self._marker_or_word.finditer(
                text, max(0, length - _LONGEST_MARKER), length + _LONGEST_MARKER
            ):
                if unit.start() < length < unit.end():
                    length = unit.start()
        return length


class TurnEnds:
    """Finds the token with which the target ends a turn.

    A chat template may add text after that token, or have no such token.
    """

    def __init__(self, template: Template, markers: Markers, eos: str) -> None:
        self._template = template
        self._markers = markers
        self._eos = eos

    def with_stop_token(self, text: str, has_calls: bool) -> str:
        """Make the rendering of a last answer end with the token at which the target stops."""
        closing, surplus = self.after_text
        if closing:
            return text.removesuffix(surplus).rstrip()
        # With no end-of-turn token, the model stops by opening the next turn.
        following = self._after_call if has_calls else self.between_turns.removeprefix(surplus)
        opener = self._markers.control.match(following.lstrip())
        return text.removesuffix(surplus) + (opener[0] if opener else self._eos)

    @cached_property
    def after_text(self) -> tuple[str, str]:
        """What the template puts after the last answer's text, in two parts.

        The model writes the first, which closes the turn. Only the template adds the second.
        """
        whole = self._template.render([QUESTION, ANSWER], None, prompt=False)
        _, found, ending = whole.rpartition(TEXT)
        if not found:
            raise UserError(
                "The chat template does not show an answer's text; give another in "
                f"{setting_name('data.chat_template')}."
            )
        controls = list(self._markers.control.finditer(ending))
        if not controls:
            return ending.rstrip(), ending[len(ending.rstrip()) :]
        # The tokens that also close an answer in mid-conversation end the turn. Those that follow
        # only end the document.
        shared = [
            token for token in controls if self.between_turns.startswith(ending[: token.end()])
        ]
        closers = shared or controls
        # Some templates open another answer whether or not they are asked to.
        always_opens = whole == self._template.render([QUESTION, ANSWER], None, prompt=True)
        without_eos = closers[0] if always_opens else closers[-1]
        end = next((token for token in closers if token[0] == self._eos), without_eos).end()
        return ending[:end], ending[end:]

    @cached_property
    def between_turns(self) -> str:
        """What the template puts between an answer's text and the next question's."""
        chat = [QUESTION, ANSWER, {"role": "user", "content": INPUT}]
        return self._template.render(chat, None, prompt=True).partition(TEXT)[2].partition(INPUT)[0]

    @cached_property
    def _after_call(self) -> str:
        """What the template adds for a tool's result after a tool call."""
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
        return after[self._markers.shared_length(before, after) :]


class AnswerContext(NamedTuple):
    """What stands before an answer: the messages, the tools, and the prompt rendered from them."""

    history: Sequence[Message]
    tools: Tools
    prompt: str


class _Rendering(NamedTuple):
    """A rendered prompt and its finished conversation, each from where the two first differ."""

    prompt_rest: str
    """What is left of the prompt from there."""
    answer: str
    """What is left of the finished conversation."""
    gap: str = ""
    """The white space before that place."""

    @property
    def follows_prompt(self) -> bool:
        """Whether the finished conversation has all of the prompt, white space aside."""
        return not self.prompt_rest.strip()


class AnswerLayouts:
    """Finds an answer's layout: the text after its prompt, with placeholders for its own texts."""

    def __init__(self, template: Template, markers: Markers) -> None:
        self._template = template
        self._markers = markers
        self._source = str(template.source)
        self.has_gemma_reasoning = THOUGHT_CLOSING in self._source
        """Whether the template has Gemma 4's markers around reasoning."""

    def of(self, context: AnswerContext, answer: Message, reasoning: str | None) -> str:
        """Return the layout of an answer whose content is a placeholder.

        ``reasoning`` is the placeholder for its reasoning, or None if it has none. The layout lacks
        ``REASONING`` if the target cannot have written any.
        """
        if self.has_gemma_reasoning:
            return _with_gemma_reasoning(
                context.prompt, reasoning, self._rendering(context, answer).answer
            )
        rendering = self._rendering(context, {**answer, "reasoning_content": reasoning})
        if REASONING in rendering.answer:
            if rendering.follows_prompt:
                return rendering.answer
            rendering = self._rendering(context, answer)
        if not rendering.follows_prompt and self._lacks_own_closing(rendering.answer):
            reasoned = self._rendering(context, {**answer, "reasoning_content": REASONING})
            if reasoned.follows_prompt and REASONING in reasoned.answer:
                return reasoned.answer.replace(REASONING, "")
        closing = self._closing_for(context.prompt, rendering)
        if not closing:
            return rendering.answer
        if closing.strip() in rendering.answer.partition(TEXT)[0]:
            closing = rendering.gap
        return (reasoning or "").strip() + closing + rendering.answer

    @cached_property
    def reasoning_markers(self) -> tuple[str, str] | None:
        """The markers before and after the reasoning, or None if the template shows none."""
        rendering = self._rendering(
            AnswerContext([QUESTION], None, self._first_prompt),
            {**ANSWER, "reasoning_content": REASONING},
        )
        opening, found, closing = rendering.answer.partition(TEXT)[0].partition(REASONING)
        if found and rendering.follows_prompt and self._markers.any.search(closing):
            return opening.strip(), closing.strip()
        return None

    def _rendering(self, context: AnswerContext, answer: Message) -> _Rendering:
        """Render the conversation with this answer, and find where the answer starts."""
        whole = self._template.render([*context.history, answer], context.tools, prompt=False)
        if whole.startswith(context.prompt):
            return _Rendering("", whole[len(context.prompt) :])
        # The template may change earlier turns once an answer follows. If the prompt ends as that
        # of a chat's first answer does, this answer is laid out like a first one.
        has_usual_header = self._answer_header and context.prompt.endswith(self._answer_header)
        rendering = None
        if not has_usual_header:
            rendering = self._after_last_input(context.history, answer, context.tools)
        if rendering is None:
            rendering = self._after_last_input([QUESTION], answer, context.tools)
        if rendering is None:
            raise TemplateRejection(
                "the chat template shows its answer in a way that does not follow the prompt"
            )
        return rendering

    def _after_last_input(
        self, history: Sequence[Message], answer: Message, tools: Tools
    ) -> _Rendering | None:
        """Compare prompt and finished conversation from the last text of a user or a tool on.

        Returns None if, even from there on, they differ in more than the generation prompt's end.
        """
        marked = _up_to_marked_input(history)
        prompt = self._template.render(marked, tools, prompt=True)
        whole = self._template.render([*marked, answer], tools, prompt=False)
        _, in_prompt, prompt = prompt.rpartition(INPUT)
        _, in_whole, whole = whole.rpartition(INPUT)
        start = self._markers.shared_length(prompt, whole)
        rest = prompt[start:]
        is_generation_prompt = (
            self._first_prompt.endswith(rest) or _NAMES_REASONING.search(rest) or not rest.strip()
        )
        if not (in_prompt and in_whole and is_generation_prompt and whole[start:]):
            return None
        gap = whole[len(whole[:start].rstrip()) : start]
        return _Rendering(rest, whole[start:].removeprefix(self._answer_header), gap)

    @cached_property
    def _first_prompt(self) -> str:
        """The prompt of a chat that has only one question."""
        return self._template.render([QUESTION], None, prompt=True)

    @cached_property
    def _answer_header(self) -> str:
        """What the generation prompt adds to a question. The target never writes it."""
        return self._first_prompt.removeprefix(
            self._template.render([QUESTION], None, prompt=False)
        )

    def _lacks_own_closing(self, layout: str) -> bool:
        """Whether the prompt opens the reasoning, and the layout lacks the closing marker."""
        if self.reasoning_markers is None:
            return False
        opening, closing = self.reasoning_markers
        return (
            not opening and self._markers.any.findall(closing)[0] not in layout.partition(TEXT)[0]
        )

    def _closing_for(self, prompt: str, rendering: _Rendering) -> str:
        """Return the text that closes the reasoning if the prompt's last tag opens it, or else "".

        The closing tag is inferred from the opening one, as ``</think>`` is from ``<think>``.
        """
        last = _LAST_TAG.search(prompt[-_PROMPT_END_CHARS:])
        if not last or _NAMES_AN_END.search(last[1]):
            return ""
        opening = last[1]
        names_reasoning = _NAMES_REASONING.search(opening)
        if not names_reasoning and rendering.follows_prompt:
            return ""
        is_xml = re.fullmatch(r"<[\w:]+>", opening)
        for closing in _closing_tags(opening):
            if (
                closing in self._source
                or self._markers.control.fullmatch(closing)
                or (is_xml and names_reasoning)
            ):
                return f"\n{closing}\n\n" if is_xml else closing
        if names_reasoning and not rendering.follows_prompt:
            raise TemplateRejection(
                f"its prompt opens the reasoning with {opening}, and no mark is known to close it"
            )
        return ""


def _up_to_marked_input(history: Sequence[Message]) -> list[Message]:
    """Drop the answers that end the history, and put ``INPUT`` after each user's or tool's text."""
    marked = [
        {**message, "content": message["content"] + INPUT}
        if message["role"] in ("user", "tool")
        else message
        for message in history
    ]
    while marked[-1]["role"] == "assistant":
        marked.pop()
    return marked


def _with_gemma_reasoning(prompt: str, reasoning: str | None, layout: str) -> str:
    """Put the reasoning before a layout in Gemma 4's markers, if the prompt asks for any."""
    if prompt.endswith(THOUGHT_OPENING):
        return (reasoning or "") + THOUGHT_CLOSING + layout
    if reasoning is not None and THINKING_IS_ON in prompt:
        return THOUGHT_OPENING + reasoning + THOUGHT_CLOSING + layout
    return layout


def _closing_tags(opening: str) -> list[str]:
    """Return the ways in which vocabularies spell the tag that closes ``opening``."""
    tags = [
        re.sub(r"^(<\|?|\[)", r"\1/", opening),
        re.sub("START|BEGIN", "END", opening),
        re.sub("start|begin", "end", opening),
    ]
    return [tag for tag in tags if tag != opening]
