"""Runs that the releases stopped half-way go on with their own rows, although their logs are read otherwise now."""

import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

import ds_dflash
from ds_dflash.data.prepare import prepare
from ds_dflash.run_folder import RunFolder
from ds_dflash.target.model import Target
from ds_dflash.training.checkpoints.folder import Checkpoints
from tests import tiny
from tests.data.helpers import chat, write_lines
from tests.data.test_conversations import requests_in
from tests.jobs import REPOSITORY, Job, distance
from tests.released.test_promises import ROUNDING, STORED


@pytest.fixture(params=["53fb72a", "878186c"])
def home(request, tmp_path, monkeypatch, store):
    shutil.copytree(REPOSITORY / "tests/fixtures/stopped_on_logs" / request.param, tmp_path, dirs_exist_ok=True)
    shutil.copytree(STORED / "target", tmp_path / "target")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store)
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    return tmp_path


def rows(resumes=None):
    config = ds_dflash.load_config("run.yaml")
    return prepare(config.data, Target(config.target).tokenizer, tiny.VOCAB, resumes=resumes)


def fingerprint():
    return Checkpoints(RunFolder(Path("stopped"))).newest().settings["data_fingerprint"]


def test_it_finishes_with_its_own_weights(home):
    assert rows().fingerprint != fingerprint()
    job = Job(Path("run.yaml"), home / "stopped").start().wait()
    assert "Resuming after step 2 of 4" in job.output
    finished = load_file(job.folder / "drafter/model.safetensors")
    assert distance(finished, load_file(home / "finished.safetensors")) < ROUNDING


def test_its_rows_are_built_again_if_the_cache_has_lost_them(home):
    shutil.rmtree("cache")
    assert rows(fingerprint()).fingerprint == fingerprint()


@pytest.mark.parametrize("cached", [True, False])
def test_no_figure_counts_what_it_has_trained_on(home, cached):
    if not cached:
        shutil.rmtree("cache")
    prepared = rows(fingerprint())
    held_out = prepared.held_out(divided=True)
    trained, held = ({prompt for prompt, _ in requests_in(side)} for side in (prepared.train, prepared.eval))
    evaluated = {prompt for prompt, _ in requests_in(map(held_out.validation_row, range(len(held_out))))}
    assert trained & held
    assert evaluated and not evaluated & trained
    assert set(map(tuple, held_out.proof_prompts(128, 200, 0))) == evaluated


def test_other_data_is_still_refused(home):
    write_lines(home / "log.jsonl", [chat(f"q{number}", "other") for number in range(30)])
    with pytest.raises(ds_dflash.UserError, match="the prepared data changed"):
        ds_dflash.check(ds_dflash.load_config("run.yaml", ["output_dir=stopped"]), ranks=1)
