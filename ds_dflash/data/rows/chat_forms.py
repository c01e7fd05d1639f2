"""Reading a rendered chat back into messages, by the separators that a template puts between their texts."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from ds_dflash.data.conversations.conversation import Message
from ds_dflash.data.rows.chat_template import Template, TemplateRejection
from ds_dflash.data.rows.marks import TAG
from ds_dflash.errors import UserError

START = "start"
ENDED = "ended"
"""The text ends with a closed turn."""
PROMPT = "prompt"
"""The text ends with the opening of an answer."""
_BOS = r"(?:<s>|<bos>|<BOS_TOKEN>|<\|(?:begin_of_text|startoftext|endoftext)\|>|<\uff5cbegin\u2581of\u2581sentence\uff5c>)"
LEAD = rf"\s*(?:(?:{_BOS}|\[gMASK\]<sop>)\s*)*"
_EOS = r"(?:</s>|<eos>|<\|(?:end_of_text|endoftext)\|>)"
_TRAIL = rf"\s*(?:{_EOS}\s*)*\Z"
PROMPT_END = r"\s*(?:<think>\s*)?(?:</think>\s*)?\Z"
"""What may follow the header of an answer in a prompt."""
_NO_THOUGHT = r"(?:\s*(?:<think>\s*)?</think>)?"
_DATE = re.compile(r"\d{4}-\d\d-\d\d|\d\d? [A-Z][a-z]+ \d{4}|[A-Z][a-z]+ \d\d?, \d{4}")
_PROBE = re.compile("Probe(system|user|tool|reasoning|assistant)7f3a")


class Separator(NamedTuple):
    """What stands between two texts. Each side is a role, ``reasoning``, or one of the text's two ends."""

    before: str
    pattern: str
    after: str


class Parsed(NamedTuple):
    messages: list[Message]
    ending: str
    """``ENDED``, ``PROMPT``, or else the side that the text breaks off in."""


class ChatForm:
    """Where several separators match at one place, the earlier in ``separators`` wins."""

    def __init__(self, separators: Iterable[Separator], trims: bool) -> None:
        self._trims = trims
        self._next: dict[str, list[Separator]] = defaultdict(list)
        for separator in separators:
            self._next[separator.before].append(separator)
        self._finders = {
            side: re.compile("|".join(f"({separator.pattern})" for separator in following))
            for side, following in self._next.items()
        }

    def parse(self, text: str) -> Parsed | None:
        """None unless the text starts as a chat of this form does, and goes on to a user's turn."""
        found = self._finders[START].match(text) if START in self._finders else None
        side = START
        pieces = []
        while found and found.lastindex:
            side = self._next[side][found.lastindex - 1].after
            start = found.end()
            found = self._finders[side].search(text, start) if side in self._finders else None
            piece = text[start : found.start() if found else None]
            if self._trims:
                piece = piece.strip() if found else piece.lstrip()
            if side not in (ENDED, PROMPT):
                pieces.append((side, piece))
        if side in ("reasoning", "assistant") and not pieces[-1][1]:
            pieces.pop()
            side = PROMPT
        if all(role != "user" for role, _ in pieces):
            return None
        return Parsed(_messages(pieces), side)


def _messages(pieces: list[tuple[str, str]]) -> list[Message]:
    messages: list[Message] = []
    previous = START
    for side, text in pieces:
        if side == "reasoning":
            messages.append({"role": "assistant", "content": "", "reasoning_content": text})
        elif previous == "reasoning":
            messages[-1]["content"] = text
        elif text or side != "system":
            messages.append({"role": side, "content": text})
        previous = side
    return messages


class OwnForm(ChatForm):
    """The form of the target's template, found by rendering some short chats."""

    def __init__(self, template: Template, bos: str, eos: str) -> None:
        found = dict.fromkeys(
            separator for text, ending in _trials(template) for separator in _between(text, ending)
        )
        # A template with no system turn puts that text into the user's, where it may as well stay.
        has_system = any(before == "system" and text.strip() for before, text, _ in found)
        usable = [
            each
            for each in found
            if each.pattern.strip() and (has_system or each.after != "system")
        ]
        usable.sort(key=lambda each: (each.after not in (ENDED, PROMPT), -len(each.pattern)))
        super().__init__(
            (each._replace(pattern=_pattern(each, bos, eos)) for each in usable), trims=False
        )
        closings = (
            re.search(TAG, text) for before, text, _ in usable if before not in (START, "reasoning")
        )
        self.turn_closings = {closing[0] for closing in closings if closing}
        """In a message's text, one of these shows that a turn was not told from the next."""


def _trials(template: Template) -> Iterator[tuple[str, str]]:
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
        # A template need not take every chat. One that is missing or broken is reported where it is needed.
        with suppress(TemplateRejection, UserError):
            text = template.render(chat, None, prompt=ending == PROMPT)
            if [side for side in _PROBE.findall(text) if side != "reasoning"] == [
                each["role"] for each in chat
            ]:
                yield text, ending


def _between(text: str, ending: str) -> Iterator[Separator]:
    """With literal text in place of patterns."""
    pieces = [START, *_PROBE.split(text), ending]
    for place in range(1, len(pieces), 2):
        yield Separator(*pieces[place - 1 : place + 2])


def _pattern(separator: Separator, bos: str, eos: str) -> str:
    """It lets the date differ, and whoever stored the text add or remove the tokens at its two ends."""
    text = separator.pattern
    lead = trail = ""
    if separator.before == START:
        text = text.removeprefix(bos).lstrip() or text
        lead = rf"(?:{re.escape(bos)})?{LEAD}"
    if separator.after in (ENDED, PROMPT):
        text = text.rstrip().removesuffix(eos).rstrip() or text.rstrip()
        trail = rf"(?:\s*{re.escape(eos)})?{_TRAIL}"
    return lead + f"(?:{_DATE.pattern})".join(map(re.escape, _DATE.split(text))) + trail


def _turns(header: str, closing: str, names: str = "system user assistant") -> ChatForm:
    """A form in which each turn has a header with the role's name in place of ``ROLE``."""
    system, user, assistant = (header.replace("ROLE", name) for name in names.split())
    then = rf"(?:(?:{closing})\s*)?"
    separators = [
        Separator(START, LEAD + system, "system"),
        Separator(START, LEAD + user, "user"),
        Separator("system", then + user, "user"),
        Separator("user", then + assistant + PROMPT_END, PROMPT),
        Separator("user", then + assistant + _NO_THOUGHT, "assistant"),
        Separator("user", f"(?:{closing}){_TRAIL}", ENDED),
        Separator("assistant", then + user + _TRAIL, ENDED),
        Separator("assistant", rf"{then}(?:{_BOS}\s*)?{user}", "user"),
        Separator("assistant", rf"(?:{closing})(?:\s*{assistant})?{_TRAIL}", ENDED),
    ]
    return ChatForm(separators, trims=True)


_INSTRUCTIONS = [
    Separator(START, rf"{LEAD}(?:\[INST\]\s*<<SYS>>|\[SYSTEM_PROMPT\])", "system"),
    Separator(START, rf"{LEAD}\[INST\]", "user"),
    Separator("system", r"<</SYS>>|\[/SYSTEM_PROMPT\]\s*\[INST\]", "user"),
    Separator("user", r"\[/INST\]", "assistant"),
    Separator("assistant", r"(?:</s>\s*)?(?:<s>\s*)?\[INST\]", "user"),
    Separator("assistant", f"</s>{_TRAIL}", ENDED),
]
KNOWN_FORMS = (
    _turns(r"<\|im_start\|>ROLE(?:\n|<\|im_sep\|>|\Z)", r"<\|im_end\|>"),  # Qwen, SmolLM, Phi-4
    _turns(r"<\|start_header_id\|>ROLE<\|end_header_id\|>", r"<\|eot_id\|>"),  # Llama 3
    _turns(r"<\|header_start\|>ROLE<\|header_end\|>", r"<\|eot\|>"),  # Llama 4
    _turns(r"<start_of_turn>ROLE\b", "<end_of_turn>", "system user model"),  # Gemma
    _turns(r"<\|turn>ROLE\b", r"<turn\|>", "system user model"),  # Gemma 4
    _turns(r"<\|ROLE\|>", r"<\|end\|>|</s>|<\|endoftext\|>"),  # Phi-3, Zephyr, Tulu, GLM
    _turns(r"<\|start_of_role\|>ROLE<\|end_of_role\|>", r"<\|end_of_text\|>"),  # Granite
    _turns(
        r"<\|START_OF_TURN_TOKEN\|><\|ROLE_TOKEN\|>",
        r"<\|END_OF_TURN_TOKEN\|>",
        "SYSTEM USER CHATBOT",
    ),  # Cohere
    _turns(
        "<\uff5cROLE\uff5c>", "<\uff5cend\u2581of\u2581sentence\uff5c>", "System User Assistant"
    ),  # DeepSeek
    ChatForm(_INSTRUCTIONS, trims=True),  # Llama 2, Mistral
)
