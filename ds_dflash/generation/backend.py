"""What passes between the conversations and whichever back end answers them."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol

from ds_dflash.data.conversations.conversation import Message
from ds_dflash.data.template.answer_layout import THOUGHT_CLOSING, THOUGHT_OPENING
from ds_dflash.errors import UserError

BY_THE_SERVER = "the endpoint"
"""Starts each refusal that a server is the cause of. Stored journals know by it which rows to ask again."""
# The tags before and after the reasoning, in the styles of Qwen and DeepSeek, Mistral, Gemma 4 and gpt-oss.
_REASONING_TAGS = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    (THOUGHT_OPENING.strip(), THOUGHT_CLOSING),
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
)
_FINAL_CHANNEL = "<|channel|>final<|message|>"


@dataclass(frozen=True)
class Question:
    messages: list[Message]
    tools: Any
    prompt_ids: list[int]
    max_new_tokens: int
    seed: int
    template_args: dict[str, Any] = field(default_factory=dict)
    """The row's own."""


@dataclass(frozen=True)
class Answer:
    """The assistant's message, and whether the target ended it by itself."""

    message: Message
    stopped: bool
    tokens: int = 0
    """A server's own count, which stands in where it gives no ids."""


@dataclass(frozen=True)
class Refusal:
    """Why one turn has no answer, where others may still get theirs."""

    reason: str


class ServerFailure(UserError):
    """The server answers nothing more for now."""


class Backend(Protocol):
    """Answers many questions at once, in any order."""

    def submit(self, key: int, question: Question) -> None:
        """Queue a question."""

    def collect(self) -> dict[int, Answer | Refusal]:
        """Work for a moment, and return what has been settled, if anything."""


def assistant_message(
    text: str, prompt_end: str, more_tags: Iterable[tuple[str, str]] = ()
) -> Message:
    """Split a decoded response into reasoning and content, as a server would, for the template of the next turn."""
    for opening, closing in (*_REASONING_TAGS, *more_tags):
        # Some templates open the reasoning themselves, at the end of the prompt.
        if text.lstrip().startswith(opening) or prompt_end.rstrip().endswith(opening):
            reasoning, _, content = text.lstrip().removeprefix(opening).partition(closing)
            content = content.removeprefix(_FINAL_CHANNEL).lstrip("\n")
            return {
                "role": "assistant",
                "content": content,
                "reasoning_content": reasoning.strip("\n"),
            }
    return {"role": "assistant", "content": text.removeprefix(_FINAL_CHANNEL)}
