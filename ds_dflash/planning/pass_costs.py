"""From the seconds of a pass at each depth to the target's seconds for a row of the drafter."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from ds_dflash.data.rows.row import epoch_order
from ds_dflash.distributed.routing import ChainCost, Item, Routing, RowOrder
from ds_dflash.planning.row_mix import SIMULATED_ROWS, RowMix


@dataclass(frozen=True)
class PassCost:
    """The seconds that one stage takes for a pass of a chain."""

    depths: Sequence[float]
    """Mean positions of a pass's tokens, ascending."""
    layers: Sequence[float]
    """The seconds of the stage's layers at each of those."""
    head: float
    """The seconds of the LM head, which runs only on passes that some row has tokens of."""


class TargetRowCost:
    """The target's mean seconds for a row, in data that has chains.

    ``packed`` is the seconds of a packed row, and ``stages`` has the cost of a pass in each stage.
    Both methods run the real schedule on a sample of the rows.
    """

    def __init__(self, mix: RowMix, packed: float, stages: Sequence[PassCost]) -> None:
        self._packed = packed
        self._stages = stages
        if mix.rows > SIMULATED_ROWS:
            mix = mix.resampled(SIMULATED_ROWS)
        self._chains = mix.chains
        packed_rows = round(mix.packed)
        self._rows = packed_rows + sum(map(len, mix.chains))
        costs = [ChainCost(each.last_passes, 1) for each in mix.chains]
        shuffle = partial(epoch_order, 0, packed_rows + len(costs))
        self._routing = Routing(RowOrder(packed_rows, costs, shuffle))
        self._depth = cache(self._mean_position)

    def split(self) -> float:
        """In the slowest stage, where one pipeline computes each pass once."""
        rows = range(self._rows)
        return max(float(self._row_seconds(stage, rows).mean()) for stage in self._stages)

    def colocated(self, ranks: int, rows_per_step: int) -> float:
        """With both roles on each of so many ``ranks``.

        Each computes all passes up to its own rows of a chain, and a step waits for the slowest.
        """
        (stage,) = self._stages
        per_rank = -(-rows_per_step // ranks)
        steps = -(-self._rows // (per_rank * ranks))
        rows = steps * per_rank * ranks
        seconds = [self._row_seconds(stage, range(rank, rows, ranks)) for rank in range(ranks)]
        by_step = np.reshape(seconds, (ranks, steps, per_rank)).sum(2)
        return float(by_step.max(0).mean()) / per_rank

    def _row_seconds(self, stage: PassCost, rows: Iterable[int]) -> np.ndarray:
        """The seconds that each of these rows takes, for a rank that computes only them."""
        seconds = [0.0]
        for task in self._routing.tasks(map(Item, rows)):
            if task.chain is None:
                seconds[-1] += self._packed
            elif task.forward is not None:
                depth = self._depth(task.chain, task.forward)
                seconds[-1] += float(np.interp(depth, stage.depths, stage.layers))
                if self._chains[task.chain].last_rows.get(task.forward, -1) >= task.row:
                    seconds[-1] += stage.head
            if task.delivers:
                seconds.append(0.0)
        return np.array(seconds[:-1])

    def _mean_position(self, chain: int, number: int) -> float:
        return float(self._chains[chain].chain.positions(number).mean())
