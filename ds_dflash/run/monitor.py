"""Reporting training to the terminal and MLflow: its metrics, its speed, and which role waits."""

import statistics
import time
from typing import NamedTuple

from ds_dflash.distributed.rank_state import RankState
from ds_dflash.distributed.topology import Topology
from ds_dflash.planning.throughput import Costs, predict, splits
from ds_dflash.run.tracking import JobTracking
from ds_dflash.terminal import Terminal
from ds_dflash.training.checkpoints.storage import ACCEPTED_LENGTH, SERVED_LENGTH
from ds_dflash.training.defaults import max_harmless_rows_per_step
from ds_dflash.training.resolved import ResolvedConfig

_HINT_MIN_WAIT = 0.5
"""Another split of the ranks is suggested only if a role waits more than this share of its time."""
_HINT_MIN_SPEEDUP = 1.1
_HINT_AFTER_REPORTS = 3
_HINT_AFTER_ROWS_WITH_CHAINS = 512
"""One long prompt keeps the drafters waiting, so fewer rows say little about the data."""
_ON_PROGRESS_BAR = {
    "train/loss": "loss {:.3f}",
    "train/accepted_length": "accepted {:.2f}",
    "perf/tokens_per_s": "{:,.0f} tokens/s",
}


class Interval(NamedTuple):
    """The time between two reports, with the share of it in which each role was idle."""

    seconds: float
    rows: int
    target_wait: float
    drafter_wait: float


class Monitor:
    """Reports the trainer's metrics, and adds the job's speed, waiting and memory to them.

    A rate is over the time since the last report, evaluation and checkpoints included. ``rows`` is
    the number of the data's training rows, and ``step`` the one that training is at.
    """

    def __init__(
        self,
        config: ResolvedConfig,
        topology: Topology,
        rows: int,
        step: int,
        state: RankState,
        terminal: Terminal,
        tracking: JobTracking,
    ) -> None:
        self._config = config
        self._topology = topology
        self._rows = rows
        self._state = state
        self._terminal = terminal
        self._tracking = tracking
        self._last_step = step
        self._last_time = time.perf_counter()
        self._usage = self._read_usage()
        self._waits: dict[int, float] = {}
        """By rank, the share of its time in which it was idle."""
        self._reports = 0
        self._intervals: list[Interval] = []
        """Those that the next advice on the split will rest on."""
        self._has_hinted = False
        self._in_mlflow_outage = False

    def report(self, step: int, metrics: dict[str, float]) -> None:
        """Report training metrics or held-out ones."""
        if ACCEPTED_LENGTH in metrics:
            self._report_evaluation(step, metrics)
        else:
            self._report_training(step, metrics)
        problem = self._tracking.problem
        if problem and not self._in_mlflow_outage:
            self._terminal.warn(f"MLflow takes no metrics; they are kept for later. {problem}")
        self._in_mlflow_outage = bool(problem)

    def _report_evaluation(self, step: int, metrics: dict[str, float]) -> None:
        self._tracking.log(step, metrics)
        length = f"{metrics[ACCEPTED_LENGTH]:.3f}"
        if SERVED_LENGTH in metrics:
            sampling = self._config.sampling.describe()
            length = f"{metrics[SERVED_LENGTH]:.3f} at {sampling} (greedy drafts: {length})"
        self._terminal.say(f"step {step}: accepted length on held-out data {length}")
        if not self._reports and step == self._last_step:
            # An evaluation before the first step is no part of any rate.
            self._last_time = time.perf_counter()
            self._usage = self._read_usage()

    def _report_training(self, step: int, metrics: dict[str, float]) -> None:
        train = self._config.train
        now = time.perf_counter()
        seconds = now - self._last_time
        rows = (step - self._last_step) * train.rows_per_step
        self._last_step = step
        self._last_time = now
        self._reports += 1
        speed = {"perf/tokens_per_s": rows / seconds * self._config.row_tokens}
        metrics = metrics | speed | self._role_metrics()
        self._tracking.log(step, metrics)
        on_bar = [
            text.format(metrics[key]) for key, text in _ON_PROGRESS_BAR.items() if key in metrics
        ]
        self._terminal.progress("step", step, train.max_steps, on_bar)
        if self._has_hinted or self._reports < _HINT_AFTER_REPORTS or step == train.max_steps:
            return
        waits = (metrics["perf/target_wait_fraction"], metrics["perf/drafter_wait_fraction"])
        self._advise(Interval(seconds, rows, *waits))

    def _advise(self, latest: Interval) -> None:
        self._intervals.append(latest)
        seconds, rows, target_waits, drafter_waits = zip(*self._intervals, strict=True)
        if self._topology.has_chains and sum(rows) < _HINT_AFTER_ROWS_WITH_CHAINS:
            return
        self._intervals.clear()
        hint = split_hint(
            self._config,
            self._topology,
            self._rows,
            sum(rows) / sum(seconds),
            statistics.fmean(target_waits, seconds),
            statistics.fmean(drafter_waits, seconds),
        )
        if hint:
            self._has_hinted = True
            self._terminal.say(hint)

    def _read_usage(self) -> list[dict[str, float]]:
        """Each rank's idle time, clock and peak memory. Other ranks' come from their heartbeats."""
        usage = [status.usage for status in self._state.statuses]
        usage[self._state.world.rank] = self._state.update_usage()
        return usage

    def _role_metrics(self) -> dict[str, float]:
        before = self._usage
        self._usage = self._read_usage()
        for rank, (old, new) in enumerate(zip(before, self._usage, strict=True)):
            # With very quick steps, a rank may not have been heard from since the last report.
            if old and new["clock_s"] > old["clock_s"]:
                idle = new["idle_s"] - old["idle_s"]
                self._waits[rank] = min(idle / (new["clock_s"] - old["clock_s"]), 1.0)
        topology = self._topology
        # A drafter whose row comes early spends its wait in the gradient exchange, so the longest
        # wait is the true one.
        drafter_wait = max(self._waits.get(rank, 0.0) for rank in topology.drafters)
        # A pipeline's busiest stage tells whether the target holds the job back.
        target_wait = statistics.fmean(
            min(self._waits.get(rank, 0.0) for rank in pipeline) for pipeline in topology.pipelines
        )
        metrics = {
            "perf/drafter_wait_fraction": drafter_wait,
            "perf/target_wait_fraction": target_wait,
        }
        for role, ranks in (("drafter", topology.drafters), ("target", topology.targets)):
            peaks = [self._usage[rank].get("peak_gib", 0.0) for rank in ranks]
            metrics[f"memory/{role}_peak_gib"] = max(peaks)
        return metrics


def split_hint(
    config: ResolvedConfig,
    topology: Topology,
    rows: int,
    rows_per_s: float,
    target_wait: float,
    drafter_wait: float,
) -> str | None:
    """Advice, if one role mostly waits and another split of the ranks would be clearly faster.

    ``rows`` is the number of the data's training rows. ``target_wait`` and ``drafter_wait`` are the
    shares of their time in which the roles are idle.
    """
    wait = max(target_wait, drafter_wait)
    if wait <= _HINT_MIN_WAIT:
        return None
    costs = Costs(
        target_row=max(1 - target_wait, 1e-3) * len(topology.pipelines) / rows_per_s,
        drafter_row=max(1 - drafter_wait, 1e-3) * len(topology.drafters) / rows_per_s,
    )
    stages = len(topology.pipelines[0])
    batch = config.train.rows_per_step
    current = predict(costs, len(topology.targets), len(topology.drafters), stages, batch)
    max_batch = max(batch, max_harmless_rows_per_step(config.recipe, rows, config.row_tokens))
    fastest_first = splits(costs, len(topology.hosts), stages, batch)
    best = next((split for split in fastest_first if split.rows_per_step <= max_batch), current)
    speedup = best.rows_per_s / current.rows_per_s
    if speedup < _HINT_MIN_SPEEDUP:
        return None
    role = "target" if target_wait > drafter_wait else "drafter"
    advice = f"topology.target_ranks={best.targets} topology.drafter_ranks={best.drafters}"
    if best.rows_per_step != batch:
        advice += f" train.rows_per_step={best.rows_per_step}, in a new run,"
    return (
        f"hint: the {role} ranks wait {wait:.0%} of the time. "
        f"{advice} should be {speedup:.1f} times as fast."
    )
