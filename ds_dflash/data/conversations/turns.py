"""From a chat's entries to its turns. What the target wrote in one go is one message, however it was logged."""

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

_FUNCTIONS = "functions."
_PARTS = {"reasoning_content": "r", "content": "t", "tool_calls": "c"}
"""The parts of an answer in the order in which they are written, each with a letter."""
_IN_ORDER = re.compile(r"r*t*c*")
# Small letters are masked parts, and capitals supervised ones.
_MASKED_START = re.compile(r"r*t+T*C*")
_ONLY_A_THOUGHT = re.compile(r"\s*<think>(?:(?!</think>).)*+</think>\s*", re.DOTALL)


def written_turns(entries: list[ChatEntry]) -> list[Message]:
    """Turns to train on, with the marks that say how each answer was written."""
    groups = _grouped(entries, _continues_as_written)
    return [
        _written(pieces) if pieces[0].role == "assistant" else pieces[0].message
        for pieces in groups
    ]


def sent_turns(entries: list[ChatEntry]) -> list[Message]:
    """The turns of a request, as a server gives them to the template."""
    parted = (
        replace(entry, message=entry.message | {"content": "\n".join(entry.texts)})
        if entry.texts[1:]
        else entry
        for entry in entries
    )
    return [_joined(pieces) for pieces in _grouped(list(parted), _continues)]


def listed_turns(entries: list[ChatEntry]) -> list[Message]:
    """A turn for each entry but calls and thoughts, with no new marks. Journals of ``generate`` hold a hash of them."""
    messages: list[Message] = []
    thought = ""
    for entry in entries:
        message = dict(entry.message)
        if entry.kind == "thought":
            thought += message["reasoning_content"]
            continue
        if thought and entry.role == "assistant":
            message["reasoning_content"] = thought
        thought = ""
        if entry.kind == "call" and messages and messages[-1]["role"] == "assistant":
            messages[-1]["tool_calls"] = messages[-1].get("tool_calls", []) + message["tool_calls"]
            messages[-1] |= {
                key: message[key] for key in ("weight", "reasoning_content") if key in message
            }
        else:
            messages.append(message)
    return messages


def link_results(messages: list[Message]) -> list[Message]:
    """Give every call an id and every result its call's id and name, which some templates insist on."""
    count = 0
    waiting: dict[str, str] = {}
    for message in messages:
        if message["role"] == "assistant":
            waiting = {}
            for call in message.get("tool_calls", ()):
                count += 1
                # Mistral's templates take only ids of nine letters and digits.
                call["id"] = call["id"] or f"call{count:05}"
                waiting[call["id"]] = call["function"]["name"]
        elif message["role"] == "tool" and waiting:
            identifier = message.setdefault("tool_call_id", next(iter(waiting)))
            if identifier in waiting:
                message.setdefault("name", waiting.pop(identifier))
    return messages


def _grouped(
    entries: list[ChatEntry], continues: Callable[[ChatEntry, ChatEntry], bool]
) -> Iterator[list[ChatEntry]]:
    pieces: list[ChatEntry] = []
    for entry in map(_by_channel, entries):
        if pieces and not (
            pieces[-1].role == entry.role == "assistant" and continues(pieces[-1], entry)
        ):
            yield pieces
            pieces = []
        pieces.append(entry)
    if pieces:
        yield pieces


def _by_channel(entry: ChatEntry) -> ChatEntry:
    """In harmony, the channel and the recipient say whether a text is reasoning, a call or the answer."""
    message = entry.message
    if entry.role == "tool" and "name" in message and entry.recipient:
        return replace(entry, message=message | {"name": message["name"].removeprefix(_FUNCTIONS)})
    if entry.recipient not in ("", "all"):
        if not entry.recipient.startswith(_FUNCTIONS):
            raise RecordError(
                f"it calls '{printable(entry.recipient, 40)}', which is built in and has no form in a chat"
            )
        call = {"name": entry.recipient.removeprefix(_FUNCTIONS), "arguments": message["content"]}
        return replace(
            entry, message=message | {"content": "", "tool_calls": read_calls(call)}, kind="call"
        )
    if entry.channel == "analysis" and message["content"]:
        return replace(
            entry, message=message | {"content": "", "reasoning_content": message["content"]}
        )
    return entry


def _continues(last: ChatEntry, entry: ChatEntry) -> bool:
    """Whether the form of two assistant's entries makes them one turn."""
    if entry.kind == "call" or last.kind == "thought" or last.prefix:
        return True
    return not last.ended and (
        last.channel in ("analysis", "commentary") or (last.item and entry.item)
    )


def _continues_as_written(last: ChatEntry, entry: ChatEntry) -> bool:
    """Whether that, or what they say, does. Two plain texts stay two answers."""
    if _continues(last, entry):
        return True
    if last.ended:
        return False
    if _letters(entry.message) == "c":
        return True
    if "tool_calls" in last.message:
        return False
    only_a_thought = _letters(last.message) == "r" or _ONLY_A_THOUGHT.fullmatch(
        last.message["content"]
    )
    return last.scaled or entry.scaled or bool(only_a_thought)


def _letters(message: Message) -> str:
    return "".join(letter for key, letter in _PARTS.items() if message.get(key))


def _joined(pieces: list[ChatEntry]) -> Message:
    if len(pieces) == 1:
        return pieces[0].message
    messages = [piece.message for piece in pieces]
    joined: Message = {
        "role": "assistant",
        "content": "".join(message["content"] for message in messages),
    }
    if reasoning := "".join(message.get("reasoning_content", "") for message in messages):
        joined["reasoning_content"] = reasoning
    if calls := [call for message in messages for call in message.get("tool_calls", ())]:
        joined["tool_calls"] = calls
    if "name" in messages[0]:
        joined["name"] = messages[0]["name"]
    # The ids of a first piece are those of the turn whose calls are listed after it.
    if "token_ids" in messages[0] and not pieces[0].prefix:
        joined["token_ids"] = messages[0]["token_ids"]
    return joined


def _written(pieces: list[ChatEntry]) -> Message:
    turn = _joined(pieces) | _mask(pieces)
    if "weight" not in turn:
        _require_one_answer(pieces)
    if pieces[-1].cut:
        turn["stopped"] = False
    elif pieces[-1].channel in ("analysis", "commentary") and "tool_calls" not in turn:
        # Only a call or the final channel ends such a turn.
        turn["stopped"] = False
    return turn


def _require_one_answer(pieces: list[ChatEntry]) -> None:
    if not _IN_ORDER.fullmatch("".join(_letters(piece.message) for piece in pieces)):
        raise RecordError(
            "an answer has reasoning after its text, or text after a call, which one message cannot hold"
        )
    for first, second in pairwise(pieces):
        if (
            first.channel
            and second.channel
            and _letters(first.message) == _letters(second.message) != "c"
        ):
            raise RecordError(
                "an answer has two messages of reasoning or of text in a row, which one message cannot hold"
            )


def _mask(pieces: list[ChatEntry]) -> Message:
    """The marks for the pieces that are masked, or that the target was given."""
    masked = [piece.prefix or piece.message.get("weight") == 0 for piece in pieces]
    if not any(masked):
        return {}
    # A mask on an entry with nothing to say is meant for the calls that follow it.
    if all(masked) or (masked[0] and not pieces[0].prefix and not _letters(pieces[0].message)):
        return {"weight": 0}
    flagged = list(zip(pieces, masked, strict=True))
    letters = "".join(
        _letters(piece.message) if off else _letters(piece.message).upper()
        for piece, off in flagged
    )
    if letters.islower():
        return {"weight": 0}
    marks: Message = {}
    if letters.endswith("c") and "C" not in letters:
        marks["calls_masked"] = True
        letters = letters.rstrip("c")
    if _MASKED_START.fullmatch(letters):
        marks["prefill"] = "".join(piece.message["content"] for piece, off in flagged if off)
    elif letters and not letters.isupper():
        raise RecordError(
            "an answer is masked or prefilled in part, and only the start of its text or all its calls can be"
        )
    return marks


def normalise_messages(value: Any) -> list[Message]:
    """Messages in the form that ``Conversation.messages`` describes, one for each that is listed."""
    return link_results(listed_turns(read_entries(value)))
