"""What a rank is doing and whether it should stop, shared by its main thread and its watchdog."""

import itertools
import resource
import signal
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ds_dflash.distributed.rendezvous import World
from ds_dflash.distributed.verdict import Outcome, Status


class RankState:
    def __init__(self, world: World, device: torch.device) -> None:
        self.world = world
        self.role = Status.role
        """``target``, ``drafter`` or ``both``, once the ranks have their roles."""
        self.activity_suffix = ""
        """Added to each activity, to tell those of an inner run from the main run's."""
        self.statuses = [Status()] * len(world.members)
        """Each rank's last heartbeat, if a watchdog is there to receive them."""
        self.stop_requested = False
        """A rank without a watchdog has been asked to stop."""
        self.stop_signal = 0
        """The signal that the watchdog has caught, if any.

        Training heeds it only through ``statuses``. So whoever ends the job knows the signal.
        """
        self.terminated_at: float | None = None
        """The monotonic time at which this rank heard of a SIGTERM to any rank."""
        self.can_save = False
        """Whether there is training to save. If not, a request to stop ends the job at once."""
        self.stop_message = "Stopped before training began."
        """What the user is told if a request to stop ends the job now."""
        self.proposal: Outcome | None = None
        """The outcome that this rank proposes. The first from any rank holds for the job."""
        self.has_proposal = threading.Event()
        self._device = device
        self._idle = _IdleClock(device)
        self._usage: dict[str, float] = {}
        self._beats = itertools.count(1)
        self.working("starting", "failure.startup_timeout_s")

    def working(self, activity: str, timeout_key: str | None = "failure.timeout_s") -> None:
        """Record what this rank now does by itself, and the config key that limits its time."""
        self._activity = (activity + self.activity_suffix, timeout_key, time.monotonic())

    def waiting(self, activity: str) -> None:
        """Record that this rank now depends on others, so that it is not blamed for a delay."""
        self.working(activity, None)

    @contextmanager
    def idling(self, activity: str) -> Iterator[None]:
        """Wrap a wait for a row's transfer, which counts as idle time."""
        self.waiting(activity)
        with self._idle.waiting():
            yield
        self.working("going on with the row that it waited for")
        self.update_usage()

    def evaluation_barrier(self, step: int) -> None:
        """Wait for all ranks. A drafter comes once it has copied that step's state to save it."""
        self.world.gather(f"evaluation/{step}")

    def update_usage(self) -> dict[str, float]:
        """Measure this rank's idle time and peak memory, which its heartbeats then carry."""
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        if self._device.type == "cuda":
            peak_bytes = torch.cuda.max_memory_allocated(self._device)
        self._usage = {
            "idle_s": self._idle.seconds,
            "clock_s": time.perf_counter(),
            "peak_gib": peak_bytes / 2**30,
        }
        return self._usage

    def status(self) -> Status:
        """The next heartbeat."""
        activity, timeout_key, since = self._activity
        age = time.monotonic() - since
        beat = next(self._beats)
        return Status(self.role, activity, timeout_key, age, beat, self.stop_signal, self._usage)

    def hear(self, rank: int, status: Status) -> None:
        """Take in a rank's new heartbeat."""
        self.statuses[rank] = status
        if status.stop == signal.SIGTERM and self.terminated_at is None:
            self.terminated_at = time.monotonic()

    @property
    def any_rank_stops(self) -> bool:
        return self.stop_requested or any(status.stop for status in self.statuses)

    def propose(self, outcome: Outcome) -> None:
        """Say how the job ends, unless that has been said. Any thread may call it."""
        self.proposal = self.proposal or outcome
        self.has_proposal.set()


class _IdleClock:
    """Sums the time in which the device has no work, without making the host wait for it.

    A host that waits loses nothing while its GPU still has work queued, so the GPU's time counts.
    """

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._spans: deque[tuple[torch.cuda.Event, torch.cuda.Event]] = deque()
        self.seconds = 0.0
        """The total so far. On a GPU it lags by the work that is still queued."""

    @contextmanager
    def waiting(self) -> Iterator[None]:
        if not self._on_gpu:
            start = time.perf_counter()
            yield
            self.seconds += time.perf_counter() - start
            return
        before = torch.cuda.Event(enable_timing=True)
        after = torch.cuda.Event(enable_timing=True)
        before.record()
        yield
        after.record()
        self._spans.append((before, after))
        while self._spans and self._spans[0][1].query():
            before, after = self._spans.popleft()
            self.seconds += before.elapsed_time(after) / 1000
