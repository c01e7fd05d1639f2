"""Checkpoints that training does not wait for: the state is copied to host memory, and a thread writes the copy."""

import contextlib
import shutil
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import torch
from torch import Tensor

from ds_dflash.errors import UserError
from ds_dflash.pipeline.verdict import Outcome
from ds_dflash.training.checkpoint import Manifest, write_pieces
from ds_dflash.training.partition import Piece
from ds_dflash.training.rank import Rank
from ds_dflash.training.resume import Checkpoints
from ds_dflash.training.setup import Setup

RESCUE_PATIENCE_S = 25
"""Within the 30 s that the launcher gives a rank before it kills it."""


class Saver:
    """Every drafter rank makes the same calls. ``state`` must be views, which follow the training."""

    def __init__(self, setup: Setup, rank: Rank, state: Iterable[tuple[str, Piece, Tensor]]) -> None:
        self._rank, self._world, self._drafters = rank, rank.world.for_thread(), setup.topology.drafters
        self._checkpoints, self._keep = Checkpoints(setup.config.output_dir), setup.config.checkpoint.keep
        self._state = list(state)
        # Pinning takes seconds, so it is done once, before training.
        self._copy = [
            (kind, piece, torch.empty(values.shape, dtype=values.dtype, pin_memory=values.is_cuda))
            for kind, piece, values in self._state
        ]
        self._unwritten: Manifest | None = None
        """Describes the copy, until it is handed to the thread."""
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._jobs: list[Future[None]] = []
        self._lock = threading.Lock()
        """Keeps the main thread from the copy once ``rescue`` has it."""

    def copy(self, manifest: Manifest) -> None:
        """Take the state as it is now. There is one copy, so a write that is under way must end first."""
        self.wait()
        self._rank.watchdog.working(f"copying the state of step {manifest.step}")
        with self._lock:
            self._unwritten = None
            for (*_, values), (*_, copy) in zip(self._state, self._copy, strict=True):
                copy.copy_(values)
            self._unwritten = manifest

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
                self._submit(self._amend, step, metrics)

    def wait(self) -> None:
        """Until all that was started is on the disk; on the lead, for all ranks."""
        self._rank.watchdog.working("waiting for the disk to take a checkpoint")
        for job in self._jobs:
            job.result()
        self._jobs = []

    def rescue(self, outcome: Outcome) -> None:
        """For the thread that ends a failed job: give the newest copy a little time to reach the disk."""
        drafters_live = not (outcome.lost and outcome.culprit in self._drafters)
        if drafters_live and self._lock.acquire(timeout=RESCUE_PATIENCE_S):
            self._submit_copy()
            wait(self._jobs, RESCUE_PATIENCE_S)
        if steps := self._checkpoints.steps():
            # The log may be on a disk that has just filled up.
            with contextlib.suppress(OSError):
                self._rank.terminal.say(f"The newest checkpoint is {self._checkpoints.path(steps[-1])}.")

    def _submit_copy(self) -> None:
        if self._unwritten is not None:
            self._submit(self._write, self._unwritten.step, self._unwritten)
            self._unwritten = None

    def _submit(self, job: Callable[[int, Any], None], step: int, argument: Any) -> None:
        def run() -> None:
            try:
                job(step, argument)
            except Exception as error:
                reason = f"{type(error).__name__}: {error}. Earlier ones are whole."
                if isinstance(error, OSError):
                    remedy = "Make room, then run the same command to resume."
                    reason = f"{error.strerror or error}. Earlier ones are whole. {remedy}"
                message = f"The checkpoint of step {step} cannot be written in {self._checkpoints.root}: {reason}"
                # The main thread would not look before the next checkpoint.
                self._rank.watchdog.propose(Outcome("failed", message))
                raise UserError(message) from None

        self._jobs.append(self._thread.submit(run))

    def _write(self, step: int, manifest: Manifest) -> None:
        partial = self._checkpoints.partial(step)
        names = [f"drafter-{index}.safetensors" for index in range(len(self._drafters))]
        own = names[self._drafters.index(self._world.rank)]
        try:
            partial.mkdir(parents=True, exist_ok=True)
            report = {"hash": write_pieces(partial / own, self._copy)}
        except OSError as error:
            report = {"error": str(error.strerror or error)}
        self._world.put(f"saved/{step}/{own}", report)
        if not self._rank.leads:
            return
        reports = {name: self._world.get(f"saved/{step}/{name}") for name in names}
        try:
            if errors := [each["error"] for each in reports.values() if "error" in each]:
                raise OSError(errors[0])
            files = {name: each["hash"] for name, each in reports.items()}
            self._checkpoints.commit(manifest.model_copy(update={"files": files}), self._keep)
        except OSError:
            shutil.rmtree(partial, ignore_errors=True)
            raise

    def _amend(self, step: int, metrics: dict[str, float]) -> None:
        self._checkpoints.add_metrics(step, metrics, self._keep)
