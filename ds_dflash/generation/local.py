"""Answers from the target loaded in this process."""

from ds_dflash.decoding.engine import Engine
from ds_dflash.generation.backend import Answer, Question, Refusal
from ds_dflash.generation.replies import Replies


class LocalBackend:
    def __init__(self, engine: Engine, replies: Replies, stop_ids: frozenset[int]) -> None:
        self._engine, self._replies, self._stop_ids = engine, replies, stop_ids
        self._prompts: dict[int, list[int]] = {}

    def submit(self, key: int, question: Question) -> None:
        self._prompts[key] = question.prompt_ids
        follows_up = any(message["role"] == "assistant" for message in question.messages)
        self._engine.submit(
            key, question.prompt_ids, question.max_new_tokens, question.seed, first=follows_up
        )

    def collect(self) -> dict[int, Answer | Refusal]:
        """Decode a few steps, and return the answers that have ended."""
        ended = self._engine.advance().items()
        return {
            key: self._replies.from_ids(ids, self._prompts.pop(key), self._stop_ids)
            for key, ids in ended
        }
