"""Asynchronous checkpoints: the state is copied to host memory, and a thread writes the copy.

That copy is the *snapshot*. Each drafter rank writes its own shard, and reports the shard's hash or
an error to rank 0, which then adds the manifest.
"""

import contextlib
import shutil
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ds_dflash.distributed.rank_state import RankState
from ds_dflash.distributed.verdict import Outcome
from ds_dflash.errors import UserError
from ds_dflash.training.checkpoints.folder import Checkpoints
from ds_dflash.training.checkpoints.storage import Manifest, write_pieces
from ds_dflash.training.zero_partition import Piece

RESCUE_TIMEOUT_S = 25
"""How long a failed job waits for its last checkpoint.

The launcher gives a rank 30 s to end before it kills it.
"""
_State = Sequence[tuple[str, Piece, Tensor]]
"""For each tensor: its kind (weights, a moment, divisors), its piece of a parameter, its values."""


class _Task(NamedTuple):
    future: Future[Any]
    set_activity: Callable[[], None]
    """Tells the watchdog what the main thread is waiting for when it waits for this task."""


class Saver:
    """Writes one drafter rank's share of each checkpoint. All ``drafters`` make the same calls.

    ``deliver`` gets a shard to rank 0's folder, on a host that does not share that.
    """

    def __init__(
        self,
        checkpoints: Checkpoints,
        keep: int,
        drafters: Sequence[int],
        state: RankState,
        deliver: Callable[[Path], None],
    ) -> None:
        self._deliver = deliver
        self.checkpoints = checkpoints
        self._keep = keep
        self._drafters = drafters
        self._rank_state = state
        self._world = state.world.for_thread()
        self._is_lead = self._world.rank == 0
        self._live: _State = []
        self._snapshot: _State = []
        self._snapshot_step = 0
        self._unwritten: Manifest | None = None
        """The snapshot's manifest, until the snapshot is handed to the thread."""
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._tasks: list[_Task] = []
        self._lock = threading.Lock()
        """Keeps the main thread from the snapshot once ``rescue`` has it."""

    def track(self, live: _State, step: int) -> None:
        """Name the tensors to save, which now hold the state after ``step``.

        They must be views that change as training goes on.
        """
        self._live = live
        self._snapshot_step = step
        # Pinning takes seconds, so it is done once, before training.
        self._snapshot = [
            (kind, piece, torch.empty(values.shape, dtype=values.dtype, pin_memory=values.is_cuda))
            for kind, piece, values in live
        ]

    def snapshot(self, manifest: Manifest) -> None:
        """Copy the state, once for each step. There is one copy, so any write must end first."""
        if manifest.step == self._snapshot_step:
            return
        self.wait()
        self._rank_state.working(f"copying the state of step {manifest.step}")
        with self._lock:
            self._unwritten = None
            for (_, _, values), (_, _, copy) in zip(self._live, self._snapshot, strict=True):
                copy.copy_(values)
            self._unwritten = manifest
            self._snapshot_step = manifest.step

    def write(self) -> None:
        """Start to write the snapshot as a checkpoint, unless that has been done."""
        with self._lock:
            self._submit_snapshot()

    def add_metrics(self, step: int, metrics: dict[str, float]) -> None:
        """Record an evaluation of the snapshot, or of the checkpoint that the run resumed from."""
        with self._lock:
            if self._unwritten is not None:
                self._unwritten = self._unwritten.with_metrics(metrics)
            elif self._is_lead:
                self._submit(step, partial(self.checkpoints.add_metrics, step, metrics, self._keep))

    def wait(self) -> None:
        """Wait until all that was started is on the disk. Rank 0 waits for the other ranks too."""
        for task in self._tasks:
            task.set_activity()
            task.future.result()
        self._tasks = []

    def close(self) -> None:
        """Let a write that is under way end."""
        self._thread.shutdown()

    def rescue(self, outcome: Outcome, say: Callable[[str], None]) -> None:
        """After a failure, give the snapshot a little time to reach the disk.

        The thread that ends the job calls it. If a drafter rank is dead or out of reach, its shard
        cannot come, so nothing is written.
        """
        deadline = time.monotonic() + RESCUE_TIMEOUT_S
        lines = []
        drafter_is_lost = outcome.lost and outcome.culprit in self._drafters
        if not drafter_is_lost and self._lock.acquire(timeout=RESCUE_TIMEOUT_S):
            self._submit_snapshot()
            futures = [task.future for task in self._tasks]
            if wait(futures, deadline - time.monotonic()).not_done:
                lines.append(
                    "A checkpoint was given up, as it was not on the disk within "
                    f"{RESCUE_TIMEOUT_S} s."
                )
        steps = self.checkpoints.steps()
        if steps:
            lines.append(f"The newest checkpoint is {self.checkpoints.path(steps[-1])}.")
        # The log may be on a disk that has just filled up.
        with contextlib.suppress(OSError):
            for line in lines:
                say(line)

    def _submit_snapshot(self) -> None:
        manifest = self._unwritten
        if manifest is None:
            return
        self._unwritten = None
        step = manifest.step
        self._submit(step, partial(self._write, step))
        if self._is_lead:
            reports = self._thread.submit(self._collect_reports, step)
            activity = f"waiting for the other drafters to save step {step}"
            self._tasks.append(_Task(reports, partial(self._rank_state.waiting, activity)))
            self._submit(step, lambda: self._commit(manifest, reports.result()))

    def _submit(self, step: int, work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                work()
            except Exception as error:
                message = str(error) if isinstance(error, UserError) else self._explain(step, error)
                # The main thread would not see the error before the next checkpoint.
                self._rank_state.propose(Outcome("failed", message, mistake=True))
                raise UserError(message) from None

        activity = f"saving the checkpoint of step {step}"
        future = self._thread.submit(run)
        self._tasks.append(_Task(future, partial(self._rank_state.working, activity)))

    def _write(self, step: int) -> None:
        """Write this rank's shard, and report to rank 0.

        A failure is reported too, so that rank 0 removes what the others have written.
        """
        folder = self.checkpoints.partial(step)
        name = f"drafter-{self._drafters.index(self._world.rank)}.safetensors"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            report = {"name": name, "hash": write_pieces(folder / name, self._snapshot)}
            self._deliver(folder / name)
        except Exception as error:
            report = {"error": self._explain(step, error)}
        self._world.put(f"saved/{step}/{self._world.rank}", report)

    def _collect_reports(self, step: int) -> list[dict[str, str]]:
        return [self._world.get(f"saved/{step}/{rank}") for rank in self._drafters]

    def _commit(self, manifest: Manifest, reports: list[dict[str, str]]) -> None:
        try:
            for report in reports:
                if "error" in report:
                    raise UserError(report["error"])
            files = {report["name"]: report["hash"] for report in reports}
            self.checkpoints.commit(manifest.model_copy(update={"files": files}), self._keep)
        finally:
            shutil.rmtree(self.checkpoints.partial(manifest.step), ignore_errors=True)

    def _explain(self, step: int, error: Exception) -> str:
        reason = f"{type(error).__name__}: {error}. Earlier ones are whole."
        if isinstance(error, OSError):
            reason = (
                f"{error.strerror or error}. Earlier ones are whole. "
                "Make room, then run the same command to resume."
            )
        rank = self._world.rank
        place = f"in {self.checkpoints.root} by rank {rank} on {self._world.members[rank].host}"
        return f"The checkpoint of step {step} cannot be written {place}: {reason}"
