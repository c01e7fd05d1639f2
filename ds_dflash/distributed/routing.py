"""Which pipeline computes each row, and which passes of the target it takes.

Most rows take one pass, and go to the pipelines in turn. The rows of a *chain* follow one another
in the run's order, and one pipeline computes them all, since its passes continue each other. The
order does not depend on the ranks. Only the choice of the pipeline does.
"""

import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_MAX_CHAIN_PLACES = 44
"""This bounds a ring's memory. It is the rows of 131,072 tokens, at the default sizes."""


class Item(NamedTuple):
    """Names a row: the n-th that the run trains on, or the n-th of the held-out data."""

    number: int
    held_out: bool = False

    def __str__(self) -> str:
        return f"{'held-out ' if self.held_out else ''}row {self.number}"


class Task(NamedTuple):
    """What a rank does with one place of its ring: at most one pass, and at most one row."""

    item: Item
    pipeline: int = 0
    chain: int | None = None
    """The row's chain, among those of the training or the held-out data. None for a packed row."""
    row: int = 0
    """The row's number within its chain."""
    forward: int | None = 0
    """The number of the chain's pass to run. None if earlier ones have computed all of the row."""
    delivers: bool = True
    """Whether the row is complete afterwards, and goes to its drafter."""


class ChainCost(NamedTuple):
    """All that routing knows of a chain."""

    last_passes: Sequence[int]
    """For each row, the last pass that must have run."""
    cost: float
    """The target's time for all passes, where a packed row takes 1."""


class RowOrder:
    """The order of some packed rows and chains, epoch after epoch.

    A *unit* is a packed row or a chain, numbered in that order. ``shuffle`` gives an epoch's units
    in their order. Without it they are taken as they are.
    """

    def __init__(
        self,
        packed: int = 1,
        chains: Sequence[ChainCost] = (),
        shuffle: Callable[[int], NDArray[np.int64]] | None = None,
    ) -> None:
        self.packed = packed
        self.chains = chains
        self._sizes = np.array([1] * packed + [len(each.last_passes) for each in chains], np.int64)
        self._rows = int(self._sizes.sum())
        self._shuffle = shuffle or (lambda epoch: np.arange(len(self._sizes)))
        # A rank looks ahead across the end of an epoch.
        self._epoch = lru_cache(2)(self._order_epoch)
        self._pipelines = lru_cache(2)(self._share_out)

    def locate(self, number: int) -> tuple[int, int]:
        """Return the unit of the ``number``-th row, and the row's number within that."""
        epoch, index = divmod(number, self._rows)
        units, first_rows = self._epoch(epoch)
        place = first_rows.searchsorted(index, side="right") - 1
        return int(units[place]), int(index - first_rows[place])

    def pipeline(self, number: int, pipelines: int) -> int:
        """Return which of so many pipelines computes the ``number``-th row."""
        if not self.chains:
            return number % pipelines
        unit, _ = self.locate(number)
        epoch = number // self._rows
        # In a short epoch, some pipelines get nothing. They are others in the next.
        shift = epoch * len(self._sizes)
        return (self._pipelines(epoch, pipelines)[unit] + shift) % pipelines

    def _order_epoch(self, epoch: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        units = self._shuffle(epoch)
        sizes = self._sizes[units]
        return units, sizes.cumsum() - sizes

    def _share_out(self, epoch: int, pipelines: int) -> list[int]:
        """Give each unit to the pipeline with the least work so far, from the epoch's end.

        Going backwards makes the units *end* in about their order. A costly chain is then begun
        early, and the drafters do not wait for it.
        """
        costs = [1.0] * self.packed + [each.cost for each in self.chains]
        loads = [(0.0, pipeline) for pipeline in range(pipelines)]
        chosen = [0] * len(costs)
        units, _ = self._epoch(epoch)
        for unit in units[::-1].tolist():
            load, pipeline = loads[0]
            chosen[unit] = pipeline
            heapq.heapreplace(loads, (load + costs[unit], pipeline))
        return chosen


class Routing(NamedTuple):
    """The orders of a run's training rows and held-out rows. By default, there are no chains."""

    train: RowOrder = RowOrder()
    held_out: RowOrder = RowOrder()

    def pipeline(self, item: Item, pipelines: int) -> int:
        return self._order_of(item).pipeline(item.number, pipelines)

    def locate(self, item: Item) -> tuple[int, int]:
        return self._order_of(item).locate(item.number)

    def tasks(
        self, items: Iterable[Item], pipeline: int = 0, last: Task | None = None
    ) -> Iterator[Task]:
        """Yield what a pipeline must do for these rows, after its ``last`` task if it had one.

        A chain that it does not meet at its first row, as on resuming, is run from its start.
        """
        for item in items:
            order = self._order_of(item)
            unit, row = order.locate(item.number)
            if unit < order.packed:
                last = Task(item, pipeline)
                yield last
                continue
            chain = unit - order.packed
            last_passes = order.chains[chain].last_passes
            first = 0
            if last and (last.item.held_out, last.chain) == (item.held_out, chain):
                first = last_passes[last.row] + 1 if last.row < row else 0
            passes = range(first, last_passes[row] + 1)
            for forward in passes[:-1]:
                yield Task(item, pipeline, chain, row, forward, delivers=False)
            last = Task(item, pipeline, chain, row, passes[-1] if passes else None)
            yield last

    def _order_of(self, item: Item) -> RowOrder:
        return self.held_out if item.held_out else self.train


def count_tasks(last_passes: Sequence[int]) -> int:
    """The tasks that a chain takes: its passes, and its rows that need no new one."""
    return int(np.diff(last_passes, prepend=-1).clip(min=1).sum())


def last_stage_ring(rows_ahead: int, pipelines: int, chain_tasks: int) -> int:
    """The places in a last stage's ring, where the largest chain takes so many tasks.

    The drafters take one chain's rows after another. So that all pipelines can work meanwhile, each
    has room for a whole chain.
    """
    return rows_ahead + (min(chain_tasks, _MAX_CHAIN_PLACES) if pipelines > 1 else 0)
