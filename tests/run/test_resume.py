"""Running the same command again gives the run that was never interrupted."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from ds_dflash import cli
from ds_dflash.run_folder import RunFolder
from ds_dflash.training.checkpoints.folder import Checkpoints
from ds_dflash.training.checkpoints.storage import Reader, read_manifest
from tests import tiny
from tests.faults import at, die, errors, hold, in_step, in_write, once_saved, reached
from tests.jobs import Job, distance, final_weights, free_port, rewind

FORMAT_1 = Path(__file__).parent.parent / "fixtures" / "format-1"
ZERO2 = "deepspeed={zero_optimization: {stage: 2}}"
EVERY_STEP = "checkpoint.every_steps=1", "checkpoint.keep=6"
COLOCATED, SPLIT = (2, "topology.colocate=true"), (3, "topology.drafter_ranks=2")


@pytest.mark.parametrize(
    ("recipe", "moment"),
    [
        ((), partial(at, 1, in_step(4))),
        (("train.optimizer=muon", "train.precision=bf16", ZERO2), partial(in_write, 1, 4)),
    ],
    ids=["adamw-mid-step", "muon-mid-checkpoint"],
)
def test_a_killed_run_resumes_bit_for_bit(train, run_config, tmp_path, recipe, moment):
    recipe = "topology.target_ranks=1", "checkpoint.every_steps=2", *recipe
    whole, folder = train(3, *recipe), tmp_path / "out"
    Job(run_config, folder, 3, recipe, moment(once_saved, folder, 2, die)).start().wait(succeeds=False)
    assert Checkpoints(RunFolder(folder)).steps() == [2]
    job = Job(run_config, folder, 3, recipe).start().wait()
    assert "Resuming after step 2 of 6" in job.output
    # The target runs ahead across steps, and the 24 rows that are left hold more than an epoch.
    assert float(job.output.partition("steps of 6 rows (")[2].split()[0]) > 1.5
    assert distance(final_weights(folder), final_weights(whole.folder)) == 0
    assert job.metric("train/loss") == whole.metric("train/loss")
    assert not list(folder.glob("checkpoints/partial-*"))


@pytest.mark.parametrize(("precision", "rounding"), [("fp32", 1e-3), ("bf16", 0.1)])
def test_a_run_goes_from_eight_ranks_to_four_to_one(train, run_config, tmp_path, precision, rounding):
    recipe, folder = (*EVERY_STEP, f"train.precision={precision}"), tmp_path / "out"
    Job(run_config, folder, 8, recipe, at(0, in_step(3), once_saved, folder, 2, die)).start().wait(succeeds=False)
    four = *recipe, "topology.target_ranks=2", ZERO2
    job = Job(run_config, folder, 4, four, at(0, in_step(5), once_saved, folder, 4, die)).start().wait(succeeds=False)
    assert "Resuming after step 2" in job.output
    assert "Resuming after step 4" in Job(run_config, folder, 1, recipe).start().wait().output
    saved = [len(read_manifest(Checkpoints(RunFolder(folder)).path(step)).files) for step in (2, 4, 6)]
    assert saved == [3, 2, 1]
    # Against the way that the weights went after the first resume, which is what lost moments would spoil.
    whole = train(1, *recipe).folder
    before, expected, found = (
        torch.cat([value.flatten() for value in Reader(Checkpoints(RunFolder(run)).path(step)).weights().values()])
        for run, step in ((whole, 2), (whole, 6), (folder, 6))
    )
    assert (found - expected).norm() / (expected - before).norm() < rounding


def test_the_target_may_be_cut_into_stages_on_resume(train, run_config, tmp_path):
    whole = train(1, *EVERY_STEP, "train.precision=fp32").folder
    folder = rewind(whole, tmp_path / "out", 3)
    job = Job(run_config, folder, 3, ("topology.target_stages=2",)).start().wait()
    assert "Resuming after step 3" in job.output
    assert distance(final_weights(folder), final_weights(whole)) == 0


@pytest.mark.parametrize(("first", "then"), [(COLOCATED, SPLIT), (SPLIT, COLOCATED)], ids=["to-split", "to-colocated"])
def test_a_run_resumes_between_colocated_and_split_ranks(train, run_config, tmp_path, first, then):
    whole = train(*first, *EVERY_STEP).folder
    job = Job(run_config, rewind(whole, tmp_path / "out", 3), then[0], then[1:]).start().wait()
    assert "Resuming after step 3" in job.output
    assert distance(final_weights(job.folder), final_weights(whole)) == 0


def test_default_rows_per_step_stay_as_the_run_began(train, run_config, tmp_path):
    folder = rewind(train(1, *EVERY_STEP, "train.precision=fp32").folder, tmp_path / "out", 5)
    assert "6 steps of 6 rows" in Job(run_config, folder, 1, ("train.rows_per_step=null",)).start().wait().output


def test_master_norm_weights_keep_moving_in_bf16(train, run_config, tmp_path):
    recipe = *EVERY_STEP, "train.precision=bf16", "train.lr=1e-4"
    whole = train(1, *recipe).folder
    folder = Job(run_config, rewind(whole, tmp_path / "out", 3), 1, recipe).start().wait().folder
    before, after = Reader(Checkpoints(RunFolder(folder)).path(3)).weights(), final_weights(folder)
    norms = [name for name in after if "norm" in name]
    assert norms
    for name in norms:
        assert (after[name] != before[name]).float().mean() > 0.9
        assert (after[name].bfloat16() == before[name].bfloat16()).all(), "the steps should be too small for bf16"
    assert distance(after, final_weights(whole)) == 0


def test_changes_of_meaning_are_refused_by_name(train, run_config, tmp_path, tiny_target):
    folder = rewind(train(1, *EVERY_STEP, "train.precision=fp32").folder, tmp_path / "out", 3)
    other = tiny.save_chats(tmp_path / "other.jsonl", seed=5)
    changes = "drafter.mask_token_id=270", "train.lr=0.002", "seed=1", "train.max_steps=7", f"data.train={other}"
    changes += (f"target.model={tiny_target('llama')}",)
    job = Job(run_config, folder, 1, (*changes, "train.log_every_steps=2")).start().wait(succeeds=False)
    (message,) = errors(job.output)
    for change in changes:
        assert f"{change.partition('=')[0]} was" in message
    assert "log_every_steps" not in message
    assert Checkpoints(RunFolder(folder)).steps() == [3]


def test_a_damaged_newest_checkpoint_is_reported_and_the_one_before_used(train, run_config, tmp_path):
    whole = train(1, *EVERY_STEP, "train.precision=fp32").folder
    folder = rewind(whole, rewind(whole, tmp_path / "out", 3), 4)
    file = Checkpoints(RunFolder(folder)).path(4) / "drafter-0.safetensors"
    file.write_bytes(file.read_bytes()[:-4] + b"rot!")
    job = Job(run_config, folder).start().wait()
    assert "step-4 is damaged: drafter-0.safetensors" in job.output
    assert "Resuming after step 3" in job.output
    assert distance(final_weights(folder), final_weights(whole)) == 0


def test_a_second_job_on_the_folder_or_the_port_is_refused_and_does_no_harm(train, run_config, tmp_path):
    gate, port = tmp_path / "gate", free_port()
    first = Job(run_config, tmp_path / "out", 2, hook=at(0, in_step(2), hold, gate), port=port).start()
    try:
        reached(gate)
        same_folder = Job(run_config, first.folder, 2).start().wait(succeeds=False)
        same_port = Job(run_config, tmp_path / "other", 2, port=port).start().wait(succeeds=False)
    finally:
        gate.touch()
        first.wait()
    assert errors(same_folder.output) == [
        f"output_dir: another job is running in {first.folder}. Stop it, or choose another."
    ]
    (message,) = errors(same_port.output)
    assert f"Port {port} cannot be used" in message
    assert distance(final_weights(first.folder), final_weights(train(1).folder)) < 1e-4


def test_export_gives_the_drafter_that_the_run_wrote(train, tmp_path, capsys):
    folder = train(1, *EVERY_STEP, "train.precision=bf16").folder
    assert cli.main(["export", str(Checkpoints(RunFolder(folder)).path(6)), "--out", str(tmp_path / "drafter")]) == 0
    exported, written = (run / "drafter" for run in (tmp_path, folder))
    assert distance(load_file(exported / "model.safetensors"), load_file(written / "model.safetensors")) == 0
    assert (exported / "config.json").read_text() == (written / "config.json").read_text()
    assert cli.main(["export", str(folder), "--out", str(tmp_path / "none")]) == 2
    assert "checkpoints/step-6" in capsys.readouterr().err


def test_a_checkpoint_of_format_1_exports(tmp_path):
    checkpoint = FORMAT_1 / "step-2"
    assert json.loads((checkpoint / "manifest.json").read_text())["format_version"] == 1
    assert cli.main(["export", str(checkpoint), "--out", str(tmp_path / "drafter")]) == 0
    expected = load_file(FORMAT_1 / "exported.safetensors")
    assert distance(load_file(tmp_path / "drafter/model.safetensors"), expected) == 0


def test_a_checkpoint_of_format_1_resumes(tmp_path, store):
    shutil.copytree(FORMAT_1, tmp_path, dirs_exist_ok=True)
    shutil.copytree(FORMAT_1 / "step-2", Checkpoints(RunFolder(tmp_path / "out")).path(2))
    job = Job(tmp_path / "run.yaml", tmp_path / "out", 1, (f"mlflow.tracking_uri={store}",)).start().wait()
    assert "Resuming after step 2 of 4" in job.output
    assert sorted(job.metric("train/loss")) == [3, 4]
