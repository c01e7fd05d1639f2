"""`prepare`, `check`, `generate` and `eval` read alike, say so, and stop by one rule."""

import json

import pytest

from ds_dflash.cli import main
from ds_dflash.data import prepare as cache
from tests import tiny
from tests.data.helpers import assistant, run_config, segments_in, user, write_lines, write_workbook
from tests.saved_drafters import export, make_drafter

COMMANDS = ["prepare", "check", "generate", "eval"]


@pytest.fixture
def run(tmp_path, tiny_target, capsys, monkeypatch):
    """Gives the status, and all that was printed on one line."""
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)

    def run(command, source, **data):
        data = {"train": str(source), "cache_dir": str(tmp_path / "cache"), **data}
        settings = {"target": {"model": str(tiny_target())}, "data": data, "generate": {"max_new_tokens": 2}}
        settings |= {"drafter": {"num_layers": 1, "target_layer_ids": [0]}, "output_dir": str(tmp_path / "run")}
        words = [command, "--config", write_lines(tmp_path / "run.yaml", [settings])]
        if command == "generate":
            words += ["--prompts", source, "--out", tmp_path / "out.jsonl"]
        if command == "eval":
            drafter = tmp_path / "drafter"
            drafter = drafter if drafter.exists() else export(make_drafter(), drafter)
            words += ["--prompts", source, "--drafter", drafter, "--max-new-tokens", 2]
            words += ["--per-prompt", tmp_path / "out.jsonl"]
        capsys.readouterr()
        return main([*map(str, words), *["--ranks", "1"] * (command == "check")]), " ".join(
            "".join(capsys.readouterr()).split()
        )

    return run


def spreadsheet(folder, accented):
    rows = [f"{n},Hotel,Be brief.,Bill {n} {'€' * (n < accented)}?,Because." for n in range(14)]
    (folder / "data").mkdir()
    (folder / "data/more.zip").write_bytes(b"PK\x03\x04")
    (folder / "data/a.csv").write_text("\n".join(["ID,Persona,System Prompt,Question,Answer", *rows]), "cp1252")
    return folder / "data"


@pytest.mark.parametrize("command", COMMANDS)
def test_each_says_what_it_used_and_left_even_from_the_cache(run, tmp_path, command):
    source = spreadsheet(tmp_path, 2)
    answered = command in ("prepare", "check")
    columns = (
        "Question, Answer, System Prompt; left: ID, Persona" if answered else "System Prompt; left: ID, Persona, A"
    )
    for _ in range(1 + answered):
        status, said = run(command, source)
        assert status == 0
        assert "as prompt" in said and columns in said
        assert "left out 'Persona' in 12 records" in said and "(more.zip)" in said and "Skipped 2 records" in said


@pytest.mark.parametrize("command", COMMANDS)
def test_too_many_bad_rows_stop_each_and_name_the_key(run, tmp_path, command):
    source = spreadsheet(tmp_path, 11)
    status, said = run(command, source)
    assert status == 2 and "11 of the 14 records" in said and not (tmp_path / "out.jsonl").exists()
    assert "data.encoding" in said
    status, said = run(command, source, encoding="cp1252")
    assert status == 0 and "Skipped" not in said
    if command in ("generate", "eval"):
        written = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
        assert len(written) == 14 and "Be brief." in str(written[0]) and "Bill 0 €?" in str(written[0])


def test_a_rows_template_arguments_and_data_system_reach_every_prompt(run, tmp_path):
    rows = [{"prompt": "a", "chat_template_kwargs": {"tag": "own"}}, {"prompt": "b"}]
    source, out = write_lines(tmp_path / "a.jsonl", rows), tmp_path / "out.jsonl"
    template = "{{ tag }}:" + tiny.TEMPLATE
    data = {"chat_template": template, "template_args": {"tag": "usual"}, "system": "S"}
    starts = [f"{tag}:<|start|>system\nS<|end|>" for tag in ("own", "usual")]
    assert run("eval", source, **data)[0] == 0
    prompts = [json.loads(line)["prompt"] for line in out.read_text().splitlines()]
    assert [prompt[: len(start)] for prompt, start in zip(prompts, starts, strict=True)] == starts
    out.unlink()
    assert run("generate", source, **data)[0] == 0
    kept = [json.loads(line).get("chat_template_kwargs") for line in out.read_text().splitlines()]
    assert kept == [{"tag": "own"}, None]
    tokenizer = tiny.byte_tokenizer()
    prepared = cache.prepare(run_config(out, eval_share=0, cache_dir=tmp_path / "cache", **data).data, tokenizer, 400)
    trained = sorted(tokenizer.decode(list(tokens)) for tokens, _ in segments_in(prepared.train))
    assert [text[: len(start)] for text, start in zip(trained, starts, strict=True)] == starts


def test_a_stopped_run_keeps_a_misread_entry_and_a_new_run_does_not(tmp_path, monkeypatch):
    row = {"messages": [user("Q"), assistant("earlier"), user("And?")], "response": "logged"}
    config, tokenizer = run_config(write_lines(tmp_path / "a.jsonl", [row]), cache_dir=tmp_path), tiny.byte_tokenizer()
    with monkeypatch.context() as patch:
        patch.setattr("ds_dflash.data.conversations.exchanges._reply_field", lambda *_, **__: None)
        old = cache.prepare(config.data, tokenizer, 400)
    entry = old.folder.rename(old.folder.with_name(old.folder.name.partition("-")[0]))
    new = cache.prepare(config.data, tokenizer, 400)
    assert "logged" in tokenizer.decode(new.train[0].tokens.tolist()) and new.fingerprint != old.fingerprint
    resumed = cache.prepare(config.data, tokenizer, 400, resumes=old.fingerprint)
    assert (resumed.folder, resumed.fingerprint) == (entry, old.fingerprint) and "earlier version" in resumed.notes[-1]
    assert cache.prepare(config.data, tokenizer, 400, resumes=new.fingerprint).folder == new.folder


def test_a_stopped_run_resumes_though_its_folders_workbook_is_read_now(tmp_path):
    (folder := tmp_path / "data").mkdir()
    write_lines(folder / "a.jsonl", [{"prompt": "Q", "response": "A"}])
    config, tokenizer = run_config(folder, cache_dir=tmp_path / "cache", eval_share=0), tiny.byte_tokenizer()
    old = cache.prepare(config.data, tokenizer, 400)
    entry = old.folder.rename(old.folder.with_name(old.folder.name.partition("-")[0]))
    write_workbook(folder / "b.xlsx", rows=[["prompt", "response"], ["R", "B"]])
    assert cache.prepare(config.data, tokenizer, 400, resumes=old.fingerprint).folder == entry
    assert cache.prepare(config.data, tokenizer, 400).stats.conversations == 2
