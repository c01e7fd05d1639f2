"""Text that has been through a chat template is trained and asked as the chat that it stands for."""

import pytest

from ds_dflash.data.conversations.conversation import BadRecord, Conversation
from ds_dflash.data.prepare import prepare
from ds_dflash.data.template.chat_template import Template
from ds_dflash.data.template.templated_text import UNKNOWN_FORM, TemplatedTextParser
from ds_dflash.data.tokens.segments import Segmenter
from ds_dflash.evaluation.prompts import PromptReader
from ds_dflash.generation.backend import Response, ResponseParser
from ds_dflash.generation.conversations import ConversationLoop, RequestBuilder
from tests.data.helpers import (
    KINDS,
    assistant,
    run_config,
    segments_in,
    template_tokenizer,
    to_conversation,
    user,
    write_lines,
)
from tests.data.test_templates import CALL, RESULT, TOOLS, trained

SYSTEM = {"role": "system", "content": "Be kind."}
CHAT = [user("Is it wet?"), assistant("It rains."), user("And now?"), assistant("It is dry.")]
PUBLISHED = (
    "qwen3",
    "qwen3_6",
    "llama3_2",
    "gemma3",
    "gemma4_v5",
    "gptoss",
    "deepseekv3",
    "glm5",
    "mistral",
    "phi3",
)
CHATML = "<|im_start|>user\nIs it wet?<|im_end|>\n<|im_start|>assistant\n"


def render(name, messages, prompt=False, tools=None):
    return Template(template_tokenizer(name), run_config().data).render(messages, tools, prompt=prompt)


def tokenise(tokenizer, record, **data):
    segmenter = Segmenter(tokenizer, run_config(row_tokens=8192, **data).data, len(tokenizer))
    return segmenter.tokenise(segmenter.templated.as_chat(to_conversation(record)))


def as_chat(record, name="plain", **data):
    record = to_conversation(record) if isinstance(record, dict) else record
    return TemplatedTextParser(template_tokenizer(name), run_config(**data).data).as_chat(record)


@pytest.mark.parametrize("name", [*KINDS, *PUBLISHED])
def test_text_in_the_targets_template_is_trained_as_its_chat(name):
    tokenizer = template_tokenizer(name)
    template = Template(tokenizer, run_config().data)
    for messages in (CHAT, [SYSTEM, *CHAT[:2]]):
        twin = tokenise(tokenizer, {"messages": messages}).segments
        text = template.render(messages, None, prompt=False)
        prompt = template.render(messages[:-1], None, prompt=True)
        response = trained(tokenizer, tokenise(tokenizer, {"messages": messages}))[-1][1]
        records = [
            {"text": text},
            {"text": text.removeprefix("<s>").strip()},
            {"messages": [user(text)]},
        ]
        for record in records:
            assert tokenise(tokenizer, record).segments == twin, record
        twin = tokenise(tokenizer, {"prompt": messages[:-1], "response": messages[-1]["content"]}).segments
        records = [
            {"prompt": prompt, "response": messages[-1]["content"]},
            # Where a turn has no end of its own, the stop token is no part of a stored answer.
            {"prompt": prompt, "chosen": response.removesuffix("<|user|>"), "rejected": "No."},
        ]
        for record in records:
            assert tokenise(tokenizer, record).segments == twin, record


@pytest.mark.parametrize("name", [*KINDS[1:], "qwen3", "gptoss"])
def test_its_reasoning_is_read_back(name):
    messages = [user("Is it wet?"), assistant("It rains.", reasoning_content="Clouds.")]
    assert as_chat({"text": render(name, messages)}, name).messages == messages


def test_its_calls_are_supervised_and_their_results_are_not():
    tokenizer = template_tokenizer("qwen2_5")
    messages = [user("Is it wet?"), assistant("", tool_calls=[CALL]), RESULT, assistant("It rains.")]
    twin = tokenise(tokenizer, {"messages": messages, "tools": TOOLS})
    assert tokenise(tokenizer, {"text": render("qwen2_5", messages, tools=TOOLS)}).segments == twin.segments


@pytest.mark.parametrize(
    "name", ["qwen3", "llama3", "gemma", "gemma4", "phi3", "phi4", "mistral", "deepseekv3_v6", "glm5"]
)
def test_text_in_another_models_template_becomes_its_chat(name):
    for record in ({"text": render(name, CHAT)}, {"prompt": render(name, CHAT[:3], True), "response": "It is dry."}):
        assert [message for message in as_chat(record).messages if message["role"] != "system"] == CHAT


def test_llama_2s_system_prompt_and_an_answer_that_carries_its_header():
    text = "<s>[INST] <<SYS>>\nBe kind.\n<</SYS>>\n\nIs it wet? [/INST] It rains. </s>"
    assert as_chat({"text": text}).messages == [SYSTEM, *CHAT[:2]]
    record = {
        "system": "<|im_start|>system\nBe kind.<|im_end|>\n",
        "prompt": "<|im_start|>user\nIs it wet?<|im_end|>\n",
        "chosen": "<|im_start|>assistant\nIt rains.<|im_end|>\n",
    }
    assert as_chat(record).messages == [SYSTEM, *CHAT[:2]]


@pytest.mark.parametrize(
    "record",
    [
        {"text": "<|prompter|>Is it wet?<|endoftext|><|assistant|>It rains.<|endoftext|>"},
        {"text": "<|start|>user<|message|>Wet?<|end|><|start|>assistant<|channel|>final<|message|>Yes.<|return|>"},
        {"text": CHATML + '<tool_call>{"name": "weather"}</tool_call><|im_end|>'},
        {"text": CHATML + "Wait.<|im_end|>\n<|im_start|>ipython\n3<|im_end|>\n<|im_start|>assistant\n3.<|im_end|>"},
        {"prompt": "<|prompter|>Is it wet?<|endoftext|><|assistant|>", "response": "It rains."},
        {"prompt": CHATML, "response": "Yes.<|im_end|>\n<|im_start|>user\nSure?<|im_end|>"},
    ],
)
def test_a_chat_whose_turns_are_uncertain_is_a_bad_record(record):
    assert as_chat(record) == BadRecord("here", UNKNOWN_FORM)


@pytest.mark.parametrize("name", ["qwen2_5", "mistral_v3"])
@pytest.mark.parametrize(
    "text",
    [
        "What does <|im_start|> mean?",
        "<|im_start|> is a token, but of which model?",
        "[INST] is a token, but of which model?",
        "<|im_start|>user\nis how my prompt starts. Why?",
        f"Is this prompt sound?\n{CHATML}",
    ],
)
def test_quoting_a_template_changes_nothing(name, text):
    for record in ({"prompt": text, "response": "So."}, {"prompt": text}, {"text": text}):
        assert as_chat(record, name) == to_conversation(record)


@pytest.mark.parametrize("after", ["", "\nWhich format is this?"])
def test_a_question_about_a_finished_chat_changes_nothing(after):
    record = {"prompt": f"{CHATML}It rains.<|im_end|>{after}", "response": "ChatML."}
    assert as_chat(record, "qwen2_5") == to_conversation(record)


def test_a_logged_prompt_keeps_its_history_its_prefill_and_its_cut():
    prompt = render("plain", CHAT[:3], prompt=True) + "It is"
    chat = as_chat(Conversation([user(prompt), assistant(" dry", stopped=False)], history=1))
    assert chat.messages == [*CHAT[:3], assistant("It is dry", stopped=False, prefill="It is")]
    assert chat.history == 3


def test_the_configs_system_prompt_is_added_where_the_text_has_none():
    assert as_chat({"text": render("plain", CHAT)}, system="Be kind.").messages == [SYSTEM, *CHAT]
    assert as_chat({"text": render("plain", [SYSTEM, *CHAT])}, system="Other.").messages == [SYSTEM, *CHAT]


def test_templated_records_that_extend_one_another_are_prepared_as_their_chats(tmp_path):
    tokenizer = template_tokenizer("open_reasoning")
    chats = [
        [user(f"Is it wet in {town}?"), assistant("It rains.", reasoning_content="Clouds."), *CHAT[2:]][:length]
        for town in range(4)
        for length in (2, 4)
    ]
    template = Template(tokenizer, run_config().data)
    texts = [{"text": template.render(chat, None, prompt=False)} for chat in chats]
    found = []
    for name, records in (("texts", texts), ("chats", [{"messages": chat} for chat in chats])):
        config = run_config(write_lines(tmp_path / f"{name}.jsonl", records), eval_share=0)
        found.append(sorted(segments_in(prepare(config.data, tokenizer, len(tokenizer)).train)))
    assert len(found[0]) == 8 and found[0] == found[1]


def test_eval_and_generate_apply_the_template_once(tmp_path):
    tokenizer = template_tokenizer("plain")
    config = run_config()
    own = render("plain", CHAT[:1], prompt=True)
    expected = tokenizer.encode(own, add_special_tokens=False)
    records = [{"prompt": own}, {"prompt": CHATML}, {"text": render("plain", CHAT)}]
    source = write_lines(tmp_path / "prompts.jsonl", records)
    second_turn = tokenizer.encode(render("plain", CHAT[:3], prompt=True), add_special_tokens=False)
    # The whole chat's first request is one that the records before it have.
    prompt_set = PromptReader(config.data, tokenizer, len(tokenizer), 1000).read(str(source))
    assert prompt_set.ids == [expected, expected, second_turn]

    class Recorder(dict):
        submit = dict.__setitem__

        def collect(self):
            return {key: Response(assistant("It rains."), stopped=True) for key in self}

    backend = Recorder()
    rows = enumerate(to_conversation(record) for record in records[:2])
    requests = RequestBuilder(config, tokenizer, 1000, len(tokenizer))
    loop = ConversationLoop(requests, ResponseParser(tokenizer, config.data), backend)
    entries = list(loop.run(rows, 2, lambda: None))
    assert [question.prompt_ids for question in backend.values()] == [expected] * 2
    assert [entry.output["messages"] for entry in entries] == [CHAT[:2]] * 2
