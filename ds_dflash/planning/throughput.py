"""The rate that a use of the ranks can reach."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

_BESIDE_A_TRANSFER = 0.1
"""The share of its speed that a GPU's compute loses while a transfer runs."""


@dataclass(frozen=True)
class Costs:
    """Seconds on one rank."""

    target_row: float
    """For one row in the slowest stage."""
    drafter_row: float
    optimizer_step: float = 0.0
    """With all its state on one rank. ZeRO divides it among the drafters."""


@dataclass(frozen=True)
class Traffic:
    """Seconds that one link takes to carry each of these once."""

    row: float = 0.0
    gradients: float = 0.0
    weights: float = 0.0
    exchanges_per_row: int = 0
    """How often gradients are exchanged for each row, as under ZeRO stage 2. With 0, they are once a step."""

    def exchange(self, drafters: int, rows_per_step: int) -> float:
        """A step's seconds in ring collectives: an all-reduce carries the gradients twice, then the weights go once."""
        reductions = self.exchanges_per_row * rows_per_step // drafters or 1
        return (2 * reductions * self.gradients + self.weights) * (drafters - 1) / drafters


FREE_LINKS = Traffic()


@dataclass(frozen=True)
class Split:
    """A way to use the ranks, and its rate. Without targets, each drafter has both roles."""

    targets: int
    drafters: int
    rows_per_step: int
    rows_per_s: float


def predict(
    costs: Costs,
    targets: int,
    drafters: int,
    stages: int,
    rows_per_step: int,
    traffic: Traffic = FREE_LINKS,
) -> Split:
    """The slower role sets the rate. ``rows_per_step`` is rounded up to a multiple of the drafters.

    Rows travel beside compute, but the drafters' exchange does not.
    """
    rows = rows_per_step + -rows_per_step % drafters
    between_steps = costs.optimizer_step / drafters + traffic.exchange(drafters, rows)

    def drafting(row: float) -> float:
        return rows / (row * rows / drafters + between_steps)

    def with_transfer(row: float) -> float:
        return max(row + _BESIDE_A_TRANSFER * traffic.row, traffic.row)

    if targets == 0:
        return Split(0, drafters, rows, drafting(costs.target_row + costs.drafter_row))
    supply = targets // stages / with_transfer(costs.target_row)
    return Split(targets, drafters, rows, min(supply, drafting(with_transfer(costs.drafter_row))))


def splits(
    costs: Costs, ranks: int, stages: int, rows_per_step: int, traffic: Traffic = FREE_LINKS
) -> list[Split]:
    """Every split, fastest first."""
    counts = range(stages, ranks, stages) if ranks > 1 else [0]
    found = [
        predict(costs, targets, ranks - targets, stages, rows_per_step, traffic)
        for targets in counts
    ]
    return sorted(found, key=lambda split: -split.rows_per_s)


@dataclass(frozen=True)
class DecodingPace:
    """One engine."""

    tokens_per_s: float
    """With a full batch, and the reading of prompts included."""
    at_once: int
    lone_step: float
    """Seconds for a token of one sequence alone."""

    def seconds(self, count: float, lengths: Sequence[float]) -> float:
        """For so many responses, of these equally likely ``lengths``, ascending.

        A step costs what a lone one does, and more for each token. The last batch drains for as long as its longest.
        """
        mean, last = fmean(lengths), min(count, self.at_once)
        steps = (count - last) * mean / self.at_once + lengths[
            int(len(lengths) * last / (last + 1))
        ]
        each_step = min(self.lone_step, self.at_once / self.tokens_per_s)
        return steps * each_step + count * mean * (1 / self.tokens_per_s - each_step / self.at_once)
