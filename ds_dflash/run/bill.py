"""Where a folder's launches have spent their time, killed ones included."""

import contextlib
import json
import threading
import time
from collections import defaultdict
from typing import Self

from ds_dflash.disk import write_whole
from ds_dflash.distributed.rank import Rank
from ds_dflash.errors import UserError, explained
from ds_dflash.run.output_folder import SECONDS
from ds_dflash.training.checkpoints.history import Checkpoints

PHASES = "start-up", "responses", "preparing", "warm-up", "training", "export", "proof"
_PERIOD_S = 5.0
"""A kill loses at most this much of the phase under way."""


class Bill:
    """The lead keeps it. A GPU counts for as long as the job holds it, whether or not it has work."""

    def __init__(self, rank: Rank, began: float | None = None) -> None:
        folder, members = rank.config.output_dir, rank.world.members
        self._path, self._phase, self._since = (
            folder / SECONDS,
            "start-up",
            began or time.monotonic(),
        )
        gpus = (
            len({member.node for member in members})
            if rank.config.topology.share_gpu
            else len(members)
        )
        self._rank, self._gpus = rank, gpus if rank.device.type == "cuda" else 0
        self._seconds, self._gpu_seconds = (
            defaultdict[str, float](float),
            defaultdict[str, float](float),
        )
        self._lock, self._closed, self._from_step = threading.RLock(), threading.Event(), 0
        self._thread = threading.Thread(target=self._keep, name="bill", daemon=True)
        self._earlier: str | None = None

    def __enter__(self) -> Self:
        if self._rank.leads:
            self._read_earlier()
            self._thread.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """A launch that is refused before its run is opened leaves the record as it was."""
        if not self._rank.leads:
            return
        self._closed.set()
        self._thread.join()
        if self._rank.tracker or not isinstance(error, UserError):
            self._record()
            return
        with contextlib.suppress(OSError):
            if self._earlier is None:
                self._path.unlink()
            else:
                write_whole(self._path, self._earlier)

    def enter(self, phase: str) -> None:
        """Charge the time so far to the phase under way, and what follows to the one named."""
        with self._lock:
            self._charge()
            self._phase = phase
            if self._rank.leads:
                self._record()

    def seconds(self) -> dict[str, float]:
        """Of the wall clock, by phase."""
        self._charge()
        return {phase: self._seconds[phase] for phase in PHASES if phase in self._seconds}

    def gpu_hours(self) -> dict[str, float]:
        return {
            phase: self._gpu_seconds[phase] / 3600
            for phase in self.seconds()
            if self._gpu_seconds[phase]
        }

    def lines(self) -> list[tuple[str, str]]:
        """For the user."""
        seconds, hours = self.seconds(), self.gpu_hours()
        since = f" after step {self._from_step}" if self._from_step else ""
        parts = ", ".join(f"{phase} {_duration(spent)}" for phase, spent in seconds.items())
        lines = [("time", f"{_duration(sum(seconds.values()))}{since}: {parts}")]
        if hours:
            parts = ", ".join(f"{phase} {_hours(spent)}" for phase, spent in hours.items())
            lines.append(("GPU hours", f"{_hours(sum(hours.values()))}{since}: {parts}"))
        return lines

    def _charge(self) -> None:
        with self._lock:
            spent = time.monotonic() - self._since
            self._seconds[self._phase] += spent
            self._gpu_seconds[self._phase] += spent * self._gpus
            self._since += spent

    def _read_earlier(self) -> None:
        if not self._path.exists():
            # An earlier release kept no record.
            self._from_step = max(Checkpoints(self._path.parent).steps(), default=0)
            return
        remedy = "Delete it, and the hours count from here."
        with explained(
            f"{self._path} cannot be read", OSError, ValueError, KeyError, TypeError, remedy=remedy
        ):
            self._earlier = self._path.read_text("utf-8")
            earlier = json.loads(self._earlier)
            self._seconds.update(earlier["seconds"])
            self._gpu_seconds.update(earlier["gpu_seconds"])
            self._from_step = earlier["from_step"]

    def _keep(self) -> None:
        while not self._closed.wait(_PERIOD_S):
            self._record()

    def _record(self) -> None:
        # A full disk is for the work itself to report.
        with self._lock, contextlib.suppress(OSError):
            record = {
                "seconds": self.seconds(),
                "gpu_seconds": self._gpu_seconds,
                "from_step": self._from_step,
            }
            write_whole(self._path, json.dumps(record))


def _duration(seconds: float) -> str:
    if seconds < 600:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def _hours(hours: float) -> str:
    return f"{hours:.3f}" if hours < 10 else f"{hours:,.1f}"
