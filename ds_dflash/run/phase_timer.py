"""The time and GPU hours of each phase, summed over a folder's launches, killed ones included."""

import contextlib
import json
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Self

from ds_dflash.disk import write_whole
from ds_dflash.errors import UserError, explained
from ds_dflash.run_folder import RunFolder
from ds_dflash.training.checkpoints.folder import Checkpoints

PHASES = (
    "start-up",
    "prompts",
    "responses",
    "first drafter",
    "preparing",
    "warm-up",
    "training",
    "export",
    "proof",
)
_PERIOD_S = 5.0
"""The times are written this often, so a kill loses at most this much."""


class PhaseTimer:
    """Counts the seconds of each phase, and keeps the sums in the output folder.

    A GPU counts for as long as the job holds it, whether or not it has work. ``started`` is a
    monotonic time. Only the timer that ``writes``, which is the lead's, touches the folder.
    ``run_is_open`` says whether the MLflow run has been opened: a launch that ends in a
    ``UserError`` before that leaves the stored times as they were.
    """

    def __init__(
        self,
        folder: RunFolder,
        gpus: int,
        started: float | None,
        writes: bool,
        run_is_open: Callable[[], bool],
    ) -> None:
        self._folder = folder
        self._gpus = gpus
        self._writes = writes
        self._run_is_open = run_is_open
        self._phase = "start-up"
        self._counted_until = started or time.monotonic()
        self._seconds = defaultdict[str, float](float)
        self._gpu_seconds = defaultdict[str, float](float)
        self._from_step = 0
        """The steps that were done before any time was recorded."""
        self._text_before: str | None = None
        """The file of times as this launch found it, to put back if the launch is refused."""
        self._lock = threading.RLock()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._write_periodically, name="timer", daemon=True)

    def __enter__(self) -> Self:
        if self._writes:
            self._read()
            self._thread.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not self._writes:
            return
        self._closed.set()
        self._thread.join()
        if self._run_is_open() or not isinstance(error, UserError):
            self._write()
            return
        with contextlib.suppress(OSError):
            if self._text_before is None:
                self._folder.phase_seconds.unlink()
            else:
                write_whole(self._folder.phase_seconds, self._text_before)

    def enter(self, phase: str) -> None:
        """Count the time from now on as ``phase``."""
        with self._lock:
            self._count()
            self._phase = phase
            if self._writes:
                self._write()

    def seconds(self) -> dict[str, float]:
        """The wall-clock seconds so far, by phase."""
        self._count()
        return {phase: self._seconds[phase] for phase in PHASES if phase in self._seconds}

    def gpu_hours(self) -> dict[str, float]:
        """The GPU hours so far, by phase. It is empty on CPUs."""
        return {
            phase: self._gpu_seconds[phase] / 3600
            for phase in self.seconds()
            if self._gpu_seconds[phase]
        }

    def lines(self) -> list[tuple[str, str]]:
        """The times for the terminal, as pairs of a label and a text."""
        since = f" after step {self._from_step}" if self._from_step else ""

        def line(by_phase: dict[str, float], to_text: Callable[[float], str]) -> str:
            parts = ", ".join(f"{phase} {to_text(value)}" for phase, value in by_phase.items())
            return f"{to_text(sum(by_phase.values()))}{since}: {parts}"

        lines = [("time", line(self.seconds(), _duration))]
        gpu_hours = self.gpu_hours()
        if gpu_hours:
            lines.append(("GPU hours", line(gpu_hours, _hours)))
        return lines

    def _count(self) -> None:
        with self._lock:
            elapsed = time.monotonic() - self._counted_until
            self._seconds[self._phase] += elapsed
            self._gpu_seconds[self._phase] += elapsed * self._gpus
            self._counted_until += elapsed

    def _read(self) -> None:
        path = self._folder.phase_seconds
        if not path.exists():
            self._from_step = max(Checkpoints(self._folder).steps(), default=0)
            return
        errors = (OSError, ValueError, KeyError, TypeError)
        remedy = "Delete it, and the hours count from here."
        with explained(f"{path} cannot be read", *errors, remedy=remedy):
            self._text_before = path.read_text("utf-8")
            stored = json.loads(self._text_before)
            self._seconds.update(stored["seconds"])
            self._gpu_seconds.update(stored["gpu_seconds"])
            self._from_step = stored["from_step"]

    def _write_periodically(self) -> None:
        while not self._closed.wait(_PERIOD_S):
            self._write()

    def _write(self) -> None:
        # A full disk is for the work itself to report.
        with self._lock, contextlib.suppress(OSError):
            stored = {
                "seconds": self.seconds(),
                "gpu_seconds": self._gpu_seconds,
                "from_step": self._from_step,
            }
            write_whole(self._folder.phase_seconds, json.dumps(stored))


def _duration(seconds: float) -> str:
    if seconds < 600:
        return f"{seconds:.0f} s"
    if seconds < 7200:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


def _hours(hours: float) -> str:
    return f"{hours:.3f}" if hours < 10 else f"{hours:,.1f}"
