import json
import random
import shutil
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ds_dflash.config.load import validate_config
from ds_dflash.data.conversations import sampling_counts
from ds_dflash.data.conversations.read import SourceReader
from ds_dflash.decoding.sampling import GREEDY, Sampling
from ds_dflash.decoding.served import as_request, request_sampling, sampling_settings, served_sampling, stored_sampling
from ds_dflash.errors import UserError
from ds_dflash.target.model import Target

QWEN3 = {"do_sample": True, "temperature": 0.6, "top_p": 0.95, "top_k": 20}
MESSAGES = [{"role": "user", "content": "Hi"}]
CONTENTS = [{"role": "user", "parts": [{"text": "Hi"}]}]
STATED = {"temperature": 0.7, "top_p": 0.8, "top_k": 5}
CAMEL = {"temperature": 0.7, "topP": 0.8, "topK": 5}


@pytest.fixture
def setup(tiny_target, tmp_path):
    """Gives a config, and its target, which has only config files."""

    def make(file, *overrides):
        folder = tmp_path / "target"
        folder.mkdir(exist_ok=True)
        shutil.copy(tiny_target() / "config.json", folder)
        if file is not None:
            (folder / "generation_config.json").write_text(json.dumps(file))
        config = validate_config({"target": {"model": folder}}, overrides)
        return config, Target(config.target)

    return make


def write_log(path, *requests):
    path.write_text("".join(json.dumps({"messages": MESSAGES, **request}) + "\n" for request in requests))
    return path


@pytest.mark.parametrize(
    ("file", "stated", "expected"),
    [
        (None, {}, GREEDY),
        ({"eos_token_id": 2, "temperature": None}, {}, GREEDY),
        ({"do_sample": False}, {}, GREEDY),
        ({"do_sample": True}, {}, Sampling(1)),
        ({"top_p": 0.95, "top_k": 50}, {}, Sampling(1, 0.95, 50)),
        (QWEN3 | {"do_sample": False}, {}, Sampling(0.6, 0.95, 20)),
        (QWEN3 | {"top_k": -1}, {}, Sampling(0.6, 0.95)),
        (QWEN3 | {"temperature": 0}, {}, GREEDY),
        (QWEN3 | {"temperature": 0}, {"temperature": 1}, Sampling(1, 0.95, 20)),
        (QWEN3, {"temperature": 0.7, "top_p": None}, Sampling(0.7, 0.95, 20)),
        (QWEN3, {"top_p": 1, "top_k": 0}, Sampling(0.6)),
        (QWEN3, {"temperature": 0, "top_k": 3}, GREEDY),
        (None, {"top_p": 0.9}, Sampling(1, 0.9)),
    ],
)
def test_a_request_is_filled_in_as_a_server_does(setup, file, stated, expected):
    config, target = setup(file, *(f"generate.{key}={json.dumps(value)}" for key, value in stated.items()))
    assert request_sampling(stated, target) == expected == served_sampling(config, target).sampling
    assert stored_sampling(sampling_settings(expected)) == expected
    assert request_sampling(as_request(expected), setup(QWEN3)[1]) == expected


@pytest.mark.parametrize(("key", "value"), [("temperature", -1), ("temperature", "hot"), ("top_p", 0), ("top_k", 2.5)])
def test_a_bad_value_in_the_file_is_refused_unless_it_is_not_needed(setup, key, value):
    with pytest.raises(UserError, match=f"{key} in generation_config.json of .* must be a"):
        served_sampling(*setup(QWEN3 | {key: value}))
    assert served_sampling(*setup(QWEN3 | {key: value}, f"generate.{key}=1")).sampling.temperature > 0
    assert served_sampling(*setup(QWEN3 | {key: value}), sampling_settings(GREEDY)).sampling == GREEDY


@pytest.mark.parametrize(
    "record",
    [
        {"messages": MESSAGES, **STATED},
        {"request": json.dumps({"model": "m", "prompt": "Hi", **STATED})},
        {"model": "m", "input": "Hi", "temperature": "0.7", "extra_body": {"top_p": 0.8, "top_k": 5.0}},
        {"custom_id": "1", "body": {"messages": MESSAGES, **STATED}},
        {"custom_id": "1", "params": {"messages": MESSAGES, **STATED}},
        {"request": {"contents": CONTENTS, "generationConfig": CAMEL}},
        {"contents": CONTENTS, "config": STATED},
        {
            "input": {
                "inputBodyJson": {
                    "messages": [{"role": "user", "content": [{"text": "Hi"}]}],
                    "inferenceConfig": {"temperature": 0.7, "topP": 0.8},
                    "additionalModelRequestFields": {"top_k": 5},
                }
            }
        },
        {"messages": MESSAGES, "options": json.dumps(STATED)},
        {"messages": MESSAGES, "sampling_params": STATED | {"temperature": 0.699999988079071}},
    ],
)
@pytest.mark.parametrize("name", ["log.jsonl", "log.parquet"])
def test_every_form_of_request_states_its_sampling(setup, tmp_path, record, name):
    path = tmp_path / name
    if name == "log.jsonl":
        path.write_text(json.dumps(record))
    else:
        pq.write_table(pa.Table.from_pylist([record]), path)
    config, target = setup(QWEN3, f"data.prompts={path}")
    (conversation,) = SourceReader.of(str(path), config.data, prompts_only=True)
    assert conversation.sampling == STATED
    assert served_sampling(config, target).describe() == "temperature 0.7, top_p 0.8, top_k 5, from the requests"


def test_the_commonest_sampling_wins_and_the_shares_are_shown(setup, tmp_path):
    log = write_log(tmp_path / "log.jsonl", {"temperature": 0}, {}, {"temperature": 0, "top_p": 0.5}, QWEN3, {})
    served = served_sampling(*setup(QWEN3, f"data.train={log}"))
    assert served.sampling == Sampling(0.6, 0.95, 20)
    assert "in 5 requests: 60% temperature 0.6, top_p 0.95, top_k 20; 40% greedy" in served.origin


@pytest.mark.parametrize("seed", range(5))
def test_the_choice_is_the_commonest_of_what_each_request_would_get(setup, tmp_path, seed):
    rng = random.Random(seed)
    choices = {"temperature": [None, 0, 0.6, 1], "top_p": [None, 0.95, 1], "top_k": [None, -1, 0, 20]}
    requests = [{key: rng.choice(values) for key, values in choices.items()} for _ in range(60)]
    sources = [write_log(tmp_path / f"{index}.jsonl", *requests[index::3]) for index in range(3)]
    keys = [f"data.{key}={path}" for key, path in zip(("train", "prompts", "eval"), sources, strict=True)]
    config, target = setup(QWEN3, *keys, "generate.top_p=0.5")
    counts = Counter(request_sampling(request | {"top_p": 0.5}, target) for request in requests)
    assert counts[served_sampling(config, target).sampling] == max(counts.values())


def test_a_data_set_and_a_batchs_replies_do_not_outvote_a_log(setup, tmp_path):
    chats = write_log(tmp_path / "chats.jsonl", *[{}] * 9)
    (tmp_path / "batch").mkdir()
    write_log(tmp_path / "batch/in.jsonl", {"temperature": 0.2})
    reply = {"custom_id": "1", "response": {"status_code": 200, "body": {"choices": []}}}
    (tmp_path / "batch/out.jsonl").write_text(f"{json.dumps(reply)}\n" * 3)
    served = served_sampling(*setup(QWEN3, f"data.train=[{chats}, {tmp_path / 'batch'}]"))
    assert served.sampling == Sampling(0.2, 0.95, 20)
    assert served.origin == "from the requests and the target's generation_config.json"


def test_only_the_start_of_each_file_is_counted(setup, tmp_path, monkeypatch):
    monkeypatch.setattr(sampling_counts, "MAX_RECORDS", 6)
    for index, temperature in enumerate((0.1, 0.2, 0.2)):
        write_log(tmp_path / f"{index}.jsonl", *[{"temperature": temperature}] * 2, *[{"temperature": 1}] * 9)
    served = served_sampling(*setup(None, f"data.train={tmp_path}/*.jsonl"))
    assert served.sampling == Sampling(0.2) and "in 6 requests" in served.origin


def test_what_is_not_applied_is_named(setup, tmp_path):
    requests = [{"presence_penalty": 1.5, "frequency_penalty": 0}, {"temperature": "private"}, {"top_p": 7}]
    log = write_log(tmp_path / "log.jsonl", *requests)
    config, target = setup(QWEN3 | {"repetition_penalty": 1.05}, f"data.train={log}")
    unsupported, invalid = served_sampling(config, target).notes
    assert "set repetition_penalty 1.05, presence_penalty 1.5, which" in unsupported
    assert "of 2 records" in invalid and "line 2: its 'temperature' must be a number from 0 to 2." in invalid
    assert all(record.messages for record in SourceReader.of(str(log), config.data, prompts_only=True))


def test_greedy_decoding_by_default_says_what_a_server_would_do(setup):
    assert "A server samples at 1" in served_sampling(*setup(None, "data.train=missing.jsonl")).describe()
    served = served_sampling(*setup(QWEN3, "generate.temperature=0", "generate.top_k=5"))
    assert served.describe() == "greedy, from generate.temperature" and "no effect" in served.notes[0]


@pytest.mark.parametrize(
    ("begun", "overrides", "expected"),
    [
        (GREEDY, [], GREEDY),
        (GREEDY, ["generate.top_p=0.9"], GREEDY),
        (Sampling(0.7), ["generate.temperature=0.7"], Sampling(0.7)),
        (Sampling(0.7), ["generate.top_k=0"], Sampling(0.7)),
        (GREEDY, ["generate.temperature=0.7"], Sampling(0.7, 0.95, 20)),
    ],
)
def test_work_under_way_keeps_its_sampling_unless_a_key_contradicts_it(setup, begun, overrides, expected):
    assert served_sampling(*setup(QWEN3, *overrides), sampling_settings(begun)).sampling == expected
