"""The arithmetic and the search behind the ablation's figures."""

from argparse import Namespace
from concurrent.futures import Future, ThreadPoolExecutor

import pytest

from benchmarks import ablation


def test_a_gain_is_taken_seed_by_seed():
    base = [[0, 1.0], [0, 2.0], [0, 4.0]]
    assert ablation.gain([[9, 1.1], [9, 2.2], [9, 4.4]], base) == "+10.0% ± 0.0%"
    assert ablation.gain([[9, 0.9], [9, 2.2]], base[:2]) == "+0.0% ± 10.0%"
    assert ablation.gain([[9, 0.5]], base[:1]) == "-50.0%"


@pytest.mark.parametrize("best", [0.4, 1.0, 2.5, 6.25])
def test_the_search_for_a_rate_ends_with_a_worse_one_on_each_side(monkeypatch, best):
    monkeypatch.setattr(ablation, "curve", lambda config, recipe, steps, rate, seed, kept: [seed - abs(rate - best)])
    args = Namespace(config=None, kept=None, base="paper", same_steps=[], rates=[1.0, 2.5], seeds=3)
    base_rate = Future()
    with ThreadPoolExecutor(2) as pool:
        result = ablation.study(pool, "paper", 8, args, base_rate)
    assert min(result["by_rate"]) < result["rate"] == base_rate.result(0) == best < max(result["by_rate"])
    assert result["curves"] == [[0], [1], [2]]
