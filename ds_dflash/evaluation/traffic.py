"""Finding the requests in records, and which of them are repeats or belong to one conversation.

A request is known by its *mark*, a hash of all that was said up to its end. A log's later line has
the marks of the earlier lines in its history.
"""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import xxhash

from ds_dflash.data.conversations.conversation import Conversation, Message, images_in, request_ends
from ds_dflash.data.tokens.incremental import reply_spans


@dataclass(frozen=True)
class RecordRequests:
    """Where a record's requests end."""

    lengths: list[int]
    """For each request, how many of the record's messages, ids or characters it has."""
    marks: list[int]
    """The mark of each request."""
    chain: list[int]
    """The marks of all its turns, also of those that it has only as history."""


def find_requests(record: Conversation) -> RecordRequests:
    """Find the requests that a record stands for. There is at least one."""
    if record.input_ids is not None:
        return _requests_of_ids(record, record.input_ids)
    if record.text is not None:
        mark = _hash(record.text)
        return RecordRequests([len(record.text)], [mark], [mark])
    turns = _turn_marks(record.messages)
    ends = _chat_request_ends(record)
    chain = [mark for end, mark in turns.items() if end <= ends[-1]]
    return RecordRequests([end + 1 for end in ends], [turns[end] for end in ends], chain)


def _requests_of_ids(record: Conversation, ids: list[int]) -> RecordRequests:
    starts = [start for start, _ in reply_spans(bytes(record.loss_mask or []))]
    # A span at the very start has no prompt.
    lengths = [start for start in starts if start] or starts or [len(ids)]
    marks = [_hash(json.dumps(ids[:length])) for length in lengths]
    # Ids do not show which turns are history, but the chat beside them does.
    chain = list(_turn_marks(record.readable_copy).values())
    return RecordRequests(lengths, marks, chain or marks)


def _chat_request_ends(record: Conversation) -> list[int]:
    """Return the index of each request's last message."""
    messages = record.messages
    if record.history == len(messages) and messages[-1]["role"] == "user":
        return [len(messages) - 1]
    ends = request_ends(messages)
    if not any(message["role"] == "assistant" for message in messages):
        return ends

    def was_answered(end: int) -> bool:
        answer = messages[end + 1]
        # The answers in a logged request's history, and those of weight 0, are only context.
        is_context = end + 1 < record.history or answer.get("weight") == 0
        return answer["role"] == "assistant" and not is_context

    return [*filter(was_answered, ends[:-1]), ends[-1]]


def _turn_marks(messages: Sequence[Message]) -> dict[int, int]:
    """Return the mark of each message of a user or a tool, by its index.

    Clients change the system prompt, the reasoning and the ids of calls when they send a chat
    again, so those are left out.
    """
    marks = {}
    mark = 0
    for index, message in enumerate(messages):
        if message["role"] == "system":
            continue
        text = message["content"].rpartition("</think>")[2].strip()
        calls = [call["function"] for call in message.get("tool_calls", ())]
        said = [message["role"], text, calls, *images_in([message])]
        mark = _hash(json.dumps(said, sort_keys=True), mark)
        if message["role"] != "assistant":
            marks[index] = mark
    return marks


def _hash(text: str, before: int = 0) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass"), before)


class Repeats:
    """Tells a new request from one that another record holds too, in any order of records.

    Records that end with the same request are no repeats: that request was sent several times.
    """

    def __init__(self) -> None:
        self._last: set[int] = set()
        """The marks with which records end."""
        self._steps: set[tuple[int, int]] = set()
        """The pairs of marks that follow one another in a record."""
        self._unclaimed: set[int] = set()
        """The marks that were taken from within a record, and with which none has ended yet."""

    def new_lengths(self, requests: RecordRequests) -> list[int]:
        """Return the ``lengths`` of the next record's new requests."""
        lengths = []
        for length, step in zip(requests.lengths, pairwise(requests.marks), strict=False):
            mark = step[0]
            if mark not in self._last and step not in self._steps:
                lengths.append(length)
                self._unclaimed.add(mark)
            self._steps.add(step)
        last = requests.marks[-1]
        if last not in self._unclaimed:
            lengths.append(requests.lengths[-1])
        self._unclaimed.discard(last)
        self._last.add(last)
        return lengths


def number_conversations(chains: Sequence[Sequence[int]]) -> list[int]:
    """Give each record the number of its conversation, from each record's ``chain``."""
    ending_with = defaultdict(list)
    for record, chain in enumerate(chains):
        ending_with[chain[-1]].append(record)
    conversations = list(range(len(chains)))
    continuations: defaultdict[int, dict[int, int]] = defaultdict(dict)
    # A record's chain is longer than that of the record it continues, which so comes first.
    for record in sorted(conversations, key=lambda record: len(chains[record])):
        steps = [step for step in pairwise(chains[record]) if step[0] in ending_with]
        if not steps:
            continue
        mark, following = steps[-1]
        # Many conversations open alike, so each way to go on gets an opening of its own.
        known = continuations[mark]
        candidates = ending_with[mark]
        earlier = known.setdefault(following, candidates[len(known) % len(candidates)])
        conversations[record] = conversations[earlier]
    return conversations
