"""Work that a release began keeps its limits on responses, under a config that does not state them."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

import ds_dflash
from ds_dflash.run.resolve import resolve_run
from tests.released.conftest import PROMISES, STORED, written_today

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("folder_of_878186c")]
LIMITS = ("generate.max_new_tokens", "generate.context_tokens", "generate.stop_loops")


def without_limits(path, output, *overrides):
    settings = yaml.safe_load(Path(path).read_text())
    del settings["generate"]["max_new_tokens"]
    Path("bare.yaml").write_text(json.dumps(settings))
    return ds_dflash.load_config("bare.yaml", [f"output_dir={output}", *overrides])


def limits(config):
    settings = resolve_run(config, [0], may_estimate=True).config_settings
    return [settings[key] for key in LIMITS]


def test_an_unfinished_journal_is_finished_as_it_was_begun(capfd):
    responses = ds_dflash.generate(without_limits("from_prompts.yaml", "answering"))
    told = capfd.readouterr().err
    assert "3 of 20 prompts are done" in told
    assert "6 tokens in a response and 64 with its prompt; loops are not stopped" in told
    assert responses.read_bytes() == written_today(STORED / "finished/responses.jsonl")


def test_a_finished_output_of_the_command_is_left_alone(capfd):
    ds_dflash.generate(without_limits("run.yaml", "unused"), "prompts.jsonl", "finished.jsonl")
    assert "already complete" in capfd.readouterr().err
    assert Path("finished.jsonl").read_bytes() == (STORED / "finished.jsonl").read_bytes()


@pytest.mark.parametrize("has_journal", [True, False])
@pytest.mark.parametrize("run", ["finished", "answered"])
def test_a_run_records_the_limits_of_its_responses_whatever_is_left_to_tell_them(run, has_journal):
    if not has_journal:
        shutil.rmtree(Path(run, ".responses.jsonl.progress"))
    config = without_limits("from_prompts.yaml", run)
    ds_dflash.check(config, ranks=1)
    assert limits(config) == [6, 64, False]


def test_a_checkpoint_without_prompts_resumes_with_its_limits_and_a_new_run_has_todays():
    overrides = PROMISES["variants"]["dflash2"]
    config = without_limits("run.yaml", "stopped", *overrides)
    assert "step 2" in ds_dflash.check(config, ranks=1)
    assert limits(config) == [6, None, False]
    assert limits(without_limits("run.yaml", "new", *overrides)) == [32768, None, True]


@pytest.mark.parametrize(
    ("override", "told"),
    [
        ("generate.max_new_tokens=32768", "max_new_tokens: was 6, is 32768"),
        ("generate.stop_loops=true", "stop_loops: was false, is true"),
        ("data.context_tokens=128", "context_tokens: was 64, is 128"),
    ],
)
def test_a_limit_that_the_user_changes_is_refused(override, told):
    with pytest.raises(ds_dflash.UserError, match=told):
        ds_dflash.generate(without_limits("from_prompts.yaml", "answering", override))
