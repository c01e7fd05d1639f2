"""The workloads of `benchmarks.generate`, and their timing in any engine.

Prompts have 32 to 256 tokens, and response lengths are log-normal. The weights are random, so each
response ends at its set length and not at a stop token. Reaching the steady state would take many
minutes, so an engine starts in it: its first responses are already as far along as those under way
at a random moment would be.

It imports nothing of ours, so that it runs in vLLM's environment too.
"""

import math
import random
import time
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple, Protocol

_WARM_UP_S = 3
_HEADROOM_TOKENS = 72
"""KV cache that is left for each of the first responses to grow into."""

Request = tuple[list[int], int]
"""A prompt, and the number of tokens to write."""


class Lengths(NamedTuple):
    median: int
    longest: int


WORKLOADS = {"short": Lengths(600, 2048), "long": Lengths(6000, 16000)}
CONTEXT_TOKENS = 16384


class TimedEngine(Protocol):
    batch_size: int
    cache_tokens: int

    @property
    def written(self) -> int:
        """The tokens that it has written so far."""

    def start(self, under_way: list[Request]) -> None:
        """Take these requests, and return once all of them are being decoded."""

    def submit(self, request: Request) -> None: ...

    def step(self) -> int:
        """Work for a moment, and return how many responses have ended."""


def requests(vocab: int, lengths: Lengths, under_way: bool) -> Iterator[Request]:
    """For a response that is ``under_way``, the part already written is added to its prompt."""
    rng = random.Random(under_way)
    while True:
        length = math.ceil(rng.lognormvariate(math.log(lengths.median), 0.7))
        length = min(length, lengths.longest)
        written = rng.randrange(lengths.longest) if under_way else 0
        if written < length:
            prompt = rng.choices(range(vocab), k=rng.randint(32, 256) + written)
            yield prompt, length - written


class Stream:
    """Brings an engine into the steady state, and keeps its queue full."""

    def __init__(self, engine: TimedEngine, vocab: int, lengths: Lengths) -> None:
        self._engine = engine
        self._new_requests = requests(vocab, lengths, under_way=False)
        under_way = []
        free_tokens = engine.cache_tokens
        for request in islice(requests(vocab, lengths, under_way=True), engine.batch_size):
            free_tokens -= len(request[0]) + _HEADROOM_TOKENS
            if free_tokens < 0:
                break
            under_way.append(request)
        waiting = list(islice(self._new_requests, engine.batch_size))
        engine.start(under_way)
        for request in waiting:
            engine.submit(request)
        self.run(0)
        self.run(_WARM_UP_S)

    def run(self, seconds: float) -> float:
        """Decode for at least that long, and return the tokens a second."""
        before = self._engine.written
        started = time.perf_counter()
        while True:
            for _ in range(self._engine.step()):
                self._engine.submit(next(self._new_requests))
            elapsed = time.perf_counter() - started
            if elapsed >= seconds:
                return (self._engine.written - before) / elapsed
