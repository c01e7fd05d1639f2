"""The thread that keeps a rank in touch with the others through the store."""

import contextlib
import json
import threading
import time
from dataclasses import asdict
from typing import Any

from ds_dflash.distributed.rank import Rank
from ds_dflash.distributed.verdict import Outcome, Status

PERIOD_S = 0.25


class Heartbeat:
    """Only this thread talks, and nobody waits on it without a limit: on a cut link its calls never return."""

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._store: Any = rank.world.side_store
        self._keys = [f"status/{number}" for number in range(len(rank.statuses))]
        self.heard = [time.monotonic() for _ in self._keys]
        self.outcome: Outcome | None = None
        self.settled = threading.Event()
        """There is an outcome, or the store is gone."""
        self.all_told = threading.Event()
        threading.Thread(target=self._run, name="heartbeat", daemon=True).start()

    def _run(self) -> None:
        # The store raises this once its host has closed the connection.
        with contextlib.suppress(RuntimeError):
            if self._rank.leads:
                # Reading a missing key blocks, so a rank that died before its first beat would silence all others.
                self._store.multi_set(self._keys, ["{}"] * len(self._keys))
            while not (outcome := self._exchange()):
                self._rank.proposed.wait(PERIOD_S)
            told = self._store.add("told", 1)
            self.outcome = Outcome(**json.loads(outcome))
            self.settled.set()
            while self._rank.leads and told < len(self._keys) - self.outcome.lost:
                time.sleep(PERIOD_S / 5)
                told = self._store.add("told", 0)
        self.settled.set()
        self.all_told.set()

    def _exchange(self) -> bytes:
        rank = self._rank
        self._store.set(self._keys[rank.world.rank], json.dumps(asdict(rank.status())))
        for number, text in enumerate(self._store.multi_get(self._keys)):
            status = Status(**json.loads(text))
            if status.beat != rank.statuses[number].beat:
                rank.statuses[number], self.heard[number] = status, time.monotonic()
        # Sets the key only if it is still empty, and returns whatever it then holds.
        return self._store.compare_set(
            "outcome", "", json.dumps(asdict(rank.proposal)) if rank.proposal else ""
        )
