"""The lead rank's view of the job's speed, and what it tells the user and MLflow."""

import statistics
import time

from ds_dflash.distributed.rank import Rank
from ds_dflash.planning.throughput import Costs, predict, splits
from ds_dflash.training.checkpoints.history import BEST
from ds_dflash.training.recipes import is_oversized
from ds_dflash.training.setup import Setup

_MOSTLY, _WORTH_IT, _SETTLED_POINTS = 0.5, 1.1, 3
_SHOWN = {
    "train/loss": "loss {:.3f}",
    "train/accepted_length": "accepted {:.2f}",
    "perf/tokens_per_s": "{:,.0f} tokens/s",
}


def split_hint(
    setup: Setup, rows_per_s: float, target_wait: float, drafter_wait: float
) -> str | None:
    """Advice, if one role mostly waits and another split of the same ranks would be clearly faster."""
    topology, stages = setup.topology, setup.config.topology.target_stages
    if max(target_wait, drafter_wait) <= _MOSTLY:
        return None
    costs = Costs(
        max(1 - target_wait, 1e-3) * len(topology.pipelines) / rows_per_s,
        max(1 - drafter_wait, 1e-3) * len(topology.drafters) / rows_per_s,
    )
    now = predict(costs, len(topology.targets), len(topology.drafters), stages, setup.rows_per_step)
    harmless = (
        split
        for split in splits(costs, len(topology.hosts), stages, setup.rows_per_step)
        if not is_oversized(
            setup.config, setup.data.stats.rows, split.rows_per_step, setup.rows_per_step
        )
    )
    best = next(harmless, now)
    if best.rows_per_s < _WORTH_IT * now.rows_per_s:
        return None
    role, wait = (
        ("target", target_wait) if target_wait > drafter_wait else ("drafter", drafter_wait)
    )
    advice = f"topology.target_ranks={best.targets} topology.drafter_ranks={best.drafters}"
    if best.rows_per_step != setup.rows_per_step:
        advice += f" train.rows_per_step={best.rows_per_step}, in a new run,"
    gain = best.rows_per_s / now.rows_per_s
    return f"hint: the {role} ranks wait {wait:.0%} of the time. {advice} should be {gain:.1f} times as fast."


class Monitor:
    """Rates are over the time since the last logged point, evaluation and checkpoints included."""

    def __init__(self, setup: Setup, rank: Rank, step: int) -> None:
        self._setup, self._rank, self._last = setup, rank, (step, time.perf_counter())
        self._figures = self._read_figures()
        self._waits: dict[int, float] = {}
        self._points, self._hinted, self._warned = 0, False, False

    def report(self, step: int, metrics: dict[str, float]) -> None:
        """Takes both training metrics and held-out ones. It tells of an MLflow outage once."""
        rank = self._rank
        if BEST in metrics:
            rank.log(step, metrics)
            rank.terminal.say(f"step {step}: accepted length on held-out data {metrics[BEST]:.3f}")
            if not self._points and step == self._last[0]:
                # An evaluation before the first step is no part of any rate.
                self._last, self._figures = (step, time.perf_counter()), self._read_figures()
        else:
            self._report_training(step, metrics)
        problem = rank.tracker and rank.tracker.problem
        if problem and not self._warned:
            rank.terminal.say(
                f"warning: MLflow takes no metrics; they are kept for later. {problem}"
            )
        self._warned = bool(problem)

    def _report_training(self, step: int, metrics: dict[str, float]) -> None:
        setup, terminal, now = self._setup, self._rank.terminal, time.perf_counter()
        rows_per_s = (step - self._last[0]) * setup.rows_per_step / (now - self._last[1])
        self._last, self._points = (step, now), self._points + 1
        metrics = (
            metrics
            | {"perf/tokens_per_s": rows_per_s * setup.config.data.row_tokens}
            | self._role_metrics()
        )
        self._rank.log(step, metrics)
        figures = [form.format(metrics[key]) for key, form in _SHOWN.items() if key in metrics]
        terminal.progress("step", step, setup.steps, figures)
        waits = metrics["perf/target_wait_fraction"], metrics["perf/drafter_wait_fraction"]
        timely = not self._hinted and self._points >= _SETTLED_POINTS and step < setup.steps
        if timely and (hint := split_hint(setup, rows_per_s, *waits)):
            self._hinted = True
            terminal.say(hint)

    def _read_figures(self) -> list[dict[str, float]]:
        figures = [status.figures for status in self._rank.statuses]
        figures[self._rank.world.rank] = self._rank.publish()
        return figures

    def _role_metrics(self) -> dict[str, float]:
        before, self._figures = self._figures, self._read_figures()
        for rank, (old, new) in enumerate(zip(before, self._figures, strict=True)):
            # With very quick steps, a rank may not have been heard from since the last point.
            if old and new["clock_s"] > old["clock_s"]:
                self._waits[rank] = min(
                    (new["idle_s"] - old["idle_s"]) / (new["clock_s"] - old["clock_s"]), 1.0
                )
        topology = self._setup.topology
        # A drafter whose row comes early spends its wait in the gradient exchange, so the longest wait is the true one.
        # In a pipeline, it is the busiest stage that tells whether the target holds the job back.
        stage_waits = [
            min(self._waits.get(rank, 0.0) for rank in ranks) for ranks in topology.pipelines
        ]
        metrics = {
            "perf/drafter_wait_fraction": max(
                self._waits.get(rank, 0.0) for rank in topology.drafters
            ),
            "perf/target_wait_fraction": statistics.fmean(stage_waits),
        }
        for role, ranks in (("drafter", topology.drafters), ("target", topology.targets)):
            metrics[f"memory/{role}_peak_gib"] = max(
                self._figures[rank].get("peak_gib", 0.0) for rank in ranks
            )
        return metrics
