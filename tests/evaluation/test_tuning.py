"""Intervals, and choosing a drafter's serving settings by measurement."""

import copy

import numpy as np
import pytest

from ds_dflash.decoding.cache_sizing import NoRoomForCache
from ds_dflash.decoding.sampling import GREEDY, Sampling
from ds_dflash.evaluation import intervals
from ds_dflash.evaluation import tuning as tuning_module
from ds_dflash.evaluation.comparison import Comparison
from ds_dflash.evaluation.measure import build_report
from ds_dflash.evaluation.speed import Pace
from ds_dflash.evaluation.tuning import Tuner
from ds_dflash.exports.advice import Advice
from tests.saved_drafters import PROMPT, VARIANTS, make_drafter
from tests.scripted import alone, script_drafts


def conversations(rng, count, gain=1.0):
    """Each has a difficulty of its own. The accepted length over all that there could be is 3."""
    rounds = rng.integers(20, 80, count).astype(float)
    return np.stack([rounds * rng.uniform(2, 4, count) * gain, rounds], 1)


@pytest.mark.parametrize("count", [4, 40])
def test_an_interval_holds_the_true_ratio_19_times_in_20(count):
    rng, hits = np.random.default_rng(0), 0
    for _ in range(500):
        samples = conversations(rng, count)
        low, high = intervals.interval(intervals.ratio(samples), [intervals.ratio_margin(samples)])
        hits += low <= 3 <= high
    assert 0.9 < hits / 500 < 0.98


def test_pairs_show_a_gain_that_separate_intervals_hide():
    rng = np.random.default_rng(0)
    baseline = conversations(rng, 30)
    better = baseline * np.stack([rng.normal(1.03, 0.02, 30), np.ones(30)], 1)
    ratio, (low, high) = intervals.paired_ratio(better, baseline)
    assert 1 < low < ratio < high < 1.05 < np.exp(intervals.ratio_margin(baseline))


def test_requests_of_one_conversation_count_as_one_sample(target_model):
    drafter, prompts = make_drafter(), [PROMPT] * 3
    apart = Comparison(target_model(), prompts, 4, (), GREEDY, 0)
    together = Comparison(target_model(), prompts, 4, (), GREEDY, 0, conversations="aaa")
    drafted = apart.decode(drafter, None)
    # The three agree, which leaves the rounding of their nine rounds, and Student's t for two degrees of freedom.
    highest = np.exp(4.3027 * np.sqrt(3 / 12 * 3 / 2) / 9)
    assert build_report(apart, drafter, drafted, 1).accepted_length_interval == pytest.approx([1, highest], rel=1e-4)
    assert build_report(together, drafter, drafted, 1).accepted_length_interval == [1, 4]


def test_each_request_is_decoded_with_its_own_sampling(target_model):
    samplings = [GREEDY, Sampling(5.0), GREEDY]
    comparison = Comparison(target_model(), [PROMPT] * 3, 8, (), GREEDY, 0, samplings=samplings)
    greedy = alone(target_model(), PROMPT, 8)
    assert [one.tokens == greedy for one in comparison.decode(make_drafter(), None)] == [True, False, True]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_range_verifies_the_start_of_the_whole_block(target_model, variant, device):
    target, drafter = copy.deepcopy(target_model()).to(device), make_drafter(variant, block_size=24).to(device)
    comparison = Comparison(target, [PROMPT[:15]], 20, (), GREEDY, 0, engine_options={"backend": "none"})
    (whole,), (short,) = comparison.decode(drafter, 23), comparison.decode(drafter, 2)
    (start,) = comparison.decode(drafter, 2, proposed_tokens=23)
    assert start.tokens == whole.tokens
    assert [one.draft for one in start.rounds] == [one.draft[:2] for one in whole.rounds]
    assert [one.draft for one in start.rounds] != [one.draft for one in short.rounds]


def test_the_figures_are_of_the_settings_that_the_command_has(target_model, monkeypatch):
    target = target_model()
    script_drafts(monkeypatch, [PROMPT], [alone(target, PROMPT, 16)])

    def pace(_, drafter, drafts, size):
        extra_tokens = drafts.tokens + 0.1 * drafts.proposed_tokens if drafter else 0
        return Pace(size / (1 + size * extra_tokens / 20))

    monkeypatch.setattr(Comparison, "_timer", pace)
    tuner = Tuner(Comparison(target, [PROMPT] * 2, 11, (), GREEDY, 0), make_drafter())
    serving = tuner.serving([1, 3], [1, 8, 64])
    assert [note.split(",")[0] for note in tuner.notes[:2]] == [
        "A server that always has 8 at a time does better",
        "Where the command turns the drafter off",
    ]
    assert Advice.of(serving) == Advice(3, {1: 3, 8: 1, 64: 0})
    assert [(one["draft_tokens"], one["proposed_tokens"]) for one in serving] == [(3, 3), (1, 3), (1, 3)]
    assert serving[0]["speedup"] == pytest.approx(2.5 / (1 + 3.3 / 20))
    assert serving[1]["speedup"] == pytest.approx(serving[1]["accepted_length"] / (1 + 8 * 1.3 / 20))
    assert serving[2]["speedup"] < 1


@pytest.mark.parametrize(("margin", "advised"), [(0.05, 3), (0.3, 0)])
def test_a_gain_that_may_be_chance_is_not_advised(target_model, monkeypatch, margin, advised):
    monkeypatch.setattr(Comparison, "_timer", lambda _, drafter, *__: Pace(12, margin=margin) if drafter else Pace(10))
    (figures,) = Tuner(Comparison(target_model(), [PROMPT], 2, (), GREEDY, 0), make_drafter()).serving([3], [1])
    assert (figures["speedup"], figures["recommended_draft_tokens"]) == (1.2, advised)


@pytest.mark.parametrize(("rate", "noted"), [(5, False), (20, True)])
def test_only_a_speed_up_is_said_to_depend_on_the_engine(target_model, monkeypatch, rate, noted):
    monkeypatch.setattr(Comparison, "_timer", lambda _, drafter, *__: Pace(rate if drafter else 10))
    tuner = Tuner(Comparison(target_model(), [PROMPT], 2, (), GREEDY, 0), make_drafter())
    tuner.serving([3], [1])
    assert sum("memory bandwidth" in note for note in tuner.report(3, 1).notes) == noted


def test_a_batch_that_the_memory_does_not_hold_gets_no_figure(target_model):
    def serving(**options):
        comparison = Comparison(target_model(), [PROMPT], 4, (), GREEDY, 0, engine_options=options)
        return Tuner(comparison, make_drafter()).serving([3], [32])

    assert serving()[0]["batch_size"] == 32
    with pytest.raises(NoRoomForCache, match="32 cannot be timed"):
        serving(cache_tokens=128)


def test_a_timing_ends_although_its_sampling_would_stop_at_once(target_model):
    stop = alone(target_model(), PROMPT, 1)
    comparison = Comparison(target_model(), [PROMPT], 2, stop, GREEDY, 0, samplings=[Sampling(50.0)])
    assert Tuner(comparison, make_drafter()).report(None, 1).tokens_per_s > 0


@pytest.mark.parametrize(("gain", "chosen"), [(1.2, "probabilistic"), (1.01, "greedy"), (0.8, "greedy")])
def test_drafts_are_sampled_only_if_that_gains(target_model, monkeypatch, gain, chosen):
    monkeypatch.setattr(Comparison, "decode", lambda _, drafter, tokens, sampling, proposed: sampling)
    monkeypatch.setattr(tuning_module, "accepted_length", {"probabilistic": 2 * gain, "greedy": 2}.get)
    tuner = Tuner(Comparison(target_model(), [PROMPT], 4, (), Sampling(1.0), 0), make_drafter())
    assert tuner.draft_sampling == tuner.responses() == chosen
