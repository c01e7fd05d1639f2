"""Speculative decoding's counts, and what a report says of them."""

import copy
import itertools
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from ds_dflash.decoding import engine
from ds_dflash.decoding.sampling import Sampling
from ds_dflash.errors import UserError
from ds_dflash.evaluation import measure, speed
from ds_dflash.evaluation.comparison import Comparison, accepted_length
from ds_dflash.evaluation.decode import Response, speculate
from ds_dflash.evaluation.measure import evaluate
from ds_dflash.evaluation.speed import Pace
from tests import tiny
from tests.saved_drafters import PROMPT, VARIANTS, make_drafter
from tests.scripted import alone, script_drafts


def test_runs_of_3_2_1_0_give_an_accepted_length_of_two_and_a_half(target_model, monkeypatch):
    target = target_model()
    script_drafts(monkeypatch, [PROMPT], [text := alone(target, PROMPT, 16)])
    response, report = speculate(target, make_drafter(), PROMPT, 11), evaluate(target, make_drafter(), [PROMPT], 11)
    assert response.tokens == speculate(target, None, PROMPT, 11).tokens == text[:11]
    assert [one.accepted for one in response.rounds] == [3, 2, 1, 0]
    assert (report.accepted_length, report.acceptance_by_slot) == (2.5, [0.75, 0.5, 0.25])
    assert (report.tokens, report.rounds, report.lossless) == (11, 4, True)


def test_accepted_length_is_pooled_over_prompts():
    assert accepted_length([Response([0] * 5, 1, [None]), Response([0] * 5, 1, [None] * 4)]) == 8 / 5


def test_a_response_ends_inside_an_accepted_draft(target_model, monkeypatch):
    target, drafter = target_model(), make_drafter()
    cases = ((PROMPT[start:], alone(target, PROMPT[start:], 8)) for start in range(20))
    prompt, answer = next(case for case in cases if len(set(case[1][:3])) == 3)
    script_drafts(monkeypatch, [prompt], [answer])
    for response in speculate(target, drafter, prompt, 8, {answer[2]}), speculate(target, drafter, prompt, 3):
        assert response.tokens == answer[:3]
        assert [(one.accepted, one.produced) for one in response.rounds] == [(2, 2)]
    with pytest.raises(UserError, match="nothing was drafted"):
        evaluate(target, drafter, [prompt], 8, {answer[0]})


@pytest.mark.parametrize(("rounds_per_s", "limit", "faster", "trusted"), [(5, 100, False, False), (20, 12, True, True)])
def test_the_notes_say_if_there_is_no_speedup_and_how_far_to_trust_it(
    target_model, monkeypatch, rounds_per_s, limit, faster, trusted
):
    monkeypatch.setattr(Comparison, "_timer", lambda _, drafter, *__: Pace(rounds_per_s if drafter else 10))
    monkeypatch.setattr(measure, "limit_tokens_per_s", lambda _: limit)
    report = evaluate(target_model(), make_drafter(), [PROMPT], 2)
    assert (report.speedup, report.bandwidth_share) == (rounds_per_s / 10, 10 / limit)
    assert report.recommended_draft_tokens == (3 if faster else 0)
    assert any(note.startswith("No speed-up with drafts of 3, 1 at a time") for note in report.notes) != faster
    assert any("speed-up should carry over" in note for note in report.notes) == trusted


@pytest.mark.parametrize(
    ("timings", "speedup"),
    [([8, 10], 0.8), ([8, 5, 4, 5], 0.8), ([8, 5, 8, 10], 0.8), ([11, 10, 12, 10], 1.2)],
    ids=["idle", "other work begins", "other work passes", "rounds are faster"],
)
def test_a_round_that_beats_a_plain_step_is_timed_again(target_model, monkeypatch, timings, speedup):
    left = list(timings)
    monkeypatch.setattr(Comparison, "_timer", lambda *_: Pace(left.pop(0)))
    assert evaluate(target_model(), make_drafter(), [PROMPT], 2).speedup == speedup
    assert not left


@pytest.mark.parametrize(("slowing", "rough"), [(1.0, False), (1.2, True)])
def test_an_unsteady_timing_is_pointed_out(target_model, monkeypatch, slowing, rough):
    clock = itertools.accumulate(1e-4 * slowing**reading for reading in itertools.count())
    monkeypatch.setattr(engine, "time", SimpleNamespace(perf_counter=lambda: next(clock)))
    report = evaluate(target_model(), make_drafter(), [PROMPT], 8)
    assert any("is rough" in note for note in report.notes) == rough


@pytest.mark.parametrize(("stall_s", "least_s", "readings"), [(1, 0, 8), (1, 10, 10), (99, 0, 32)])
def test_a_timing_goes_on_for_its_least_time_and_while_it_is_unsteady(monkeypatch, stall_s, least_s, readings):
    monkeypatch.setattr(speed, "_STRETCHES", 8)
    monkeypatch.setattr(speed, "_MOST_EXTENSION", 4)
    monkeypatch.setitem(speed._TIMED_S, "cpu", least_s)
    counts = SimpleNamespace(rounds=0, seconds=0)

    def step():
        counts.rounds += 1
        counts.seconds += stall_s if counts.rounds == 5 else 1
        return []

    decoder = SimpleNamespace(counts=counts, step=step, submit=Mock(), scheduler=SimpleNamespace(running=[0]))
    pace = speed.time_rounds(decoder, [PROMPT], 99, 1, torch.device("cpu"))
    # Two steps come before the timing.
    assert counts.rounds == 2 + readings
    assert pace.rounds_per_s == readings / (readings - 1 + stall_s)


def test_a_token_reads_the_layers_its_own_experts_and_the_head_once(target_model):
    tied, apart, mixture = map(target_model, ("llama", "qwen3", "qwen3_moe"))
    table, unmet_experts = tiny.VOCAB * 32, 6 * 2 * 3 * 32 * 32
    assert speed.bytes_per_token(tied) == 4 * tied.num_parameters()
    assert speed.bytes_per_token(apart) == 4 * (apart.num_parameters() - table)
    assert speed.bytes_per_token(mixture) == 4 * (mixture.num_parameters() - table - unmet_experts)


@pytest.mark.parametrize(("tied", "verdict"), [(True, "These are near ties"), (False, "more than a near tie")])
def test_a_changed_output_is_reported_and_explained(target_model, tied, verdict):
    target, drafter = copy.deepcopy(target_model()), make_drafter()
    comparison = Comparison(target, [PROMPT], 2, (), Sampling(), 0)
    drafted, (plain,) = comparison.decode(drafter, None), comparison.plain
    if tied:
        target.lm_head.weight[-1] = target.lm_head.weight[plain.all_tokens[-1]]
    plain.all_tokens[-1] = tiny.VOCAB - 1
    report = measure.build_report(comparison, drafter, drafted, 1)
    assert report.lossless is False
    assert verdict in report.notes[-1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": 64}, "hidden size 64, not 32"),
        ({"vocab_size": 300}, "vocabulary size 300, not 288"),
        ({"num_target_layers": 8}, "number of layers 8, not 6"),
        ({"num_target_layers": None, "target_layer_ids": (1, 5)}, "reads target layer 5"),
    ],
)
def test_a_drafter_for_another_target_is_refused(target_model, changes, message):
    with pytest.raises(UserError, match=message):
        speculate(target_model(), make_drafter(**changes), PROMPT, 4)


@pytest.mark.gpu
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_gpu_drafts_what_a_cpu_does(target_model, variant):
    expected = speculate(target_model(), make_drafter(variant), PROMPT, 12)
    target, drafter = copy.deepcopy(target_model()).cuda(), make_drafter(variant).cuda()
    assert speculate(target, drafter, PROMPT, 12).rounds == expected.rounds
