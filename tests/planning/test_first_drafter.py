"""When ``generate.drafter: auto`` trains a first drafter."""

from dataclasses import replace

import pytest

from ds_dflash.config.arguments import GivenSizes
from ds_dflash.planning.acceptance import length_after_training
from ds_dflash.planning.corpus import Corpus
from ds_dflash.planning.cost_model import TargetCost
from ds_dflash.planning.data_stats import expected_stats
from ds_dflash.planning.drafting_cost import DraftingCost
from ds_dflash.planning.first_drafter import Share, first_share, first_training
from ds_dflash.planning.gpus import GPUS
from ds_dflash.planning.plan import estimated_plan
from ds_dflash.planning.report import show_plan
from ds_dflash.training.resolved import checked_shape
from tests.planning.shapes import target_named

H200 = GPUS["h200"]
NO_DRAFTER = "generate.drafter=null"
SHORT = Corpus(50_000, prompt_tokens=100, response_tokens=200, max_response_tokens=256)
LONG = Corpus(50_000, prompt_tokens=100, response_tokens=2500, max_response_tokens=3900)


def share_of(config, corpus, gpu=H200):
    return first_share(config, target_named(config.target.model), expected_stats(config.data, [corpus]), gpu, 1)


def training_on(config, corpus, prompts, gpu=H200, tokens_per_s=None):
    share = Share(prompts, prompts * corpus.prompt_tokens, prompts * corpus.response_tokens, tokens_per_s)
    return first_training(config, target_named(config.target.model), share, corpus.conversations - prompts, gpu, 1)


@pytest.mark.parametrize(
    ("tokens", "epochs", "width", "measured"),
    [
        (150e3, 6, 576, 2.91),
        (300e3, 2, 576, 2.79),
        (1.2e6, 0.87, 576, 3.41),
        (6.8e6, 1, 2048, 3.17),
    ],
)
def test_the_accepted_length_is_below_the_measured_one(tokens, epochs, width, measured):
    assert 0.7 * measured < length_after_training(tokens, epochs, width, temperature=0) < measured


@pytest.mark.parametrize(("epochs", "measured"), [(0.87, 1.93), (2.8, 2.79)])
def test_it_is_further_below_for_a_wide_drafter_on_little_data(epochs, measured):
    assert 0.6 * measured < length_after_training(344e3, epochs, 2048, temperature=0) < measured


def test_a_drafter_gains_where_the_cache_is_read_or_the_batch_is_small(configured):
    config = configured("qwen3-8b")
    target = target_named(config.target.model)
    drafting = DraftingCost(config, target, checked_shape(config, target.facts), H200)

    def speedup(corpus, batch):
        plain = TargetCost(config, target, H200).decoding_speed(corpus, batch)
        return drafting.decoding_speed(corpus, batch, 3.0).tokens_per_s / plain.tokens_per_s

    assert speedup(replace(LONG, response_tokens=6000, max_response_tokens=16_000), 512) > 1.5
    assert speedup(SHORT, 8) > 1.8
    assert 0.9 < speedup(SHORT, 512) < 1


def test_the_first_look_hopes_for_long_responses_where_the_config_allows_them(configured):
    config = configured("smollm-1.7b", "generate.max_new_tokens=3900")
    assert 64 <= share_of(config, replace(SHORT, max_response_tokens=3900)) <= 50_000 / 3
    assert share_of(configured("qwen3-8b", "generate.max_new_tokens=256"), SHORT) is None


def test_there_is_no_share_where_none_can_pay(configured):
    config = configured("smollm-1.7b")
    assert share_of(config, LONG, gpu=None) is None
    assert share_of(config, replace(LONG, conversations=100)) is None
    assert share_of(config, replace(LONG, answered=True)) is None
    for setting in ("generate.endpoint=http://localhost:1/v1", NO_DRAFTER, "generate.drafter=old"):
        assert share_of(configured("smollm-1.7b", setting), LONG) is None


def test_the_second_look_goes_by_the_share(configured):
    config = configured("smollm-1.7b", "generate.max_new_tokens=3900")
    long = training_on(config, LONG, 1000)
    assert long.should_train and long.saved_seconds > long.seconds > 0
    assert not training_on(config, SHORT, 1000).should_train
    # An engine that is faster than the model leaves less to save, and a slower one no more.
    assert not training_on(config, LONG, 1000, tokens_per_s=1e7).should_train
    assert training_on(config, LONG, 1000, tokens_per_s=10) == long


def test_drafts_that_sampling_rejects_do_not_pay(configured):
    config = configured("smollm-1.7b", "generate.max_new_tokens=3900", "generate.temperature=1.5")
    assert not training_on(config, LONG, 1000).should_train


@pytest.mark.parametrize("gpu", [None, H200])
def test_first_prompts_is_obeyed_whatever_it_saves(configured, gpu):
    config = configured("qwen3-8b", "generate.first_prompts=10", "generate.max_new_tokens=256")
    assert share_of(config, SHORT, gpu) == 10
    assert share_of(config, replace(SHORT, conversations=10), gpu) is None
    training = training_on(config, SHORT, 10, gpu)
    assert training.should_train and training.epochs >= 1


def planned(config, corpus):
    given = GivenSizes(corpus.conversations, corpus.prompt_tokens, corpus.response_tokens)
    plan = estimated_plan(config, 1, H200, given=given)
    return plan, {phase["name"]: phase["hours"] for phase in plan["phases"]}


def test_plan_bills_the_first_drafter_and_says_what_it_saves(configured, capsys):
    config = configured("smollm-1.7b", "generate.max_new_tokens=3900")
    plan, hours = planned(config, LONG)
    without, plain_hours = planned(configured("smollm-1.7b", "generate.max_new_tokens=3900", NO_DRAFTER), LONG)
    assert list(hours)[1:3] == ["responses", "first drafter"] and "first drafter" not in plain_hours
    assert without["generation"]["drafter"] is None
    assert without["hours"] - plan["hours"] == pytest.approx(plan["generation"]["drafter"]["saved_hours"])
    assert hours["responses"] + hours["first drafter"] < 0.7 * plain_hours["responses"]
    show_plan(plan, config)
    assert "The first drafter saves " in capsys.readouterr().out


def test_plan_bills_a_given_drafter_by_its_own_shape(configured, monkeypatch):
    def saved_hours(layers):
        config = configured("smollm-1.7b", "generate.drafter=old", "generate.max_new_tokens=3900")
        shape = checked_shape(config, target_named(config.target.model).facts)
        shape = shape.model_copy(update={"num_layers": layers})
        monkeypatch.setattr("ds_dflash.planning.drafted_responses.read_shape", {"old": shape}.get)
        plan, hours = planned(config, LONG)
        assert "first drafter" not in hours
        return plan["generation"]["drafter"]["saved_hours"]

    assert saved_hours(1) > saved_hours(5) > 0
