"""One rank's way through the tries, which keeps its batch full and waits for no other rank.

A rank makes every try whose number is its own modulo the ranks, and reads the others' from their
logs. When it has nothing left to do, it makes those that are still missing. So a slow or absent
rank holds up nobody, and no process group is needed.
"""

import time
from collections.abc import Callable
from itertools import islice

from ds_dflash.distributed.launch import Launch
from ds_dflash.generation.backend import Backend, Refusal, Response
from ds_dflash.generation.synthetic.methods import Method, Steps
from ds_dflash.generation.synthetic.selection import Selection, TryId
from ds_dflash.generation.synthetic.store import TryStore

_READ_PERIOD_S = 0.5
_MAX_BATCHES_AHEAD = 16
"""How far a rank may run ahead of the first missing try, which bounds the work on a bad method."""


class TryLoop:
    """Makes tries until the ``selection`` is complete. ``begin`` gives a try's steps."""

    def __init__(
        self,
        selection: Selection,
        store: TryStore,
        begin: Callable[[TryId], Steps],
        backend: Backend,
        batch_size: int,
        launch: Launch,
    ) -> None:
        self._selection = selection
        self._store = store
        self._begin = begin
        self._backend = backend
        self._launch = launch
        # More than the batch, so that a request is waiting whenever a batch slot comes free.
        self._max_active = batch_size + (batch_size + 1) // 2
        self._max_ahead = _MAX_BATCHES_AHEAD * batch_size * launch.ranks
        self._active: dict[TryId, Steps] = {}
        self._takes_over = False
        """Whether this rank makes the others' tries too, as it does until it hears from them."""
        self._last_read = time.monotonic()

    def run(self, on_step: Callable[[], None]) -> None:
        """``on_step`` is called at the start, and after each step of the backend."""
        on_step()
        while not self._selection.is_complete:
            self._start_tries()
            if self._active:
                for key, outcome in self._backend.collect().items():
                    number, method = divmod(key, len(Method))
                    self._advance(TryId(Method(method), number), outcome)
            if not self._active or time.monotonic() - self._last_read > _READ_PERIOD_S:
                self._read_others()
            self._selection.advance(self._store.tries)
            on_step()

    def _read_others(self) -> None:
        if self._store.read_new():
            self._takes_over = False
        self._last_read = time.monotonic()

    def _start_tries(self) -> None:
        launch = self._launch
        method, first = self._selection.next
        stop = min(self._selection.horizon, first + self._max_ahead)
        first_own = first + (launch.rank - first) % launch.ranks
        started = self._start_missing(method, range(first_own, stop, launch.ranks))
        if not started and not self._active:
            self._takes_over = True
        if self._takes_over:
            self._start_missing(method, range(first, stop))

    def _start_missing(self, method: Method, numbers: range) -> bool:
        """Fill the batch with those of the tries that nobody has made. Says if there were any."""
        keys = (TryId(method, number) for number in numbers)
        missing = (key for key in keys if key not in self._store.tries and key not in self._active)
        chosen = list(islice(missing, self._max_active - len(self._active)))
        for key in chosen:
            self._active[key] = self._begin(key)
            self._advance(key, None)
        return bool(chosen)

    def _advance(self, key: TryId, outcome: Response | Refusal | None) -> None:
        """Give a try the outcome of its last request, and submit its next or store its result."""
        steps = self._active[key]
        try:
            request = next(steps) if outcome is None else steps.send(outcome)
        except StopIteration as end:
            del self._active[key]
            self._store.add(key, end.value)
        else:
            self._backend.submit(key.number * len(Method) + key.method, request)
