import json

import pytest

from ds_dflash.cli import main
from tests.data.helpers import chat, write_lines

ANSWER = "[red]:smile:[/x]\x1b[2J"


@pytest.fixture
def command(tmp_path, tiny_target, capsys, monkeypatch):
    for name in ("FORCE_COLOR", "NO_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    data = write_lines(tmp_path / "a.jsonl", [chat("Q", ANSWER), "{"])
    config = write_lines(
        tmp_path / "run.yaml", [{"target": {"model": str(tiny_target())}, "data": {"train": str(data)}}]
    )
    capsys.readouterr()
    return lambda *words: (main(["prepare", "--config", str(config), *words]), *capsys.readouterr())


def test_json_is_one_object_with_the_counts_and_examples(command):
    status, out, _ = command("--json", "--show", "5")
    result = json.loads(out)
    assert (status, result["conversations"], result["skipped"]) == (0, 1, 1)
    assert (result["tokens"], result["supervised_tokens"]) == (20 + len(ANSWER) + 1, len(ANSWER) + 1)
    prompt = "<|start|>user\nQ<|end|>\n<|start|>assistant\n"
    assert result["examples"] == [
        [{"text": prompt, "supervised": False}, {"text": f"{ANSWER}<|end|>", "supervised": True}]
    ]


def test_piped_output_brackets_the_answer_and_keeps_text_as_text(command):
    status, out, err = command("--show", "1")
    assert status == 0 and "\x1b" not in out
    assert "assistant\n[[[red]:smile:[/x]\\x1b[2J<|end|>]]" in out
    assert "per supervised token" in out and "0 truncated" in out
    assert "a.jsonl, line 2" in err


def test_a_terminal_gets_the_answer_in_green(command, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert "\x1b[1;32m[red]:smile:[/x]\\x1b[2J<|end|>\x1b[0m" in command("--show", "1")[1]


def test_a_mistake_is_one_message(command, tmp_path):
    status, out, err = command("--json", f"data.train={tmp_path}/missing.jsonl")
    assert (status, out) == (2, "")
    assert err.startswith("error: No file matches") and err.count("\n") == 1
