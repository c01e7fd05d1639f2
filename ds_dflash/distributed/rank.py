"""One process's part in a job: where it computes, what it is doing, and how it tells the user and the others."""

import gc
import itertools
import os
import resource
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch

from ds_dflash.compiler import Compiler
from ds_dflash.config.schema import RunConfig
from ds_dflash.device import pick_device, share_cores
from ds_dflash.distributed.clock import IdleClock
from ds_dflash.distributed.flow import Endpoint
from ds_dflash.distributed.launch import Launch
from ds_dflash.distributed.links import Links, connect
from ds_dflash.distributed.rendezvous import World
from ds_dflash.distributed.topology import Topology
from ds_dflash.distributed.verdict import Outcome, Status
from ds_dflash.terminal import Terminal
from ds_dflash.tracking.metrics_file import last_job
from ds_dflash.tracking.tracker import Tracker, Uploader, end_launch

_STATUS = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
MLFLOW_PATIENCE_S = 20
"""Within the 30 s that the launcher gives a rank before it kills it."""


class Rank:
    """Making one joins the other ranks. Rank 0 leads: it displays and it tracks."""

    def __init__(self, config: RunConfig, launch: Launch) -> None:
        self.config, self.leads, self.role = config, launch.rank == 0, Status.role
        self.device, self.terminal = pick_device(), Terminal(self.leads)
        os.environ["DS_ACCELERATOR"] = self.device.type
        share_cores(launch.local_ranks)
        self.compiler = Compiler(config.compile.backend, self.device, config.compile_cache)
        self.tracker: Tracker | None = None
        self.links: Links | None = None
        """Kept here so that they last as long as the process, which ends only when all are done."""
        self.stop = self.can_save = False
        """Outside training there is nothing to save, so a request to stop ends the job at once."""
        self.if_stopped = "Stopped before training began."
        """What the user is then told."""
        self.rescue: Callable[[Outcome], None] = lambda _: None
        """Saves what it can when the job has failed."""
        self.closers: list[Callable[[], None]] = []
        """For a process that lives on after the phase."""
        self.proposal: Outcome | None = None
        self.proposed = threading.Event()
        self.statuses = [Status()] * launch.ranks
        """What each rank last said, if a watchdog is there to listen."""
        self._figures: dict[str, float] = {}
        self._idle, self._beats = IdleClock(self.device), itertools.count(1)
        if launch.ranks > 1:
            self.announce(f"waiting for all {launch.ranks} ranks to join")
        self.world = World(launch, config.failure.join_timeout_s)
        self.working("starting", "failure.startup_timeout_s")

    def working(self, activity: str, limit: str | None = "failure.timeout_s") -> None:
        """Say what this rank is now doing by itself, and which config key bounds it."""
        self._activity = activity, limit, time.monotonic()

    def waiting(self, activity: str) -> None:
        """Say that this rank now depends on others."""
        self.working(activity, None)

    def announce(self, phase: str) -> None:
        """Show the user which part of start-up the lead is in."""
        self.terminal.say(f"start-up  {phase}")

    def starting(self, activity: str, limit: str | None = "failure.startup_timeout_s") -> None:
        """Begin a part of start-up. One that depends on other ranks has no ``limit``."""
        if limit or len(self.statuses) > 1:
            self.announce(activity)
        self.working(activity, limit)

    def connect(self, topology: Topology) -> Endpoint:
        self.links = connect(self.world, topology, self.device)
        return Endpoint(self.world.rank, topology, self.links, self._idling)

    def meet_to_evaluate(self, step: int) -> None:
        """Wait for all ranks. A drafter comes once it has copied that step's state."""
        self.world.gather(f"evaluation/{step}")

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        if self.tracker is not None:
            self.tracker.log(step, metrics)

    def publish(self) -> dict[str, float]:
        """This rank's idle seconds, its clock and its peak memory, which its status then carries."""
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        if self.device.type == "cuda":
            peak = torch.cuda.max_memory_allocated(self.device)
        self._figures = {
            "idle_s": self._idle.seconds,
            "clock_s": time.perf_counter(),
            "peak_gib": peak / 2**30,
        }
        return self._figures

    def status(self) -> Status:
        activity, limit, since = self._activity
        return Status(
            self.role,
            activity,
            limit,
            time.monotonic() - since,
            next(self._beats),
            self.stop,
            self._figures,
        )

    @property
    def stop_requested(self) -> bool:
        return self.stop or any(status.stop for status in self.statuses)

    def propose(self, outcome: Outcome) -> None:
        """Say how the job ends, unless that has been said. Any thread may."""
        self.proposal = self.proposal or outcome
        self.proposed.set()

    def release(self) -> None:
        """Give up the last phase's memory and compiled code."""
        while self.closers:
            self.closers.pop(0)()
        self.compiler.forget()
        # The trainer's parts refer to each other.
        self.rescue = lambda _: None
        gc.collect()
        torch.cuda.empty_cache()

    def end(self, outcome: Outcome, speaks: bool) -> None:
        """Tell the user if this rank ``speaks`` for its host, save what can be saved, and close the MLflow run."""
        folder, status = self.config.output_dir, _STATUS[outcome.state]
        self.terminal.close()
        if speaks:
            logs = "" if outcome.culprit is None else f"\nEach rank's log is in {folder / 'logs'}."
            (self.terminal.error if outcome.state == "failed" else self.terminal.say)(
                outcome.message + logs
            )
        if outcome.state == "failed":
            self.rescue(outcome)
        if self.tracker is not None:
            if not self.tracker.close(status, MLFLOW_PATIENCE_S) or self.tracker.unsent:
                missing = (
                    "all metrics"
                    if self.tracker.problem
                    else ", ".join(self.tracker.unsent) or "all metrics"
                )
                self.terminal.say(
                    f"MLflow has not taken {missing}. `ds-dflash sync` on {folder} sends the rest."
                )
        elif speaks and outcome.lost and outcome.culprit == 0:
            closer = threading.Thread(target=self._close_for_the_lead, args=(status,), daemon=True)
            closer.start()
            closer.join(MLFLOW_PATIENCE_S)

    @contextmanager
    def _idling(self, purpose: str) -> Iterator[None]:
        self.waiting(purpose)
        with self._idle.waiting():
            yield
        self.working("going on with the row that it waited for")
        self.publish()

    def _close_for_the_lead(self, status: str) -> None:
        # The lead may have died before it opened the run, or even before it had the folder.
        if last_job(self.config.output_dir) == self.world.job_id:
            end_launch(self.config.output_dir, status)
            Uploader(self.config.output_dir, self.config.mlflow).upload()
