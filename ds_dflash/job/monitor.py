"""The lead rank's view of the job's speed, and what it tells the user and MLflow."""

import statistics
import time

from ds_dflash.pipeline.rank import Rank
from ds_dflash.planning.throughput import Costs, predict, splits
from ds_dflash.training.setup import Setup

_MOSTLY, _WORTH_IT, _SETTLED_POINTS = 0.5, 1.1, 3


def split_hint(setup: Setup, rows_per_s: float, target_wait: float, drafter_wait: float) -> str | None:
    """Advice, if one role mostly waits and another split of the same ranks would be clearly faster."""
    topology, stages = setup.topology, setup.config.topology.target_stages
    if max(target_wait, drafter_wait) <= _MOSTLY:
        return None
    costs = Costs(
        max(1 - target_wait, 1e-3) * len(topology.pipelines) / rows_per_s,
        max(1 - drafter_wait, 1e-3) * len(topology.drafters) / rows_per_s,
    )
    now = predict(costs, len(topology.targets), len(topology.drafters), stages, setup.rows_per_step)
    best = splits(costs, len(topology.hosts), stages, setup.rows_per_step)[0]
    if best.rows_per_s < _WORTH_IT * now.rows_per_s:
        return None
    role, wait = ("target", target_wait) if target_wait > drafter_wait else ("drafter", drafter_wait)
    advice = f"topology.target_ranks={best.targets} topology.drafter_ranks={best.drafters}"
    if best.rows_per_step != setup.rows_per_step:
        advice += f" train.rows_per_step={best.rows_per_step}, in a new run,"
    gain = best.rows_per_s / now.rows_per_s
    return f"hint: the {role} ranks wait {wait:.0%} of the time. {advice} should be {gain:.1f} times as fast."


class Monitor:
    """Rates are over the time since the last logged point, evaluation and checkpoints included."""

    def __init__(self, setup: Setup, rank: Rank, step: int, inherited_length: float = 0.0) -> None:
        self._setup, self._rank = setup, rank
        self._start = self._last = step, time.perf_counter()
        self._figures = self._read_figures()
        self._waits: dict[int, float] = {}
        self._points, self._hinted, self._warned = 0, False, False
        self._inherited_length = inherited_length

    def training(self, step: int, metrics: dict[str, float]) -> None:
        """Log a point of training metrics, with the speed."""
        setup, terminal, now = self._setup, self._rank.terminal, time.perf_counter()
        rows_per_s = (step - self._last[0]) * setup.rows_per_step / (now - self._last[1])
        self._last, self._points = (step, now), self._points + 1
        metrics = metrics | {"perf/tokens_per_s": rows_per_s * setup.config.data.row_tokens} | self._role_metrics()
        self.log(step, metrics)
        terminal.progress(
            step, setup.steps, metrics, (setup.steps - step) * (now - self._start[1]) / (step - self._start[0])
        )
        waits = metrics["perf/target_wait_fraction"], metrics["perf/drafter_wait_fraction"]
        timely = not self._hinted and self._points >= _SETTLED_POINTS and step < setup.steps
        if timely and (hint := split_hint(setup, rows_per_s, *waits)):
            self._hinted = True
            terminal.say(hint)

    def evaluation(self, step: int, metrics: dict[str, float]) -> None:
        """Log held-out metrics. Those of step 0 are a warm start's."""
        self.log(step, metrics)
        length = metrics["eval/accepted_length"]
        self._rank.terminal.say(f"step {step}: accepted length on held-out data {length:.3f}")
        if step == self._setup.steps and length < self._inherited_length:
            self._rank.terminal.say(
                f"warning: drafter.init_from was better, at {self._inherited_length:.3f}. "
                "Keep using it, or train again with a lower train.lr or more steps."
            )

    def log(self, step: int, metrics: dict[str, float]) -> None:
        """Send metrics on their way, and tell of an outage once."""
        if (tracker := self._rank.tracker) is not None:
            tracker.log(step, metrics)
            if tracker.problem and not self._warned:
                self._rank.terminal.say(f"warning: MLflow takes no metrics; they are kept for later. {tracker.problem}")
            self._warned = tracker.problem is not None

    def _read_figures(self) -> list[dict[str, float]]:
        figures = [status.figures for status in self._rank.watchdog.statuses]
        figures[self._rank.world.rank] = self._rank.publish()
        return figures

    def _role_metrics(self) -> dict[str, float]:
        before, self._figures = self._figures, self._read_figures()
        for rank, (old, new) in enumerate(zip(before, self._figures, strict=True)):
            # With very quick steps, a rank may not have been heard from since the last point.
            if old and new["clock_s"] > old["clock_s"]:
                self._waits[rank] = min((new["idle_s"] - old["idle_s"]) / (new["clock_s"] - old["clock_s"]), 1.0)
        topology = self._setup.topology
        # A drafter whose row comes early spends its wait in the gradient exchange, so the longest wait is the true one.
        # In a pipeline, it is the busiest stage that tells whether the target holds the job back.
        stage_waits = [min(self._waits.get(rank, 0.0) for rank in ranks) for ranks in topology.pipelines]
        metrics = {
            "perf/drafter_wait_fraction": max(self._waits.get(rank, 0.0) for rank in topology.drafters),
            "perf/target_wait_fraction": statistics.fmean(stage_waits or [0.0]),
        }
        for role, ranks in (("drafter", topology.drafters), ("target", topology.targets or topology.drafters)):
            metrics[f"memory/{role}_peak_gib"] = max(self._figures[rank].get("peak_gib", 0.0) for rank in ranks)
        return metrics
