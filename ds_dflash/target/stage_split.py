"""Dividing the target's layers among stages."""

from collections.abc import Sequence
from itertools import accumulate, pairwise


def balance(costs: Sequence[float], stages: int) -> list[range]:
    """Consecutive, non-empty runs of layers whose dearest is as cheap as can be."""
    sums, count = [0.0, *accumulate(costs)], len(costs)
    # For each prefix of the layers: the dearest run, and the cuts, of its best division into the stages so far.
    best: dict[int, tuple[float, tuple[int, ...]]] = {0: (0.0, (0,))}
    for stage in range(1, stages + 1):
        best = {
            stop: min(
                (max(dearest, sums[stop] - sums[start]), (*cuts, stop))
                for start, (dearest, cuts) in best.items()
                if start < stop
            )
            for stop in range(stage, count + 1)
        }
    return [range(start, stop) for start, stop in pairwise(best[count][1])]
