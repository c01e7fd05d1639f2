"""A run or an export replaces only what the same run wrote, and `check` refuses what a launch would."""

import shutil

import pytest
import torch

import ds_dflash
from ds_dflash import UserError, cli
from ds_dflash.exports.files import save_drafter
from ds_dflash.run_folder import RunFolder
from ds_dflash.training.checkpoints.folder import Checkpoints
from ds_dflash.training.checkpoints.storage import ACCEPTED_LENGTH, read_manifest, write_manifest
from tests.jobs import REPOSITORY, rewind

RELEASED = REPOSITORY / "tests/fixtures/released"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != "lock"}


@pytest.fixture
def finished(train, tmp_path):
    return shutil.copytree(train(1).folder, tmp_path / "out")


@pytest.fixture
def refused(run_config, monkeypatch):
    """Requires the same refusal of `check` and of a launch, and that nothing has changed."""
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")

    def require(folder, message, *overrides):
        config, before, said = (
            ds_dflash.load_config(run_config, [f"output_dir={folder}", *overrides]),
            contents(folder),
            [],
        )
        for command in ds_dflash.check, ds_dflash.fit:
            with pytest.raises(UserError, match=message) as refusal:
                command(config, ranks=1)
            said.append(str(refusal.value))
        assert said[0] == said[1] and contents(folder) == before

    return require


@pytest.mark.parametrize(
    "name",
    [
        *("config.yaml", "metrics.jsonl", "mlflow.json", "warmup.json", "lock", "logs/rank-0.log", "drafter/notes"),
        *("checkpoints", "checkpoints/partial-6/notes", "checkpoints/step-3/model.bin", "checkpoints/step-3"),
    ],
)
def test_a_file_of_the_users_under_one_of_our_names_is_untouched(refused, tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text(text := '{"step": 1, "loss": 2}\n{"step": 2')
    refused(tmp_path, name.partition("/")[0])
    assert (tmp_path / name).read_text() == text


def test_a_file_is_no_output_folder(refused, tmp_path):
    (tmp_path / "file").touch()
    refused(tmp_path / "file/run", "file is a file")


@pytest.mark.parametrize("seed", [0, 1])
def test_a_drafter_whose_checkpoints_are_gone_is_kept(refused, finished, seed):
    shutil.rmtree(finished / "checkpoints")
    refused(finished, "whose checkpoints are gone", f"seed={seed}")


def test_another_runs_drafter_is_kept_by_a_launch_and_by_export(refused, finished, capsys):
    checkpoint = Checkpoints(RunFolder(finished)).path(6)
    write_manifest(checkpoint, read_manifest(checkpoint).model_copy(update={"run": "another"}))
    refused(finished, "another run's drafter")
    before = contents(finished)
    for other in checkpoint, RELEASED / "stopped/checkpoints/step-2":
        assert cli.main(["export", str(other), "--out", str(finished / "drafter")]) == 2
        assert "another run's drafter" in capsys.readouterr().err and contents(finished) == before


def test_a_runs_steps_replace_each_other(train, tmp_path):
    checkpoints = Checkpoints(
        RunFolder(train(1, "checkpoint.every_steps=1", "checkpoint.keep=6", "train.precision=fp32").folder)
    )
    weights = [(ds_dflash.export(checkpoints.path(n), tmp_path) / "model.safetensors").read_bytes() for n in (6, 2)]
    assert weights[0][-99:] != weights[1][-99:] and len(contents(tmp_path)) == 3


@pytest.mark.parametrize("fate", ["removed", "damaged", "still training"])
def test_an_export_whose_checkpoint_does_not_last_is_kept(train, tmp_path, fate):
    run = train(1, "checkpoint.every_steps=1", "checkpoint.keep=6", "train.precision=fp32")
    checkpoints = Checkpoints(RunFolder(shutil.copytree(run.folder, tmp_path / "out")))
    folder = ds_dflash.export(checkpoints.path(2), tmp_path / "served")
    first = {path.name: content for path, content in contents(folder).items()}
    if fate == "damaged":
        (checkpoints.path(2) / "drafter-0.safetensors").write_text("rot")
    else:
        shutil.rmtree(checkpoints.path(2 if fate == "removed" else 6))
    ds_dflash.export(checkpoints.path(4), folder)
    assert {path.name: content for path, content in contents(folder / "earlier-1").items()} == first
    assert (folder / "model.safetensors").read_bytes() != first["model.safetensors"]


def test_a_run_that_is_made_longer_keeps_its_earlier_exports(run_config, tmp_path, monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")

    def fit(steps):
        settings = [f"output_dir={tmp_path}", "train.lr_schedule=flat", f"train.max_steps={steps}"]
        return ds_dflash.fit(ds_dflash.load_config(run_config, [*settings, "proof.max_prompts=0"]))

    first = (fit(1).drafter / "model.safetensors").read_bytes()
    first_best = (tmp_path / "best/model.safetensors").read_bytes()
    Checkpoints(RunFolder(tmp_path)).add_metrics(1, {ACCEPTED_LENGTH: 0.5}, keep=2)
    assert fit(2).best_step == fit(2).best_step == 2
    assert [path.read_bytes() for path in tmp_path.glob("drafter/earlier-*/model.safetensors")] == [first]
    assert [path.read_bytes() for path in tmp_path.glob("best/earlier-*/model.safetensors")] == [first_best]


def test_an_export_that_names_no_run_is_copied_aside_unless_it_is_the_same(tmp_path, capsys):
    folder, checkpoint = (
        shutil.copytree(RELEASED / "exports/dflash", tmp_path / "\x1b[2J"),
        RELEASED / "stopped/checkpoints/step-2",
    )
    before = {path.name: content for path, content in contents(folder).items()}
    for _ in range(2):
        ds_dflash.export(checkpoint, folder)
    assert {path.name: content for path, content in contents(folder / "earlier-1").items()} == before
    said = capsys.readouterr().out
    assert said.count("It is now in") == 1 and "\x1b" not in said
    drafter = ds_dflash.load_drafter(folder)
    save_drafter(tmp_path / "same", drafter.shape, drafter.state_dict(), torch.float32, "A card")
    assert len(contents(ds_dflash.export(checkpoint, tmp_path / "same"))) == 3


def test_a_run_begun_by_an_earlier_release_keeps_one_name(tmp_path):
    checkpoints = Checkpoints(RunFolder(rewind(RELEASED / "stopped", tmp_path, 2)))
    old = checkpoints.newest()
    moved = old.settings | {"output_dir": "elsewhere", "train.lr_schedule": "cosine", "checkpoint.keep": 9}
    for settings, same in ((moved | {"seed": 1}, False), (moved, True)):
        write_manifest(checkpoints.path(2), old.model_copy(update={"settings": settings, "run": None}))
        assert (checkpoints.newest().run_id == old.run_id) is same
    checkpoints.partial(3).mkdir()
    checkpoints.commit(old.model_copy(update={"step": 3}), keep=1)
    assert checkpoints.newest().run == old.run_id


def test_check_refuses_what_a_resume_would(refused, finished, run_config):
    assert "resume    after step 6 of 6" in ds_dflash.check(
        ds_dflash.load_config(run_config, [f"output_dir={finished}"])
    )
    refused(finished, "Cannot resume .* seed was 0, now 1", "seed=1")
    (finished / "checkpoints/step-6/drafter-0.safetensors").write_text("rot")
    refused(finished, "No checkpoint is whole")


def test_a_damaged_record_of_the_mlflow_run_is_named(refused, finished):
    (finished / "mlflow.json").write_bytes(b"\0" * 50)
    refused(finished, "mlflow.json cannot be read")


def test_one_rank_speaks_of_no_others(train):
    assert "other ranks" not in train(1).output and "loading the target" in train(1).output
