"""Which record another goes on from, by their messages.

A client sends earlier answers back without their reasoning, and many templates show them otherwise than they were
written. So the ids of a request need not start with those of the one before, but its messages do.
"""

import json
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import xxhash

from ds_dflash.data.conversations.conversation import BadRow, Conversation, Message
from ds_dflash.data.rows.hashes import HashIndex

_DISTINCTIVE_CHARS = 200
"""A question and answer this long identify a conversation, even after a client has dropped its older turns."""


class _Answer(NamedTuple):
    """Hashes of an answer with the turns before it. System messages are left out, as they often hold the time."""

    place: int
    """Among the messages."""
    whole: int
    visible: int
    """Without its reasoning."""
    link: int
    """As ``visible``, but from the last question on if that is distinctive."""


class LastAnswers:
    """The last answer of each record."""

    def __init__(self, records: Iterable[Conversation | BadRow]) -> None:
        answers = array("Q")
        links = array("Q")
        for record in records:
            links.append(0)
            if isinstance(record, BadRow) or record.rejected:
                continue
            messages = record.messages or record.readable_copy
            last = max(_answers(messages), default=None)
            if last is None:
                continue
            links[-1] = last.link
            if last.place >= record.history and messages[last.place].get("weight") != 0:
                answers.extend([last.whole, last.visible])
        self._answers = HashIndex(answers)
        self._links = HashIndex(links)

    def place(self, record: Conversation) -> tuple[Conversation, int]:
        """The record with the answers that others end with as context, and the nearest such other's number, or -1."""
        earlier = list(_answers(record.messages or record.readable_copy))[:-1]
        if not earlier:
            return record, -1
        messages = list(record.messages)
        for answer, found in zip(earlier, self._answers.find([answer.whole for answer in earlier]), strict=True):
            if found >= 0 and messages:
                messages[answer.place] = messages[answer.place] | {"weight": 0}
        extended = self._links.find([answer.link for answer in earlier])
        extended = extended[extended >= 0]
        return replace(record, messages=messages), int(extended[-1]) if len(extended) else -1


def _answers(messages: Sequence[Message]) -> Iterator[_Answer]:
    chat = turn = turn_chars = 0
    for place, message in enumerate(messages):
        role = message["role"]
        if role == "system":
            continue
        if role == "user":
            turn = turn_chars = 0
        # Reasoning may also stand at the start of the content.
        visible = message["content"].rpartition("</think>")[2] if role == "assistant" else message["content"]
        said = _said(message, visible)
        before = chat
        chat = _hash(said, chat)
        turn = _hash(said, turn)
        turn_chars += len(said)
        if role == "assistant":
            whole = _hash(message.get("reasoning_content", "") + _said(message, message["content"]), before)
            yield _Answer(place, whole, chat, turn if turn_chars >= _DISTINCTIVE_CHARS else chat)


def _said(message: Message, content: str) -> str:
    """Without what clients change as they send a message back: outer spaces, and the ids of calls."""
    calls = [json.dumps(call["function"], sort_keys=True) for call in message.get("tool_calls", ())]
    return "\0".join([message["role"], content.strip(), *calls])


def _hash(text: str, before: int) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass"), before)
