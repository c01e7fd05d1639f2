"""`generate.drafter` changes no response, and one that cannot help is refused before any is written."""

import pytest

from ds_dflash import cli
from tests.saved_drafters import export, make_drafter


def saved_drafter(folder, **changes):
    export(make_drafter(**{"target_layer_ids": (0,), "num_target_layers": 2} | changes), folder)
    return f"generate.drafter={folder}"


@pytest.mark.parametrize("temperature", [0, 1])
def test_the_output_is_the_one_without_a_drafter(job, tmp_path, capsys, temperature):
    sampling = f"generate.temperature={temperature}"
    assert job.run(sampling, "generate.drafter=null") == 0
    assert "with a draft" not in capsys.readouterr().out
    expected = job.out.read_bytes()
    job.out = tmp_path / "drafted.jsonl"
    assert job.run(sampling, saved_drafter(tmp_path / "drafter")) == 0
    assert "Rounds with a draft wrote" in capsys.readouterr().out
    assert job.out.read_bytes() == expected


@pytest.mark.parametrize(
    ("changes", "overrides", "message"),
    [
        ({"num_target_layers": 6}, [], "made for another target"),
        ({}, ["generate.endpoint=http://127.0.0.1:9/v1"], "give the drafter to the server"),
        ({}, ["generate.drafter=./missing/folder/drafter"], "missing/folder/drafter"),
    ],
)
def test_a_drafter_that_cannot_write_is_refused_by_generate_and_by_check(
    job, tmp_path, capsys, changes, overrides, message
):
    overrides = [saved_drafter(tmp_path / "drafter", **changes), *overrides]
    run = [f"data.prompts={job.prompts}", f"output_dir={tmp_path / 'run'}", "drafter.num_layers=1"]
    for arguments in (job.arguments(*overrides), ["check", "--config", str(job.config), *run, *overrides]):
        assert cli.main(arguments) != 0
        error = capsys.readouterr().err
        assert "generate.drafter" in error
        assert message in error
    assert not job.out.exists()


def test_it_is_refused_before_any_prompt_is_written(job, tmp_path, capsys):
    run = [f"output_dir={tmp_path / 'run'}", "data.synthetic_prompts=2", "generate.drafter=./no/such/drafter"]
    assert cli.main(["generate", "--config", str(job.config), *run]) != 0
    assert "For no drafter, set it to null" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("overrides", "told"),
    [
        (["generate.first_prompts=3"], "> first drafter"),
        (["generate.first_prompts=7"], "it leaves none of the 7 prompts"),
        (["generate.first_prompts=3", "generate.drafter=null"], "generate.drafter is not auto"),
    ],
)
def test_check_says_whether_a_demanded_first_drafter_will_be_trained(job, tmp_path, capsys, overrides, told):
    run = [f"data.prompts={job.prompts}", f"output_dir={tmp_path / 'run'}", "drafter.num_layers=1"]
    assert cli.main(["check", "--config", str(job.config), "--ranks", "1", *run, *overrides]) == 0
    assert told in " ".join(capsys.readouterr().out.split())
