"""From what the target wrote to the message that a server's client would send back in the next turn."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from ds_dflash.config.data import DataConfig
from ds_dflash.data.template.answer_text import read_answer_form
from ds_dflash.generation.backend import Answer, assistant_message

_PROMPT_END_TOKENS = 16


class Replies:
    def __init__(self, tokenizer: Any, config: DataConfig) -> None:
        self._tokenizer, self._form = tokenizer, read_answer_form(tokenizer, config)

    def stop_ids(self, listed: frozenset[int]) -> frozenset[int]:
        """The ``listed`` EOS tokens, and those with which the chat template ends a turn."""
        return listed | self._form.end_ids

    def stop_notes(self, listed: frozenset[int]) -> list[str]:
        """Where a server, which knows only the ``listed`` EOS tokens, would stop elsewhere."""
        return [
            f"The chat template ends a turn with {self._decode([token])} ({token}), which the target does not list as"
            " an EOS token. Responses end there; to have a server do so, add it to eos_token_id in"
            " generation_config.json."
            for token in sorted(self._form.end_ids - listed)
        ] + list(self._form.notes)

    def from_ids(self, ids: list[int], prompt_ids: list[int], stop_ids: Collection[int]) -> Answer:
        """With its reasoning apart, as a server would give it."""
        stopped = ids[-1] in stop_ids
        text, prompt_end = (
            self._decode(ids[:-1] if stopped else ids),
            self._decode(prompt_ids[-_PROMPT_END_TOKENS:]),
        )
        return Answer(
            {**assistant_message(text, prompt_end, self._form.reasoning_tags), "token_ids": ids},
            stopped,
        )

    def tidied(self, answer: Answer, prompt_ids: list[int]) -> Answer:
        """Without what a server let the target write past its turn, or the marks that the template adds again."""
        form, ids = self._form, answer.message.get("token_ids", [])
        if len(turn := form.turn(ids)) < len(ids):
            answer = self.from_ids(turn, prompt_ids, form.end_ids)
        content, stopped = answer.message["content"], answer.stopped
        # With ids, it is known that such a string is no token but text.
        for end in () if ids else form.end_ids:
            content, found, _ = content.partition(self._decode([end]))
            stopped |= bool(found)
        content = content.removeprefix(form.head).removesuffix(form.tail)
        return replace(answer, message={**answer.message, "content": content}, stopped=stopped)

    def _decode(self, ids: list[int]) -> str:
        # The tags of reasoning and of tool calls are special tokens in some vocabularies.
        return self._tokenizer.decode(
            ids, skip_special_tokens=False, clean_up_tokenization_spaces=False
        )
