"""A run whose prompts the target has yet to write."""

from statistics import fmean

import pytest

import ds_dflash
from ds_dflash.config.arguments import NO_SIZES, GivenSizes
from ds_dflash.config.load import load_config
from ds_dflash.generation.synthetic import briefs, methods
from ds_dflash.planning import prompt_tries
from ds_dflash.planning.data_estimate import estimate_stats
from ds_dflash.planning.report import show_plan
from ds_dflash.planning.throughput import Costs, DecodingSpeed
from ds_dflash.target.model import Target
from ds_dflash.training.resolved import resolve_data
from tests.logs import write_records


@pytest.fixture
def writing(run_config, tmp_path):
    """Gives a config that asks for 1,000 prompts, beside 20 real ones if ``real``."""

    def config(*more, real=True):
        settings = [f"output_dir={tmp_path}/out", f"data.cache_dir={tmp_path}/cache", "generate.max_new_tokens=8"]
        settings += ["data.train=null", "data.synthetic_prompts=1000", "data.eval_share=0.1"]
        if real:
            prompts = write_records(tmp_path / "real.jsonl", [{"ask": f"Why {n:02}?"} for n in range(20)])
            settings += [f"data.prompts={prompts}", "data.columns={prompt: ask}"]
        return load_config(run_config, [*settings, *more])

    return config


def stats_of(config, given=NO_SIZES):
    target = Target(config.target)
    return estimate_stats(config, resolve_data(config, target), target, given)


def test_they_are_expected_to_be_like_the_real_ones_which_alone_are_held_out(writing):
    stats = stats_of(writing())
    real, synthetic = stats.corpora
    assert (stats.conversations, stats.unwritten, stats.decoded) == (1020, 1000, synthetic)
    assert (synthetic.prompt_tokens, synthetic.response_tokens) == (real.prompt_tokens, 8)
    assert stats.eval_requests in (4, 5)


def test_without_real_ones_their_length_is_assumed_and_some_are_held_out(writing):
    stats = stats_of(writing(real=False))
    assert stats.conversations == stats.unwritten == 1000
    assert "Prompts are assumed" in stats.assumptions[0] and stats.eval_requests > 20


def test_answered_data_gives_its_lengths_as_far_as_the_target_may_write(writing, chats):
    stats = stats_of(writing(f"data.train={chats}", "generate.max_new_tokens=2", real=False))
    answered, synthetic = stats.corpora
    assert stats.unanswered == [synthetic] and not stats.assumptions
    assert synthetic.prompt_tokens == pytest.approx(answered.prompt_tokens)
    assert synthetic.response_tokens == pytest.approx(2 * answered.turns)


def test_once_written_they_are_counted(writing):
    config = writing()
    config.output_dir.mkdir()
    write_records(config.folder.prompts, [{"messages": [{"role": "user", "content": "?" * 50}]}] * 7)
    stats = stats_of(config)
    real, synthetic = stats.corpora
    assert (stats.unwritten, stats.tries, synthetic.conversations) == (0, None, 7)
    assert synthetic.prompt_tokens > real.prompt_tokens + 40


@pytest.mark.parametrize(("real", "total", "unwritten"), [(True, 5000, 1000), (True, 300, 300), (False, 5000, 5000)])
def test_a_given_number_of_conversations_includes_them(writing, real, total, unwritten):
    for given in (GivenSizes(total), GivenSizes(total, 10, 8)):
        stats = stats_of(writing(real=real), given)
        assert (stats.conversations, stats.unwritten) == (total, unwritten)


@pytest.mark.parametrize(("real", "conversations"), [(True, "1,020"), (False, "1,000")])
def test_check_needs_no_prompts_and_writes_none(writing, real, conversations):
    config = writing(real=real)
    assert f"{conversations} conversations in about" in ds_dflash.check(config, ranks=1)
    assert not config.output_dir.exists()


def test_a_try_writes_only_the_users_words_behind_three_examples(writing):
    bare, instructed = (stats_of(writing(*more)).tries for more in ([], ["data.system=" + "x" * 100]))
    assert bare.conversations > 1000
    assert instructed.response_tokens == bare.response_tokens == len("Why 00?")
    assert instructed.prompt_tokens > bare.prompt_tokens + 100 > 100 + 3 * len("Why 00?")


def test_the_tries_are_those_that_the_phase_makes():
    assert prompt_tries._ANSWER_TOKENS == methods._ANSWER_TOKENS
    assert prompt_tries._EXAMPLES_SHOWN == briefs._EXAMPLES_SHOWN
    assert 1 + fmean(briefs._BROAD_FOLLOW_UPS) == prompt_tries.BROAD_TURNS


def test_plan_bills_the_prompts_until_they_exist_and_their_responses(writing):
    config = writing()
    plan = ds_dflash.plan(config, ranks=1, gpu="h100")
    prompts = plan["phases"][1]
    assert prompts["name"] == "prompts" and prompts["hours"] > 0
    assert (plan["generation"]["prompts"], plan["generation"]["tokens"]) == (1000, 1020 * 8)
    config.output_dir.mkdir()
    write_records(config.folder.prompts, [{"prompt": "Why?"}] * 7)
    plan = ds_dflash.plan(config, ranks=1, gpu="h100")
    assert (plan["phases"][1]["basis"], plan["generation"]["tokens"]) == ("done", 27 * 8)


def test_a_measured_plan_times_the_tries_and_bills_a_demanded_first_drafter(writing, monkeypatch, capsys):
    def speed(config, target, device, corpus, *_):
        return DecodingSpeed(tokens_per_s=corpus.conversations, at_once=1, lone_step=1)

    monkeypatch.setattr("ds_dflash.planning.timing.measure_costs", lambda *_: Costs(1.0, 1.0))
    monkeypatch.setattr("ds_dflash.planning.timing.measure_decoding", speed)
    config = writing("generate.first_prompts=500")
    plan = ds_dflash.plan(config, ranks=1)
    phases = {phase["name"]: phase for phase in plan["phases"]}
    assert 3600 * phases["prompts"]["hours"] == pytest.approx(len("Why 00?"), rel=0.02)
    assert 3600 * phases["first drafter"]["hours"] > 2 * 3 * 500 * 20 / config.data.row_tokens
    show_plan(plan, config)
    assert "The first drafter is not counted in the responses' time" in capsys.readouterr().out
