"""Real chat templates: what is supervised, and what stands before it."""

import json
from itertools import groupby

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from ds_dflash.data.prepare import prepare
from ds_dflash.data.template.chat_template import TemplateRejection, prompt_ids, tokenizer_id
from ds_dflash.data.tokens.segments import Segmenter
from ds_dflash.errors import UserError
from tests import tiny
from tests.data.helpers import assistant, chat, run_config, template_tokenizer, to_conversation, user

DEEPSEEK_END = "<\uff5cend\u2581of\u2581sentence\uff5c>"
# Each template, with the tokens that end an answer and a tool call, and the arguments that turn thinking on.
FAMILIES = {
    "qwen3": ("<|im_end|>", "<|im_end|>", {}),
    "qwen3_6": ("<|im_end|>", "<|im_end|>", {}),
    "llama3_1": ("<|eot_id|>", "<|eot_id|>", None),
    "gemma3": ("<end_of_turn>", None, None),
    "gemma4_v5": ("<turn|>", "<|tool_response>", {"enable_thinking": True}),
    "gptoss": ("<|return|>", "<|call|>", {}),
    "deepseekv3": (DEEPSEEK_END, DEEPSEEK_END, {}),
    "deepseekv3_v6": (DEEPSEEK_END, DEEPSEEK_END, {"thinking": True}),
    "deepseek_r1_distill": (DEEPSEEK_END, None, {}),
    "deepseekv4_1_flash": (DEEPSEEK_END, DEEPSEEK_END, {}),
    "glm4moe": ("<|user|>", "<|observation|>", {}),
    "glm5": ("<|user|>", "<|observation|>", {}),
    "mistral": ("</s>", None, None),
    "mistral_medium_3_5": ("</s>", "</s>", {}),
    "phi3": ("<|end|>", None, None),
    "cohere2": ("<|END_OF_TURN_TOKEN|>", None, None),
    "llama3_1_v2": ("<|eot_id|>", None, None),
}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "SCHEMA", "parameters": PARAMETERS}}]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
RESULT = {"role": "tool", "name": "weather", "tool_call_id": "abcdefghi", "content": "RESULT"}


def thought(number):
    return assistant(f"Answer{number}", **dict.fromkeys(("reasoning_content", "reasoning", "thinking"), f"Why{number}"))


def tokenise(tokenizer, row, **data):
    segmenter = Segmenter(tokenizer, run_config(**data).data, len(tokenizer))
    return segmenter.tokenise(segmenter.templated.as_chat(to_conversation(row)))


def trained(tokenizer, result):
    """For each answer, the ids before it in its segment, and its text."""
    found = []
    for segment in result.segments:
        for flag, run in groupby(range(len(segment.tokens)), segment.supervised.__getitem__):
            places = list(run)
            if flag:
                found.append(
                    (segment.tokens[: places[0]], tokenizer.decode(segment.tokens[places[0] : places[-1] + 1]))
                )
    return found


def served(tokenizer, messages, tools=None, **args):
    """The prompt for each answer, straight from transformers."""
    return [
        tokenizer.apply_chat_template(messages[:index], tools, add_generation_prompt=True, **args)["input_ids"]
        for index, message in enumerate(messages)
        if message["role"] == "assistant"
    ]


@pytest.mark.parametrize("inline", [False, True], ids=["field", "tags"])
@pytest.mark.parametrize("name", FAMILIES)
def test_answers_with_reasoning_stand_behind_their_serving_prompts(name, inline):
    end, _, thinking = FAMILIES[name]
    tokenizer, args = template_tokenizer(name), thinking or {}
    messages = [{"role": "system", "content": "SYSTEM"}]
    for number in range(3):
        tagged = assistant(f"<think>\nWhy{number}\n</think>\n\nAnswer{number}")
        messages += [user(f"QUESTION{number}"), tagged if inline else thought(number)]
    result = tokenise(tokenizer, {"messages": messages}, template_args=args)
    prompts, answers = zip(*trained(tokenizer, result), strict=True)
    assert list(prompts) == served(tokenizer, messages, **args)
    reasons = inline or thinking is not None
    assert result.dropped_reasoning == (not reasons)
    for number, (prompt, answer) in enumerate(zip(prompts, answers, strict=True)):
        assert (answer.count(f"Why{number}"), answer.count("Why")) == (reasons, reasons)
        assert answer.count("Answer") == answer.count(f"Answer{number}") == answer.count(end) == 1
        assert answer.endswith(end)
        assert "QUESTION" not in answer and "SYSTEM" not in answer
        turn = tokenizer.decode(prompt).rpartition(f"QUESTION{number}")[2] + answer
        assert turn.count("<think>") == turn.count("</think>") <= 1


@pytest.mark.parametrize("name", [name for name, (_, call_end, _) in FAMILIES.items() if call_end])
def test_tool_calls_are_supervised_and_their_results_are_not(name):
    (end, call_end, _), tokenizer = FAMILIES[name], template_tokenizer(name)
    messages = [user("QUESTION"), assistant("", tool_calls=[CALL]), RESULT, thought(1), user("QUESTION"), thought(2)]
    found = trained(tokenizer, tokenise(tokenizer, {"messages": messages, "tools": TOOLS}, row_tokens=8192))
    prompts, answers = zip(*found, strict=True)
    if name.startswith("deepseekv3"):
        as_text = {**CALL, "function": {"name": "weather", "arguments": json.dumps({"city": "Oslo"})}}
        messages[1] = assistant("", tool_calls=[as_text])
    assert list(prompts) == served(tokenizer, messages, TOOLS)
    assert "weather" in answers[0] and "Oslo" in answers[0] and answers[0].endswith(call_end)
    assert answers[1].endswith(f"Answer1{end}") and answers[2].endswith(f"Answer2{end}")
    assert not any(word in answer for answer in answers for word in ("QUESTION", "RESULT", "SCHEMA"))


@pytest.mark.parametrize("name", [name for name, (_, call_end, _) in FAMILIES.items() if not call_end])
def test_a_conversation_ends_before_a_call_that_the_template_cannot_show(name):
    tokenizer = template_tokenizer(name)
    messages = [user("Q"), assistant("First"), user("Q"), assistant("", tool_calls=[CALL]), RESULT, assistant("Last")]
    result = tokenise(tokenizer, {"messages": messages})
    ((_, answer),) = trained(tokenizer, result)
    assert "First" in answer and result.ended_at_call


@pytest.mark.parametrize(
    ("name", "thinking", "expected"),
    [
        ("qwen3", True, "<think>\nWhy0\n</think>\n\nAnswer0<|im_end|>"),
        ("qwen3", False, "Answer0<|im_end|>"),
        ("qwen3_6", True, "Why0\n</think>\n\nAnswer0<|im_end|>"),
        ("qwen3_6", False, "Answer0<|im_end|>"),
        ("glm5", True, "Why0</think>Answer0<|user|>"),
        ("glm5", False, "Answer0<|user|>"),
    ],
)
def test_thinking_on_and_off(name, thinking, expected):
    tokenizer, messages, args = template_tokenizer(name), [user("Q"), thought(0)], {"enable_thinking": thinking}
    result = tokenise(tokenizer, {"messages": messages}, template_args=args)
    (prompt,) = served(tokenizer, messages, **args)
    assert trained(tokenizer, result) == [(prompt, expected)]
    assert result.dropped_reasoning == (not thinking)
    assert prompt_ids(tokenizer, messages[:1], None, run_config(template_args=args).data) == prompt


@pytest.mark.parametrize(("name", "segments"), [("qwen3", 2), ("llama3_1", 1), ("gemma3", 1)])
def test_only_a_rewritten_turn_starts_a_segment(name, segments):
    row = {"messages": [user("Q"), thought(0), user("Q"), thought(1)]}
    assert len(tokenise(template_tokenizer(name), row).segments) == segments


@pytest.mark.parametrize("name", ["gemma4", "gemma4_v5", "gemma4_v6", "gemma4_v10"])
@pytest.mark.parametrize("thinking", [True, False])
def test_gemma_4s_thought_is_supervised_inline_or_from_a_field_if_thinking_is_on(name, thinking):
    tokenizer, args = template_tokenizer(name), {"enable_thinking": thinking}
    why = "<|channel>thought\nKeys hang by the door.\n<channel|>"
    answers = [assistant(f"{why}On the hook."), assistant("On the hook.", reasoning_content="Keys hang by the door.")]
    messages = [user("Where are the keys?"), answers[0], user("And the spare ones?"), answers[1]]
    result = tokenise(tokenizer, {"messages": messages}, template_args=args)
    expected = f"{why * thinking}On the hook.<turn|>"
    assert trained(tokenizer, result) == [(prompt, expected) for prompt in served(tokenizer, messages, **args)]
    assert result.dropped_reasoning == (not thinking)


@pytest.mark.parametrize(("content", "expected"), [("Rain.", "<channel|>Rain."), ("Wet.<channel|>Rain.", None)])
def test_a_thought_that_gemma_4s_prompt_opens_after_a_tool_result_is_closed(content, expected):
    tokenizer = template_tokenizer("gemma4_v5")
    row = {"messages": [user("Q"), assistant("", tool_calls=[CALL]), RESULT, assistant(content)], "tools": TOOLS}
    prompt, answer = trained(tokenizer, tokenise(tokenizer, row, template_args={"enable_thinking": True}))[-1]
    assert tokenizer.decode(prompt).endswith("<|channel>thought\n")
    assert answer == f"{expected or content}<turn|>"


def test_gemma_4s_rows_are_not_taken_from_a_cache_that_lacks_its_thoughts(chats, monkeypatch):
    tokenizer = template_tokenizer("gemma4_v5")
    now = prepare(run_config(chats).data, tokenizer, len(tokenizer)).folder
    monkeypatch.setattr("ds_dflash.data.cache.THOUGHT_CLOSING", "unknown to the first release")
    assert prepare(run_config(chats).data, tokenizer, len(tokenizer)).folder != now


def test_generated_ids_that_run_past_the_templates_end_of_turn_are_cut_there():
    tokenizer = template_tokenizer("qwen2_5")
    ids = tokenizer.encode("Yes<|im_end|>\n<|im_start|>user\nMore</s>")
    result = tokenise(tokenizer, {"messages": [user("Q"), assistant("Yes", token_ids=ids)]})
    assert [text for _, text in trained(tokenizer, result)] == ["Yes<|im_end|>"]


def test_a_real_tokenizer_gives_the_templates_own_ids():
    tokenizer = AutoTokenizer.from_pretrained(tiny.SMOLLM)
    messages = [user("Hi"), assistant("Hello there."), user("2+2?"), assistant("It is 4.")]
    result = tokenise(tokenizer, {"messages": messages})
    # The template ends with a line break that the model does not write.
    assert [segment.tokens for segment in result.segments] == [
        tokenizer.apply_chat_template(messages)["input_ids"][:-1]
    ]
    assert [text for _, text in trained(tokenizer, result)] == ["Hello there.<|im_end|>", "It is 4.<|im_end|>"]
    # Together, the prompt's line break and the answer's would be one token.
    messages = [user("Hi"), assistant("\n\nHello")]
    found = trained(tokenizer, tokenise(tokenizer, {"messages": messages}))
    assert found == [(*served(tokenizer, messages), "\n\nHello<|im_end|>")]


def test_sentencepiece_puts_no_space_before_an_answer():
    core = Tokenizer(models.BPE({letter: index for index, letter in enumerate("\u2581\naeinrstu")}, []))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    core.add_special_tokens(["<|start|>", "<|end|>"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, chat_template=tiny.TEMPLATE)
    (segment,) = tokenise(tokenizer, chat("it", "sun")).segments
    assert tokenizer.convert_ids_to_tokens(segment.tokens[segment.supervised.index(1) :]) == [*"sun", "<|end|>"]


def test_generated_ids_are_used_as_they_are():
    tokenizer = tiny.byte_tokenizer()
    a, b = tokenizer.convert_tokens_to_ids(["a", "b"])
    # One answer was cut before its stop token, and the other's ids are not those of its text.
    messages = [user("Q"), assistant("ab", token_ids=[a, b]), user("Q"), assistant("text", token_ids=[b, a, 257])]
    result = tokenise(tokenizer, {"messages": messages, "tokenizer": tokenizer_id(tokenizer)})
    assert trained(tokenizer, result) == list(zip(served(tokenizer, messages), ["ab", "ba<|end|>"], strict=True))
    with pytest.raises(UserError, match=r"here: its token ids are from another tokenizer.*ds-dflash generate"):
        tokenise(template_tokenizer("qwen3"), {"messages": messages, "tokenizer": tokenizer_id(tokenizer)})


def test_a_greeting_and_an_answer_of_weight_zero_are_not_supervised():
    tokenizer = tiny.byte_tokenizer()
    messages = [assistant("Welcome"), user("Q"), assistant("Poor", weight=0), user("Q"), assistant("Good")]
    assert [text for _, text in trained(tokenizer, tokenise(tokenizer, {"messages": messages}))] == ["Good<|end|>"]


def test_plain_text_is_supervised_from_its_second_token_to_its_end():
    tokenizer = tiny.byte_tokenizer()
    assert [text for _, text in trained(tokenizer, tokenise(tokenizer, {"text": "hello"}))] == ["ello<|end|>"]


def test_a_template_from_a_file_with_no_control_tokens(tmp_path):
    tokenizer, path = tiny.byte_tokenizer(), tmp_path / "chat.jinja"
    path.write_text(
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}{{ 'assistant:' * add_generation_prompt }}"
    )
    ((prompt, answer),) = trained(tokenizer, tokenise(tokenizer, chat("Q", "A"), chat_template=str(path)))
    assert (tokenizer.decode(prompt), answer) == ("user: Q\n\nassistant:", " A<|end|>")


def test_a_rejection_is_one_bad_row():
    tokenizer, messages = template_tokenizer("mistral"), [user("Q"), user("Q")]
    with pytest.raises(TemplateRejection, match="must alternate"):
        prompt_ids(tokenizer, messages, None, run_config().data)
    assert "must alternate" in tokenise(tokenizer, {"messages": [*messages, assistant("A")]}).reason


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "no chat template"),
        ("{% for %}", "not valid Jinja"),
        ("{{ 1 }}", "does not show"),
        ("no.jinja", "cannot read"),
    ],
)
def test_a_missing_or_broken_template_stops_the_run(template, message):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.chat_template = None
    with pytest.raises(UserError, match=message):
        tokenise(tokenizer, chat("Q", "A"), chat_template=template)


@pytest.mark.parametrize(
    "row",
    [{"text": "ab" * 50_000}, chat("Q", "ab" * 50_000), {"messages": [user("Q"), assistant("abab")] * 5000}],
    ids=["text", "answer", "turns"],
)
def test_work_on_a_huge_conversation_stops_near_the_end_of_the_row(row):
    tokenizer, sizes = tiny.byte_tokenizer(), []

    def counting(self, texts, **options):
        sizes.extend(map(len, texts))
        return PreTrainedTokenizerFast.__call__(self, texts, **options)

    # A tokenizer with code of its own is always called through that.
    tokenizer.__class__ = type("Counting", (PreTrainedTokenizerFast,), {"__call__": counting})
    result = tokenise(tokenizer, row, row_tokens=50)
    assert result.truncated and [len(segment.tokens) for segment in result.segments] == [50]
    assert 0 < sum(sizes) < 5000
