"""The thread that keeps a rank in touch with the others through the store."""

import json
import threading
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from ds_dflash.pipeline.rendezvous import World
from ds_dflash.pipeline.verdict import Outcome, Status

PERIOD_S = 0.25


class Heartbeat:
    """Only this thread talks, and nobody waits on it without a limit: on a cut link its calls never return."""

    def __init__(self, world: World, own_status: Callable[[], Status]) -> None:
        self._world, self._own_status = world, own_status
        self._store: Any = world.side_store
        self._keys = [f"status/{rank}" for rank in range(len(world.members))]
        self.statuses = [Status() for _ in self._keys]
        self.heard = [time.monotonic() for _ in self._keys]
        self.proposal: Outcome | None = None
        self.outcome: Outcome | None = None
        self.broken = False
        """The store's host has closed the connection."""
        self.settled = threading.Event()
        """There is an outcome, or the store is gone."""
        self.all_told = threading.Event()
        self.wake = threading.Event()
        threading.Thread(target=self._run, name="heartbeat", daemon=True).start()

    def _run(self) -> None:
        try:
            if self._world.rank == 0:
                # Reading a missing key blocks, so a rank that died before its first beat would silence all others.
                self._store.multi_set(self._keys, ["{}"] * len(self._keys))
            while not (outcome := self._exchange()):
                self.wake.wait(PERIOD_S)
                self.wake.clear()
            told = self._store.add("told", 1)
            self.outcome = Outcome(**json.loads(outcome))
            self.settled.set()
            while self._world.rank == 0 and told < len(self._keys) - self.outcome.lost:
                time.sleep(PERIOD_S / 5)
                told = self._store.add("told", 0)
        except RuntimeError:
            self.broken = True
        self.settled.set()
        self.all_told.set()

    def _exchange(self) -> bytes:
        self._store.set(self._keys[self._world.rank], json.dumps(asdict(self._own_status())))
        for rank, text in enumerate(self._store.multi_get(self._keys)):
            status = Status(**json.loads(text))
            if status.beat != self.statuses[rank].beat:
                self.statuses[rank], self.heard[rank] = status, time.monotonic()
        # Sets the key only if it is still empty, and returns whatever it then holds.
        return self._store.compare_set("outcome", "", json.dumps(asdict(self.proposal)) if self.proposal else "")
