import shutil

import pytest
import yaml

from ds_dflash import cli
from ds_dflash.config.load import dump_settings, load_config, validate_config
from ds_dflash.decoding.sampling import GREEDY, Sampling
from ds_dflash.generation.journal import SETTINGS_FILE
from ds_dflash.generation.sampling import run_sampling
from ds_dflash.run.resolve import resolve_run
from ds_dflash.target.model import Target
from tests.generation.conftest import chat
from tests.generation.test_command import interrupt
from tests.target.checkpoints import edit_json

SERVED = Sampling(0.6, 0.95, 20)


@pytest.fixture
def sampled(shallow_target, tmp_path):
    """The override that names a target whose generation config samples."""
    folder = shutil.copytree(shallow_target, tmp_path / "target")
    edit_json(folder / "generation_config.json", do_sample=True, temperature=0.6, top_p=0.95, top_k=20)
    return f"target.model={folder}"


def test_responses_are_sampled_as_the_target_says(job, sampled, capsys):
    def responses(*overrides):
        job.out.unlink(missing_ok=True)
        assert job.run(sampled, *overrides) == 0
        return [row["messages"] for row in job.rows()]

    by_default = responses()
    assert f"Sampling: {SERVED.describe()}, from the target's generation_config.json." in capsys.readouterr().err
    assert by_default == responses("generate.temperature=0.6", "generate.top_p=0.95", "generate.top_k=20")
    assert by_default != responses("generate.temperature=0")


def test_requests_state_the_sampling_and_a_run_on_the_responses_takes_it(job, server, sampled):
    job.write(*(chat(f"question {index}") | {"temperature": 0.3, "top_k": -1} for index in range(7)))
    assert job.run(sampled, *server.settings) == 0
    body = server.requests[-1][2]
    assert (body["temperature"], body["top_p"], body["top_k"]) == (0.3, 0.95, -1)

    overrides = [sampled, f"data.train={job.out}", f"output_dir={job.out.parent / 'run'}", "data.row_tokens=256"]
    run = resolve_run(load_config(job.config, overrides), [0])
    assert run.resolved.sampling == Sampling(0.3, 0.95)
    assert run.checkpoint_settings["generate.top_k"] is None
    saved = validate_config(yaml.safe_load(dump_settings(run.config_settings)), ["data.train=null"])
    assert run_sampling(saved, run.target, None).sampling == run.resolved.sampling


def test_a_journal_that_began_greedily_goes_on_so(job, sampled, monkeypatch, capsys):
    interrupt(job, monkeypatch, 2, sampled, "generate.temperature=0")
    # Earlier releases stored a top_p even where it had no effect.
    edit_json(job.out.with_name(f".{job.out.name}.progress") / SETTINGS_FILE, **{"generate.top_p": 0.9})
    assert job.run(sampled, "generate.temperature=0.6") == 2
    assert job.run(sampled, "generate.top_p=0.9") == 0
    assert job.run(sampled) == 0
    assert "Sampling: greedy, as when this work began." in capsys.readouterr().err
    assert [row["sampling_params"]["temperature"] for row in job.rows()] == [0] * 7


def test_a_runs_responses_fix_its_sampling_even_without_their_journal(job, server, sampled, capsys):
    overrides = [sampled, f"data.prompts={job.prompts}", f"output_dir={job.out.parent / 'run'}", *server.settings]
    overrides += ["data.row_tokens=256"]
    config = load_config(job.config, overrides)
    assert resolve_run(config, [0], may_estimate=True).resolved.sampling == SERVED
    assert cli.main(["generate", "--config", str(job.config), *overrides, "generate.temperature=0"]) == 0
    run = resolve_run(config, [0])
    assert run.resolved.sampling == GREEDY

    config.folder.write_config(dump_settings(run.config_settings))
    shutil.rmtree(f"{config.folder.responses}.progress")
    assert cli.main(["check", "--config", str(job.config), *overrides]) == 0
    assert "greedy, as when this work began" in capsys.readouterr().out
    config.folder.responses.unlink()
    assert run_sampling(config, Target(config.target), None).sampling == SERVED


def test_init_shows_the_sampling_and_leaves_it_to_the_default(job, sampled, tmp_path):
    out = tmp_path / "new.yaml"
    target = sampled.partition("=")[2]
    assert cli.main(["init", "--model", target, "--prompts", str(job.prompts), "--out", str(out)]) == 0
    assert f"# temperature: 0.6  # left out, it is {SERVED.describe()}, from the target's" in out.read_text()
    assert not load_config(out).generate.given_sampling
