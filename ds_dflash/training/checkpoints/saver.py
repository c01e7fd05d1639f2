"""Checkpoints that training does not wait for: the state is copied to host memory, and a thread writes the copy."""

import contextlib
import shutil
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ds_dflash.distributed.rank import Rank
from ds_dflash.distributed.verdict import Outcome
from ds_dflash.errors import UserError
from ds_dflash.training.checkpoints.history import Checkpoints
from ds_dflash.training.checkpoints.storage import Manifest, write_pieces
from ds_dflash.training.setup import Setup
from ds_dflash.training.zero_partition import Piece

RESCUE_PATIENCE_S = 25
"""Within the 30 s that the launcher gives a rank before it kills it."""


class _Job(NamedTuple):
    future: Future[Any]
    announce: Callable[[], None]
    """Tells the watchdog whom a rank that waits for this job is waiting on."""


class Saver:
    """Every drafter rank makes the same calls. ``state`` must be views, which follow the training from ``step``."""

    def __init__(
        self, setup: Setup, rank: Rank, state: Iterable[tuple[str, Piece, Tensor]], step: int
    ) -> None:
        self._rank, self._world, self._drafters = (
            rank,
            rank.world.for_thread(),
            setup.topology.drafters,
        )
        self._checkpoints, self._keep = (
            Checkpoints(setup.config.output_dir),
            setup.config.checkpoint.keep,
        )
        self._state, self._copied_step = list(state), step
        # Pinning takes seconds, so it is done once, before training.
        self._copy = [
            (kind, piece, torch.empty(values.shape, dtype=values.dtype, pin_memory=values.is_cuda))
            for kind, piece, values in self._state
        ]
        self._unwritten: Manifest | None = None
        """Describes the copy, until it is handed to the thread."""
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._jobs: list[_Job] = []
        self._lock = threading.Lock()
        """Keeps the main thread from the copy once ``rescue`` has it."""

    def copy(self, manifest: Manifest) -> None:
        """Take the state once for each step. There is one copy, so a write that is under way must end first."""
        if manifest.step == self._copied_step:
            return
        self.wait()
        self._rank.working(f"copying the state of step {manifest.step}")
        with self._lock:
            self._unwritten = None
            for (*_, values), (*_, copy) in zip(self._state, self._copy, strict=True):
                copy.copy_(values)
            self._unwritten, self._copied_step = manifest, manifest.step

    def write(self) -> None:
        """Start to make a checkpoint of the copy, unless that has been done."""
        with self._lock:
            self._submit_copy()

    def add_metrics(self, step: int, metrics: dict[str, float]) -> None:
        """Record an evaluation of the newest copy, or of the checkpoint that this launch resumed from."""
        with self._lock:
            if self._unwritten is not None:
                self._unwritten = self._unwritten.with_metrics(metrics)
            elif self._rank.leads:
                self._submit(
                    step, partial(self._checkpoints.add_metrics, step, metrics, self._keep)
                )

    def wait(self) -> None:
        """Until all that was started is on the disk; on the lead, for all ranks."""
        for job in self._jobs:
            job.announce()
            job.future.result()
        self._jobs = []

    def close(self) -> None:
        """Let a write that is under way end."""
        self._thread.shutdown()

    def rescue(self, outcome: Outcome) -> None:
        """For the thread that ends a failed job: give the newest copy a little time to reach the disk."""
        deadline, lines = time.monotonic() + RESCUE_PATIENCE_S, []
        drafters_live = not (outcome.lost and outcome.culprit in self._drafters)
        if drafters_live and self._lock.acquire(timeout=RESCUE_PATIENCE_S):
            self._submit_copy()
            if wait([job.future for job in self._jobs], deadline - time.monotonic()).not_done:
                lines.append(
                    f"A checkpoint was given up, as it was not on the disk within {RESCUE_PATIENCE_S} s."
                )
        lines += [
            f"The newest checkpoint is {self._checkpoints.path(step)}."
            for step in self._checkpoints.steps()[-1:]
        ]
        # The log may be on a disk that has just filled up.
        with contextlib.suppress(OSError):
            for line in lines:
                self._rank.terminal.say(line)

    def _submit_copy(self) -> None:
        if (manifest := self._unwritten) is None:
            return
        self._unwritten, step = None, manifest.step
        self._submit(step, partial(self._write, step))
        if self._rank.leads:
            reports = self._thread.submit(
                lambda: [self._world.get(f"saved/{step}/{rank}") for rank in self._drafters]
            )
            activity = f"waiting for the other drafters to save step {step}"
            self._jobs.append(_Job(reports, partial(self._rank.waiting, activity)))
            self._submit(step, lambda: self._commit(manifest, reports.result()))

    def _submit(self, step: int, work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                work()
            except Exception as error:
                message = str(error) if isinstance(error, UserError) else self._explain(step, error)
                # The main thread would not look before the next checkpoint.
                self._rank.propose(Outcome("failed", message, mistake=True))
                raise UserError(message) from None

        activity = f"saving the checkpoint of step {step}"
        self._jobs.append(_Job(self._thread.submit(run), partial(self._rank.working, activity)))

    def _write(self, step: int) -> None:
        """The lead is told of a failure too, so that it removes what the others have written."""
        folder, name = (
            self._checkpoints.partial(step),
            f"drafter-{self._drafters.index(self._world.rank)}.safetensors",
        )
        try:
            folder.mkdir(parents=True, exist_ok=True)
            report = {"name": name, "hash": write_pieces(folder / name, self._copy)}
        except Exception as error:
            report = {"error": self._explain(step, error)}
        self._world.put(f"saved/{step}/{self._world.rank}", report)

    def _commit(self, manifest: Manifest, reports: list[dict[str, str]]) -> None:
        try:
            if errors := [report["error"] for report in reports if "error" in report]:
                raise UserError(errors[0])
            files = {report["name"]: report["hash"] for report in reports}
            self._checkpoints.commit(manifest.model_copy(update={"files": files}), self._keep)
        finally:
            shutil.rmtree(self._checkpoints.partial(manifest.step), ignore_errors=True)

    def _explain(self, step: int, error: Exception) -> str:
        rank, reason = self._world.rank, f"{type(error).__name__}: {error}. Earlier ones are whole."
        if isinstance(error, OSError):
            reason = f"{error.strerror or error}. Earlier ones are whole. Make room, then run the same command to resume."
        place = f"in {self._checkpoints.root} by rank {rank} on {self._world.members[rank].host}"
        return f"The checkpoint of step {step} cannot be written {place}: {reason}"
