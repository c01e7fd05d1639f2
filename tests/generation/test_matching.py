"""Responses whose journal is gone, or has an earlier release's hash of the prompts."""

import json
import shutil

import pytest

import ds_dflash
from ds_dflash import UserError
from ds_dflash.generation.local import LocalBackend
from tests.generation.conftest import chat
from tests.generation.test_command import interrupt

pytestmark = pytest.mark.slow


def said(role, content):
    return {"role": role, "content": content}


PARTS = [{"type": "text", "text": "two"}, {"type": "text", "text": "parts"}]
# Each record, and one that is read today as the second release read that.
RECORDS = [
    (chat("question 0"),) * 2,
    (chat(PARTS), chat("twoparts")),
    (
        {"system": "S", "messages": [said("developer", "D"), said("user", "merged")]},
        {"messages": [said("system", "D"), said("user", "merged")]},
    ),
    (chat("question 3") | {"images": ["a.png"]}, chat("question 3")),
    (chat("question 3"),) * 2,
    ("{not json",) * 2,
    (chat("question 6", "x" * 99),) * 2,
    (chat("y" * 99),) * 2,
    (chat("question 8"),) * 2,
    ({"contents": [{"role": "user", "parts": [{"text": "Gemini"}]}]}, {"unknown": "layout"}),
]
NOW = [now for now, _ in RECORDS]
SHORT = "generate.context_tokens=100", "generate.batch_size=1"
CHANGES = {
    "edited": lambda rows: [chat("question zero"), *rows[1:]],
    "a newline": lambda rows: [chat("question\n 0"), *rows[1:]],
    "an edited part": lambda rows: [rows[0], chat([PARTS[0], PARTS[0]]), *rows[2:]],
    "another turn": lambda rows: [chat("question 0", "more"), *rows[1:]],
    "a system prompt": lambda rows: [rows[0] | {"system": "S"}, *rows[1:]],
    "tools": lambda rows: [rows[0] | {"tools": [{"name": "look"}]}, *rows[1:]],
    "damaged": lambda rows: ["{not json", *rows[1:]],
    "swapped": lambda rows: [rows[1], rows[0], *rows[2:]],
    "appended": lambda rows: [*rows, chat("question 10")],
    "removed": lambda rows: rows[1:],
}


@pytest.fixture
def asked(monkeypatch):
    """The indices of the records that the target is given."""
    submit = LocalBackend.submit
    numbers = set()

    def noting(backend, number, request):
        numbers.add(number)
        submit(backend, number, request)

    monkeypatch.setattr(LocalBackend, "submit", noting)
    return numbers


def as_by_the_second_release(job):
    (record,) = job.out.parent.glob("*.progress/settings")
    settings = json.loads(record.read_text())
    del settings["reading"]
    record.write_text(json.dumps(settings))
    job.write(*NOW)


def test_an_earlier_releases_output_stays_whole_until_the_prompts_really_change(job, asked, capsys):
    job.write(*(then for _, then in RECORDS))
    assert job.run(*SHORT) == 0
    output = job.out.read_bytes()
    job.write(*NOW)
    assert job.run(*SHORT) == 2
    as_by_the_second_release(job)
    asked.clear()
    assert job.run(*SHORT, "data.max_bad_share=0") == 0
    assert "no response to 1 prompt that could now be answered" in capsys.readouterr().err
    assert job.run(*SHORT, "seed=1") == job.run(*SHORT, "data.system=S") == 2
    for name, change in CHANGES.items():
        job.write(*change(NOW))
        assert job.run(*SHORT) == 2, name
    assert job.out.read_bytes() == output and not asked


def test_an_earlier_releases_unfinished_journal_keeps_what_still_fits(job, asked, monkeypatch):
    job.write(*NOW)
    assert job.run(*SHORT) == 0
    expected = job.out.read_bytes()
    job.out.unlink()
    job.write(*(then for _, then in RECORDS))
    interrupt(job, monkeypatch, 6, *SHORT)
    as_by_the_second_release(job)
    for name, change in CHANGES.items():
        job.write(*change(NOW))
        assert job.run(*SHORT) == 2, name
    job.write(*NOW)
    asked.clear()
    assert job.run(*SHORT) == 0
    assert job.out.read_bytes() == expected and asked == {1, 2, 6, 8, 9}


def run_in(job, folder, *overrides):
    return ds_dflash.load_config(
        job.config, [f"data.prompts={job.prompts}", f"output_dir={folder}", *SHORT, *overrides]
    )


def test_a_copy_of_a_runs_visible_files_keeps_the_responses_so_far(job, asked, tmp_path, monkeypatch):
    job.arguments = lambda: ["generate", "--config", str(job.config), *settings]
    settings = [f"data.prompts={job.prompts}", f"output_dir={tmp_path / 'out'}", *SHORT]
    interrupt(job, monkeypatch, 4)
    shutil.copytree(tmp_path / "out", tmp_path / "new", ignore=shutil.ignore_patterns(".*"))
    asked.clear()
    with pytest.raises(UserError, match="seed: was 0"):
        ds_dflash.generate(run_in(job, tmp_path / "new", "seed=1"))
    assert len(ds_dflash.generate(run_in(job, tmp_path / "new")).read_text().splitlines()) == 7
    assert asked == {4, 5, 6}


def test_a_runs_responses_without_their_journal_must_answer_its_prompts(job, asked, tmp_path, capsys):
    job.write(*(then for _, then in RECORDS))
    config = run_in(job, tmp_path / "out")
    out = ds_dflash.generate(config)
    shutil.rmtree(f"{out}.progress")
    job.write(*NOW)
    asked.clear()
    assert ds_dflash.generate(config) == out
    assert "no file there says with which target" in capsys.readouterr().err
    for change in CHANGES.values():
        job.write(*change(NOW))
        with pytest.raises(UserError, match=r"data\.prompts: it (answers other prompts|has no response to)"):
            ds_dflash.generate(config)
    out.write_text("mine")
    with pytest.raises(UserError, match="is not as this command wrote it"):
        ds_dflash.generate(config)
    assert not asked and [path.read_text() for path in out.parent.iterdir()] == ["mine"]
