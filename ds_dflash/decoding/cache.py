"""The memory of all sequences under way, and how a model's layers reach it.

Layers call the operators below, which look up the current ``Pass``. So compiled layers see nothing of the cache, and
all share one graph. The n-th call of a model's pass gets that model's n-th store.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor

from ds_dflash.kernels.delta import DeltaInput, DeltaStates, recur
from ds_dflash.kernels.paged import PAGE, Packing, Scoring, attend_paged, store


class Cache:
    """Keys and values lie in pages, and recurrent states in one seat for each sequence. Seat 0 is for padding.

    A store is made when a layer first asks for it. So a pass over a small cache tells what a large one costs.
    """

    def __init__(self, pages: int = 1, seats: int = 1) -> None:
        self.pages, self.seats = pages, seats
        self.paged: dict[Hashable, list[Tensor]] = {}
        self.seated: dict[Hashable, DeltaStates] = {}
        self.foreign: dict[Hashable, Any] = {}
        """transformers' own caches, for recurrent layers that we have no kernel for."""

    @property
    def page_bytes(self) -> int:
        return sum(part.nbytes for pair in self.paged.values() for part in pair) // self.pages

    @property
    def seat_bytes(self) -> int:
        return sum(part.nbytes for pair in self.seated.values() for part in pair) // self.seats

    def resize(self, pages: int, seats: int) -> None:
        """The contents are lost. On a CPU, what is never written takes no memory."""
        self.pages, self.seats = pages, seats
        for name, pair in self.paged.items():
            self.paged[name] = [
                part.new_empty(len(part), pages * PAGE, part.shape[2]) for part in pair
            ]
        for name, states in self.seated.items():
            self.seated[name] = DeltaStates(
                *(part.new_empty(seats, *part.shape[1:]) for part in states)
            )


class Pass:
    """One run of the model ``owner`` over packed tokens. If it is ``tentative``, ``keep`` must follow."""

    def __init__(
        self, cache: Cache, owner: str, packing: Packing, seats: Tensor, tentative: bool = False
    ) -> None:
        self.cache, self.packing, self.seats = cache, packing, seats
        self._owner, self._calls, self._tentative = owner, count(), tentative
        self._redo: list[Callable[[Tensor], object]] = []

    @contextmanager
    def current(self) -> Iterator[None]:
        token = CURRENT_PASS.set(self)
        try:
            yield
        finally:
            CURRENT_PASS.reset(token)

    def store(self, key: Tensor, value: Tensor) -> list[Tensor]:
        """Write the next layer's ``key`` and ``value`` [tokens, heads, head size], and return its stores."""
        if (name := (self._owner, next(self._calls))) not in self.cache.paged:
            room = self.cache.pages * PAGE
            self.cache.paged[name] = [
                new.new_empty(new.shape[1], room, new.shape[2]) for new in (key, value)
            ]
        keys, values = self.cache.paged[name]
        store(key, value, keys, values, self.packing.places)
        return [keys, values]

    def recur(self, given: DeltaInput, sizes: Sequence[int]) -> Tensor:
        if (name := (self._owner, next(self._calls))) not in self.cache.seated:
            (channels, width), new = given.kernel.shape, given.mixed.new_empty
            memory = new(self.cache.seats, *sizes, dtype=torch.float32)
            self.cache.seated[name] = DeltaStates(
                new(self.cache.seats, width - 1, channels), memory
            )
        if self._tentative:
            # Compiled code reuses its buffers.
            given = DeltaInput(
                given.mixed.clone(), given.decay.clone(), given.beta.clone(), given.kernel
            )
        return self.advance(
            partial(recur, given, self.cache.seated[name], self.packing, self.seats)
        )

    def advance(self, mixer: Callable[[Tensor | None], Tensor]) -> Tensor:
        """Run a recurrent ``mixer``, which takes the number of tokens that each sequence's state is to take in."""
        if self._tentative:
            self._redo.append(mixer)
        return mixer(None if self._tentative else self.packing.starts.diff())

    def keep(self, counts: Tensor) -> None:
        """A recurrent state cannot be cut, so each mixer goes over the kept tokens again. Keys are just overwritten."""
        for mixer in self._redo:
            mixer(counts)


CURRENT_PASS: ContextVar[Pass] = ContextVar("CURRENT_PASS")


@torch.library.custom_op("ds_dflash::attend_cached", mutates_args=())
def attend_cached(
    query: Tensor,  # [tokens, heads, head size]
    key: Tensor,
    value: Tensor,
    scale: float,
    window: int,
    causal: bool,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    current = CURRENT_PASS.get()
    keys, values = current.store(key, value)
    return attend_paged(
        query, keys, values, current.packing, Scoring(scale, window, causal, softcap, sinks)
    )


@torch.library.custom_op("ds_dflash::recur_cached", mutates_args=())
def recur_cached(
    mixed: Tensor, decay: Tensor, beta: Tensor, kernel: Tensor, sizes: Sequence[int]
) -> Tensor:
    """``sizes`` are the value heads, their size, and that of the keys."""
    return CURRENT_PASS.get().recur(DeltaInput(mixed, decay, beta, kernel), sizes)


attend_cached.register_fake(
    lambda query, key, value, *_: query.new_empty(*query.shape[:2], value.shape[2])
)
recur_cached.register_fake(
    lambda mixed, decay, beta, kernel, sizes: mixed.new_empty(mixed.shape[0], *sizes[:2])
)
