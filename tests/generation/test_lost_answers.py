"""Losing most of the answers that the prompts ask for stops every command, and costs no finished work."""

import json

import pytest

import ds_dflash
from ds_dflash import UserError, load_config
from tests.logs import agent_chat, as_requests, user_chat, write_records
from tests.saved_drafters import export, make_drafter

pytestmark = pytest.mark.slow
SHORT = [{"prompt": f"q{number}"} for number in range(8)]
LONG = [{"prompt": f"{number}" + "?" * 200} for number in range(12)]
PICKY = "{% for m in messages %}{{ raise_exception('Too long') if m.content|length > 99 else m.content }}{% endfor %}"
CASES = {
    "long prompts": (SHORT + LONG, [], "fill the context.*raise data.context_tokens"),
    "long chats": ([{"messages": user_chat(n, 8, 20)} for n in range(4)], [], "turn 4: .*raise data.context_tokens"),
    "tool turns in a log": (as_requests(agent_chat(n, 2) for n in range(8)), [], "16 follow a tool's.*data.train"),
    "tool turns in chats": ([{"messages": agent_chat(n)} for n in range(4)], [], "12 follow a tool's.*data.train"),
    "template": (SHORT + LONG, [f"data.chat_template={json.dumps(PICKY)}"], "template rejects it: Too long"),
}


@pytest.fixture
def asking(run_config, tmp_path):
    def config(records, *overrides):
        prompts = write_records(tmp_path / "prompts.jsonl", records)
        own = [f"data.prompts={prompts}", "data.train=null", f"output_dir={tmp_path / 'out'}"]
        return load_config(run_config, [*own, "data.context_tokens=128", "generate.max_new_tokens=4", *overrides])

    return config


@pytest.mark.parametrize("case", CASES)
def test_each_command_stops_before_the_target_loads(asking, tmp_path, monkeypatch, case):
    monkeypatch.delattr("ds_dflash.target.model.Target.load")
    records, overrides, said = CASES[case]
    config = asking(records, *overrides)

    def generate_to_a_file(config):
        ds_dflash.generate(config, config.data.prompts, tmp_path / "chats.jsonl")

    for command in ds_dflash.check, ds_dflash.generate, generate_to_a_file, ds_dflash.fit:
        with pytest.raises(UserError, match=f"(?s)would be lost.*{said}"):
            command(config)


def test_the_limit_is_exact_in_a_file_larger_than_the_sample(asking):
    assert "are valid" in ds_dflash.check(asking(SHORT[:1] * 300 + LONG[:1] * 300))
    with pytest.raises(UserError, match="301 of the 600 answers"):
        ds_dflash.check(asking(SHORT[:1] * 299 + LONG[:1] * 301))
    assert "are valid" in ds_dflash.check(asking(SHORT[:1] + LONG[:10]))
    assert "are valid" in ds_dflash.check(asking(SHORT + LONG, "data.max_bad_share=0.7"))


def test_prompts_that_can_be_answered_but_not_trained_on_stop_a_launch_first(asking, tmp_path):
    with pytest.raises(UserError, match=r"(?s)would be lost.*raise data\.context_tokens"):
        ds_dflash.fit(asking(SHORT + LONG, "generate.context_tokens=512"))
    assert not list((tmp_path / "out").glob("*responses*"))


def test_turns_that_long_responses_crowd_out_stop_it_and_the_work_is_kept(asking, capsys):
    chats = [{"messages": user_chat(number, 3, 4)} for number in range(8)]
    settings = "generate.max_new_tokens=64", "generate.context_tokens=80", "generate.batch_size=2"
    config = asking(chats, *settings)
    for _ in range(2):
        with pytest.raises(UserError, match=r"(?s)of the 24 answers.*Finished conversations are kept"):
            ds_dflash.generate(config)
        assert not (config.output_dir / "responses.jsonl").exists()
    capsys.readouterr()
    out = ds_dflash.generate(asking(chats, *settings, "data.max_bad_share=1"))
    assert "Resuming: 8 of 8 prompts are done" in capsys.readouterr().err
    assert len(out.read_text().splitlines()) == 8


def test_a_run_that_has_trained_on_its_responses_goes_on(asking):
    settings = "train.lr_schedule=flat", "train.rows_per_step=1"
    ds_dflash.fit(asking(SHORT + LONG, *settings, "train.max_steps=1", "data.max_bad_share=1"))
    config = asking(SHORT + LONG, *settings, "train.max_steps=2")
    assert "after step 1 of 2" in ds_dflash.check(config, ranks=1)
    assert ds_dflash.fit(config).steps == 2


@pytest.fixture
def evaluate(tiny_target, tmp_path):
    drafter = export(make_drafter(), tmp_path / "drafter")

    def run(records, **options):
        prompts = write_records(tmp_path / "prompts.jsonl", records)
        return ds_dflash.evaluate(tiny_target(), drafter, prompts, max_new_tokens=2, **options)

    return run


def test_eval_stops_where_most_requests_would_be_left_out(evaluate):
    with pytest.raises(UserError, match="leave no room for --max-new-tokens"):
        evaluate(SHORT + [{"prompt": "?" * 1100}] * 12)
    with pytest.raises(UserError, match=r"(?s)12 of the 16 requests.*leave no room"):
        evaluate([{"turns": [f"{number}", "?" * 1100, "b", "c"]} for number in range(4)])


def test_eval_measures_a_logged_request_behind_its_whole_history(evaluate, tmp_path):
    evaluate(as_requests([agent_chat(0)]), per_prompt=tmp_path / "each.jsonl")
    prompts = [json.loads(line)["prompt"] for line in (tmp_path / "each.jsonl").read_text().splitlines()]
    assert [prompt.count("Result") for prompt in prompts] == [0, 1, 2, 3]
