"""One process's means of taking part in the job."""

import os
import resource
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from ds_dflash.config.load import flatten
from ds_dflash.config.schema import RunConfig
from ds_dflash.errors import UserError
from ds_dflash.pipeline.clock import IdleClock
from ds_dflash.pipeline.device import local_device
from ds_dflash.pipeline.launch import Launch
from ds_dflash.pipeline.links import Links, connect
from ds_dflash.pipeline.rendezvous import World
from ds_dflash.pipeline.topology import Topology
from ds_dflash.pipeline.verdict import Outcome
from ds_dflash.pipeline.watchdog import Watchdog
from ds_dflash.reporting.terminal import Terminal
from ds_dflash.reporting.tracker import Tracker, Uploader, end_launch

_STATUS = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
MLFLOW_PATIENCE_S = 20
"""Within the 30 s that the launcher gives a rank before it kills it."""


def check_precision(config: RunConfig, device: torch.device) -> None:
    """Refuse a precision that the device does not have."""
    capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else None
    for key, precision in (("train", config.train.precision), ("target", config.target.precision)):
        if precision == "fp8" and (capability is None or capability < (8, 9)):
            raise UserError(f"{key}.precision=fp8 needs a GPU with FP8 units (Ada, Hopper or later); use bf16.")
        if precision == "bf16" and capability is not None and capability < (8, 0):
            raise UserError(f"{key}.precision=bf16 needs an Ampere or later GPU; use fp32.")


class Rank:
    """Joins the other ranks and puts itself under the watchdog. Rank 0 leads: it displays and it tracks."""

    def __init__(self, config: RunConfig, launch: Launch) -> None:
        self._config, self.leads = config, launch.rank == 0
        self.device = local_device()
        os.environ["DS_ACCELERATOR"] = self.device.type
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // launch.local_ranks))
        self.terminal = Terminal(self.leads)
        self.tracker: Tracker | None = None
        self.tracked = False
        """Whether the lead has opened the MLflow run."""
        self.rescue: Callable[[Outcome], None] = lambda _: None
        """Saves what it can when the job has failed."""
        self._idle = IdleClock(self.device)
        if launch.ranks > 1:
            self.announce(f"waiting for all {launch.ranks} ranks to join")
        self.world = World(launch, config.failure.join_timeout_s)
        limits = {key: value for key, value in flatten(config).items() if key.endswith("timeout_s")}
        self.watchdog = Watchdog(self.world, limits, self._farewell)

    def announce(self, phase: str) -> None:
        """Show the user which part of start-up the lead is in."""
        self.terminal.table([("start-up", phase)])

    def starting(self, activity: str) -> None:
        """Begin a part of start-up."""
        self.announce(activity)
        self.watchdog.working(activity, "failure.startup_timeout_s")

    def awaiting(self, activity: str) -> None:
        """Begin a part of start-up that depends on other ranks."""
        self.announce(activity)
        self.watchdog.waiting(activity)

    def connect(self, topology: Topology) -> Links:
        """The links are kept here so that they last as long as the process, which ends only when all are done."""
        self.awaiting("connecting to the other ranks")
        self._links = connect(self.world, topology, self.device)
        self.watchdog.link_error = self._links.nccl_error
        return self._links

    def meet_to_evaluate(self, step: int) -> None:
        """Wait for all ranks. A drafter comes once it has copied that step's state."""
        self.world.gather(f"evaluation/{step}")

    @contextmanager
    def idle(self, purpose: str) -> Iterator[None]:
        """Wraps a wait for the other role."""
        self.watchdog.waiting(purpose)
        with self._idle.waiting():
            yield
        self.watchdog.working("going on with the row that it waited for")
        self.publish()

    def publish(self) -> dict[str, float]:
        """This rank's idle seconds, its clock and its peak memory, which the heartbeat then carries."""
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        if self.device.type == "cuda":
            peak = torch.cuda.max_memory_allocated(self.device)
        self.watchdog.figures = {"idle_s": self._idle.seconds, "clock_s": time.perf_counter(), "peak_gib": peak / 2**30}
        return self.watchdog.figures

    def _farewell(self, outcome: Outcome, speaks: bool) -> None:
        folder, status = self._config.output_dir, _STATUS[outcome.state]
        self.terminal.end_progress()
        if outcome.state == "failed" and speaks:
            self.terminal.error(
                outcome.message + (f"\nEach rank's log is in {folder / 'logs'}." if outcome.culprit is not None else "")
            )
        elif speaks:
            self.terminal.say(outcome.message)
        if outcome.state == "failed":
            self.rescue(outcome)
        if self.tracker is not None:
            if not self.tracker.close(status, MLFLOW_PATIENCE_S):
                self.terminal.say(f"MLflow has not taken all metrics. `ds-dflash sync` on {folder} sends the rest.")
        elif speaks and outcome.lost and outcome.culprit == 0 and self.tracked:
            closer = threading.Thread(target=self._close_for_the_lead, args=(status,), daemon=True)
            closer.start()
            closer.join(MLFLOW_PATIENCE_S)

    def _close_for_the_lead(self, status: str) -> None:
        end_launch(self._config.output_dir, status)
        Uploader(self._config.output_dir, self._config.mlflow).upload()
