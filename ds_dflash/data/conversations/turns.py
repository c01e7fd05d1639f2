"""Joining a chat's entries into turns. What the target wrote in one go becomes one message.

An *entry* is one item of a record's list of messages. Some APIs log an assistant's turn as several,
such as its reasoning, its text and its tool calls. An entry is *masked* if it is not to be
supervised: its weight is 0, or it is a *prefill*, the start of an answer that the target was given.
*Marks* are the keys that we add to an answer to say how it was written: ``conversation.MARKS``.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

from ds_dflash.data.conversations.content import read_calls
from ds_dflash.data.conversations.conversation import Message
from ds_dflash.data.conversations.entries import ChatEntry, read_entries
from ds_dflash.data.files.records import RecordError
from ds_dflash.terminal import printable

# In harmony, the chat format of gpt-oss, the name of a user's tool starts with this.
_HARMONY_FUNCTIONS = "functions."
# harmony puts each message in a channel: analysis (reasoning), commentary, or final (the answer).
_UNFINISHED_CHANNELS = ("analysis", "commentary")

# The shape of a turn is spelt with a letter for each of its parts, so that a pattern can check
# their order: "rtc" is reasoning, then text, then tool calls.
_PART_LETTERS = {"reasoning_content": "r", "content": "t", "tool_calls": "c"}
_VALID_SHAPE = re.compile(r"r*t*c*")
# Here small letters are masked parts, and capitals are supervised ones.
_PREFILLED_SHAPE = re.compile(r"r*t+T*C*")
_ONLY_THINK_TAGS = re.compile(r"\s*<think>(?:(?!</think>).)*+</think>\s*", re.DOTALL)


def normalise_messages(value: Any) -> list[Message]:
    """Read a list of messages in any spelling into the form of ``Conversation.messages``."""
    entries, _ = read_entries(value)
    return link_results(listed_turns(entries))


def written_turns(entries: list[ChatEntry]) -> list[Message]:
    """Make the turns to train on. Each answer gets the marks that say how it was written."""
    return [
        _written_answer(group) if group[0].role == "assistant" else group[0].message
        for group in _group(entries, _same_written_turn)
    ]


def sent_turns(entries: list[ChatEntry]) -> list[Message]:
    """Make the turns of a request, as a server gives them to the chat template."""
    as_served = []
    for entry in entries:
        # A server puts newlines between the text parts of an earlier answer too.
        if len(entry.texts) > 1:
            entry = replace(entry, message=entry.message | {"content": "\n".join(entry.texts)})
        as_served.append(entry)
    return [_join(group) for group in _group(as_served, _same_turn)]


def listed_turns(entries: list[ChatEntry]) -> list[Message]:
    """Make the turns as the record lists them, one for each entry, and add no marks.

    Only an entry that is just tool calls, or just reasoning, is joined to its answer. The journal
    of ``generate`` holds a hash of these turns, so their form must not change.
    """
    messages: list[Message] = []
    reasoning = ""
    for entry in entries:
        message = dict(entry.message)
        if entry.kind == "reasoning":
            reasoning += message["reasoning_content"]
            continue
        if reasoning and entry.role == "assistant":
            message["reasoning_content"] = reasoning
        reasoning = ""
        if entry.kind == "call" and messages and messages[-1]["role"] == "assistant":
            answer = messages[-1]
            answer["tool_calls"] = answer.get("tool_calls", []) + message["tool_calls"]
            for key in ("weight", "reasoning_content"):
                if key in message:
                    answer[key] = message[key]
        else:
            messages.append(message)
    return messages


def link_results(messages: list[Message]) -> list[Message]:
    """Give every tool call an id, and every result its call's id and name, as templates need."""
    call_count = 0
    unanswered: dict[str, str] = {}
    for message in messages:
        if message["role"] == "assistant":
            unanswered = {}
            for call in message.get("tool_calls", ()):
                call_count += 1
                # Mistral's templates take only ids of nine letters and digits.
                call["id"] = call["id"] or f"call{call_count:05}"
                unanswered[call["id"]] = call["function"]["name"]
        elif message["role"] == "tool" and unanswered:
            call_id = message.setdefault("tool_call_id", next(iter(unanswered)))
            if call_id in unanswered:
                message.setdefault("name", unanswered.pop(call_id))
    return messages


def _group(
    entries: list[ChatEntry], same_turn: Callable[[ChatEntry, ChatEntry], bool]
) -> Iterator[list[ChatEntry]]:
    """Yield the entries of each turn. Only an assistant's turn can have several."""
    group: list[ChatEntry] = []
    for entry in map(_apply_harmony_channel, entries):
        if group:
            both_assistant = group[-1].role == entry.role == "assistant"
            if not (both_assistant and same_turn(group[-1], entry)):
                yield group
                group = []
        group.append(entry)
    if group:
        yield group


def _apply_harmony_channel(entry: ChatEntry) -> ChatEntry:
    """Turn a text into reasoning or a tool call, if its harmony channel or recipient says so."""
    message = entry.message
    if entry.role == "tool" and "name" in message and entry.recipient:
        name = message["name"].removeprefix(_HARMONY_FUNCTIONS)
        return replace(entry, message=message | {"name": name})
    if entry.recipient not in ("", "all"):
        if not entry.recipient.startswith(_HARMONY_FUNCTIONS):
            raise RecordError(
                f"it calls '{printable(entry.recipient, 40)}', which is built in and has no form "
                "in a chat"
            )
        name = entry.recipient.removeprefix(_HARMONY_FUNCTIONS)
        calls = read_calls({"name": name, "arguments": message["content"]})
        return replace(entry, message=message | {"content": "", "tool_calls": calls}, kind="call")
    if entry.channel == "analysis" and message["content"]:
        moved = {"content": "", "reasoning_content": message["content"]}
        return replace(entry, message=message | moved)
    return entry


def _same_turn(previous: ChatEntry, entry: ChatEntry) -> bool:
    """Whether the form in which two of an assistant's entries are logged makes them one turn."""
    if entry.kind == "call" or previous.kind == "reasoning" or previous.is_prefill:
        return True
    # A logged finish reason, of whatever kind, shows that the turn ended there.
    if previous.is_finished:
        return False
    both_response_items = previous.is_responses_api_item and entry.is_responses_api_item
    return previous.channel in _UNFINISHED_CHANNELS or both_response_items


def _same_written_turn(previous: ChatEntry, entry: ChatEntry) -> bool:
    """Whether two of an assistant's entries are one turn, by how they are logged or by content.

    Two plain texts stay two answers.
    """
    if _same_turn(previous, entry):
        return True
    if previous.is_finished:
        return False
    if _shape(entry) == "c":
        return True
    if "tool_calls" in previous.message:
        return False
    # ms-swift, a fine-tuning framework, splits a turn so that each piece has its own loss weight.
    if previous.has_ms_swift_loss_key or entry.has_ms_swift_loss_key:
        return True
    return _shape(previous) == "r" or bool(_ONLY_THINK_TAGS.fullmatch(previous.message["content"]))


def _shape(entry: ChatEntry) -> str:
    """Spell what an entry has: ``r`` for reasoning, ``t`` for text and ``c`` for tool calls."""
    return "".join(letter for key, letter in _PART_LETTERS.items() if entry.message.get(key))


def _join(group: list[ChatEntry]) -> Message:
    if len(group) == 1:
        return group[0].message
    messages = [entry.message for entry in group]
    text = "".join(message["content"] for message in messages)
    reasoning = "".join(message.get("reasoning_content", "") for message in messages)
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    joined: Message = {"role": "assistant", "content": text}
    if reasoning:
        joined["reasoning_content"] = reasoning
    if calls:
        joined["tool_calls"] = calls
    if "name" in messages[0]:
        joined["name"] = messages[0]["name"]
    # The ids of a first entry are those of the whole turn, whose calls are listed after it.
    if "token_ids" in messages[0] and not group[0].is_prefill:
        joined["token_ids"] = messages[0]["token_ids"]
    return joined


def _written_answer(group: list[ChatEntry]) -> Message:
    answer = _join(group) | _mask_marks(group)
    if "weight" not in answer:
        _require_one_message(group)
    last = group[-1]
    # In harmony, only a call or the final channel ends a turn.
    is_unfinished = last.channel in _UNFINISHED_CHANNELS and "tool_calls" not in answer
    if last.cut or is_unfinished:
        # A length limit or a filter ended it, so no stop token is trained after it.
        answer["stopped"] = False
    return answer


def _require_one_message(group: list[ChatEntry]) -> None:
    """Refuse a turn whose tokens would change if its entries were joined."""
    if not _VALID_SHAPE.fullmatch("".join(map(_shape, group))):
        raise RecordError(
            "an answer has reasoning after its text, or text after a call, "
            "which one message cannot hold"
        )
    for first, second in pairwise(group):
        if first.channel and second.channel and _shape(first) == _shape(second) != "c":
            raise RecordError(
                "an answer has two messages of reasoning or of text in a row, "
                "which one message cannot hold"
            )


def _is_masked(entry: ChatEntry) -> bool:
    return entry.is_prefill or entry.message.get("weight") == 0


def _mask_marks(group: list[ChatEntry]) -> Message:
    """Find the marks for a turn with entries that are masked, or that the target was given."""
    masked = [entry for entry in group if _is_masked(entry)]
    if not masked:
        return {}
    first = group[0]
    # A mask on an empty first entry is meant for the calls that follow it.
    masks_what_follows = _is_masked(first) and not first.is_prefill and not _shape(first)
    shape = "".join(_shape(each) if _is_masked(each) else _shape(each).upper() for each in group)
    if len(masked) == len(group) or masks_what_follows or shape.islower():
        return {"weight": 0}
    marks: Message = {}
    if shape.endswith("c") and "C" not in shape:
        marks["calls_masked"] = True
        shape = shape.rstrip("c")
    if _PREFILLED_SHAPE.fullmatch(shape):
        marks["prefill"] = "".join(entry.message["content"] for entry in masked)
    elif shape and not shape.isupper():
        raise RecordError(
            "an answer is masked or prefilled in part, "
            "and only the start of its text or all its calls can be"
        )
    return marks
