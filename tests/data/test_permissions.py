"""What is made from the user's text is no more readable than that text."""

import os
import stat
from pathlib import Path

import pytest

from ds_dflash.data import prepare as cache
from tests import tiny
from tests.data.helpers import run_config, write_lines

OTHER_GROUP = next(iter(set(os.getgroups()) - {os.getegid()}), 54321 if os.geteuid() == 0 else None)


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def source(path, mode=0o644):
    path.parent.mkdir(exist_ok=True)
    write_lines(path, [{"prompt": f"Q {path.name}", "response": "An answer"}]).chmod(mode)
    return path


def prepare(tmp_path, train, **settings):
    config = run_config(train, cache_dir=tmp_path / "cache", eval_share=0, **settings)
    return cache.prepare(config.data, tiny.byte_tokenizer(), 400)


def modes(folder):
    """Those of a folder, and of the files in it."""
    return stat.S_IMODE(folder.stat().st_mode), {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()}


PRIVATE, GROUP, PUBLIC = (0o700, {0o600}), (0o750, {0o640}), (0o755, {0o644})


@pytest.mark.parametrize(
    ("folder_mode", "file_mode", "expected"),
    [
        (0o755, 0o644, PUBLIC),
        (0o711, 0o444, PUBLIC),
        (0o755, 0o640, GROUP),
        (0o750, 0o644, GROUP),
        (0o755, 0o600, PRIVATE),
        (0o755, 0o604, PRIVATE),
        (0o700, 0o644, PRIVATE),
        (0o744, 0o644, PRIVATE),
    ],
)
def test_an_entry_follows_the_sources_mode_and_its_folders(tmp_path, folder_mode, file_mode, expected):
    path = source(tmp_path / "data/a.jsonl", file_mode)
    path.parent.chmod(folder_mode)
    assert modes(prepare(tmp_path, path).folder) == expected


@pytest.mark.parametrize("form", ["folder", "glob", "list", "eval", "link"])
def test_one_private_file_among_the_sources_is_enough(tmp_path, form):
    public = source(tmp_path / "data/a.jsonl")
    private = source(tmp_path / "data/b.jsonl", 0o600)
    (tmp_path / "link.jsonl").symlink_to(source(tmp_path / "closed/c.jsonl"))
    (tmp_path / "closed").chmod(0o700)
    trains = {"folder": public.parent, "glob": tmp_path / "data/*.jsonl", "list": [str(public), str(private)]}
    trains |= {"eval": public, "link": tmp_path / "link.jsonl"}
    assert modes(prepare(tmp_path, trains[form], eval=str(private) if form == "eval" else None).folder) == PRIVATE


@pytest.mark.skipif(OTHER_GROUP is None, reason="needs a second group")
def test_a_group_keeps_its_access_only_where_the_entry_is_that_groups(tmp_path):
    os.chown(path := source(tmp_path / "a.jsonl", 0o640), -1, OTHER_GROUP)
    assert modes(prepare(tmp_path, path).folder) == PRIVATE
    (team := tmp_path / "team").mkdir()
    os.chown(team, -1, OTHER_GROUP)
    team.chmod(0o2755)
    assert modes(prepare(team, path).folder) == (0o2750, {0o640})
    assert modes(prepare(team, [str(path), str(source(tmp_path / "b.jsonl", 0o640))]).folder) == (0o2700, {0o600})


def test_text_in_the_config_makes_an_entry_private(tmp_path):
    assert modes(prepare(tmp_path, source(tmp_path / "a.jsonl"), system="Our rules").folder) == PRIVATE


def test_an_entry_is_private_before_anything_is_written_in_it(tmp_path, monkeypatch):
    seen = []
    build = cache.build

    def watched(train_file, *rest):
        seen.append(modes(train_file.parent))
        return build(train_file, *rest)

    monkeypatch.setattr(cache, "build", watched)
    prepare(tmp_path, source(tmp_path / "a.jsonl", 0o600))
    assert seen == [(0o700, set())]


def test_entries_are_closed_once_their_source_is_and_are_not_opened_again(tmp_path):
    path = source(tmp_path / "a.jsonl")
    entry = prepare(tmp_path, path).folder
    earlier = entry.rename(entry.with_name(entry.name.partition("-")[0]))
    assert modes(prepare(tmp_path, path).folder) == modes(earlier) == PUBLIC
    for mode in 0o600, 0o644:
        path.chmod(mode)
        assert modes(prepare(tmp_path, path).folder) == modes(earlier) == PRIVATE


def test_an_entry_that_cannot_be_closed_is_used_with_a_warning(tmp_path, monkeypatch):
    def read_only(path, mode):
        raise OSError(30, "Read-only file system")

    path = source(tmp_path / "a.jsonl")
    entry = prepare(tmp_path, path).folder
    path.chmod(0o600)
    monkeypatch.setattr(Path, "chmod", read_only)
    warning = f"{entry} is more readable than its source, and cannot be closed: Read-only file system."
    assert warning in prepare(tmp_path, path).notes
