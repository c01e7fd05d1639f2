"""Finding which record continues which, by their messages.

In a server's log, a record continues another if its messages start with that one's. Token ids
cannot show this: a client sends earlier answers back without their reasoning, and many chat
templates render them differently from how they were written.

A message with ``weight: 0`` is context and is not supervised. Nor are a record's first ``history``
messages, which the logged request carried.
"""

import json
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import xxhash

from ds_dflash.data.conversations.conversation import BadRecord, Conversation, Message, images_in
from ds_dflash.data.hashes import HashIndex

_DISTINCTIVE_TURN_CHARS = 200
"""A question and answer this long identify a conversation, even without its older turns."""
_DISTINCTIVE_ANSWER_CHARS = 20
"""A shorter answer, such as the name of a class, recurs without its prompt being a repeat."""


class RecordLinks(NamedTuple):
    """The records that a record belongs with by its messages. Each is a record's number, or -1."""

    extends: int = -1
    """The nearest record that it continues."""
    repeats: int = -1
    """The first record with the same questions and answers, whatever the system prompt."""


class _AnswerHashes(NamedTuple):
    """Hashes of an answer with the turns before it.

    System messages are left out, as they often hold the time.
    """

    position: int
    """The answer's index among the messages."""
    whole: int
    """The hash with the answer's reasoning."""
    visible: int
    """The hash without it."""
    turn: int | None
    """Like ``visible``, but from the last question on. None below ``_DISTINCTIVE_TURN_CHARS``."""
    chars: int
    """The length of the answer without its reasoning."""


class ContinuationIndex:
    """An index of all records by the answer with which each ends."""

    def __init__(self, records: Iterable[Conversation | BadRecord]) -> None:
        supervised = array("Q")
        # `chats` and `turns` hold the `visible` and `turn` hashes of each record's last answer, or
        # 0 where there is none, so a position in them is a record's number.
        chats = array("Q")
        turns = array("Q")
        for record in records:
            chats.append(0)
            turns.append(0)
            if isinstance(record, BadRecord) or record.rejected:
                continue
            # A record of token ids may have its chat beside them, as `readable_copy`.
            messages = record.messages or record.readable_copy
            last = max(_answers(messages), default=None)
            if last is None:
                continue
            chats[-1] = last.visible
            turns[-1] = last.turn or 0
            if last.position >= record.history and messages[last.position].get("weight") != 0:
                supervised.extend([last.whole, last.visible])
        self._supervised = HashIndex(supervised)
        self._chats = HashIndex(chats)
        self._turns = HashIndex(turns)

    def link(self, record: Conversation) -> tuple[Conversation, RecordLinks]:
        """Find the records that this one belongs with.

        In the record that is returned, the answers that other records end with are not supervised.
        """
        answers = list(_answers(record.messages or record.readable_copy))
        if not answers:
            return record, RecordLinks()
        *earlier, last = answers
        messages = list(record.messages)
        supervised_elsewhere = self._supervised.find([answer.whole for answer in earlier]) >= 0
        for answer, elsewhere in zip(earlier, supervised_elsewhere, strict=True):
            if elsewhere and messages:
                messages[answer.position] = messages[answer.position] | {"weight": 0}
        extends = _last_found(self._chats, [answer.visible for answer in earlier])
        if extends < 0 and (record.history or record.readable_copy):
            # The client may have dropped the older turns.
            extends = _last_found(self._turns, [answer.turn for answer in earlier if answer.turn])
        repeats = -1
        if last.chars >= _DISTINCTIVE_ANSWER_CHARS:
            repeats = _last_found(self._chats, [last.visible])
        return replace(record, messages=messages), RecordLinks(extends, repeats)


def _last_found(index: HashIndex, hashes: list[int]) -> int:
    """Return the record of the last of these hashes that the index has, or -1."""
    found = index.find(hashes)
    found = found[found >= 0]
    return int(found[-1]) if len(found) else -1


def _answers(messages: Sequence[Message]) -> Iterator[_AnswerHashes]:
    chat = 0
    turn = 0
    turn_chars = 0
    for position, message in enumerate(messages):
        role = message["role"]
        if role == "system":
            continue
        if role == "user":
            turn = 0
            turn_chars = 0
        visible = message["content"]
        if role == "assistant":
            # Reasoning may also stand at the start of the content.
            visible = visible.rpartition("</think>")[2]
        said = _canonical(message, visible)
        before = chat
        chat = _hash(said, chat)
        turn = _hash(said, turn)
        turn_chars += len(said)
        if role == "assistant":
            reasoning = message.get("reasoning_content", "")
            whole = _hash(reasoning + _canonical(message, message["content"]), before)
            distinctive_turn = turn if turn_chars >= _DISTINCTIVE_TURN_CHARS else None
            yield _AnswerHashes(position, whole, chat, distinctive_turn, len(visible))


def _canonical(message: Message, content: str) -> str:
    """Return a message as text, without the outer spaces and call ids that clients change."""
    calls = [json.dumps(call["function"], sort_keys=True) for call in message.get("tool_calls", ())]
    images = images_in([message]) if "parts" in message else ()
    return "\0".join([message["role"], content.strip(), *calls, *images])


def _hash(text: str, before: int) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass"), before)
