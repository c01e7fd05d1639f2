"""One entry of a chat, in any spelling. Several entries may be one turn, which ``turns.py`` makes of them."""

from dataclasses import dataclass, field, replace
from typing import Any

from ds_dflash.data.conversations.cells import (
    as_ids,
    as_list,
    as_object,
    as_switch,
    as_text,
    first_of,
    has_value,
    present,
)
from ds_dflash.data.conversations.content import (
    REASONING_KEYS,
    read_calls,
    read_content,
    read_thought,
    result_text,
)
from ds_dflash.data.conversations.conversation import ROLES, Message
from ds_dflash.data.conversations.omissions import require_no_media
from ds_dflash.data.conversations.replies import was_cut
from ds_dflash.data.files.records import RecordError
from ds_dflash.terminal import printable

_CONTENT_KEYS = ("content", "value", "text", "refusal", "parts")
_WEIGHTS = ("weight", "loss_weight", "loss_scale")
# Each flag, with the value that takes a message out of the loss.
_FLAGS = {
    **dict.fromkeys(
        ("train", "training", "trainable", "loss", "loss_mask", "step_loss_mask"), False
    ),
    **dict.fromkeys(("masked", "mask"), True),
}
_ENDINGS = ("finish_reason", "finishreason", "stop_reason", "stopreason", "done_reason")
_PREFIXES = ("prefix", "partial")
_READ_KEYS = {
    *(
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
    ),
    *("channel", "recipient", "matched_stop"),
    *_ENDINGS,
    *_PREFIXES,
    *_WEIGHTS,
    *_FLAGS,
    *REASONING_KEYS,
}


@dataclass(frozen=True)
class ChatEntry:
    message: Message
    """What it says, as if it were a turn by itself."""
    kind: str = "message"
    """Or ``developer``; or ``call`` or ``thought``, for an entry that can be nothing but that part of an answer."""
    texts: list[str] = field(default_factory=list)
    """An answer's text parts."""
    item: bool = False
    """It is an item of the Responses API."""
    channel: str = ""
    recipient: str = ""
    """These two are those of gpt-oss's harmony format."""
    scaled: bool = False
    """It has one of the loss flags by which ms-swift divides a turn."""
    prefix: bool = False
    """It is the start of an answer, given to the target to continue."""
    ended: bool = False
    """It says how the answer ended, or has all its ids."""
    cut: bool = False

    @property
    def role(self) -> str:
        return str(self.message["role"])


def read_entries(value: Any, unread: dict[str, Any] | None = None) -> list[ChatEntry]:
    """``unread`` gets the keys that were passed over, each with a value."""
    entries: list[ChatEntry] = []
    for item in as_list(value, "the messages"):
        # Nearly all messages are like this, and one process reads for all that tokenise.
        if _is_plain(item):
            message = {
                "role": item["role"],
                "content": as_text(item["content"], "a message's content"),
            }
            entries.append(ChatEntry(message, texts=[message["content"]]))
            continue
        fields = present(as_object(item, "a message"))
        entries += (
            _entries(fields) if "role" in fields or "from" in fields else _without_role(fields)
        )
        if unread is not None:
            unread |= {
                key: item
                for key, item in fields.items()
                if key not in _READ_KEYS and has_value(item)
            }
    return entries


def _is_plain(item: Any) -> bool:
    has_two_keys = isinstance(item, dict) and len(item) == 2
    return (
        has_two_keys
        and item.get("role") in ("system", "user", "assistant")
        and isinstance(item.get("content"), str)
    )


def _without_role(fields: dict[str, Any]) -> list[ChatEntry]:
    """The Responses API's items have a type in place of a role, and Gemini's only question needs none."""
    kind = fields.get("type")
    if kind == "reasoning":
        thought = read_content(fields.pop("content", None)).reasoning
        message = {"role": "assistant", "content": "", "reasoning_content": thought}
        return [ChatEntry(message, "thought", item=True)] if thought else []
    if kind == "function_call":
        (entry,) = _entries({"role": "function_call", "content": dict(fields)})
        fields.clear()
        return [replace(entry, item=True)]
    if kind == "function_call_output":
        result = {
            "role": "tool",
            "content": fields.get("output", ""),
            "tool_call_id": fields.get("call_id", ""),
        }
        fields.clear()
        return _entries(result)
    if kind == "item_reference":
        raise RecordError(
            "a message only refers to an item that the server kept, so its prompt is not whole"
        )
    if "parts" not in fields:
        raise RecordError("a message has no 'role' or 'from'")
    fields["role"] = "user"
    return _entries(fields)


def _entries(fields: dict[str, Any]) -> list[ChatEntry]:
    """Those that one message stands for. Its content is taken out of ``fields``."""
    name = as_text(first_of(fields, ("role", "from")), "a role")
    role = ROLES.get(name.strip().lower())
    if role is None:
        raise RecordError(
            f"the role '{printable(name, 40)}' is none of system, user, assistant and tool"
        )
    require_no_media(fields)
    given = first_of(fields, _CONTENT_KEYS)
    # Gemini's results are parts, whoever sends them.
    role = "user" if role == "tool" and given is not None and given is fields.get("parts") else role
    for key in _CONTENT_KEYS:
        if key in fields and fields[key] == given:
            del fields[key]
    if role == "call":
        return [
            ChatEntry(
                {
                    "role": "assistant",
                    "content": "",
                    "tool_calls": read_calls(given),
                    **_weight(fields),
                },
                "call",
            )
        ]
    content = read_content(result_text(given) if role == "tool" else given)
    # The parts of an answer are pieces of one text, such as those on each side of a citation.
    message: Message = {
        "role": role,
        "content": "".join(content.texts) if role == "assistant" else content.text,
    }
    if role == "assistant":
        message |= _answer_fields(fields, content.reasoning, content.calls)
    if (content.calls and role != "assistant") or (content.results and role != "user"):
        raise RecordError(
            f"a message from the {role} holds a tool's {'result' if content.results else 'call'}"
        )
    if given is None and len(message) == 2:
        raise RecordError(f"a message from the {role} has no 'content' or 'value'")
    for key in ("name", "tool_call_id") if role == "tool" else ("name",):
        if key in fields:
            message[key] = as_text(fields[key], f"'{key}'")
    if role == "assistant":
        return [_answer(message, fields, content.texts)]
    if role == "tool" and "recipient" in fields and "name" in message:
        return [ChatEntry(message, recipient="assistant")]
    results = [ChatEntry(result) for result in content.results]
    own = ChatEntry(message, "developer" if name.strip().lower() == "developer" else "message")
    return results if results and not any(content.texts) else [*results, own]


def _answer(message: Message, fields: dict[str, Any], texts: list[str]) -> ChatEntry:
    channel = fields.get("channel")
    # Chat programs have channels too.
    is_harmony = channel in ("analysis", "commentary", "final")
    return ChatEntry(
        message,
        texts=texts,
        item=fields.get("type") == "message",
        channel=str(channel) if is_harmony else "",
        recipient=as_text(fields.get("recipient", ""), "'recipient'") if is_harmony else "",
        scaled="loss_scale" in fields or "loss" in fields,
        prefix=any(fields.get(key) is True for key in _PREFIXES),
        ended="token_ids" in message or any(has_value(fields.get(key)) for key in _ENDINGS),
        cut=(not fields.keys().isdisjoint((*_ENDINGS, "matched_stop")) and was_cut(fields))
        or fields.get("status") == "incomplete",
    )


def _answer_fields(fields: dict[str, Any], reasoning: str, calls: list[dict[str, Any]]) -> Message:
    found: Message = {}
    if reasoning := next((fields[key] for key in REASONING_KEYS if fields.get(key)), reasoning):
        found["reasoning_content"] = read_thought(reasoning)
    # Where a message has its calls in both forms, they are the same calls.
    if calls := read_calls(fields.get("tool_calls") or fields.get("function_call")) or calls:
        found["tool_calls"] = calls
    if "token_ids" in fields:
        found["token_ids"] = as_ids(fields["token_ids"], "'token_ids'")
    return found | _weight(fields)


def _weight(fields: dict[str, Any]) -> Message:
    """``weight: 0`` for an answer that any trainer's flag takes out of the loss."""
    if fields.get("train_detail"):
        raise RecordError("a part of a message is masked, and only whole messages can be")
    if type(fields.get("mask")) in (int, float):
        raise RecordError(
            "a message's 'mask' is a number, which trainers read both ways; name it 'weight' or 'masked'"
        )
    for key in _WEIGHTS:
        if key in fields and fields[key] in (0, "0", "0.0"):
            return {"weight": 0}
    for key, hidden in _FLAGS.items():
        # Under `loss`, a number may also be a measured loss.
        is_flag = has_value(value := fields.get(key)) and not (
            key == "loss" and isinstance(value, float) and value
        )
        if is_flag and as_switch(value, f"a message's '{key}'") == hidden:
            return {"weight": 0}
    return {}
