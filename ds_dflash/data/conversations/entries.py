"""Reading the entries of a chat, as any API or fine-tuning framework writes them.

An entry is one item of a record's list of messages. Some APIs log one assistant's turn as several
entries, such as its reasoning, its text and its tool calls. ``turns.py`` joins those.
"""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from ds_dflash.data.conversations.content import (
    REASONING_KEYS,
    Content,
    read_calls,
    read_content,
    read_reasoning,
    read_tool_result,
)
from ds_dflash.data.conversations.conversation import ROLES, MediaError, Message
from ds_dflash.data.conversations.image_places import ROLES_WITH_IMAGES, place_images, read_sources
from ds_dflash.data.conversations.media_columns import find_images
from ds_dflash.data.conversations.replies import was_cut
from ds_dflash.data.conversations.values import (
    as_bool,
    as_ids,
    as_list,
    as_object,
    as_text,
    first_of,
    has_value,
    normalise_keys,
)
from ds_dflash.data.files.records import RecordError
from ds_dflash.terminal import printable

_CONTENT_KEYS = ("content", "value", "text", "refusal", "parts")
_WEIGHT_KEYS = ("weight", "loss_weight", "loss_scale")
# The flags of various fine-tuning frameworks, each with the value that *masks* a message, that is,
# takes it out of the loss.
_LOSS_FLAGS = {
    "train": False,
    "training": False,
    "trainable": False,
    "loss": False,
    "loss_mask": False,
    "step_loss_mask": False,
    "masked": True,
    "mask": True,
}
_FINISH_KEYS = ("finish_reason", "finishreason", "stop_reason", "stopreason", "done_reason")
# Some APIs mark a prefill by one of these flags, as Mistral's does by `prefix: true`.
_PREFILL_KEYS = ("prefix", "partial")
_KNOWN_KEYS = {
    "role",
    "from",
    "type",
    "id",
    "name",
    "tool_call_id",
    "call_id",
    "tool_calls",
    "function_call",
    "token_ids",
    "channel",
    "recipient",
    "matched_stop",
    *_FINISH_KEYS,
    *_PREFILL_KEYS,
    *_WEIGHT_KEYS,
    *_LOSS_FLAGS,
    *REASONING_KEYS,
}


@dataclass(frozen=True)
class ChatEntry:
    """One entry, with all that decides whether it shares a turn with its neighbours."""

    message: Message
    """What it says, as if it were a turn by itself."""
    kind: Literal["message", "developer", "call", "reasoning"] = "message"
    """What sort of entry it is, beyond its role.

    A ``call`` holds only the tool calls of an assistant's turn, and ``reasoning`` only its
    reasoning. ``developer`` is a system message that was given with OpenAI's role of that name.
    """
    texts: list[str] = field(default_factory=list)
    """The text parts of an assistant's entry."""
    is_responses_api_item: bool = False
    """Whether it is an item of OpenAI's Responses API."""
    channel: str = ""
    """Its channel in harmony, gpt-oss's chat format: analysis (reasoning), commentary or final."""
    recipient: str = ""
    """Whom it addresses in harmony. For a tool call, that is the tool."""
    has_ms_swift_loss_key: bool = False
    """Whether it has the key ``loss`` or ``loss_scale`` of ms-swift, a fine-tuning framework.

    ms-swift writes one turn as several entries, so that each can have its own weight in the loss.
    """
    is_prefill: bool = False
    """Whether it is the start of an answer, given to the target to continue."""
    is_finished: bool = False
    """Whether it says how the answer ended, or has all its token ids."""
    cut: bool = False
    """Whether a token limit or a stop string ended it."""

    @property
    def role(self) -> str:
        return str(self.message["role"])


def read_entries(value: Any) -> tuple[list[ChatEntry], dict[str, Any]]:
    """Read a list of messages. Also returns the unknown keys in them, each with a sample value."""
    entries: list[ChatEntry] = []
    unknown: dict[str, Any] = {}
    for given in as_list(value, "the messages"):
        # Nearly all messages take this fast path. Speed matters, since a single process reads the
        # records for all the processes that tokenise.
        if _is_plain(given):
            text = as_text(given["content"], "a message's content")
            entries.append(ChatEntry({"role": given["role"], "content": text}, texts=[text]))
            continue
        item = normalise_keys(as_object(given, "a message"))
        has_role = "role" in item or "from" in item
        # Both functions remove what they have read from the item, so it is not reported as unknown.
        entries += _read_message(item) if has_role else _read_without_role(item)
        for key, rest in item.items():
            if key not in _KNOWN_KEYS and has_value(rest):
                unknown[key] = rest
    return entries, unknown


def _is_plain(item: Any) -> bool:
    return (
        isinstance(item, dict)
        and len(item) == 2
        and item.get("role") in ("system", "user", "assistant")
        and isinstance(item.get("content"), str)
    )


def _read_without_role(item: dict[str, Any]) -> list[ChatEntry]:
    """Read an item of OpenAI's Responses API, or a user's message to Gemini that omits its role."""
    kind = item.get("type")
    if kind == "reasoning":
        reasoning = read_content(item.pop("content", None)).reasoning
        message = {"role": "assistant", "content": "", "reasoning_content": reasoning}
        return [ChatEntry(message, "reasoning", is_responses_api_item=True)] if reasoning else []
    if kind == "function_call":
        (entry,) = _read_message({"role": "function_call", "content": dict(item)})
        item.clear()
        return [replace(entry, is_responses_api_item=True)]
    if kind == "function_call_output":
        result = {
            "role": "tool",
            "content": item.get("output", ""),
            "tool_call_id": item.get("call_id", ""),
        }
        item.clear()
        return _read_message(result)
    if kind == "item_reference":
        raise RecordError(
            "a message only refers to an item that the server kept, so its prompt is not whole"
        )
    if "parts" not in item:
        raise RecordError("a message has no 'role' or 'from'")
    item["role"] = "user"
    return _read_message(item)


def _read_message(item: dict[str, Any]) -> list[ChatEntry]:
    """Read one message. A user's becomes several entries if it holds the results of tools."""
    given_role = as_text(first_of(item, ("role", "from")), "a role")
    spelling = given_role.strip().lower()
    role = ROLES.get(spelling)
    if role is None:
        raise RecordError(
            f"the role '{printable(given_role, 40)}' is none of system, user, assistant and tool"
        )
    images_key = find_images(item)
    given = first_of(item, _CONTENT_KEYS)
    # Gemini's tool results are parts, as in a user's message, whichever role sends them.
    if role == "tool" and given is not None and given is item.get("parts"):
        role = "user"
    for key in _CONTENT_KEYS:
        if key in item and item[key] == given:
            del item[key]
    if role == "call":
        call = {"role": "assistant", "content": "", "tool_calls": read_calls(given)}
        return [ChatEntry(call | _loss_weight(item), "call")]

    content = read_tool_result(given) if role == "tool" else read_content(given)
    if (content.images or images_key) and role not in ROLES_WITH_IMAGES:
        raise MediaError(
            f"a message from the {role} has an image, and only a user's or a tool's can have one"
        )
    message = _message(role, content, item, has_content=given is not None or bool(images_key))
    # Ollama has a message's images beside its text.
    if images_key:
        sources = read_sources(item.pop(images_key), images_key)
        (message,) = place_images([message], sources, images_key)
    if role == "assistant":
        return [_assistant_entry(message, item, content.texts)]
    if role == "tool" and "recipient" in item and "name" in message:
        return [ChatEntry(message, recipient="assistant")]
    entries = [ChatEntry(result) for result in content.results]
    if not entries or any(content.texts) or "parts" in message:
        entries.append(ChatEntry(message, "developer" if spelling == "developer" else "message"))
    return entries


def _message(role: str, content: Content, item: dict[str, Any], has_content: bool) -> Message:
    message = content.as_message(role)
    assistant_keys = _assistant_keys(item, content) if role == "assistant" else {}
    if role == "assistant":
        # An answer's parts are pieces of one text, such as those on each side of a citation.
        message["content"] = "".join(content.texts)
    if (content.calls and role != "assistant") or (content.results and role != "user"):
        misplaced = "result" if content.results else "call"
        raise RecordError(f"a message from the {role} holds a tool's {misplaced}")
    if not has_content and not assistant_keys:
        raise RecordError(f"a message from the {role} has no 'content' or 'value'")
    message |= assistant_keys
    if "name" in item:
        message["name"] = as_text(item["name"], "'name'")
    if role == "tool" and "tool_call_id" in item:
        message["tool_call_id"] = as_text(item["tool_call_id"], "'tool_call_id'")
    return message


def _assistant_keys(item: dict[str, Any], content: Content) -> Message:
    """Read an assistant's reasoning, tool calls, token ids and loss weight."""
    keys: Message = {}
    reasoning = next((item[key] for key in REASONING_KEYS if item.get(key)), content.reasoning)
    if reasoning:
        keys["reasoning_content"] = read_reasoning(reasoning)
    # Where a message has calls both under a key and as parts, they are the same calls.
    calls = read_calls(item.get("tool_calls") or item.get("function_call")) or content.calls
    if calls:
        keys["tool_calls"] = calls
    if "token_ids" in item:
        keys["token_ids"] = as_ids(item["token_ids"], "'token_ids'")
    return keys | _loss_weight(item)


def _assistant_entry(message: Message, item: dict[str, Any], texts: list[str]) -> ChatEntry:
    # The logs of chat programs have a `channel` too.
    is_harmony = item.get("channel") in ("analysis", "commentary", "final")
    has_finish_key = not item.keys().isdisjoint((*_FINISH_KEYS, "matched_stop"))
    return ChatEntry(
        message,
        texts=texts,
        is_responses_api_item=item.get("type") == "message",
        channel=item["channel"] if is_harmony else "",
        recipient=as_text(item.get("recipient", ""), "'recipient'") if is_harmony else "",
        has_ms_swift_loss_key="loss_scale" in item or "loss" in item,
        is_prefill=any(item.get(key) is True for key in _PREFILL_KEYS),
        is_finished="token_ids" in message or any(has_value(item.get(key)) for key in _FINISH_KEYS),
        cut=(has_finish_key and was_cut(item)) or item.get("status") == "incomplete",
    )


def _loss_weight(item: dict[str, Any]) -> Message:
    """Return ``{"weight": 0}`` if any framework's flag takes the message out of the loss."""
    # In Axolotl's format, `train_detail` masks ranges of characters inside a message.
    if item.get("train_detail"):
        raise RecordError("a part of a message is masked, and only whole messages can be")
    if type(item.get("mask")) in (int, float):
        raise RecordError(
            "a message's 'mask' is a number, which trainers read both ways; "
            "name it 'weight' or 'masked'"
        )
    if any(item.get(key) in (0, "0", "0.0") for key in _WEIGHT_KEYS):
        return {"weight": 0}
    for key, masking_value in _LOSS_FLAGS.items():
        value = item.get(key)
        is_measured_loss = key == "loss" and isinstance(value, float) and value != 0
        if not has_value(value) or is_measured_loss:
            continue
        if as_bool(value, f"a message's '{key}'") == masking_value:
            return {"weight": 0}
    return {}
