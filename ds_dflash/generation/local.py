"""Answering requests with a decoding engine in this process."""

from dataclasses import replace

from ds_dflash.decoding.engine import Engine
from ds_dflash.generation.backend import Refusal, Request, Response, ResponseParser


class LocalBackend:
    """Decodes with an engine in this process.

    ``cache_limit`` is the longest sequence that its cache holds, if that is less than the context.
    """

    def __init__(
        self,
        engine: Engine,
        parser: ResponseParser,
        stop_ids: frozenset[int],
        cache_limit: int | None = None,
    ) -> None:
        self._engine = engine
        self._parser = parser
        self._stop_ids = stop_ids
        self._cache_limit = cache_limit
        self._requests: dict[int, Request] = {}
        self._refusals: dict[int, Response | Refusal] = {}

    def submit(self, key: int, request: Request) -> None:
        limit = request.max_new_tokens
        if self._cache_limit:
            limit = min(limit, self._cache_limit - len(request.prompt_ids))
        if limit < 1:
            self._refusals[key] = Refusal(
                f"its {len(request.prompt_ids)} tokens fill the KV cache, which the memory limits "
                f"to {self._cache_limit}; a larger GPU or generate.endpoint can answer it"
            )
            return
        self._requests[key] = request
        # A later turn goes to the front of the queue, while its history is still in the KV cache.
        is_later_turn = any(message["role"] == "assistant" for message in request.messages)
        self._engine.submit(key, request.prompt_ids, limit, request.seed, first=is_later_turn)

    def describe_drafts(self) -> str | None:
        """A sentence on what a drafter has done so far, or None if nothing was drafted."""
        counts = self._engine.counts
        tokens = counts.produced - counts.produced_by_length[0]
        rounds = counts.rounds - counts.rounds_by_length[0]
        if not rounds:
            return None
        return (
            f"Rounds with a draft wrote {tokens / counts.produced:.0%} of the tokens, "
            f"at an accepted length of {tokens / rounds:.2f}."
        )

    def collect(self) -> dict[int, Response | Refusal]:
        """Decode a few steps, and return the responses that have ended."""
        outcomes = self._refusals
        self._refusals = {}
        for key, ids in self._engine.advance().items():
            prompt_ids = self._requests.pop(key).prompt_ids
            response = self._parser.parse(ids, prompt_ids, self._stop_ids)
            filled_cache = len(prompt_ids) + len(ids) == self._cache_limit
            outcomes[key] = replace(response, filled_cache=filled_cache)
        return outcomes
