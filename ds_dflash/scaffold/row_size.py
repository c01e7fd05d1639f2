"""How many tokens a row needs for the user's data.

Tokenising everything would be slow, so only a random sample and the largest records are measured.
An *answered* record has its responses already, whereas a prompt's are yet to be generated.
"""

import heapq
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from ds_dflash.config.data import DataConfig
from ds_dflash.data.conversations.conversation import BadRecord, Conversation, Message
from ds_dflash.data.conversations.read import Reservoir
from ds_dflash.data.template.chat_template import TemplateRejection, encode, prompt_ids
from ds_dflash.generation.conversations import with_shortest_answers

_LARGEST_RECORDS = 64
_BYTES_PER_TOKEN = 4
_TEMPLATE_TOKENS_PER_PART = 32
"""A generous count of what a template puts around an answer's reasoning, text or tool call."""

Measure = Callable[[Conversation], int]


class Lengths(NamedTuple):
    """The 95th percentile and the maximum of the records' lengths, in tokens."""

    p95: int
    longest: int


class RecordSample(NamedTuple):
    """The records of a source that are worth tokenising."""

    random: list[Conversation]
    largest: list[Conversation]

    @classmethod
    def draw(cls, records: Iterable[Conversation | BadRecord], size: Measure) -> "RecordSample":
        """Take a uniform random sample of the records, and the largest by ``size``.

        All are read, since a log's first lines are its shortest. So ``size`` must be quick.
        """
        reservoir = Reservoir[Conversation]()

        def usable() -> Iterator[Conversation]:
            for record in records:
                if isinstance(record, Conversation):
                    reservoir.offer(record)
                    yield record

        largest = heapq.nlargest(_LARGEST_RECORDS, usable(), key=size)
        return cls(reservoir.items, largest)

    def lengths(self, count_tokens: Measure) -> Lengths | None:
        """Measure the records. Returns None if the chat template rejects all of them."""
        random = _measure_all(self.random, count_tokens)
        largest = _measure_all(self.largest, count_tokens)
        if not random and not largest:
            return None
        typical = sorted(random or largest)
        return Lengths(p95=typical[int(0.95 * len(typical))], longest=max(random + largest))


def answered_bytes(record: Conversation) -> int:
    """A quick measure of an answered record, by which to find the largest ones."""
    text_bytes = _json_bytes([record.messages, record.tools, record.text])
    return text_bytes + _BYTES_PER_TOKEN * len(record.input_ids or ())


def answered_tokens(record: Conversation, tokenizer: Any, data: DataConfig) -> int:
    """An upper bound on the tokens of a record's longest request, with its history and reply."""
    if record.input_ids is not None:
        return len(record.input_ids)
    if record.text is not None:
        (ids,) = encode(tokenizer, [record.text], special_tokens=True)
        return len(ids) + 1  # A stop token ends each document.
    longest = 0
    for index in _answers_of_longest_requests(record.messages):
        history = record.messages[:index]
        prompt = prompt_ids(tokenizer, history, record.tools, data, record.template_args)
        longest = max(longest, len(prompt) + _answer_tokens(record.messages[index], tokenizer))
    return longest


def prompt_bytes(record: Conversation, response_tokens: int) -> int:
    """A quick measure of a prompt and its future responses, by which to find the largest ones."""
    chat, answers = with_shortest_answers(record)
    return _json_bytes([chat, record.tools]) + _BYTES_PER_TOKEN * response_tokens * len(answers)


def prompt_tokens(
    record: Conversation, tokenizer: Any, data: DataConfig, response_tokens: int
) -> int:
    """The tokens of a prompt, with a response of full length to each of its user turns."""
    chat, answers = with_shortest_answers(record)
    history = chat[: answers[-1]]
    last_prompt = prompt_ids(tokenizer, history, record.tools, data, record.template_args)
    return len(last_prompt) + response_tokens * len(answers)


def _answers_of_longest_requests(messages: Sequence[Message]) -> set[int]:
    """The indices of the answers that may end a chat's longest request.

    That is the last answer, unless the template drops earlier reasoning at each user turn. Then it
    is the answer with the most text and remaining reasoning up to it.
    """
    sizes = {}
    text_bytes = 0
    reasoning_bytes = 0
    first_user = [message["role"] for message in messages].index("user")
    for index, message in enumerate(messages):
        if message["role"] == "user":
            reasoning_bytes = 0
        text_bytes += _json_bytes([message["content"], message.get("tool_calls")])
        reasoning_bytes += _json_bytes(message.get("reasoning_content"))
        if message["role"] == "assistant" and index > first_user:
            id_bytes = _BYTES_PER_TOKEN * len(message.get("token_ids", ()))
            sizes[index] = text_bytes + reasoning_bytes + id_bytes
    if not sizes:
        return set()
    last = max(sizes)
    largest = max(sizes, key=lambda index: sizes[index])
    return {last, largest}


def _answer_tokens(message: Message, tokenizer: Any) -> int:
    if "token_ids" in message:  # The ids that the target wrote were stored with the answer.
        return len(message["token_ids"]) + _TEMPLATE_TOKENS_PER_PART
    parts = [message["content"]]
    if message.get("reasoning_content"):
        parts.append(message["reasoning_content"])
    parts += [json.dumps(call, ensure_ascii=False) for call in message.get("tool_calls") or ()]
    return sum(len(ids) + _TEMPLATE_TOKENS_PER_PART for ids in encode(tokenizer, parts))


def _measure_all(records: Iterable[Conversation], count_tokens: Measure) -> list[int]:
    lengths = []
    for record in records:
        # A rejected record takes no room, and is reported when the data is checked.
        with suppress(TemplateRejection):
            lengths.append(count_tokens(record))
    return lengths


def _json_bytes(value: Any) -> int:
    return len(json.dumps(value, ensure_ascii=False, default=str).encode(errors="replace"))
