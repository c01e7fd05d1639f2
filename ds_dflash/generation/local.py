"""Answers from the target loaded in this process."""

from typing import Any

from ds_dflash.decoding.engine import Engine
from ds_dflash.generation.backend import Answer, Question, Refusal, assistant_message

_PROMPT_END_TOKENS = 16


class LocalBackend:
    def __init__(self, engine: Engine, tokenizer: Any, stop_ids: frozenset[int]) -> None:
        self._engine, self._tokenizer, self._stop_ids = engine, tokenizer, stop_ids
        self._prompt_ends: dict[int, str] = {}

    def submit(self, key: int, question: Question) -> None:
        self._prompt_ends[key] = self._decode(question.prompt_ids[-_PROMPT_END_TOKENS:])
        follows_up = any(message["role"] == "assistant" for message in question.messages)
        self._engine.submit(key, question.prompt_ids, question.max_new_tokens, question.seed, first=follows_up)

    def collect(self) -> dict[int, Answer | Refusal]:
        """Decode a few steps, and return the answers that have ended."""
        answers: dict[int, Answer | Refusal] = {}
        for key, ids in self._engine.advance().items():
            stopped = ids[-1] in self._stop_ids
            message = assistant_message(self._decode(ids[:-1] if stopped else ids), self._prompt_ends.pop(key))
            answers[key] = Answer({**message, "token_ids": ids}, stopped)
        return answers

    def _decode(self, ids: list[int]) -> str:
        # The tags of reasoning and of tool calls are special tokens in some vocabularies.
        return self._tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)
