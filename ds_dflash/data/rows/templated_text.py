"""Records whose text has been through a chat template already, turned back into the chats that they stand for."""

import re
from dataclasses import replace
from functools import cached_property
from typing import Any

from ds_dflash.config.data import DataConfig
from ds_dflash.data.conversations.conversation import BadRecord, Conversation, Message
from ds_dflash.data.files.records import RecordError
from ds_dflash.data.rows.chat_forms import (
    ENDED,
    KNOWN_FORMS,
    LEAD,
    PROMPT,
    PROMPT_END,
    OwnForm,
    Parsed,
)
from ds_dflash.data.rows.chat_template import Template, TemplateRejection

UNKNOWN_FORM = (
    "it is a chat that has been through a template already, and its turns cannot be read back for certain; "
    "give it as messages"
)
_BARRED = r"<[|\uff5c][^<>\s]{1,48}>|<[^<>\s]{1,48}\|>"
_CHAT_MARK = (
    rf"(?:{_BARRED}|</?s>|<(?:start|end)_of_turn>|<</?SYS>>|</?tool_(?:call|response)>"
    r"|\[/?(?:INST|THINK|SYSTEM_PROMPT|AVAILABLE_TOOLS|TOOL_CALLS|TOOL_RESULTS)\])"
)
_HAS_MARK = re.compile(_CHAT_MARK)
_STARTS_WITH_MARK = re.compile(LEAD + _CHAT_MARK)
_ENDS_WITH_MARK = re.compile(rf"{_CHAT_MARK}\w*{PROMPT_END}")
_END_CHARS = 128
_HEADER = r"(?:<[|\uff5c][^<>\s]{0,32}?|(?:[|\uff5c]|turn)>)"
_USER_HEADER = re.compile(rf"{_HEADER}(?:user|human|prompter)|\[INST\]", re.IGNORECASE)
_ANSWER_HEADER = re.compile(rf"{_HEADER}(?:assistant|model|chatbot|bot)|\[/INST\]", re.IGNORECASE)


class TemplatedText:
    def __init__(self, tokenizer: Any, config: DataConfig) -> None:
        self._template = Template(tokenizer, config)
        self._bos = tokenizer.bos_token or ""
        self._eos = tokenizer.eos_token or ""
        self._system = config.system

    def as_chat(self, record: Conversation | BadRecord) -> Conversation | BadRecord:
        """The record itself, unless it is a text, a prompt or a chat's only question that holds a rendered chat."""
        # What `generate` wrote names its tokenizer, and has each prompt as the target was given it.
        if isinstance(record, BadRecord) or record.tokenizer:
            return record
        try:
            return (
                self._from_messages(record)
                if record.text is None
                else self._from_text(record, record.text)
            )
        except RecordError as error:
            return BadRecord(record.location, str(error))

    def _from_text(self, record: Conversation, text: str) -> Conversation:
        # Under DeepSeek's template only the first token opens a system prompt, and texts are often stored without it.
        parsed = self._parse(text) or self._parse(self._bos + text)
        if parsed is None and _looks_like_chat(text):
            raise RecordError(UNKNOWN_FORM)
        if parsed is None or (parsed.ending == "user" and not _looks_like_chat(text)):
            return record
        system = [{"role": "system", "content": self._system}] if self._system else []
        return replace(record, text=None, messages=_after_system(system, _whole_chat(parsed)))

    def _from_messages(self, record: Conversation) -> Conversation:
        system = [message for message in record.messages[:1] if message["role"] == "system"]
        turns = record.messages[len(system) :]
        if [message["role"] for message in turns] not in (["user"], ["user", "assistant"]):
            return record
        text = turns[0]["content"]
        if (
            system
            and _STARTS_WITH_MARK.match(system[0]["content"])
            and _STARTS_WITH_MARK.match(text)
        ):
            text = system.pop()["content"] + text
        parsed = self._parse(text)
        # A question that only starts by quoting a template goes on in the user's own words.
        if parsed is None or parsed.ending == "user":
            if _looks_like_chat(text) and _ENDS_WITH_MARK.search(text[-_END_CHARS:]):
                raise RecordError(UNKNOWN_FORM)
            return record
        if len(turns) == 1:
            messages = _after_system(system, _whole_chat(parsed))
        elif parsed.ending == ENDED and parsed.messages[-1]["role"] == "assistant":
            return record  # A finished chat is no prompt: the answer is about it.
        else:
            messages = _after_system(system, self._answered(text, parsed, turns[1]))
        return replace(
            record, messages=messages, history=len(messages) - 1 if record.history else 0
        )

    def _answered(self, prompt: str, parsed: Parsed, answer: Message) -> list[Message]:
        """The prompt's messages and the answer, which may have the marks that go on from the prompt's."""
        is_begun = parsed.ending not in (ENDED, PROMPT)
        history = parsed.messages[:-1] if is_begun else parsed.messages
        if is_begun and parsed.ending == "assistant":
            answer = {**answer, "prefill": parsed.messages[-1]["content"]}
        elif is_begun:
            raise RecordError(UNKNOWN_FORM)
        elif not _HAS_MARK.search(answer["content"]) and not self._has_own_closing(
            answer["content"]
        ):
            return [*history, answer]
        whole = self._parse(prompt + answer["content"])
        if whole is None or len(whole.messages) != len(history) + 1:
            raise RecordError(UNKNOWN_FORM)
        read = _whole_chat(whole)[-1] if answer.get("stopped") is False else whole.messages[-1]
        if whole.ending == "reasoning" and answer.get("stopped", True):
            # The prompt opened the reasoning, and the answer was stored without any.
            read = {"content": answer["content"]}
        return [*history, answer | read]

    def _parse(self, text: str) -> Parsed | None:
        """The chat, if the text is one in a form that leaves no doubt about its turns."""
        own = self._own.parse(text)
        if own and self._is_sound(own, text):
            return own
        if not _STARTS_WITH_MARK.match(text):
            return None
        for form in KNOWN_FORMS:
            parsed = form.parse(text)
            if parsed and not _has_marks(parsed):
                return parsed
        return None

    def _has_own_closing(self, text: str) -> bool:
        return any(closing in text for closing in self._own.turn_closings)

    def _is_sound(self, parsed: Parsed, text: str) -> bool:
        if any(map(self._has_own_closing, _texts(parsed))):
            return False
        if not _has_marks(parsed):
            return True
        # Marks inside the messages, such as those of tool calls, must be this very template's.
        try:
            rendered = self._template.render(parsed.messages, None, prompt=parsed.ending == PROMPT)
        except TemplateRejection:
            return False
        return text.strip().removeprefix(self._bos).removesuffix(self._eos).strip() in rendered

    @cached_property
    def _own(self) -> OwnForm:
        return OwnForm(self._template, self._bos, self._eos)


def _whole_chat(parsed: Parsed) -> list[Message]:
    if parsed.ending == "reasoning":
        return [*parsed.messages[:-1], parsed.messages[-1] | {"stopped": False}]
    return parsed.messages


def _after_system(system: list[Message], messages: list[Message]) -> list[Message]:
    return messages if messages[0]["role"] == "system" else system + messages


def _texts(parsed: Parsed) -> list[str]:
    return [
        message.get("reasoning_content", "") + message["content"] for message in parsed.messages
    ]


def _has_marks(parsed: Parsed) -> bool:
    return any(map(_HAS_MARK.search, _texts(parsed)))


def _looks_like_chat(text: str) -> bool:
    return bool(
        _STARTS_WITH_MARK.match(text) and _USER_HEADER.search(text) and _ANSWER_HEADER.search(text)
    )
