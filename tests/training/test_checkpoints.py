"""The folder of checkpoints: what is kept, and what is trusted."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch

from ds_dflash.errors import UserError
from ds_dflash.run_folder import RunFolder
from ds_dflash.training.checkpoints.folder import Checkpoints
from ds_dflash.training.checkpoints.storage import (
    ACCEPTED_LENGTH,
    INITIAL_ACCEPTED_LENGTH,
    INITIAL_SERVED_LENGTH,
    MANIFEST,
    MASTER,
    SERVED_LENGTH,
    read_manifest,
    write_manifest,
    write_pieces,
)
from ds_dflash.training.zero_partition import Piece

TEMPLATE = read_manifest(Path(__file__).parent.parent / "fixtures/format-1/step-2")
FILE = "drafter-0.safetensors"


def resume(checkpoints, report):
    step, damaged = checkpoints.find_resume_point(TEMPLATE.settings)
    checkpoints.clean_up(step, damaged, report)
    return step


def saved(folder, scores, keep):
    """One checkpoint for each held-out score; None is a stop between evaluations."""
    checkpoints = Checkpoints(RunFolder(folder))
    for step, score in enumerate(scores, 1):
        checkpoints.partial(step).mkdir(parents=True)
        state = [(MASTER, Piece("w", (4,), 0, slice(0, 4)), torch.ones(4))]
        files = {FILE: write_pieces(checkpoints.partial(step) / FILE, state)}
        metrics = {} if score is None else {ACCEPTED_LENGTH: score}
        checkpoints.commit(TEMPLATE.model_copy(update={"step": step, "metrics": metrics, "files": files}), keep)
    return checkpoints


@pytest.mark.parametrize(
    ("scores", "kept"),
    [
        ([1, 3, 2, 2, None], [2, 4, 5]),
        ([3, 1, 1, 4, 1], [4, 5]),
        ([None] * 11, [10, 11]),
    ],
)
def test_the_newest_and_the_best_are_kept(tmp_path, scores, kept):
    checkpoints = saved(tmp_path, scores, keep=2)
    assert checkpoints.steps() == kept
    assert len(list(checkpoints.root.iterdir())) == len(kept)


@pytest.mark.parametrize(
    ("served", "best", "metric"),
    [({1: 1.2, 2: 1.9, 3: 1.5}, 2, SERVED_LENGTH), ({2: 5.0, 3: 1.5}, 1, ACCEPTED_LENGTH), ({}, 1, ACCEPTED_LENGTH)],
)
def test_the_served_length_picks_the_best_step_only_if_every_step_has_one(tmp_path, served, best, metric):
    checkpoints = saved(tmp_path, [4, 2, 3], keep=3)
    for step, length in served.items():
        checkpoints.add_metrics(step, {SERVED_LENGTH: length}, keep=3)
    checkpoints.add_metrics(3, {}, keep=1)
    assert (checkpoints.best(), checkpoints.best_metric(), checkpoints.steps()) == (best, metric, [best, 3])


def test_steps_that_were_evaluated_at_another_sampling_are_not_compared(tmp_path):
    checkpoints = saved(tmp_path, [4, 2, 3], keep=3)
    first = read_manifest(checkpoints.path(1))
    assert checkpoints.best() == 1
    hotter = first.model_copy(update={"settings": first.settings | {"generate.temperature": 3.0}})
    write_manifest(checkpoints.path(1), hotter)
    assert checkpoints.best() == 3


@pytest.mark.parametrize(
    ("initial", "better"),
    [
        ({}, None),
        ({INITIAL_ACCEPTED_LENGTH: 2.5}, None),
        ({INITIAL_ACCEPTED_LENGTH: 3.5}, 3.5),
        ({INITIAL_ACCEPTED_LENGTH: 3.5, INITIAL_SERVED_LENGTH: 1.5}, None),
        ({INITIAL_ACCEPTED_LENGTH: 2.5, INITIAL_SERVED_LENGTH: 2.2}, 2.2),
    ],
)
def test_a_warm_start_is_compared_by_a_length_that_both_have(initial, better):
    manifest = TEMPLATE.model_copy(update={"metrics": {ACCEPTED_LENGTH: 3, SERVED_LENGTH: 2} | initial})
    assert manifest.better_warm_start() == better


DAMAGE = {
    "missing file": lambda folder: (folder / FILE).unlink(),
    "short file": lambda folder: (folder / FILE).write_bytes((folder / FILE).read_bytes()[:-1]),
    "missing manifest": lambda folder: (folder / MANIFEST).unlink(),
    "empty manifest": lambda folder: (folder / MANIFEST).write_text(""),
    "edited manifest": lambda folder: (folder / MANIFEST).write_text(
        (folder / MANIFEST).read_text().replace('"updates": 2', '"updates": 3')
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_set_aside_unless_it_is_the_only_one(tmp_path, damage):
    checkpoints, reports = saved(tmp_path, [1, 2], keep=2), []
    DAMAGE[damage](checkpoints.path(2))
    assert resume(checkpoints, reports.append) == 1
    assert "step-2 is damaged" in reports[0]
    assert sorted(path.name for path in checkpoints.root.iterdir()) == ["damaged-2.0", "step-1"]
    DAMAGE[damage](checkpoints.path(1))
    with pytest.raises(UserError, match="No checkpoint is whole"):
        resume(checkpoints, reports.append)
    assert checkpoints.steps() == [1]


def test_a_later_format_is_not_taken_for_damage(tmp_path):
    checkpoints = saved(tmp_path, [1, 2], keep=2)
    (checkpoints.path(2) / MANIFEST).write_text(json.dumps({"format_version": 3}))
    with pytest.raises(UserError, match="needs a later release"):
        resume(checkpoints, print)
    assert checkpoints.steps() == [1, 2]


def test_thinning_spares_what_this_run_did_not_write(tmp_path):
    checkpoints = saved(tmp_path / "ours", [None] * 4, keep=4)
    (checkpoints.path(1) / "notes.txt").write_text("mine")
    shutil.rmtree(checkpoints.path(2))
    saved(tmp_path / "theirs", [None, 9], keep=1).path(2).rename(checkpoints.path(2))
    checkpoints.add_metrics(4, {ACCEPTED_LENGTH: 1}, keep=1)
    assert checkpoints.steps() == [1, 2, 4]


def test_a_file_that_the_manifest_does_not_list_is_the_users_even_if_it_is_named_like_a_shard(tmp_path):
    checkpoints = saved(tmp_path, [None] * 3, keep=3)
    (checkpoints.path(1) / "drafter-7.safetensors").write_text("mine")
    (checkpoints.path(2) / f"{MANIFEST}.123.partial").write_text("half")
    checkpoints.add_metrics(3, {ACCEPTED_LENGTH: 1}, keep=1)
    assert checkpoints.steps() == [1, 3]


def test_only_our_own_half_written_checkpoints_are_removed(tmp_path):
    checkpoints = saved(tmp_path, [1], keep=1)
    for name in ("partial-results/table.csv", "partial-2/" + FILE, "partial-2/.tmpAb3xYz", "step-final/model.bin"):
        (checkpoints.root / name).parent.mkdir(exist_ok=True)
        (checkpoints.root / name).write_text("half")
    assert resume(checkpoints, print) == 1
    assert sorted(path.name for path in checkpoints.root.iterdir()) == ["partial-results", "step-1", "step-final"]


def test_tensor_files_are_as_readable_as_their_manifest(tmp_path):
    before = os.umask(0o027)
    try:
        folder = saved(tmp_path, [1], keep=1).path(1)
    finally:
        os.umask(before)
    assert [path.stat().st_mode & 0o777 for path in folder.iterdir()] == [0o640, 0o640]
