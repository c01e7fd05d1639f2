"""The rate that a split can reach, and the hint that a running job gives."""

from dataclasses import replace

import pytest

from ds_dflash.config.load import load_config
from ds_dflash.planning.throughput import Costs, Traffic, predict, splits
from ds_dflash.run.monitor import split_hint
from ds_dflash.run.resolve import resolve_run


def test_the_slower_role_sets_the_rate():
    costs = Costs(target_row=0.1, drafter_row=0.15, optimizer_step=0.25)
    assert predict(costs, 1, 5, 1, 24).rows_per_s == pytest.approx(10)
    assert predict(costs, 6, 5, 1, 24).rows_per_s == pytest.approx(5 / 0.16)
    assert predict(costs, 0, 1, 1, 25).rows_per_s == pytest.approx(1 / 0.26)
    best = splits(costs, 8, 1, 24)[0]
    assert (best.targets, best.drafters, best.rows_per_step) == (3, 5, 25)


def test_transfers_slow_a_split_and_the_gradient_exchange_slows_many_drafters():
    costs = Costs(target_row=0.1, drafter_row=0.1)
    assert predict(costs, 0, 8, 1, 24).rows_per_s == pytest.approx(predict(costs, 4, 4, 1, 24).rows_per_s)
    for row, rate in ((0.05, 4 / 0.105), (0.5, 4 / 0.5)):
        assert predict(costs, 4, 4, 1, 24, Traffic(row=row)).rows_per_s == pytest.approx(rate)
        assert predict(costs, 0, 8, 1, 24, Traffic(row=row)).rows_per_s == pytest.approx(40)
    exchange = Traffic(gradients=0.2, weights=0.4)
    assert predict(costs, 4, 4, 1, 24, exchange).rows_per_s == pytest.approx(24 / (0.6 + 0.6))
    assert predict(costs, 0, 8, 1, 24, exchange).rows_per_s == pytest.approx(24 / (0.6 + 0.7))
    assert predict(costs, 4, 4, 1, 24, replace(exchange, reductions_per_row=1)).rows_per_s == pytest.approx(24 / 2.7)


def test_a_role_that_mostly_waits_gets_the_better_split(run_config):
    def hint(ranks, *measured):
        run = resolve_run(load_config(run_config), [0] * ranks)
        return split_hint(run.resolved, run.topology, run.stats.rows, *measured)

    assert "topology.target_ranks=2 topology.drafter_ranks=6 should be 2.0" in hint(8, 10, 0.8, 0)
    assert "drafter ranks wait 80%" in hint(8, 10, 0, 0.8)
    assert hint(8, 10, 0.3, 0) is None
    assert hint(2, 10, 0.9, 0) is None
