"""The conversation that a record is read as, and helpers for its messages."""

import json
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

from ds_dflash.data.files.records import RecordError

Message = dict[str, Any]

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(
        ("tool", "function", "observation", "ipython", "function_response", "tool_response"), "tool"
    ),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
}
"""The role that each spelling stands for. A ``call`` is a tool call in an assistant's turn."""

MARKS = ("token_ids", "weight", "stopped", "prefill", "calls_masked")
"""Our own keys in an assistant's message, which say how it was written. No chat template sees them.

- ``token_ids``: exactly what the target wrote.
- ``weight: 0``: the message is only *context*: the target reads it, but it is not supervised.
- ``stopped: False``: a token limit or a stop string ended it, so the target wrote no stop token.
- ``prefill``: the start of its ``content``, which the target was given and did not write.
- ``calls_masked: True``: its reasoning and content are supervised, and its tool calls are context.
"""


@dataclass(frozen=True)
class Conversation:
    """One usable record. It has exactly one of ``messages``, ``text`` and ``input_ids``."""

    messages: list[Message] = field(default_factory=list)
    """Each has a ``role`` (system, user, assistant or tool) and a ``content`` that is text.

    An assistant's may also have ``reasoning_content``, ``tool_calls`` (whose arguments are a
    dictionary) and the keys in ``MARKS``. One with images also has ``parts``: its texts and images
    in their order, as ``text_part`` and ``image_part`` make them. Its ``content`` is just the text.
    """
    tools: list[dict[str, Any]] | None = None
    location: str = ""
    """The record's file and its place there, for warnings and errors."""
    text: str | None = None
    """Plain text, to which no chat template is applied."""
    input_ids: list[int] | None = None
    loss_mask: list[bool] | None = None
    """Which of ``input_ids`` are supervised. None means all but the first."""
    readable_copy: list[Message] = field(default_factory=list, kw_only=True)
    """The messages of a record that is trained on as ``input_ids``, if it has both.

    They only show which conversation the ids belong to.
    """
    tokenizer: str | None = None
    """The hash of the vocabulary that its token ids belong to (``tokenizer_id``), if it has one."""
    category: str | None = None
    """The label by which ``eval`` groups its figures."""
    template_args: dict[str, Any] = field(default_factory=dict)
    """The record's own variables for the chat template, which override ``data.template_args``."""
    sampling: dict[str, float] = field(default_factory=dict, kw_only=True)
    """What a logged request states of ``temperature``, ``top_p``, ``top_k``, ``min_p`` and the
    penalties. ``decoding.served.request_sampling`` fills in the rest."""
    history: int = 0
    """How many of the first messages were sent in a logged request. No answer there is trained."""
    rejected: bool = False
    """Whether the record's own label marks the answer as a bad example."""


@dataclass(frozen=True)
class BadRecord:
    """A record that cannot be used."""

    location: str
    reason: str


class MediaError(RecordError):
    """A record has media that cannot be used, so even its token ids are not its whole prompt."""


def text_part(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def image_part(url: str) -> dict[str, Any]:
    """OpenAI's form of an image, for a ``url`` that ``images.urls.to_url`` has made."""
    return {"type": "image_url", "image_url": {"url": url}}


def images_in(messages: Sequence[Message]) -> list[str]:
    """The URLs of a chat's images, in their order."""
    parts = (part for message in messages for part in message.get("parts", ()))
    return [part["image_url"]["url"] for part in parts if part["type"] == "image_url"]


def with_parts_as_content(message: Message) -> Message:
    """A message as OpenAI's API has it, where the content holds any images."""
    if "parts" not in message:
        return message
    others = {key: value for key, value in message.items() if key != "parts"}
    return others | {"content": message["parts"]}


def with_text_arguments(message: Message) -> Message:
    """Copy a message, with the arguments of its tool calls as JSON text, as in the OpenAI API."""
    message = deepcopy(message)
    for call in message.get("tool_calls", ()):
        function = call["function"]
        function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    return message


def is_request_with_history(messages: Sequence[Message]) -> bool:
    """Whether a chat waits for an answer after earlier ones, as a line of a server's log does."""
    roles = [message["role"] for message in messages]
    return roles[-1] in ("user", "tool") and "assistant" in roles


def request_ends(messages: Sequence[Message]) -> list[int]:
    """Find the places in a chat at which ``generate`` and ``eval`` ask the target for an answer.

    Returns the index of each request's last message: a user's turn, or the last of some tool
    results. A chat that has answers but does not end with one asks for one only, at its end.
    """
    if is_request_with_history(messages):
        return [len(messages) - 1]
    roles = [message["role"] for message in messages]
    next_roles = [*roles[1:], "assistant"]
    return [
        index
        for index in range(roles.index("user"), len(roles))
        if roles[index] == "user" or (roles[index] == "tool" and next_roles[index] == "assistant")
    ]
