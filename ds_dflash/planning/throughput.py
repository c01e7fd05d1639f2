"""From the seconds that each role needs for a row to the speed of each split of the ranks."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

_TRANSFER_SLOWDOWN = 0.1
"""The share of its speed that a GPU's compute loses while a transfer runs."""


@dataclass(frozen=True)
class Costs:
    """The seconds that each part of training takes on one rank."""

    target_row: float
    """For one row in the slowest stage."""
    drafter_row: float
    optimizer_step: float = 0.0
    """With all its state on one rank. ZeRO divides it among the drafters."""


@dataclass(frozen=True)
class Traffic:
    """The seconds that one link takes for a row's payload, all gradients, and all weights."""

    row: float = 0.0
    gradients: float = 0.0
    weights: float = 0.0
    reductions_per_row: int = 0
    """How often gradients are reduced for each row, as under ZeRO stage 2. 0 is once a step."""

    def collectives(self, drafters: int, rows_per_step: int) -> float:
        """A step's seconds in ring collectives, which carry gradients twice and weights once."""
        reductions = self.reductions_per_row * rows_per_step // drafters or 1
        return (2 * reductions * self.gradients + self.weights) * (drafters - 1) / drafters


NO_TRAFFIC = Traffic()


@dataclass(frozen=True)
class Split:
    """A way to use the ranks, and its speed. Without targets, each drafter has both roles."""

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
    traffic: Traffic = NO_TRAFFIC,
) -> Split:
    """The speed of one split, which its slower role sets.

    ``rows_per_step`` is rounded up to a multiple of the drafters. Rows travel while the GPUs
    compute, but the drafters' collectives do not.
    """
    rows = rows_per_step + -rows_per_step % drafters
    between_steps = costs.optimizer_step / drafters + traffic.collectives(drafters, rows)

    def trained_rows_per_s(row_seconds: float) -> float:
        return rows / (row_seconds * rows / drafters + between_steps)

    def with_transfer(row_seconds: float) -> float:
        return max(row_seconds + _TRANSFER_SLOWDOWN * traffic.row, traffic.row)

    if targets == 0:
        return Split(0, drafters, rows, trained_rows_per_s(costs.target_row + costs.drafter_row))
    produced = targets // stages / with_transfer(costs.target_row)
    consumed = trained_rows_per_s(with_transfer(costs.drafter_row))
    return Split(targets, drafters, rows, min(produced, consumed))


def splits(
    costs: Costs, ranks: int, stages: int, rows_per_step: int, traffic: Traffic = NO_TRAFFIC
) -> list[Split]:
    """Every split of the ranks into the two roles, fastest first."""
    target_counts = range(stages, ranks, stages) if ranks > 1 else [0]
    predicted = [
        predict(costs, targets, ranks - targets, stages, rows_per_step, traffic)
        for targets in target_counts
    ]
    return sorted(predicted, key=lambda split: -split.rows_per_s)


@dataclass(frozen=True)
class DecodingSpeed:
    """The speed of one decoding engine. The fields are keys of ``plan --json``."""

    tokens_per_s: float
    """With a full batch, prefill included."""
    at_once: int
    """The batch size."""
    lone_step: float
    """The seconds for a token at batch size 1."""

    def seconds(self, responses: float, lengths: Sequence[float]) -> float:
        """The time for so many ``responses``, whose equally likely ``lengths`` ascend.

        A step costs what one at batch size 1 does, and more for each token. The last batch takes
        as many steps as its longest response.
        """
        mean = fmean(lengths)
        last_batch = min(responses, self.at_once)
        longest_of_last = lengths[int(len(lengths) * last_batch / (last_batch + 1))]
        steps = (responses - last_batch) * mean / self.at_once + longest_of_last
        per_step = min(self.lone_step, self.at_once / self.tokens_per_s)
        per_token = 1 / self.tokens_per_s - per_step / self.at_once
        return steps * per_step + responses * mean * per_token
