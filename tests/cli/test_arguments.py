"""The command line itself."""

import contextlib
import io
import os
import subprocess
import sys
from pathlib import Path

import pytest

from ds_dflash import cli


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [(["train", "--num_gpus=2"], "unrecognized arguments"), (["check", "--train.lr", "0.1"], "as section.key=value")],
)
def test_a_misshapen_command_line_gets_the_remedy(run_config, capsys, arguments, remedy):
    with pytest.raises(SystemExit, match="2"):
        cli.main([*arguments, "--config", str(run_config)])
    assert remedy in capsys.readouterr().err


def test_sync_asks_for_a_runs_folder(tmp_path, capsys):
    assert cli.main(["sync", str(tmp_path)]) == 2
    assert "Name the output_dir of a run" in capsys.readouterr().err


def test_help_and_a_mistake_in_the_config_need_no_torch(run_config, tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('torch is imported')")
    command = [sys.executable, "-m", "ds_dflash.cli", "check", "--config", str(run_config), "train.lrr=1"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert (result.returncode, result.stderr) == (2, "error: train.lrr: unknown key; did you mean train.lr?\n")


@pytest.mark.parametrize("words", [["\x1b[2J"], ["sync", "\x1b[2J"], ["check", "--config", "\x1b[2J", "-\x1b[2J"]])
def test_terminal_escapes_in_the_arguments_are_not_obeyed(words, capsys):
    with contextlib.suppress(SystemExit):
        cli.main(words)
    said = capsys.readouterr().err
    assert "[2J" in said and "\x1b" not in said


def test_a_path_that_the_terminal_cannot_encode_is_escaped(monkeypatch):
    monkeypatch.setattr("ds_dflash.api.sync", lambda folder: folder)
    with contextlib.redirect_stdout(io.TextIOWrapper(said := io.BytesIO(), "ascii")):
        assert cli.main(["sync", "démo"]) == 0 and rb"d\xe9mo" in said.getvalue()


def test_a_full_disk_gets_a_message_from_any_command(monkeypatch, capsys):
    monkeypatch.setattr("ds_dflash.api.sync", lambda _: Path("/dev/full").write_text("x"))
    assert cli.main(["sync", "folder"]) == 2 and "The disk is full" in capsys.readouterr().err


def test_only_a_closed_output_ends_a_command_quietly(monkeypatch, capsys):
    def hang_up(_):
        raise BrokenPipeError

    reading, writing = os.pipe()
    with os.fdopen(writing, "w") as output, contextlib.redirect_stdout(output):
        monkeypatch.setattr("ds_dflash.api.sync", hang_up)
        with pytest.raises(BrokenPipeError):
            cli.main(["sync", "folder"])
        os.close(reading)
        monkeypatch.setattr("ds_dflash.api.sync", lambda folder: folder)
        assert cli.main(["sync", "folder"]) == 141
    assert not capsys.readouterr().err
