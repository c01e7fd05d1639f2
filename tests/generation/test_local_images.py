"""An engine and a journal for images, after those for text."""

import json
import weakref
import zlib

import pytest
import torch

from ds_dflash.config.load import IGNORE_TRAIN, load_config
from ds_dflash.decoding.sampling import GREEDY
from ds_dflash.distributed.launch import Launch
from ds_dflash.errors import UserError
from ds_dflash.generation.generator import Generator
from ds_dflash.generation.job import GenerationJob
from ds_dflash.generation.job_settings import JobFiles
from ds_dflash.target.model import Target
from ds_dflash.terminal import Terminal
from tests import tiny_vision
from tests.generation.conftest import chat
from tests.released.conftest import STORED


def test_the_gpu_has_the_first_engines_memory_back_before_the_target_loads_again(job, tmp_path, monkeypatch):
    folder = tiny_vision.save_target(tmp_path / "target", "idefics3", num_hidden_layers=2)
    config = load_config(job.config, [f"target.model={folder}", "generate.context_tokens=64", IGNORE_TRAIN])
    target = Target(config.target)
    generator = Generator(config, target, GREEDY, Launch.from_environment(), Terminal(False))
    for_text = weakref.ref(generator.backend(1)[0]._engine._runner.cache)
    events = []
    load = target.load
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: events.append(("released", for_text())))
    monkeypatch.setattr(target, "load", lambda *arguments: events.append("loaded") or load(*arguments))
    for has_images in (True, False, True):
        generator.backend(1, has_images)
    assert events == [("released", None), "loaded"]


def write_journal_of_878186c(job, generator, questions):
    """That release answered the text beside a column of images, and skipped a record with an image part (None here)."""
    settings = json.loads((STORED / ".unfinished.jsonl.progress/settings").read_text())
    settings |= {key: value for key, value in generator.settings.items() if key in settings}
    settings["--prompts"] = "5 rows with hash 0123456789abcdef"
    folder = job.out.with_name(f".{job.out.name}.progress")
    folder.mkdir()
    (folder / "settings").write_text(json.dumps(settings))
    lines = []
    for index, question in enumerate(questions):
        entry = {"index": index, "row": None, "counts": {}, "note": "only text is supported"}
        if question:
            messages = [*chat(question)["messages"], {"role": "assistant", "content": "a", "token_ids": [64]}]
            row = {"messages": messages, "tokenizer": settings["the tokenizer"]}
            entry |= {"row": row, "counts": {"responses": 1, "tokens": 1}, "note": None}
        body = b"%d %s" % (index, json.dumps(entry).encode())
        lines.append(b"%08x %s\n" % (zlib.crc32(body), body))
    (folder / f"{settings['job']}-0.log").write_bytes(b"".join(lines))


def test_a_journal_of_878186c_keeps_only_the_responses_to_prompts_without_images(job, tmp_path):
    folder = tiny_vision.save_target(tmp_path / "target", "qwen3_vl", num_hidden_layers=2)
    config = load_config(job.config, [f"target.model={folder}", "generate.stop_loops=false", IGNORE_TRAIN])
    generator = Generator(config, Target(config.target), GREEDY, Launch.from_environment(), Terminal(False))
    files = JobFiles(str(job.prompts), job.out)
    write_journal_of_878186c(job, generator, ["<image>\nq0", "q1", None, "q3"])

    job.write(*(chat(f"other {index}") for index in range(5)))
    with pytest.raises(UserError, match="--prompts: was") as refusal:
        GenerationJob(generator, files)
    assert "their images" not in str(refusal.value)

    url = tiny_vision.picture(32, 32)
    in_column = {"prompt": "<image>\nq0", "images": [url]}
    job.write(in_column, chat("q1"), chat(tiny_vision.user("q2", url)["parts"]), chat("q3"), chat("q4"))
    journal = GenerationJob(generator, files).journal
    assert [result.index for result in journal.results(range(5))] == [1, 3]
    assert journal.start() == {1, 3}
