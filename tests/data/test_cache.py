"""What is read back from the data cache is what was written, and only that is ever removed."""

import copy
import json
import multiprocessing
import os
import signal
import stat

import pytest

from ds_dflash.data.prepare import prepare
from ds_dflash.errors import UserError
from tests import tiny
from tests.data.helpers import chat, run_config, segments_in, write_lines

TOKENIZER = tiny.byte_tokenizer()


@pytest.fixture
def run(tmp_path):
    train = write_lines(tmp_path / "train.jsonl", [chat(f"q{number}", f"a{number}") for number in range(30)])
    config = run_config(train, row_tokens=128, cache_dir=tmp_path / "cache")
    return lambda **more: prepare(config.data, TOKENIZER, 400, **more)


def overwrite(path, change):
    content = change(path.read_bytes())
    with path.open("r+b") as file:
        file.write(content)


def as_first_released(folder):
    description = json.loads((folder / "meta.json").read_text())
    kept = ("version", "fingerprint", "stats", "notes", "candidates", "used_tokens")
    (folder / "meta.json").write_text(json.dumps({key: description[key] for key in kept}))
    return folder.rename(folder.with_name(folder.name.partition("-")[0]))


DAMAGE = {
    "zeroed": lambda path: overwrite(path, lambda content: bytes(len(content))),
    "one bit": lambda path: overwrite(path, lambda old: old[:-45] + bytes([old[-45] ^ 1]) + old[-44:]),
    "cut": lambda path: os.truncate(path, 100),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", ["train.bin", "eval.bin", "meta.json"])
def test_a_damaged_entry_is_built_again_with_a_warning(run, name, damage):
    first = run()
    expected = segments_in([*first.train, *first.eval])
    DAMAGE[damage](first.folder / name)
    again = run()
    assert segments_in([*again.train, *again.eval]) == expected and again.stats == first.stats
    assert ["was damaged" in note for note in again.notes] == [True]
    assert run().notes == []


@pytest.mark.parametrize("damaged", [False, True])
def test_a_stopped_runs_entry_from_the_first_release_is_verified_too(run, damaged):
    first = run()
    expected, old = segments_in(first.train), as_first_released(first.folder)
    if damaged:
        DAMAGE["zeroed"](old / "train.bin")
    again = run(resumes=first.fingerprint)
    assert segments_in(again.train) == expected
    assert (again.folder != old) == any("is damaged" in note for note in again.notes) == damaged


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_row_that_changes_during_the_run_is_refused(run, damage):
    prepared = run()
    assert prepared.train[-1].supervised.any()
    DAMAGE[damage](prepared.folder / "train.bin")
    with pytest.raises(UserError, match=r"train\.bin changed while in use"):
        prepared.train[-1]


def test_a_copy_of_the_rows_outlives_the_first(run):
    copied = copy.deepcopy(run().train)
    found = segments_in(copied)
    assert found and found == segments_in(run().train)


def test_a_rebuild_spares_other_files_and_the_rows_that_a_run_has_open(run):
    first = run()
    expected, folder = segments_in(first.train), first.folder
    own = [folder / "notes.txt", folder / "copies/train.bin", folder.with_suffix(".partial") / "train.bin"]
    for path in own:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    (folder / "meta.json").unlink()

    def interrupt(stage, done):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(progress=interrupt)
    assert segments_in(first.train) == segments_in(run().train) == expected
    assert [path.read_text() for path in own] == ["mine"] * 3


def test_a_build_that_is_killed_leaves_nothing_that_is_taken_for_an_entry(run, tmp_path):
    def die(stage, done):
        if any(tmp_path.rglob("train.bin")):
            os.kill(os.getpid(), signal.SIGKILL)

    process = multiprocessing.get_context("fork").Process(target=lambda: run(progress=die))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    again = run()
    assert len(segments_in([*again.train, *again.eval])) == 30 and again.notes == []
    assert sorted(path.name for path in again.folder.iterdir()) == ["eval.bin", "meta.json", "train.bin"]


def test_an_entry_that_cannot_be_read_is_left_alone(run):
    folder = run().folder
    (folder / "meta.json").unlink()
    (folder / "meta.json").mkdir()
    with pytest.raises(UserError, match=r"Cannot read the data cache.*data\.cache_dir"):
        run()
    assert (folder / "train.bin").exists()


@pytest.mark.parametrize("umask", [0o002, 0o077])
def test_modes_follow_the_umask(run, tmp_path, umask):
    before = os.umask(umask)
    try:
        run()
    finally:
        os.umask(before)
    for path in (tmp_path / "cache").rglob("*"):
        assert stat.S_IMODE(path.stat().st_mode) == (0o777 if path.is_dir() else 0o666) & ~umask, path
