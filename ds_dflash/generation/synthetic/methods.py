"""The two ways to have the target write a user's turn.

*Continuing* opens a user's turn in the chat template, and lets the target go on (Magpie, Xu et al.,
2024). It stays closest to the examples, but needs a model that was trained on user turns, and our
own engine. *Asking* is an ordinary request for such a turn.
"""

import json
import re
from collections.abc import Generator
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cache
from typing import Any

import xxhash

from ds_dflash.data.conversations.conversation import Message
from ds_dflash.data.template.chat_template import INPUT, TemplateRejection, encode
from ds_dflash.generation.backend import Refusal, Request, Response, ResponseParser
from ds_dflash.generation.conversations import RequestBuilder
from ds_dflash.generation.synthetic.briefs import Brief
from ds_dflash.generation.synthetic.faults import Fault, find_fault

_BROAD_TOKENS = 384
"""The limit on a turn that has no examples to go by."""
_SPARE_TOKENS = 64
"""Otherwise it may be twice as long as the longest example shown, and this much more."""
_ANSWER_TOKENS = 128
"""A follow-up is written after this much of an answer."""
_REASONING_TOKENS = 2048
MENTIONS_REASONING = re.compile("think|reasoning", re.IGNORECASE)
"""Is found in the chat template of a model that may reason before it answers."""
_QUOTED_CHARACTERS = 2000
"""How much of a system prompt, or of the tools, is quoted when the target is asked."""
_SHORT_ANSWER: Message = {"role": "assistant", "content": "OK."}
_ONLY_THE_MESSAGE = "Do not answer it. Output only its text, between <prompt> and </prompt>."
_PREAMBLE = re.compile(
    r"\A(?:(?:sure|certainly|of course|okay|here)\b[^\n]{0,120}:\s*\n"
    r"|\W*(?:new |user(?:\Ws)? |follow-up )?(?:message|prompt|user)(?: \d+)?\**:\**)",
    re.IGNORECASE,
)
_IN_QUOTES = re.compile(r'["“]([^"“”]*)["”]')


class Method(IntEnum):
    """The numbers are stored with the tries."""

    CONTINUING = 0
    ASKING = 1


@dataclass(frozen=True)
class Try:
    """What came of one try."""

    turns: list[str]
    """The user's turns. With a fault, this has what was written instead, or why nothing was."""
    fault: Fault | None = None


Steps = Generator[Request, Response | Refusal, Try]
"""Work that yields each of its requests, and is sent the outcome."""


class TryMaker:
    """Turns a brief into requests, and their responses into user turns."""

    def __init__(self, requests: RequestBuilder, parser: ResponseParser, tokenizer: Any) -> None:
        self._requests = requests
        self._parser = parser
        self._tokenizer = tokenizer
        self._length = cache(lambda text: len(encode(tokenizer, [text])[0]))
        added = tokenizer.added_tokens_decoder.values()
        self._special_tokens = [token.content for token in added if token.special]
        source = str(requests.template.source)
        self._no_reasoning = {"enable_thinking": False} if "enable_thinking" in source else {}
        may_reason = not self._no_reasoning and MENTIONS_REASONING.search(source)
        self._reasoning_tokens = _REASONING_TOKENS if may_reason else 0

    def steps(self, method: Method, brief: Brief, name: str) -> Steps:
        """Make one try, which is seeded by ``name``. It ends before a follow-up with a fault."""
        if method is Method.CONTINUING:
            first = yield from self._continue_first(brief, name)
        else:
            first = yield from self._ask_first(brief, name)
        if first.fault:
            return first
        turns = list(first.turns)
        history = list(brief.system)
        for number in range(brief.follow_ups):
            turn_name = f"{name} {number}"
            if method is Method.CONTINUING:
                history.append(_user(turns[-1]))
                history.append((yield from self._begin_answer(brief, history, turn_name)))
                follow_up = yield from self._continue(brief, history, turn_name)
            else:
                follow_up = yield from self._ask(brief, _follow_up_question(turns), turn_name)
            if follow_up.fault or follow_up.turns[0] in turns:
                break
            turns += follow_up.turns
        return Try(turns)

    # Continuing

    def _continue_first(self, brief: Brief, name: str) -> Steps:
        brief = self._fitted(brief)
        shown = [_user(text) for text in brief.shown]
        system = brief.system
        if brief.wish and not system:
            steering = f"You are a helpful assistant. The user's message is {brief.wish}."
            system = [{"role": "system", "content": steering}]
        # Some templates insist that the roles alternate, and some take no system prompt.
        alternating = [message for user in shown for message in (user, _SHORT_ANSWER)]
        for history in ([*system, *shown], [*brief.system, *alternating]):
            written = yield from self._continue(brief, history, name)
            if written.fault is not Fault.REFUSED:
                break
        return written

    def _continue(self, brief: Brief, history: list[Message], name: str) -> Steps:
        try:
            template, _ = self._requests.template.for_record(brief.template_args)
            chat = template.render([*history, _user(INPUT)], brief.tools, prompt=True)
        except TemplateRejection as error:
            return Try([str(error)], Fault.REFUSED)
        opening, found, closing = chat.rpartition(INPUT)
        # A space belongs to the token that follows it.
        (ids,) = encode(self._tokenizer, [opening.rstrip(" ")])
        limit = min(self._limit(brief), self._requests.context_tokens - len(ids))
        if not found or not ids or limit < 1:
            return Try(["the template or the context has no room for a user's turn"], Fault.REFUSED)
        seed = xxhash.xxh64_intdigest(name.encode()) >> 1
        response = yield Request(history, brief.tools, brief.template_args, ids, limit, seed)
        if isinstance(response, Refusal):
            return Try([response.reason], Fault.REFUSED)
        written = response.message["token_ids"]
        text = self._parser.decode(written[:-1] if response.stopped else written)
        # In some templates a user's turn ends with a mark at which decoding does not stop.
        text, mark, _ = text.partition(self._end_mark(closing))
        return self._judged(text, response.stopped or bool(mark), brief)

    def _end_mark(self, closing: str) -> str:
        """The start of ``closing``, which is all that the template puts after a user's turn."""
        first_line = closing.strip().partition("\n")[0] or INPUT
        return next(filter(first_line.startswith, self._special_tokens), first_line)

    def _begin_answer(
        self, brief: Brief, history: list[Message], name: str
    ) -> Generator[Request, Response | Refusal, Message]:
        arguments = brief.template_args | self._no_reasoning
        request = self._requests.build(list(history), brief.tools, arguments, name)
        if isinstance(request, Refusal):
            return _SHORT_ANSWER
        limit = min(request.max_new_tokens, _ANSWER_TOKENS)
        response = yield replace(request, max_new_tokens=limit)
        if isinstance(response, Refusal):
            return _SHORT_ANSWER
        text = self._parser.trim(response, request.prompt_ids).message["content"]
        if not response.stopped:
            # After half a sentence, the user's turn would finish that.
            text = text[: max(map(text.rfind, ".!?。\n")) + 1]
        return {"role": "assistant", "content": text.strip()} if text.strip() else _SHORT_ANSWER

    # Asking

    def _ask_first(self, brief: Brief, name: str) -> Steps:
        brief = self._fitted(brief)
        return (yield from self._ask(brief, _first_question(brief), name))

    def _ask(self, brief: Brief, question: str, name: str) -> Steps:
        request = self._requests.build([_user(question)], None, self._no_reasoning, name)
        if isinstance(request, Refusal):
            return Try([request.reason], Fault.REFUSED)
        room = self._requests.context_tokens - len(request.prompt_ids)
        limit = min(self._limit(brief) + self._reasoning_tokens, room)
        response = yield replace(request, max_new_tokens=limit)
        if isinstance(response, Refusal):
            return Try([response.reason], Fault.REFUSED)
        response = self._parser.trim(response, request.prompt_ids)
        reply = response.message["content"]
        if _ONLY_THE_MESSAGE in reply:
            return Try([reply], Fault.ANSWER)
        has_ended = response.stopped or "</prompt>" in reply
        return self._judged(_unwrapped(reply, brief.shown), has_ended, brief)

    # Both

    def _fitted(self, brief: Brief) -> Brief:
        """Show fewer examples, if they and the new turn would take most of the context."""
        room = self._requests.context_tokens * 3 // 4
        while len(brief.shown) > 1:
            if sum(map(self._length, brief.shown)) + self._limit(brief) <= room:
                break
            brief = replace(brief, shown=brief.shown[1:])
        return brief

    def _limit(self, brief: Brief) -> int:
        if not brief.shown:
            return _BROAD_TOKENS
        return 2 * max(map(self._length, brief.shown)) + _SPARE_TOKENS

    def _judged(self, text: str, has_ended: bool, brief: Brief) -> Try:
        text = text.strip()
        fault = find_fault(text, brief.shown)
        if not has_ended and fault is not Fault.LOOP:
            fault = Fault.ENDLESS
        if not fault and any(token in text for token in self._special_tokens):
            fault = Fault.MARKUP
        return Try([text], fault)


def _user(text: str) -> Message:
    return {"role": "user", "content": text}


def _quoted(messages: list[str]) -> str:
    return "\n\n".join(f"<prompt>\n{text}\n</prompt>" for text in messages)


def _first_question(brief: Brief) -> str:
    parts = []
    instructions = "\n".join(message["content"] for message in brief.system)
    if instructions:
        parts.append(
            f"An AI assistant has these instructions:\n{instructions[:_QUOTED_CHARACTERS]}"
        )
    if brief.tools:
        tools = json.dumps(brief.tools, ensure_ascii=False, default=str)
        parts.append(f"An AI assistant has these tools:\n{tools[:_QUOTED_CHARACTERS]}")
    if brief.shown:
        parts.append(f"Here are prompts that users gave an AI assistant:\n\n{_quoted(brief.shown)}")
        wish = (
            "Invent another prompt like these, with the same language, style and length, "
            "but about something entirely different. It must be complete in itself."
        )
    else:
        wish = f"Invent a specific prompt that a user might give an AI assistant: {brief.wish}."
    return "\n\n".join([*parts, f"{wish} {_ONLY_THE_MESSAGE}"])


def _follow_up_question(turns: list[str]) -> str:
    return (
        f"A user sent this to an AI assistant, and got an answer:\n\n{_quoted(turns)}\n\n"
        f"Write a short follow-up that the user sends next, in the same language. "
        f"{_ONLY_THE_MESSAGE}"
    )


def _unwrapped(reply: str, shown: list[str]) -> str:
    """The message in a reply, without an introduction or quotes that the examples do not have."""
    text = reply.strip()
    if "<prompt>" in text:
        return text.partition("<prompt>")[2].partition("</prompt>")[0]
    if not any(map(_PREAMBLE.match, shown)):
        text = _PREAMBLE.sub("", text).strip()
    quoted = _IN_QUOTES.fullmatch(text)
    return quoted[1] if quoted else text
