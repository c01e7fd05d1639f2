"""What a row of the user's data turns into, and the limits on it."""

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
"""The role that each spelling stands for. A ``call`` is part of an assistant's turn."""

MARKS = ("token_ids", "weight", "stopped", "prefill", "calls_masked")
"""The keys of an assistant's message that say how it was written. See ``Conversation.messages``."""


@dataclass(frozen=True)
class Conversation:
    """One usable row. It has ``messages``, ``text`` or ``input_ids``, and only one of them."""

    messages: list[Message] = field(default_factory=list)
    """Each has a ``role`` (system, user, assistant or tool) and a ``content`` that is text. An assistant's may have
    ``reasoning_content``, ``tool_calls`` (whose arguments are a dictionary), and these, which no template sees:

    - ``token_ids``: exactly what the target wrote.
    - ``weight: 0``: it is context, and not supervised.
    - ``stopped: False``: a limit or a stop string ended it, so the target wrote no stop token.
    - ``prefill``: the start of its ``content``, which the target was given and did not write.
    - ``calls_masked: True``: its reasoning and content are supervised, and its calls are context.
    """
    tools: list[dict[str, Any]] | None = None
    location: str = ""
    text: str | None = None
    """Plain text, which no chat template is applied to."""
    input_ids: list[int] | None = None
    loss_mask: list[bool] | None = None
    """Which of ``input_ids`` are supervised. None: all but the first."""
    readable_copy: list[Message] = field(default_factory=list, kw_only=True)
    """The chat that stands beside ``input_ids``. It only shows which conversation they belong to."""
    tokenizer: str | None = None
    """The ``tokenizer_id`` that the row's token ids belong to, if it says."""
    category: str | None = None
    """``eval`` gives its figures for each."""
    template_args: dict[str, Any] = field(default_factory=dict)
    """The row's own variables for the chat template. They win over ``data.template_args``, as a request's do."""
    history: int = 0
    """In a logged request, how many of the messages were sent with it. The answers among those are context."""
    rejected: bool = False
    """Its own label marks the answer as a bad example."""


@dataclass(frozen=True)
class BadRecord:
    location: str
    reason: str


class MediaError(RecordError):
    """The target was given more than text, so even the row's token ids are not its whole prompt."""


def with_text_arguments(message: Message) -> Message:
    """The message with the arguments of its tool calls as JSON text, as the OpenAI API has them."""
    message = deepcopy(message)
    for call in message.get("tool_calls", ()):
        call["function"]["arguments"] = json.dumps(
            call["function"]["arguments"], ensure_ascii=False
        )
    return message


def is_request_with_history(messages: Sequence[Message]) -> bool:
    """Whether it waits for an answer after earlier ones, as a line of a server's log does."""
    roles = [message["role"] for message in messages]
    return roles[-1] in ("user", "tool") and "assistant" in roles


def request_ends(messages: Sequence[Message]) -> list[int]:
    """The place of each request's last message: a user's turn, or the last of some tool results."""
    if is_request_with_history(messages):
        return [len(messages) - 1]
    roles = [message["role"] for message in messages]
    following = [*roles[1:], "assistant"]
    return [
        index
        for index in range(roles.index("user"), len(roles))
        if roles[index] == "user" or (roles[index] == "tool" and following[index] == "assistant")
    ]
