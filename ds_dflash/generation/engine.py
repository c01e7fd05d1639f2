"""Continuous batching: token ids in, token ids out."""

import random
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ds_dflash.errors import UserError
from ds_dflash.generation.sampling import NOT_FINITE, Sampling
from ds_dflash.generation.slot_model import SlotModel

# Decode steps between two looks at the tokens. A look stalls the GPU; a response that has ended idles until the next.
_ROUND_STEPS = 8
# A prefill costs as much as several decode steps however small it is, so it waits for one slot in this many.
_REFILL_ONE_IN = 8
_PREFILL_TOKENS = 4096
_GREEDY = Sampling()


@dataclass
class _Response:
    key: int
    prompt: Sequence[int]
    limit: int
    rng: random.Random
    tokens: list[int] = field(default_factory=list)


class Engine:
    """Decodes `batch_size` responses at once with a transformers causal LM, and refills slots as responses end.

    A response ends with a token of `stop_ids`, which it includes, at its own limit, or when it and its prompt fill
    `context_tokens`. Call `generate` with a list of prompts, or `submit` and `advance` to stream them.
    """

    def __init__(
        self,
        model: Any,
        *,
        batch_size: int,
        context_tokens: int,
        sampling: Sampling = _GREEDY,
        stop_ids: Collection[int] = (),
        cuda_graphs: bool = True,
    ) -> None:
        self._model = SlotModel(model, batch_size, context_tokens, cuda_graphs)
        self._batch_size, self._context_tokens = batch_size, context_tokens
        self._sampling, self._stop_ids = sampling, frozenset(stop_ids)
        self._waiting: deque[_Response] = deque()
        self._running: dict[int, _Response] = {}

    def generate(
        self, prompts: Sequence[Sequence[int]], max_new_tokens: int | Sequence[int], seed: int = 0
    ) -> list[list[int]]:
        """The response to each prompt, in order. `max_new_tokens` is one limit for all, or one for each."""
        limits = [max_new_tokens] * len(prompts) if isinstance(max_new_tokens, int) else max_new_tokens
        seeds = random.Random(seed)
        for key, (prompt, limit) in enumerate(zip(prompts, limits, strict=True)):
            self.submit(key, prompt, limit, seeds.getrandbits(64))
        responses: dict[int, list[int]] = {}
        while self._waiting or self._running:
            responses.update(self.advance())
        return [responses[key] for key in range(len(prompts))]

    def submit(self, key: int, prompt: Sequence[int], max_new_tokens: int, seed: int = 0) -> None:
        """Queue a prompt. `advance` will return its response under `key`."""
        limit = min(max_new_tokens, self._context_tokens - len(prompt))
        if not prompt or limit < 1:
            raise ValueError(f"a prompt of {len(prompt)} tokens with a limit of {limit} new ones has no response")
        self._waiting.append(_Response(key, prompt, limit, random.Random(seed)))

    @torch.no_grad()
    def advance(self) -> dict[int, list[int]]:
        """Refill free slots, decode a few steps, and return the responses that have ended."""
        ended: dict[int, list[int]] = {}
        free = [slot for slot in range(self._batch_size) if slot not in self._running]
        if len(free) >= min(len(self._waiting), self._batch_size // _REFILL_ONE_IN):
            admitted = [self._waiting.popleft() for _ in free[: len(self._waiting)]]
            self._running.update(zip(free, admitted, strict=False))
            for slots in self._similar_lengths(free[: len(admitted)]):
                ended |= self._prefill(slots)
        if self._running:
            ended |= self._decode_round()
        return ended

    def _similar_lengths(self, slots: list[int]) -> list[list[int]]:
        """Group slots so that each group's prompts, padded to its longest, stay within the prefill budget."""
        groups: list[list[int]] = []
        for slot in sorted(slots, key=lambda slot: len(self._running[slot].prompt)):
            if not groups or (len(groups[-1]) + 1) * len(self._running[slot].prompt) > _PREFILL_TOKENS:
                groups.append([])
            groups[-1].append(slot)
        return groups

    def _prefill(self, slots: list[int]) -> dict[int, list[int]]:
        responses = [self._running[slot] for slot in slots]
        logits = self._model.prefill(slots, [response.prompt for response in responses])
        uniforms = torch.tensor([response.rng.random() for response in responses], dtype=torch.float64)
        first = self._sampling.choose(logits, uniforms.to(logits.device))
        return self._append(dict(zip(slots, first[:, None].tolist(), strict=True)))

    def _decode_round(self) -> dict[int, list[int]]:
        steps = min(_ROUND_STEPS, max(response.limit - len(response.tokens) for response in self._running.values()))
        # A free slot decodes too, from position 0, and its tokens are dropped.
        latest, places = [0] * self._batch_size, [0] * self._batch_size
        draws = [[0.0] * steps] * self._batch_size
        for slot, response in self._running.items():
            latest[slot], places[slot] = response.tokens[-1], len(response.prompt) + len(response.tokens) - 1
            draws[slot] = [response.rng.random() for _ in range(steps)]
        reach = min(max(places) + steps, self._context_tokens)
        tokens, positions = torch.tensor([latest, places], device=self._model.device)
        uniforms = torch.tensor(draws, dtype=torch.float64, device=self._model.device)
        produced = []
        for step in range(steps):
            logits = self._model.decode(tokens.clamp(min=0), (positions + step).clamp(max=reach - 1), reach)
            tokens = self._sampling.choose(logits, uniforms[:, step])
            produced.append(tokens)
        rows = torch.stack(produced, 1).tolist()
        return self._append({slot: rows[slot] for slot in self._running})

    def _append(self, produced: dict[int, list[int]]) -> dict[int, list[int]]:
        ended = {}
        for slot, tokens in produced.items():
            response = self._running[slot]
            for token in tokens:
                if token == NOT_FINITE:
                    raise UserError(
                        "The target's logits are not finite; check its weights, or try target.precision=fp32."
                    )
                response.tokens.append(token)
                if token in self._stop_ids or len(response.tokens) == response.limit:
                    ended[response.key] = self._running.pop(slot).tokens
                    break
        return ended
