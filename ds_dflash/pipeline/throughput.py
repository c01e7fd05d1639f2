"""The rate that a split of the ranks can reach."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Costs:
    """Seconds on one rank."""

    target_row: float
    """For one row in the slowest stage."""
    drafter_row: float
    optimizer_step: float = 0.0
    """With all its state on one rank. ZeRO divides it among the drafters."""


@dataclass(frozen=True)
class Split:
    """A way to use the ranks, and its rate if transfers hide behind compute."""

    targets: int
    drafters: int
    rows_per_step: int
    rows_per_s: float


def predict(costs: Costs, targets: int, drafters: int, stages: int, rows_per_step: int) -> Split:
    """The slower role sets the rate. ``rows_per_step`` is rounded up to a multiple of the drafters."""
    rows = rows_per_step + -rows_per_step % drafters
    drafter_row = costs.drafter_row + costs.optimizer_step / rows
    if targets == 0:
        return Split(0, 1, rows, 1 / (costs.target_row + drafter_row))
    return Split(targets, drafters, rows, min(targets // stages / costs.target_row, drafters / drafter_row))


def splits(costs: Costs, ranks: int, stages: int, rows_per_step: int) -> list[Split]:
    """Every split, fastest first."""
    counts = range(stages, ranks, stages) if ranks > 1 else [0]
    found = [predict(costs, targets, ranks - targets, stages, rows_per_step) for targets in counts]
    return sorted(found, key=lambda split: -split.rows_per_s)
