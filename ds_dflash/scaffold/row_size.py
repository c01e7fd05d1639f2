"""The tokens that a row needs for the user's data, from a sample of its records and from the largest ones."""

import heapq
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from ds_dflash.config.data import DataConfig
from ds_dflash.data.conversations.conversation import BadRecord, Conversation, Message
from ds_dflash.data.conversations.read import Reservoir
from ds_dflash.data.template.chat_template import TemplateRejection, encode, prompt_ids
from ds_dflash.generation.dialogues import outline

_LARGEST = 64
_USUAL_SHARE = 0.95
_BYTES_PER_TOKEN = 4
_MARKS_AROUND_A_PART = 32
"""Tokens. A generous count for what a template puts around an answer's reasoning, its text or one of its calls."""


class RowNeeds(NamedTuple):
    """In tokens."""

    usual: int
    """Enough for 95% of the records."""
    most: int


class Records(NamedTuple):
    sample: list[Conversation]
    largest: list[Conversation]

    def needs(self, measure: Callable[[Conversation], int]) -> RowNeeds | None:
        """None if the template takes none of them."""
        sampled = _measured(self.sample, measure)
        largest = _measured(self.largest, measure)
        if not sampled and not largest:
            return None
        ordinary = sorted(sampled or largest)
        return RowNeeds(ordinary[int(_USUAL_SHARE * len(ordinary))], max(sampled + largest))


def choose_records(
    rows: Iterable[Conversation | BadRecord], size: Callable[[Conversation], int]
) -> Records:
    """From all of the rows, since a log's first lines are its shortest. ``size`` must be quick."""
    sample = Reservoir[Conversation]()

    def offered() -> Iterable[Conversation]:
        for row in rows:
            if isinstance(row, Conversation):
                sample.offer(row)
                yield row

    largest = heapq.nlargest(_LARGEST, offered(), key=size)
    return Records(sample.items, largest)


def answered_bytes(row: Conversation) -> int:
    return _bytes([row.messages, row.tools, row.text]) + _BYTES_PER_TOKEN * len(row.input_ids or ())


def answered_tokens(row: Conversation, tokenizer: Any, data: DataConfig) -> int:
    """At least those of its longest request: the prompt, with all history and tool turns, and the reply."""
    if row.input_ids is not None:
        return len(row.input_ids)
    if row.text is not None:
        # With the stop token that ends a document.
        return len(encode(tokenizer, [row.text], special_tokens=True)[0]) + 1
    lengths = [
        len(prompt_ids(tokenizer, row.messages[:index], row.tools, data, row.template_args))
        + _reply_tokens(row.messages[index], tokenizer)
        for index in _longest_requests(row.messages)
    ]
    return max(lengths, default=0)


def prompt_bytes(row: Conversation, response_tokens: int) -> int:
    chat, answers = outline(row)
    return _bytes([chat, row.tools]) + _BYTES_PER_TOKEN * response_tokens * len(answers)


def prompt_tokens(row: Conversation, tokenizer: Any, data: DataConfig, response_tokens: int) -> int:
    """With a whole response to each of its user turns."""
    chat, answers = outline(row)
    last_prompt = prompt_ids(tokenizer, chat[: answers[-1]], row.tools, data, row.template_args)
    return len(last_prompt) + response_tokens * len(answers)


def _longest_requests(messages: Sequence[Message]) -> set[int]:
    """The place of the last answer, and of the one that ends the most text if a user's turn drops all reasoning."""
    sizes = {}
    text = 0
    reasoning = 0
    first_user = [message["role"] for message in messages].index("user")
    for index, message in enumerate(messages):
        if message["role"] == "user":
            reasoning = 0
        text += _bytes([message["content"], message.get("tool_calls")])
        reasoning += _bytes(message.get("reasoning_content"))
        if message["role"] == "assistant" and index > first_user:
            sizes[index] = text + reasoning + _BYTES_PER_TOKEN * len(message.get("token_ids", ()))
    return {max(sizes), max(sizes, key=sizes.__getitem__)} if sizes else set()


def _reply_tokens(message: Message, tokenizer: Any) -> int:
    if "token_ids" in message:
        return len(message["token_ids"]) + _MARKS_AROUND_A_PART
    calls = [json.dumps(call, ensure_ascii=False) for call in message.get("tool_calls") or ()]
    parts = [message["content"], *filter(None, [message.get("reasoning_content")]), *calls]
    return sum(len(ids) + _MARKS_AROUND_A_PART for ids in encode(tokenizer, parts))


def _measured(rows: Iterable[Conversation], measure: Callable[[Conversation], int]) -> list[int]:
    lengths = []
    for row in rows:
        try:
            lengths.append(measure(row))
        except TemplateRejection:
            # It takes no room, and those who read the data count it.
            continue
    return lengths


def _bytes(value: Any) -> int:
    return len(json.dumps(value, ensure_ascii=False, default=str).encode(errors="replace"))
