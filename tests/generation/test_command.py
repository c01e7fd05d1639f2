import os
import shutil
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from ds_dflash.config.load import load_config
from ds_dflash.data.prepare import prepare
from ds_dflash.data.template.chat_template import prompt_ids, tokenizer_id
from ds_dflash.decoding.fp8_cache import use_fp8_cache
from ds_dflash.distributed.launch import Launch
from ds_dflash.generation.backend import assistant_message
from ds_dflash.generation.generator import _rank_device
from ds_dflash.generation.journal import Journal
from ds_dflash.generation.local import LocalBackend
from ds_dflash.target.model import Target
from tests import tiny
from tests.data.helpers import end_turns_with_own_token
from tests.generation.conftest import chat
from tests.jobs import run_deepspeed
from tests.scripted import alone
from tests.target.checkpoints import edit_json

pytestmark = pytest.mark.slow
SAMPLED = "generate.temperature=1"


def reference(job, *overrides):
    """The output of an undisturbed run."""
    assert job.run(*overrides) == 0
    content = job.out.read_bytes()
    job.out.unlink()
    return content


def interrupt(job, monkeypatch, after, *overrides):
    add, added = Journal.add, []

    def add_until_interrupted(journal, outcome):
        if len(added) == after:
            raise KeyboardInterrupt
        added.append(add(journal, outcome))

    with monkeypatch.context() as patch:
        patch.setattr(Journal, "add", add_until_interrupted)
        assert job.run(*overrides) == 130
    assert not job.out.exists()


def test_every_user_turn_is_answered_after_the_targets_own_history(job, shallow_model, capsys):
    roles = ["system", "user", "assistant", "tool", "assistant", "user", "assistant"]
    tools = [{"type": "function", "function": {"name": "look", "parameters": {}}}]
    job.write(
        {"messages": [{"role": role, "content": f"old {role}"} for role in roles], "tools": tools}, chat("a", "b")
    )
    assert job.run() == 0
    first, second = job.rows()
    assert [message["role"] for message in first["messages"]] == ["system", "user", "assistant", "user", "assistant"]
    assert first["tools"] == tools and len(second["messages"]) == 4
    config = load_config(job.config, ["data.train=unused"])
    model, tokenizer = shallow_model, Target(config.target).tokenizer
    assert first["tokenizer"] == tokenizer_id(tokenizer)
    for turn in (2, 4):
        ids = alone(model, prompt_ids(tokenizer, first["messages"][:turn], tools, config.data), 10, 257)
        assert first["messages"][turn] == {"role": "assistant", "content": tokenizer.decode(ids), "token_ids": ids}
    assert "Tool results dropped with the calls that they answered: 1" in capsys.readouterr().out


def test_it_ends_with_the_time_and_the_rate_of_this_start_alone(job, monkeypatch, capsys):
    job.write(chat("a"), chat("b"), chat("c"))
    interrupt(job, monkeypatch, 1, "generate.batch_size=1")
    monkeypatch.setattr("ds_dflash.generation.job.time", Mock(perf_counter=Mock(side_effect=[1, 4, 4.5])))
    assert job.run() == 0
    tokens = sum(len(row["messages"][1]["token_ids"]) for row in job.rows()[1:])
    assert capsys.readouterr().out.endswith(f"3.0 s to start, and 0.5 s for 2 prompts: {2 * tokens} tokens/s.\n")


def test_training_supervises_exactly_the_generated_ids(job):
    job.write(chat("a", "b", "c"), chat("d"), chat("e", "f"))
    assert job.run(SAMPLED) == 0
    config = load_config(job.config, [f"data.train={job.out}", "data.eval_share=0", "data.row_tokens=256"])
    tokenizer = Target(config.target).tokenizer
    expected = [
        (prompt_ids(tokenizer, row["messages"][:turn], None, config.data), message["token_ids"])
        for row in job.rows()
        for turn, message in enumerate(row["messages"])
        if message["role"] == "assistant"
    ]
    found = []
    for row in prepare(config.data, tokenizer, tiny.VOCAB).train:
        edges = np.flatnonzero(np.diff(row.supervised, prepend=False, append=False)).reshape(-1, 2)
        for start, end in edges:
            found.append((row.tokens[start - row.positions[start] : start].tolist(), row.tokens[start:end].tolist()))
    assert sorted(found) == sorted(expected) and len(found) == 6


def test_the_stop_token_is_in_the_ids_and_not_in_the_text(job, shallow_target, tmp_path, capsys):
    job.write(chat("hello"))
    assert job.run() == 0 and "Responses cut" in capsys.readouterr().out
    ids = job.rows()[0]["messages"][1]["token_ids"]
    job.out.unlink()
    folder = shutil.copytree(shallow_target, tmp_path / "target")
    (folder / "generation_config.json").write_text(f'{{"eos_token_id": {ids[4]}}}')
    assert job.run(f"target.model={folder}") == 0 and "Responses cut" not in capsys.readouterr().out
    answer, end = job.rows()[0]["messages"][1], ids.index(ids[4])
    tokenizer = Target(load_config(job.config, ["data.train=unused"]).target).tokenizer
    assert (answer["token_ids"], answer["content"]) == (ids[: end + 1], tokenizer.decode(ids[:end]))


def test_the_templates_end_of_turn_ends_a_response_though_it_is_no_eos(
    job, shallow_target, shallow_model, tmp_path, capsys
):
    folder, ids = end_turns_with_own_token(shallow_target, shallow_model, tmp_path / "target", "hello")
    job.write(chat("hello"))
    assert job.run(f"target.model={folder}", "generate.max_new_tokens=20") == 0
    answer, shown = job.rows()[0]["messages"][1], capsys.readouterr()
    assert (answer["token_ids"], answer["content"]) == (ids, tiny.byte_tokenizer().decode(ids[:-1]))
    assert "does not list as an EOS" in shown.err and "Responses cut" not in shown.out


def test_a_mistake_in_the_templates_arguments_stops_it(job, capsys):
    template = "data.chat_template='{{ enable_thinking }}" + tiny.TEMPLATE + "'"
    assert job.run(template, "data.template_args={enable_thinkng: false}") == 2
    assert "did you mean 'enable_thinking'" in capsys.readouterr().err


def test_bad_records_are_skipped_counted_and_located(job, capsys):
    job.write(chat("one"), "{not json", chat("x" * 99), chat("two", "y" * 99), chat("[bold]three"))
    assert job.run("generate.context_tokens=64") == 0
    assert [row["messages"][0]["content"] for row in job.rows()] == ["one", "two", "[bold]three"]
    assert len(job.rows()[1]["messages"]) == 2
    report = capsys.readouterr().out
    assert "Records skipped: 2" in report and "ended before their last turn: 1" in report
    assert all(f"{job.prompts}, line {line}" in report for line in (2, 3, 4))


def test_a_problem_that_only_mentions_an_endpoint_is_not_asked_again(job, capsys):
    picky = "{{ raise_exception('the endpoint is off topic') if messages[0].content == 'API?' }}" + tiny.TEMPLATE
    template = job.out.with_name("picky.jinja")
    template.write_text(picky)
    job.write(chat("one"), chat("API?"))
    assert job.run(f"data.chat_template={template}") == 0
    report = capsys.readouterr().out
    assert ": the endpoint is off topic" in report and "asks for them again" not in report
    assert job.run(f"data.chat_template={template}") == 0 and "already complete" in capsys.readouterr().err


def test_no_output_is_written_if_nothing_can_be_answered(job, capsys):
    assert job.run("generate.context_tokens=8") == 2
    assert "generate.context_tokens" in capsys.readouterr().err and not job.out.exists()
    assert job.run("generate.context_tokens=64") == 0


def test_a_killed_job_resumes_on_other_ranks_past_a_torn_line(job, monkeypatch):
    expected = reference(job, SAMPLED)
    interrupt(job, monkeypatch, 4, SAMPLED)
    (log,) = job.out.parent.glob(".*/*.log")
    log.write_bytes(log.read_bytes()[:-20])
    submit, submitted = LocalBackend.submit, []
    monkeypatch.setattr(LocalBackend, "submit", lambda *args: submitted.append(submit(*args)))
    monkeypatch.setenv("WORLD_SIZE", "3")
    for rank in (2, 0, 1):
        monkeypatch.setenv("RANK", str(rank))
        assert job.run(SAMPLED, "generate.batch_size=1") == 0
    assert job.out.read_bytes() == expected
    assert len(submitted) == 4


@pytest.mark.parametrize(
    "change", ["generate.temperature=0.5", "seed=3", "data.template_args={think: true}", "--prompts"]
)
def test_a_change_is_refused_by_name(job, monkeypatch, capsys, change):
    interrupt(job, monkeypatch, 2)
    if change == "--prompts":
        job.prompts.write_text(job.prompts.read_text().replace("question 5", "question five"))
    assert job.run(*[change] * ("=" in change)) == 2
    assert f"  {change.partition('=')[0]}: was" in capsys.readouterr().err


def after_first_row(monkeypatch, action):
    add, pending = Journal.add, [action]
    monkeypatch.setattr(Journal, "add", lambda *args: (add(*args), pending and pending.pop()()))


@pytest.mark.parametrize("running", [False, True])
@pytest.mark.parametrize("own", [False, True], ids=["data.chat_template", "the target's"])
def test_a_changed_template_file_never_mixes_into_the_output(job, shallow_target, monkeypatch, capsys, running, own):
    folder = shutil.copytree(shallow_target, job.out.parent / "target")
    file = folder / "chat_template.jinja"
    settings = "generate.batch_size=1", f"target.model={folder}", *[f"data.chat_template={file}"] * (not own)
    expected = reference(job, *settings)
    if running:
        after_first_row(monkeypatch, lambda: file.write_text(f"Other {tiny.TEMPLATE}"))
    else:
        interrupt(job, monkeypatch, 2, *settings)
        file.write_text(f"Other {tiny.TEMPLATE}")
    # The target's files are read once.
    if not (running and own):
        assert job.run(*settings) == 2 and not job.out.exists()
        assert ("data.chat_template changed" if running else "the chat template: was") in capsys.readouterr().err
        file.write_text(tiny.TEMPLATE)
    assert job.run(*settings) == 0 and job.out.read_bytes() == expected


@pytest.mark.parametrize(
    "change",
    [lambda text: text[: len(text) // 2], lambda text: text * 2, lambda text: text.replace("question", "QUESTION")],
    ids=["cut", "grown", "edited"],
)
def test_prompts_that_change_under_a_running_job_stop_it(job, monkeypatch, capsys, change):
    # Rows long enough that the file is not read in one piece.
    job.write(*(chat(f"question {index}") | {"id": "0" * 20_000} for index in range(7)))
    expected, text = reference(job), job.prompts.read_text()
    after_first_row(monkeypatch, lambda: job.prompts.write_text(change(text)))
    assert job.run("generate.batch_size=1") == 2 and not job.out.exists()
    assert "changed while it was being answered" in capsys.readouterr().err
    job.prompts.write_text(text)
    assert job.run() == 0 and job.out.read_bytes() == expected


@pytest.mark.parametrize("damage", [Path.unlink, lambda log: log.write_bytes(log.read_bytes().replace(b"q", b"Q"))])
def test_a_journal_damaged_under_a_running_job_is_no_success(job, monkeypatch, capsys, damage):
    expected = reference(job)
    after_first_row(monkeypatch, lambda: damage(next(job.out.parent.glob(".*/*.log"))))
    assert job.run() == 2 and "has lost 1 finished record" in capsys.readouterr().err
    assert job.run() == 0 and job.out.read_bytes() == expected


@pytest.mark.parametrize("name", ["*.log", "merged"])
def test_a_full_disk_stops_it_with_a_message_and_it_resumes(job, monkeypatch, capsys, name):
    expected, real = reference(job), Path.open

    def full(path, mode="r", *args, **options):
        return real(Path("/dev/full") if path.match(name) and "r" not in mode else path, mode, *args, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", full)
        assert job.run() == 2 and not job.out.exists()
    assert "No space left on device. Make room" in capsys.readouterr().err
    assert job.run() == 0 and job.out.read_bytes() == expected


def negate_a_shard(folder):
    shard = next(folder.glob("model*.safetensors"))
    save_file({name: -tensor for name, tensor in load_file(shard).items()}, shard, {"format": "pt"})


def add_an_eos_token(folder):
    edit_json(folder / "generation_config.json", eos_token_id=[257, 7])


@pytest.mark.parametrize("change", [negate_a_shard, add_an_eos_token])
@pytest.mark.parametrize("finished", [False, True])
def test_a_new_target_in_the_same_folder_is_refused(
    job, shallow_target, tmp_path, monkeypatch, capsys, finished, change
):
    folder = shutil.copytree(shallow_target, tmp_path / "target")
    target = f"target.model={folder}"
    if finished:
        assert job.run(target) == 0
    else:
        interrupt(job, monkeypatch, 2, target)
    change(folder)
    assert job.run(target) == 2
    assert " the target's weights: was" in capsys.readouterr().err


@pytest.mark.parametrize("hosts", [1, 2])
def test_a_rank_that_leaves_no_output_says_what_it_takes(job, monkeypatch, capsys, hosts):
    monkeypatch.setenv("LOCAL_SIZE", str(2 // hosts))
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    assert job.run() == 0 and not job.out.exists()
    said = capsys.readouterr().err
    assert f"The last rank to finish writes {job.out}" in said
    assert ("shared file system" in said) == (hosts > 1)


def test_plain_text_is_refused_with_the_remedy(job, capsys):
    job.prompts = job.prompts.with_suffix(".txt")
    job.write("Why is the sky blue?")
    assert job.run() == 2
    assert '.jsonl file, with records such as {"prompt"' in capsys.readouterr().err


def test_terminal_escapes_in_the_paths_are_not_obeyed(job, capsys):
    job.prompts, job.out = (path.with_stem(f"{path.stem}\x1b]0;") for path in (job.prompts, job.out))
    job.write(chat("a"), "{not json")
    assert job.run() == 0
    said = "".join(capsys.readouterr())
    assert "Wrote" in said and "\x1b" not in said


def test_out_may_start_with_a_tilde(job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    job.out = "~/chats.jsonl"
    assert job.run() == 0 and (tmp_path / "home/chats.jsonl").exists()


@pytest.mark.parametrize(
    ("accelerator", "share", "expected"), [("cuda", False, "cuda:1"), ("cuda", True, "cuda:0"), ("cpu", False, "cpu")]
)
def test_a_rank_takes_its_own_gpu_unless_told_otherwise(job, monkeypatch, accelerator, share, expected):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setattr("torch.cuda.set_device", lambda index: None)
    monkeypatch.setenv("DS_ACCELERATOR", accelerator)
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert _rank_device(Launch.from_environment(), share) == torch.device(expected)


def open_to_others(job):
    paths = [job.out, *job.out.parent.glob(".*.progress"), *job.out.parent.glob(".*.progress/*")]
    return {path.name for path in paths if path.exists() and path.name != "lock" and path.stat().st_mode & 0o077}


def test_the_responses_to_private_prompts_are_private_from_the_start(job, monkeypatch):
    job.prompts.chmod(0o600)
    seen = []
    after_first_row(monkeypatch, lambda: seen.append(open_to_others(job)))
    assert job.run() == 0
    assert seen == [set()] and open_to_others(job) == set()


@pytest.mark.parametrize("finished", [False, True])
def test_responses_are_closed_once_their_prompts_are(job, monkeypatch, finished):
    if finished:
        assert job.run() == 0
    else:
        interrupt(job, monkeypatch, 2)
    assert "settings" in open_to_others(job) and (job.out.name in open_to_others(job)) == finished
    job.prompts.chmod(0o600)
    assert job.run() == 0 and open_to_others(job) == set()


def test_an_existing_file_is_never_overwritten(job, capsys):
    job.out.write_text("mine")
    assert job.run() == 2 and job.out.read_text() == "mine"
    job.out.unlink()
    assert job.run() == 0 and job.run() == 0
    assert "already complete" in capsys.readouterr().err
    assert job.run(SAMPLED) == 2
    job.out.write_text("edited")
    assert job.run() == 2 and job.out.read_text() == "edited"


def test_the_launcher_shards_the_prompts(job, tmp_path):
    expected = reference(job, SAMPLED)
    launch = ["--num_gpus=2", "--module", "ds_dflash.cli", *job.arguments(SAMPLED, "topology.share_gpu=true")]
    printed, _ = run_deepspeed(launch, tmp_path, PYTHONPATH=os.pathsep.join(sys.path))
    assert job.out.read_bytes() == expected
    assert printed.count("Wrote ") == 1 and "for 4 prompts" in printed and "for 3 prompts" in printed


@pytest.mark.parametrize(
    ("prompt_end", "text", "reasoning", "content"),
    [
        ("assistant\n", "<think>\nwhy\n</think>\n\nso", "why", "so"),
        ("assistant\n<think>\n", "why\n</think>\n\nso", "why", "so"),
        ("assistant\n<think>\n", "cut short", "cut short", ""),
        ("<think>\n\n</think>\n\n", "the tag </think> closes", None, "the tag </think> closes"),
        ("", "<|channel|>analysis<|message|>why<|end|><|start|>assistant<|channel|>final<|message|>so", "why", "so"),
    ],
)
def test_reasoning_is_split_from_content(prompt_end, text, reasoning, content):
    message = assistant_message(text, prompt_end)
    assert (message.get("reasoning_content"), message["content"]) == (reasoning, content)


def test_a_job_that_was_begun_here_names_the_endpoint_as_what_has_changed(job, monkeypatch, capsys):
    interrupt(job, monkeypatch, 2)
    assert job.run("generate.endpoint=http://127.0.0.1:9/v1") == 2
    error = capsys.readouterr().err
    assert "generate.endpoint: was null, is set" in error
    assert "weights" not in error


@pytest.mark.parametrize(
    ("setting", "has_units", "is_fp8", "warns"),
    [("always", True, True, False), ("always", False, False, True), ("true", True, False, False)],
)
def test_an_fp8_cache_beside_other_weights_is_used_only_if_asked_and_never_dropped_in_silence(
    job, monkeypatch, capsys, setting, has_units, is_fp8, warns
):
    for module in "generator", "engine_settings":
        monkeypatch.setattr(f"ds_dflash.generation.{module}.has_fp8", lambda device: has_units)
    measure = Mock(wraps=use_fp8_cache)
    monkeypatch.setattr("ds_dflash.decoding.engine.use_fp8_cache", measure)
    assert job.run(f"generate.fp8_cache={setting}") == 0
    printed = "".join(capsys.readouterr())
    assert (measure.called, "in an FP8 cache" in printed, "no FP8 units" in printed) == (is_fp8, is_fp8, warns)
