"""Requests to the target and its responses, whether it runs in this process or at a server."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from ds_dflash.config.data import DataConfig
from ds_dflash.data.conversations.conversation import Message
from ds_dflash.data.template.answer_layout import THOUGHT_CLOSING, THOUGHT_OPENING
from ds_dflash.data.template.answer_text import read_answer_form
from ds_dflash.errors import UserError
from ds_dflash.images.table import Image, without_image_ids

# The tags before and after the reasoning.
_REASONING_TAGS = (
    ("<think>", "</think>"),  # Qwen and DeepSeek
    ("[THINK]", "[/THINK]"),  # Mistral
    (THOUGHT_OPENING.strip(), THOUGHT_CLOSING),  # Gemma 4
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),  # gpt-oss
)
_FINAL_CHANNEL = "<|channel|>final<|message|>"
"""What gpt-oss writes before an answer's content."""
_PROMPT_END_TOKENS = 16
"""How much of a prompt's end is searched for a tag that opens the reasoning."""


@dataclass(frozen=True)
class Request:
    """One turn to answer, as messages for a server and as token ids for the local engine."""

    messages: list[Message]
    tools: Any
    template_args: dict[str, Any]
    """The run's chat template arguments, overridden by the record's own."""
    prompt_ids: list[int]
    max_new_tokens: int
    seed: int
    images: Sequence[Image] = ()
    """Those whose ids are among ``prompt_ids``."""
    served_ids: list[int] | None = None
    """If there are images, the prompt's ids as a server has them, with a placeholder for each."""


@dataclass(frozen=True)
class Response:
    """The assistant's message for one request."""

    message: Message
    stopped: bool
    """True if the target ended the message itself, and False if a limit cut it."""
    completion_tokens: int = 0
    """A server's own count, which is used if it returns no token ids."""
    looped: bool = False
    """Whether it was cut where it began to repeat itself."""
    repeated_tokens: int = 0
    """How many of its ids were left out for that."""
    filled_cache: bool = False
    """Whether the limit that cut it was the size of the KV cache."""


@dataclass(frozen=True)
class Refusal:
    """Why one request could not be answered. Other requests may still get their responses."""

    reason: str
    by_server: bool = False
    """Whether a server is the cause, so that asking again may help."""


class ServerFailure(UserError):
    """The server is failing as a whole, and not just on one request."""


class Backend(Protocol):
    """Answers many requests at once, in any order."""

    def submit(self, key: int, request: Request) -> None:
        """Queue a request."""

    def collect(self) -> dict[int, Response | Refusal]:
        """Work for a moment, and return the outcomes of the requests that have ended, by key."""


class ResponseParser:
    """Turns the target's output into the message that a client would send back as history."""

    def __init__(self, tokenizer: Any, config: DataConfig) -> None:
        self._tokenizer = tokenizer
        self._answer_form = read_answer_form(tokenizer, config)
        """What the chat template puts around an answer's content, and how it ends the turn."""

    def stop_ids(self, eos_ids: frozenset[int]) -> frozenset[int]:
        """The target's EOS tokens, and the tokens with which the chat template ends a turn."""
        return eos_ids | self._answer_form.end_ids

    def stop_notes(self, eos_ids: frozenset[int]) -> list[str]:
        """Warn of each token that ends a turn but is no EOS token, so that a server ignores it.

        The warnings from reading the chat template are returned too.
        """
        notes = [
            f"The chat template ends a turn with {self.decode([token])} ({token}), which the "
            "target does not list as an EOS token. Responses end there; to have a server do so, "
            "add it to eos_token_id in generation_config.json."
            for token in sorted(self._answer_form.end_ids - eos_ids)
        ]
        return [*notes, *self._answer_form.notes]

    def parse(self, ids: list[int], prompt_ids: list[int], stop_ids: Collection[int]) -> Response:
        """Decode generated ids, with the reasoning apart from the content as a server gives it."""
        stopped = ids[-1] in stop_ids
        text = self.decode(ids[:-1] if stopped else ids)
        prompt_end = self.decode(without_image_ids(prompt_ids[-_PROMPT_END_TOKENS:]).tolist())
        message = assistant_message(text, prompt_end, self._answer_form.reasoning_tags)
        return Response({**message, "token_ids": ids}, stopped)

    def trim(self, response: Response, prompt_ids: list[int]) -> Response:
        """Remove what was written past the turn's end, and what the template will add again."""
        form = self._answer_form
        ids = response.message.get("token_ids", [])
        turn_ids = form.turn(ids)
        if len(turn_ids) < len(ids):
            response = self.parse(turn_ids, prompt_ids, form.end_ids)
        content = response.message["content"]
        stopped = response.stopped
        # The text is searched for a stop token's string only if there are no ids. With ids, the
        # turn has been cut already, so any such string that is left is ordinary text.
        if not ids:
            for end_id in form.end_ids:
                content, found, _ = content.partition(self.decode([end_id]))
                if found:
                    stopped = True
        content = content.removeprefix(form.before_content).removesuffix(form.after_content)
        return replace(response, message={**response.message, "content": content}, stopped=stopped)

    def decode(self, ids: list[int]) -> str:
        """The text of these ids, special tokens included."""
        # The tags of reasoning and of tool calls are special tokens in some vocabularies.
        return self._tokenizer.decode(
            ids, skip_special_tokens=False, clean_up_tokenization_spaces=False
        )


def assistant_message(
    text: str, prompt_end: str, more_tags: Iterable[tuple[str, str]] = ()
) -> Message:
    """Split a decoded response into reasoning and content, as a server would.

    ``prompt_end`` is the text of the prompt's last tokens. ``more_tags`` are further pairs of tags
    that open and close the reasoning.
    """
    for opening, closing in (*_REASONING_TAGS, *more_tags):
        # Some templates open the reasoning themselves, at the end of the prompt.
        if text.lstrip().startswith(opening) or prompt_end.rstrip().endswith(opening):
            reasoning, _, content = text.lstrip().removeprefix(opening).partition(closing)
            return {
                "role": "assistant",
                "content": content.removeprefix(_FINAL_CHANNEL).lstrip("\n"),
                "reasoning_content": reasoning.strip("\n"),
            }
    return {"role": "assistant", "content": text.removeprefix(_FINAL_CHANNEL)}
