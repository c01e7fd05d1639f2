"""Recovering the messages from text that has been through a chat template already.

A chat format is the set of separators that a template puts between the messages' texts. The
target's own format is found by rendering probes (short chats with placeholders for their texts),
and those of well-known model families are listed here. A marker is a control string of a template,
such as ``<|im_end|>``, and a header is the text that opens a turn and names its role.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from ds_dflash.config.data import DataConfig
from ds_dflash.data.conversations.conversation import BadRecord, Conversation, Message, images_in
from ds_dflash.data.files.records import RecordError
from ds_dflash.data.template.answer_layout import TAG
from ds_dflash.data.template.chat_template import Template, TemplateRejection
from ds_dflash.errors import UserError

START = "start"
"""The parser's first state. The others are the roles, ``reasoning``, ``ENDED``, ``PROMPT``."""
ENDED = "ended"
"""The text ends with a closed turn."""
PROMPT = "prompt"
"""The text ends with the opening of an answer."""
_BOS = (
    r"(?:<s>|<bos>|<BOS_TOKEN>|<\|(?:begin_of_text|startoftext|endoftext)\|>"
    r"|<\uff5cbegin\u2581of\u2581sentence\uff5c>)"
)
_LEAD = rf"\s*(?:(?:{_BOS}|\[gMASK\]<sop>)\s*)*"
"""What may stand before a chat's first turn."""
_EOS = r"(?:</s>|<eos>|<\|(?:end_of_text|endoftext)\|>)"
_TRAIL = rf"\s*(?:{_EOS}\s*)*\Z"
"""What may stand after its last turn."""
_PROMPT_END = r"\s*(?:<think>\s*)?(?:</think>\s*)?\Z"
"""What may follow the header of an answer in a prompt."""
_NO_THOUGHT = r"(?:\s*(?:<think>\s*)?</think>)?"
"""The empty reasoning with which an answer may start when thinking is turned off."""
_DATE = re.compile(r"\d{4}-\d\d-\d\d|\d\d? [A-Z][a-z]+ \d{4}|[A-Z][a-z]+ \d\d?, \d{4}")
_PROBE = re.compile("Probe(system|user|tool|reasoning|assistant)7f3a")


class Separator(NamedTuple):
    """The pattern between two texts, with the parser's states before and after it."""

    before: str
    pattern: str
    after: str


class ParsedChat(NamedTuple):
    """The messages that were recovered from a text, and how that text ends."""

    messages: list[Message]
    ending: str
    """``ENDED``, ``PROMPT``, or else the role or ``reasoning`` in which the text breaks off."""


class ChatFormat:
    """A parser for the chats of one template.

    Where several separators match at one place, the earlier in ``separators`` wins. With ``trims``,
    white space around the messages' texts is removed.
    """

    def __init__(self, separators: Iterable[Separator], trims: bool) -> None:
        self._trims = trims
        self._next: dict[str, list[Separator]] = defaultdict(list)
        for separator in separators:
            self._next[separator.before].append(separator)
        # Each separator is one group of its state's pattern, so a match says which one it was.
        self._finders = {}
        for state, following in self._next.items():
            groups = [f"({separator.pattern})" for separator in following]
            self._finders[state] = re.compile("|".join(groups))

    def parse(self, text: str) -> ParsedChat | None:
        """Parse the text, or return None unless it starts in this format and has a user's turn."""
        found = self._finders[START].match(text) if START in self._finders else None
        state = START
        pieces = []
        while found and found.lastindex:
            state = self._next[state][found.lastindex - 1].after
            start = found.end()
            found = self._finders[state].search(text, start) if state in self._finders else None
            piece = text[start : found.start() if found else None]
            if self._trims:
                piece = piece.strip() if found else piece.lstrip()
            if state not in (ENDED, PROMPT):
                pieces.append((state, piece))
        if state in ("reasoning", "assistant") and not pieces[-1][1]:
            pieces.pop()
            state = PROMPT
        if all(role != "user" for role, _ in pieces):
            return None
        return ParsedChat(_messages(pieces), state)


def _messages(pieces: list[tuple[str, str]]) -> list[Message]:
    """Make messages of the parsed texts. Reasoning joins the answer that follows it."""
    messages: list[Message] = []
    previous = START
    for state, text in pieces:
        if state == "reasoning":
            messages.append({"role": "assistant", "content": "", "reasoning_content": text})
        elif previous == "reasoning":
            messages[-1]["content"] = text
        elif text or state != "system":
            messages.append({"role": state, "content": text})
        previous = state
    return messages


class TargetFormat(ChatFormat):
    """The format of the target's template, found by rendering some short chats."""

    def __init__(self, template: Template, bos: str, eos: str) -> None:
        separators: list[Separator] = []
        for text, ending in _probe_chats(template):
            separators += _separators_in(text, ending)
        found = dict.fromkeys(separators)
        # A template with no system turn puts that text into the user's, where it may as well stay.
        has_system = any(before == "system" and text.strip() for before, text, _ in found)
        usable = [
            each
            for each in found
            if each.pattern.strip() and (has_system or each.after != "system")
        ]
        # The separators that end the text come first, and then the longest.
        usable.sort(key=lambda each: (each.after not in (ENDED, PROMPT), -len(each.pattern)))
        super().__init__(
            (each._replace(pattern=_tolerant_pattern(each, bos, eos)) for each in usable),
            trims=False,
        )
        after_turns = [each.pattern for each in usable if each.before not in (START, "reasoning")]
        closings = (re.search(TAG, text) for text in after_turns)
        self.turn_closings = {closing[0] for closing in closings if closing}
        """The markers that close a turn. One inside a message shows that parsing missed a turn."""


def _probe_chats(template: Template) -> Iterator[tuple[str, str]]:
    """Yield each probe that the template renders with all its turns, and how that text ends."""
    system, user, tool, answer = (
        {"role": role, "content": f"Probe{role}7f3a"}
        for role in ("system", "user", "tool", "assistant")
    )
    reasoned = {**answer, "reasoning_content": "Probereasoning7f3a"}
    chats = [
        ([system, user], PROMPT),
        ([user], ENDED),
        ([user, answer, user], PROMPT),
        ([user, answer], ENDED),
        ([user, reasoned], ENDED),
        ([user, answer, tool, tool], PROMPT),
        ([user, answer, tool, answer], ENDED),
        ([user, answer, tool, reasoned], ENDED),
    ]
    for chat, ending in chats:
        # A template need not take every chat. A missing or broken one is reported where it is used.
        with suppress(TemplateRejection, UserError):
            text = template.render(chat, None, prompt=ending == PROMPT)
            roles = [state for state in _PROBE.findall(text) if state != "reasoning"]
            if roles == [message["role"] for message in chat]:
                yield text, ending


def _separators_in(text: str, ending: str) -> Iterator[Separator]:
    """Yield the separators of a rendered probe, with literal text in place of patterns."""
    pieces = [START, *_PROBE.split(text), ending]
    for place in range(1, len(pieces), 2):
        yield Separator(*pieces[place - 1 : place + 2])


def _tolerant_pattern(separator: Separator, bos: str, eos: str) -> str:
    """Make a pattern of a literal separator. Dates may differ, and BOS and EOS are optional."""
    text = separator.pattern
    lead = ""
    trail = ""
    if separator.before == START:
        text = text.removeprefix(bos).lstrip() or text
        lead = rf"(?:{re.escape(bos)})?{_LEAD}"
    if separator.after in (ENDED, PROMPT):
        text = text.rstrip().removesuffix(eos).rstrip() or text.rstrip()
        trail = rf"(?:\s*{re.escape(eos)})?{_TRAIL}"
    between_dates = map(re.escape, _DATE.split(text))
    return lead + f"(?:{_DATE.pattern})".join(between_dates) + trail


def _headed_format(header: str, closing: str, names: str = "system user assistant") -> ChatFormat:
    """Make a format in which each turn opens with the pattern ``header`` and ends with ``closing``.

    ``ROLE`` in the header stands for one of ``names``, the format's words for the three roles.
    """
    system, user, assistant = (header.replace("ROLE", name) for name in names.split())
    then = rf"(?:(?:{closing})\s*)?"
    separators = [
        Separator(START, _LEAD + system, "system"),
        Separator(START, _LEAD + user, "user"),
        Separator("system", then + user, "user"),
        Separator("user", then + assistant + _PROMPT_END, PROMPT),
        Separator("user", then + assistant + _NO_THOUGHT, "assistant"),
        Separator("user", f"(?:{closing}){_TRAIL}", ENDED),
        Separator("assistant", then + user + _TRAIL, ENDED),
        Separator("assistant", rf"{then}(?:{_BOS}\s*)?{user}", "user"),
        Separator("assistant", rf"(?:{closing})(?:\s*{assistant})?{_TRAIL}", ENDED),
    ]
    return ChatFormat(separators, trims=True)


_INST_SEPARATORS = [
    Separator(START, rf"{_LEAD}(?:\[INST\]\s*<<SYS>>|\[SYSTEM_PROMPT\])", "system"),
    Separator(START, rf"{_LEAD}\[INST\]", "user"),
    Separator("system", r"<</SYS>>|\[/SYSTEM_PROMPT\]\s*\[INST\]", "user"),
    Separator("user", r"\[/INST\]", "assistant"),
    Separator("assistant", r"(?:</s>\s*)?(?:<s>\s*)?\[INST\]", "user"),
    Separator("assistant", f"</s>{_TRAIL}", ENDED),
]
KNOWN_FORMATS = (
    # Qwen, SmolLM, Phi-4
    _headed_format(r"<\|im_start\|>ROLE(?:\n|<\|im_sep\|>|\Z)", r"<\|im_end\|>"),
    # Llama 3
    _headed_format(r"<\|start_header_id\|>ROLE<\|end_header_id\|>", r"<\|eot_id\|>"),
    # Llama 4
    _headed_format(r"<\|header_start\|>ROLE<\|header_end\|>", r"<\|eot\|>"),
    # Gemma
    _headed_format(r"<start_of_turn>ROLE\b", "<end_of_turn>", "system user model"),
    # Gemma 4
    _headed_format(r"<\|turn>ROLE\b", r"<turn\|>", "system user model"),
    # Phi-3, Zephyr, Tulu, GLM
    _headed_format(r"<\|ROLE\|>", r"<\|end\|>|</s>|<\|endoftext\|>"),
    # Granite
    _headed_format(r"<\|start_of_role\|>ROLE<\|end_of_role\|>", r"<\|end_of_text\|>"),
    # Cohere
    _headed_format(
        r"<\|START_OF_TURN_TOKEN\|><\|ROLE_TOKEN\|>",
        r"<\|END_OF_TURN_TOKEN\|>",
        "SYSTEM USER CHATBOT",
    ),
    # DeepSeek
    _headed_format(
        "<\uff5cROLE\uff5c>", "<\uff5cend\u2581of\u2581sentence\uff5c>", "System User Assistant"
    ),
    # Llama 2, Mistral
    ChatFormat(_INST_SEPARATORS, trims=True),
)


UNKNOWN_FORM = (
    "it is a chat that has been through a template already, and its turns cannot be read back for "
    "certain; give it as messages"
)
_MARKER_WITH_BAR = r"<[|\uff5c][^<>\s]{1,48}>|<[^<>\s]{1,48}\|>"
_CHAT_MARKER = (
    rf"(?:{_MARKER_WITH_BAR}|</?s>|<(?:start|end)_of_turn>|<</?SYS>>|</?tool_(?:call|response)>"
    r"|\[/?(?:INST|THINK|SYSTEM_PROMPT|AVAILABLE_TOOLS|TOOL_CALLS|TOOL_RESULTS)\])"
)
_HAS_MARKER = re.compile(_CHAT_MARKER)
_STARTS_WITH_MARKER = re.compile(_LEAD + _CHAT_MARKER)
_ENDS_WITH_MARKER = re.compile(rf"{_CHAT_MARKER}\w*{_PROMPT_END}")
_END_CHARS = 128
"""How much of a text's end is searched for a last marker."""
_HEADER = r"(?:<[|\uff5c][^<>\s]{0,32}?|(?:[|\uff5c]|turn)>)"
_USER_HEADER = re.compile(rf"{_HEADER}(?:user|human|prompter)|\[INST\]", re.IGNORECASE)
_ANSWER_HEADER = re.compile(rf"{_HEADER}(?:assistant|model|chatbot|bot)|\[/INST\]", re.IGNORECASE)


class TemplatedTextParser:
    """Turns the records that hold a rendered chat into records of messages."""

    def __init__(self, tokenizer: Any, config: DataConfig) -> None:
        self._template = Template(tokenizer, config)
        self._bos = tokenizer.bos_token or ""
        self._eos = tokenizer.eos_token or ""
        self._system = config.system

    def as_chat(self, record: Conversation | BadRecord) -> Conversation | BadRecord:
        """Return the record with the messages of the rendered chat that it holds.

        That chat may be the record's plain text, or its only user message. Any other record is
        returned as it is.
        """
        # A record from `generate` names its tokenizer, and has each prompt as the target got it.
        if isinstance(record, BadRecord) or record.tokenizer:
            return record
        try:
            if record.text is None:
                return self._from_messages(record)
            return self._from_text(record, record.text)
        except RecordError as error:
            return BadRecord(record.location, str(error))

    def _from_text(self, record: Conversation, text: str) -> Conversation:
        # Under DeepSeek's template only the BOS opens a system prompt, and texts are often stored
        # without it.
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
            and _STARTS_WITH_MARKER.match(system[0]["content"])
            and _STARTS_WITH_MARKER.match(text)
        ):
            text = system.pop()["content"] + text
        parsed = self._parse(text)
        # A question that only starts by quoting a template goes on in the user's own words.
        if parsed is None or parsed.ending == "user":
            if _looks_like_chat(text) and _ENDS_WITH_MARKER.search(text[-_END_CHARS:]):
                raise RecordError(UNKNOWN_FORM)
            return record
        if images_in(turns):
            # The text does not show for certain where the images belong.
            raise RecordError(UNKNOWN_FORM)
        if len(turns) == 1:
            messages = _after_system(system, _whole_chat(parsed))
        elif parsed.ending == ENDED and parsed.messages[-1]["role"] == "assistant":
            return record  # A finished chat is no prompt: the answer is about it.
        else:
            messages = _after_system(system, self._with_answer(text, parsed, turns[1]))
        # `history` counts the messages that a logged request carried, which are not supervised.
        return replace(
            record, messages=messages, history=len(messages) - 1 if record.history else 0
        )

    def _with_answer(self, prompt: str, parsed: ParsedChat, answer: Message) -> list[Message]:
        """Return the prompt's messages and the answer, whose text may hold further markers."""
        content = answer["content"]
        is_prefilled = parsed.ending not in (ENDED, PROMPT)
        history = parsed.messages[:-1] if is_prefilled else parsed.messages
        if is_prefilled and parsed.ending == "assistant":
            answer = {**answer, "prefill": parsed.messages[-1]["content"]}
        elif is_prefilled:
            raise RecordError(UNKNOWN_FORM)
        elif not _HAS_MARKER.search(content) and not self._has_turn_closing(content):
            return [*history, answer]
        whole = self._parse(prompt + content)
        if whole is None or len(whole.messages) != len(history) + 1:
            raise RecordError(UNKNOWN_FORM)
        read = _whole_chat(whole)[-1] if answer.get("stopped") is False else whole.messages[-1]
        if whole.ending == "reasoning" and answer.get("stopped", True):
            # The prompt opened the reasoning, and the answer was stored without any.
            read = {"content": content}
        return [*history, answer | read]

    def _parse(self, text: str) -> ParsedChat | None:
        """Parse the text, if it is a chat in a format that leaves no doubt about its turns."""
        own = self._target_format.parse(text)
        if own and self._is_unambiguous(own, text):
            return own
        if not _STARTS_WITH_MARKER.match(text):
            return None
        for chat_format in KNOWN_FORMATS:
            parsed = chat_format.parse(text)
            if parsed and not _has_markers(parsed):
                return parsed
        return None

    def _has_turn_closing(self, text: str) -> bool:
        return any(closing in text for closing in self._target_format.turn_closings)

    def _is_unambiguous(self, parsed: ParsedChat, text: str) -> bool:
        if any(map(self._has_turn_closing, _texts(parsed))):
            return False
        if not _has_markers(parsed):
            return True
        # Markers inside the messages, such as those of tool calls, must be this very template's.
        try:
            rendered = self._template.render(parsed.messages, None, prompt=parsed.ending == PROMPT)
        except TemplateRejection:
            return False
        return text.strip().removeprefix(self._bos).removesuffix(self._eos).strip() in rendered

    @cached_property
    def _target_format(self) -> TargetFormat:
        return TargetFormat(self._template, self._bos, self._eos)


def _whole_chat(parsed: ParsedChat) -> list[Message]:
    """Return the messages. An answer that is cut off in its reasoning gets ``stopped: False``."""
    if parsed.ending == "reasoning":
        return [*parsed.messages[:-1], parsed.messages[-1] | {"stopped": False}]
    return parsed.messages


def _after_system(system: list[Message], messages: list[Message]) -> list[Message]:
    """Put ``system`` before the messages, unless they have a system message of their own."""
    return messages if messages[0]["role"] == "system" else system + messages


def _texts(parsed: ParsedChat) -> list[str]:
    return [
        message.get("reasoning_content", "") + message["content"] for message in parsed.messages
    ]


def _has_markers(parsed: ParsedChat) -> bool:
    return any(map(_HAS_MARKER.search, _texts(parsed)))


def _looks_like_chat(text: str) -> bool:
    return bool(
        _STARTS_WITH_MARKER.match(text)
        and _USER_HEADER.search(text)
        and _ANSWER_HEADER.search(text)
    )
