"""Keeping a second job out of a URL, with no lock that a killed job could leave behind.

Each job creates the file ``leases/N`` with the next number, and the highest number holds the URL.
The holder rewrites its file every few seconds. A successor that sees no change for a while takes
over, so no two clocks are compared. A holder that was cut off finds the higher number, and stops.
"""

import json
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from itertools import count

from ds_dflash.errors import UserError
from ds_dflash.storage.store import Missing, Store, StoreError

LEASES = "leases"
RENEW_EVERY_S = 5.0
EXPIRES_AFTER_S = 45.0


class LeaseLost(UserError):
    """Another job has taken over the URL."""


@dataclass(frozen=True)
class Holder:
    """What a lease's file says."""

    number: int = 0
    writer: str = ""
    """The ID of the local copy in which the run has last advanced."""
    host: str = ""
    beat: int = 0
    released: bool = True

    def is_here(self, writer: str | None) -> bool:
        """Whether its job ran on this machine, in the copy with that ID."""
        return self.writer == writer and self.host == socket.gethostname()


def last_holder(store: Store) -> Holder:
    """The job that holds the URL, or held it last."""
    number = max(_numbers(store), default=0)
    if not number:
        return Holder()
    # While it is being replaced or created, it is missing or empty.
    return _read(store, number) or Holder(number, released=False)


def await_expiry(store: Store, holder: Holder, say: Callable[[str], None]) -> Holder:
    """Wait until a holder has been silent for long enough. Raises if its job is running."""
    if holder.released:
        return holder
    say(
        f"A job on {holder.host} has not released {store.url}. "
        f"Waiting up to {EXPIRES_AFTER_S:.0f} s to see whether it still runs."
    )
    deadline = time.monotonic() + EXPIRES_AFTER_S
    while time.monotonic() < deadline:
        time.sleep(RENEW_EVERY_S / 5)
        now = last_holder(store)
        if now.released:
            return now
        if now != holder:
            raise _in_use(store, now)
    return holder


class Lease:
    """This job's hold on a URL, after that of ``previous``. A thread renews it."""

    def __init__(self, url: str, previous: Holder, writer: str) -> None:
        # An upload would keep a shared pool of connections busy.
        self._store = Store(url, own_connections=True)
        self._holder = Holder(previous.number + 1, writer, socket.gethostname(), released=False)
        self.name = f"{LEASES}/{self._holder.number}"
        self._beats = count(1)
        self._released = threading.Event()
        try:
            self._store.create(self.name, _encode(self._holder))
        except StoreError:
            # Servers differ in how they say that a name is taken.
            if last_holder(self._store).number < self._holder.number:
                raise
        last = last_holder(self._store)
        if last != self._holder:
            raise _in_use(self._store, last)
        self._confirmed_at = time.monotonic()
        for number in _numbers(self._store):
            if number < self._holder.number:
                self._store.remove(f"{LEASES}/{number}")
        self._thread = threading.Thread(target=self._keep, name="lease", daemon=True)
        self._thread.start()

    @property
    def silent_s(self) -> float:
        """For how long an answer of the store has been overdue."""
        return max(0.0, time.monotonic() - self._confirmed_at - RENEW_EVERY_S)

    def require(self) -> None:
        """Raise unless no other job can have taken over. Call it before each write."""
        if time.monotonic() - self._confirmed_at > EXPIRES_AFTER_S / 3:
            self._renew()

    def release(self, timeout_s: float) -> None:
        """Let the next job in at once. If the store does not answer, the lease expires instead."""
        self._released.set()
        self._thread.join(timeout_s)

    def _keep(self) -> None:
        # ``require`` reports a lease that is lost or overwritten, to a thread that can end the job.
        with suppress(UserError):
            while not self._released.wait(RENEW_EVERY_S):
                with suppress(StoreError):
                    self._renew()
            with suppress(StoreError):
                self._confirm()
                self._store.write(self.name, _encode(replace(self._holder, released=True)))

    def _renew(self) -> None:
        started = time.monotonic()
        self._confirm()
        self._store.write(self.name, _encode(replace(self._holder, beat=next(self._beats))))
        self._confirmed_at = started

    def _confirm(self) -> None:
        last = last_holder(self._store)
        # A store that cannot refuse an existing name lets two jobs create the same number.
        is_other = last.number == self._holder.number and last.writer != self._holder.writer
        if last.number > self._holder.number or (is_other and last.writer):
            raise LeaseLost(
                f"output_dir: a job on {last.host} has taken over {self._store.url}, which this "
                "one could not reach for a while. This one ends, and uploads nothing more."
            )


def _numbers(store: Store) -> list[int]:
    names = (name.removeprefix(f"{LEASES}/") for name in store.versions(LEASES))
    return [int(name) for name in names if name.isdecimal()]


def _read(store: Store, number: int) -> Holder | None:
    name = f"{LEASES}/{number}"
    try:
        content = store.read(name)
        return Holder(**json.loads(content)) if content else None
    except Missing:
        return None
    except (ValueError, TypeError):
        raise UserError(
            f"output_dir: ds-dflash did not write {store.url}/{name}. "
            "Move it, or choose another URL."
        ) from None


def _encode(holder: Holder) -> bytes:
    return json.dumps(asdict(holder)).encode()


def _in_use(store: Store, holder: Holder) -> UserError:
    return UserError(
        f"output_dir: another job, on {holder.host}, is running in {store.url}. "
        "Stop it, or choose another."
    )
