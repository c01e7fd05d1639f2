"""Which requests ``eval`` finds in chats and logs."""

import json
import random

import pytest

from ds_dflash.config.data import DataConfig
from ds_dflash.evaluation.prompts import PromptReader
from tests import tiny
from tests.logs import agent_chat, as_requests, user_chat

TOKENIZER = tiny.byte_tokenizer()
READER = PromptReader(DataConfig(template_args={"tag": 1}), TOKENIZER, tiny.VOCAB, 1000)


@pytest.fixture
def read(tmp_path):
    def read(records, **options):
        path = tmp_path / "records.jsonl"
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
        return READER.read(str(path), **options)

    return read


def by_conversation(prompt_set):
    groups = {}
    for prompt in prompt_set.prompts:
        groups.setdefault(prompt.conversation, []).append(prompt.ids)
    return sorted(map(sorted, groups.values()))


def rendered(messages):
    text = TOKENIZER.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return TOKENIZER.encode(text, add_special_tokens=False)


@pytest.mark.parametrize("seed", range(8))
def test_chats_give_the_same_requests_however_they_were_logged(read, seed):
    rng = random.Random(seed)
    chats = [rng.choice([agent_chat, user_chat])(number, rng.randint(1, 4)) for number in range(5)]
    answers = [[index for index, each in enumerate(chat) if each["role"] == "assistant"] for chat in chats]
    expected = sorted(sorted(rendered(chat[:end]) for end in ends) for chat, ends in zip(chats, answers, strict=True))
    whole = [{"messages": chat} for chat in chats]
    growing = [{"messages": chat[: end + 1]} for chat, ends in zip(chats, answers, strict=True) for end in ends]
    for records in whole, growing, as_requests(chats):
        rng.shuffle(records)
        assert by_conversation(read(records)) == expected


def test_conversations_that_open_alike_stay_apart(read):
    greeting = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    prompt_set = read(as_requests([greeting + user_chat(number, 2) for number in range(4)]))
    assert list(map(len, by_conversation(prompt_set))) == [3] * 4


def test_history_and_examples_are_no_requests(read):
    chat = user_chat(0, 2)
    other = user_chat(1, 2)
    other[1]["weight"] = 0
    prompt_set = read([as_requests([chat])[-1], {"messages": other}])
    assert [len(prompt.messages) for prompt in prompt_set.prompts] == [3, 3]
    assert "weight" not in prompt_set.prompts[1].messages[1]


def test_each_form_keeps_what_a_client_would_send(read):
    tools = [{"type": "function", "function": {"name": "look", "parameters": {}}}]
    chat = {"messages": user_chat(0, 1)[:1], "tools": tools, "temperature": 0.5, "enable_thinking": False}
    ids = {"input_ids": [1, 2, 3, 4, 5, 6], "loss_mask": [0, 0, 1, 0, 1, 1]}
    chat, text, first, second = read([chat, {"text": "abc"}, ids]).prompts
    assert (chat.tools, chat.sampling) == (tools, {"temperature": 0.5})
    assert chat.template_args == {"tag": 1, "enable_thinking": False}
    assert (text.text, text.messages) == ("abc", [])
    assert (first.ids, second.ids, second.messages, second.text) == ([1, 2], [1, 2, 3, 4], [], None)
    assert first.conversation == second.conversation != text.conversation


def test_a_sampling_that_no_server_takes_is_pointed_out(read):
    prompt_set = read([{"messages": user_chat(0, 1), "temperature": "n/a"}])
    assert prompt_set.prompts[0].sampling == {}
    assert "line 1: its 'temperature' must be a number" in prompt_set.notes[-1]


def test_user_turns_get_the_targets_answers_as_history(read):
    asked = []

    def answer(prompts):
        asked.append([prompt.messages[-1]["content"] for prompt in prompts])
        assert [prompt.ids for prompt in prompts] == [rendered(prompt.messages) for prompt in prompts]
        return [{"role": "assistant", "content": text.upper() * (1000 if text == "x" else 1)} for text in asked[-1]]

    prompt_set = READER.write_history(read([{"turns": list("abc")}, {"turns": list("xy")}]), answer)
    assert asked == [["a", "x"], ["b"]]
    texts = ["".join(message["content"] for message in prompt.messages) for prompt in prompt_set.prompts]
    assert texts == ["a", "aAb", "aAbBc", "x"]
    assert prompt_set.ids == [rendered(prompt.messages) for prompt in prompt_set.prompts]
    assert "Left out 1 later request" in prompt_set.notes[-1]


def test_a_limit_counts_requests_and_a_seed_takes_whole_conversations_from_all_over(read):
    chats = [user_chat(number, 2) for number in range(40)]
    assert read([{"messages": chat} for chat in chats], limit=3).ids == [
        rendered(messages) for messages in (chats[0][:1], chats[0][:3], chats[1][:1])
    ]
    samples = [by_conversation(read(as_requests(chats), limit=10, seed=seed)) for seed in (0, 0, 1)]
    assert samples[0] == samples[1] != samples[2]
    assert list(map(len, samples[0])) == [2] * 5
