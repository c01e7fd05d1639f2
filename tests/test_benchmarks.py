"""The arithmetic behind the race's figures."""

from benchmarks.race import PEER, Result, steps_within, table


def test_an_entrant_gets_the_steps_that_fit_by_the_stricter_clock():
    baseline = {"wall": 0.5, "kernels": 0.125}
    assert steps_within(1, 1200, baseline, baseline) == 1200
    assert steps_within(0.25, 1200, baseline, {"wall": 0.5, "kernels": 0.25}) == 150
    assert steps_within(1, 1200, baseline, {"wall": 2.0, "kernels": 0.125}) == 300


def test_our_seeds_are_averaged_and_the_peer_gets_its_best_rate():
    curves = [{5: 2.9, 10: 3.0}, {5: 2.0, 10: 4.0}]
    rows = table([Result(recipe, 1, {"wall": 0.5}, curves) for recipe in ("paper", PEER)]).splitlines()[2:]
    assert rows == [
        "| paper | 1 | 10 | 5.0 | 3.500 | 3.000, 4.000 |",
        f"| {PEER} | 1 | 10 | 5.0 | 4.000 | 3.000, 4.000 |",
    ]
