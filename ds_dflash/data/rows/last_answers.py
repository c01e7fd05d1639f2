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

from ds_dflash.data.conversations.conversation import BadRecord, Conversation, Message
from ds_dflash.data.rows.hashes import HashIndex
from ds_dflash.data.rows.requests import Kin

_DISTINCTIVE_TURN_CHARS = 200
"""A question and answer this long identify a conversation, even after a client has dropped its older turns."""
_DISTINCTIVE_ANSWER_CHARS = 20
"""A shorter answer, such as the name of a class, recurs without its prompt being a repeat."""


class _Answer(NamedTuple):
    """Hashes of an answer with the turns before it. System messages are left out, as they often hold the time."""

    place: int
    """Among the messages."""
    whole: int
    visible: int
    """Without its reasoning."""
    turn: int | None
    """As ``visible``, but from the last question on. None unless that is distinctive."""
    chars: int


class LastAnswers:
    """The last answer of each record."""

    def __init__(self, records: Iterable[Conversation | BadRecord]) -> None:
        supervised = array("Q")
        # These two have an entry for each record, and 0 where there is none.
        chats = array("Q")
        turns = array("Q")
        for record in records:
            chats.append(0)
            turns.append(0)
            if isinstance(record, BadRecord) or record.rejected:
                continue
            messages = record.messages or record.readable_copy
            last = max(_answers(messages), default=None)
            if last is None:
                continue
            chats[-1] = last.visible
            turns[-1] = last.turn or 0
            if last.place >= record.history and messages[last.place].get("weight") != 0:
                supervised.extend([last.whole, last.visible])
        self._supervised = HashIndex(supervised)
        self._chats = HashIndex(chats)
        self._turns = HashIndex(turns)

    def place(self, record: Conversation) -> tuple[Conversation, Kin]:
        """The record, in which the answers that other records end with are context, and those that it belongs with."""
        answers = list(_answers(record.messages or record.readable_copy))
        if not answers:
            return record, Kin()
        *earlier, last = answers
        messages = list(record.messages)
        for answer, found in zip(
            earlier, self._supervised.find([answer.whole for answer in earlier]), strict=True
        ):
            if found >= 0 and messages:
                messages[answer.place] = messages[answer.place] | {"weight": 0}
        extends = _last_found(self._chats, [answer.visible for answer in earlier])
        if extends < 0 and (record.history or record.readable_copy):
            extends = _last_found(self._turns, [answer.turn for answer in earlier if answer.turn])
        repeats = (
            _last_found(self._chats, [last.visible])
            if last.chars >= _DISTINCTIVE_ANSWER_CHARS
            else -1
        )
        return replace(record, messages=messages), Kin(extends, repeats)


def _last_found(index: HashIndex, hashes: list[int]) -> int:
    found = index.find(hashes)
    found = found[found >= 0]
    return int(found[-1]) if len(found) else -1


def _answers(messages: Sequence[Message]) -> Iterator[_Answer]:
    chat = turn = turn_chars = 0
    for place, message in enumerate(messages):
        role = message["role"]
        if role == "system":
            continue
        if role == "user":
            turn = turn_chars = 0
        # Reasoning may also stand at the start of the content.
        visible = (
            message["content"].rpartition("</think>")[2]
            if role == "assistant"
            else message["content"]
        )
        said = _said(message, visible)
        before = chat
        chat = _hash(said, chat)
        turn = _hash(said, turn)
        turn_chars += len(said)
        if role == "assistant":
            whole = _hash(
                message.get("reasoning_content", "") + _said(message, message["content"]), before
            )
            yield _Answer(
                place,
                whole,
                chat,
                turn if turn_chars >= _DISTINCTIVE_TURN_CHARS else None,
                len(visible),
            )


def _said(message: Message, content: str) -> str:
    """Without what clients change as they send a message back: outer spaces, and the ids of calls."""
    calls = [json.dumps(call["function"], sort_keys=True) for call in message.get("tool_calls", ())]
    return "\0".join([message["role"], content.strip(), *calls])


def _hash(text: str, before: int) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass"), before)
