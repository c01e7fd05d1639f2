"""What a row of the user's data turns into, and the limits on it."""

from dataclasses import dataclass, field
from typing import Any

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

MAX_ROW_CHARS = 16_000_000
MAX_DEPTH = 64
MAX_ITEMS = 100_000
"""Messages, parts, tools or calls in one list."""
TOO_LARGE = f"it is longer than the limit of {MAX_ROW_CHARS:,} characters"
MAX_BRACKETS = 500_000
TOO_MANY = f"it has more opening brackets than the limit of {MAX_BRACKETS:,}"
TOO_DEEP = f"it is nested deeper than the limit of {MAX_DEPTH} levels"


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


class RowError(ValueError):
    """Why one row cannot be used. Whoever knows the row's location turns it into a ``BadRecord``."""


class MediaError(RowError):
    """The target was given more than text, so even the row's token ids are not its whole prompt."""
