"""An answer is what the target would have written, under each kind of template, or else a bad record."""

import pytest

from ds_dflash.data.conversations.conversation import BadRecord, Conversation
from ds_dflash.data.tokens.segments import Segmenter
from ds_dflash.generation.backend import ResponseParser
from tests import tiny
from tests.data.helpers import KINDS, assistant, run_config, template_tokenizer, user
from tests.data.test_templates import CALL, FAMILIES, RESULT, TOOLS, served, trained

OTHER_CALL = {**CALL, "id": "bcdefghij", "function": {"name": "weather", "arguments": {"city": "Rome"}}}
WHY = {"reasoning_content": "Why"}
# What the target writes before its reasoning, between that and its text, and after its text.
MARKS = {
    "open_reasoning": ("", "\n</think>\n\n", "<|over|>"),
    "channels": ("<|on|>notes<|says|>", "<|sent|><|from|>assistant<|on|>reply<|says|>", "<|done|>"),
    "wrapped": ("", "<|PLAN_END|><|BODY|>", "<|BODY_END|><|YIELD|>"),
    "reasoning_part": ("[MUSE]", "[/MUSE]", "[STOP]"),
    "gptoss": ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>", "<|return|>"),
    "qwen3": ("<think>\n", "\n</think>\n\n", "<|im_end|>"),
    "lfm2_2_5_v4": ("<think>", "</think>", "<|im_end|>"),
}


def tokenise(tokenizer, messages, **data):
    config = run_config(row_tokens=8192, **data).data
    return Segmenter(tokenizer, config, len(tokenizer)).tokenise(Conversation(messages, TOOLS))


def written(name, *messages, **data):
    tokenizer = template_tokenizer(name)
    return [text for _, text in trained(tokenizer, tokenise(tokenizer, [user("Q"), *messages], **data))]


def refusal(name, *messages, **data):
    result = tokenise(template_tokenizer(name), [user("Q"), *messages], **data)
    assert isinstance(result, BadRecord)
    return result.reason


@pytest.mark.parametrize("name", MARKS)
def test_reasoning_and_text_keep_their_marks_after_a_tools_result(name):
    opening, middle, ending = MARKS[name]
    call = assistant("", tool_calls=[CALL], reasoning_content="Look")
    first, second = written(name, call, RESULT, assistant("Rain.", **WHY))
    assert first.startswith(f"{opening}Look") and "Oslo" in first
    assert second == f"{opening}Why{middle}Rain.{ending}"


@pytest.mark.parametrize("name", ["channels", "gptoss"])
def test_an_answer_that_rewrites_the_history_stands_behind_the_prompt_that_was_served(name):
    tokenizer = template_tokenizer(name)
    call = assistant("", tool_calls=[CALL], reasoning_content="Look", thinking="Look")
    messages = [user("Q"), call, RESULT, assistant("Rain.")]
    prompts, answers = zip(*trained(tokenizer, tokenise(tokenizer, messages)), strict=True)
    assert list(prompts) == served(tokenizer, messages, TOOLS)
    _, middle, ending = MARKS[name]
    assert answers[1] == f"{middle.partition('assistant')[2]}Rain.{ending}"


@pytest.mark.parametrize("name", ["plain", "open_reasoning", "wrapped", "reasoning_part", "qwen3", "glm5"])
def test_several_calls_and_the_text_beside_them_are_kept(name):
    (text,) = written(name, assistant("Looking.", tool_calls=[CALL, OTHER_CALL]))
    assert text.index("Looking.") < text.index("Oslo") < text.index("Rome")


@pytest.mark.parametrize("as_context", [False, True])
@pytest.mark.parametrize(
    ("name", "answer", "reason"),
    [
        ("channels", assistant("", tool_calls=[CALL, OTHER_CALL]), "several tool calls"),
        ("gptoss", assistant("", tool_calls=[CALL, CALL]), "several tool calls"),
        ("channels", assistant("Looking.", tool_calls=[CALL]), "text beside its tool call"),
        ("llama3_1", assistant("Looking.", tool_calls=[CALL]), "text beside its tool call"),
    ],
)
def test_a_part_that_the_template_leaves_out_makes_a_bad_record(name, answer, reason, as_context):
    answer = answer | {"weight": 0} if as_context else answer
    assert reason in refusal(name, answer, RESULT, assistant("Rain."))


@pytest.mark.parametrize("name", ["deepseekv3", "gemma4_v5"])
def test_a_later_answer_is_written_as_a_first_one_although_the_template_shows_it_otherwise(name):
    call = assistant("Looking.", tool_calls=[CALL])
    first, second, third = written(name, call, RESULT, assistant("Rain."), user("R"), call)
    assert third == first
    assert second == f"Rain.{FAMILIES[name][0]}"


def test_the_text_that_gemma_4_shows_after_a_tools_result_is_no_part_of_the_next_answer():
    messages = [assistant("Looking", tool_calls=[CALL]), RESULT, assistant("Rain.")]
    assert written("gemma4_v5", *messages, template_args={"enable_thinking": True})[1] == "<channel|>Rain.<turn|>"


def test_reasoning_that_the_prompt_opens_is_closed_although_there_is_none():
    assert written("wrapped", assistant("Rain.")) == ["<|PLAN_END|><|BODY|>Rain.<|BODY_END|><|YIELD|>"]
    (call,) = written("wrapped", assistant("", tool_calls=[CALL]))
    assert call.startswith("<|PLAN_END|><|ACT|>[")


@pytest.mark.parametrize(
    ("opening", "closing"), [("[THINK]", "[/THINK]"), ("<|begin_plan|>", "<|end_plan|>"), ("<|ponder|>", "<|/ponder|>")]
)
def test_a_mark_that_only_the_prompt_has_is_closed_by_its_partner_in_the_vocabulary(opening, closing):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.chat_template = tiny.TEMPLATE.replace("assistant\n", f"assistant\n{opening}")
    tokenizer.add_tokens([opening, closing])
    ((_, text),) = trained(tokenizer, tokenise(tokenizer, [user("Q"), assistant("Rain.", **WHY)]))
    assert text == f"Why{closing}Rain.<|end|>"


def test_reasoning_that_no_known_mark_closes_makes_a_bad_record():
    template = tiny.TEMPLATE.replace("assistant\n", "assistant\n<|thinking_now|>")
    assert "no mark is known to close it" in refusal("plain", assistant("Rain."), chat_template=template)


def test_reasoning_is_a_part_in_the_history_too():
    tokenizer = template_tokenizer("reasoning_part")
    result = tokenise(tokenizer, [user("Q"), assistant("Rain.", **WHY), user("R"), assistant("Sun.")])
    (segment,) = result.segments
    expected = "[FROM]user: Q[/FROM][MUSE]Why[/MUSE]Rain.[STOP][FROM]user: R[/FROM]Sun.[STOP]"
    assert tokenizer.decode(segment.tokens) == expected


@pytest.mark.parametrize(("name", "ending"), [("plain", "<|over|>"), ("lfm2", "<|im_end|>"), ("lfm2_v3", "<|im_end|>")])
def test_a_template_that_would_only_print_a_reasoning_part_is_not_given_one(name, ending):
    assert written(name, assistant("Rain.", **WHY)) == [f"Rain.{ending}"]


@pytest.mark.parametrize("name", MARKS)
def test_content_that_has_the_templates_marks_already_does_not_get_them_twice(name):
    opening, middle, ending = MARKS[name]
    whole = f"{opening}Why{middle}Rain.{ending}"
    assert written(name, assistant(whole)) == [whole]


def test_text_that_quotes_a_closing_tag_is_kept_whole():
    answer = assistant("The tag </think> closes it.", **WHY)
    (text,) = written("deepseek_r1_distill", answer)
    assert text.startswith("Why\n</think>\n\nThe tag </think> closes it.")


@pytest.mark.parametrize("name", MARKS)
def test_a_cut_reply_ends_where_its_text_ends(name):
    opening, middle, _ = MARKS[name]
    assert written(name, assistant("It is \n", stopped=False, **WHY)) == [f"{opening}Why{middle}It is \n"]
    assert written(name, assistant("", stopped=False, reasoning_content="Let me ")) == [f"{opening}Let me "]


@pytest.mark.parametrize("name", ["plain", "qwen3"])
def test_a_reply_that_is_cut_inside_its_inline_reasoning_gets_no_closing_tag(name):
    assert written(name, assistant("<think>\nLet me ", stopped=False)) == ["<think>\nLet me "]


def test_a_reply_that_is_cut_in_its_calls_is_a_bad_record():
    assert "cut off in or after a tool call" in refusal("plain", assistant("", tool_calls=[CALL], stopped=False))


@pytest.mark.parametrize("with_ids", [False, True])
@pytest.mark.parametrize("prefill", ["It is", "It is "])
@pytest.mark.parametrize("name", ["plain", *MARKS, "deepseekv3"])
def test_a_prefill_is_fed_as_a_server_feeds_it_and_not_supervised(name, prefill, with_ids):
    tokenizer = template_tokenizer(name)
    (plain,) = written(name, assistant("wet."))
    expected = plain[plain.index("wet.") :]
    ids = {"token_ids": tokenizer.encode(expected, add_special_tokens=False)} if with_ids else {}
    messages = [user("Q"), assistant(f"{prefill}wet.", prefill=prefill, **ids), user("R"), assistant("Dry.")]
    begun = [user("Q"), assistant(prefill)]
    fed = tokenizer.apply_chat_template(begun, TOOLS, continue_final_message=True)["input_ids"]
    first, second = trained(tokenizer, tokenise(tokenizer, messages))
    assert first == (fed, expected)
    assert second[0] == served(tokenizer, messages, TOOLS)[1]


@pytest.mark.parametrize(
    ("name", "answer", "expected"),
    [
        ("plain", assistant("Looking."), "Looking."),
        ("open_reasoning", assistant("Looking.", **WHY), "Why\n</think>\n\nLooking."),
        ("wrapped", assistant("Looking.", **WHY), "Why<|PLAN_END|><|BODY|>Looking.<|BODY_END|>"),
        ("reasoning_part", assistant("", **WHY), "[MUSE]Why[/MUSE]"),
        ("gptoss", assistant("", **WHY), "<|channel|>analysis<|message|>Why<|end|><|start|>assistant"),
    ],
)
def test_supervision_ends_before_masked_calls(name, answer, expected):
    masked = answer | {"tool_calls": [CALL], "calls_masked": True}
    first, second = written(name, masked, RESULT, assistant("Rain."))
    assert first == expected and "Rain." in second


@pytest.mark.parametrize("name", KINDS[1:])
def test_a_generated_reply_is_read_back_into_its_reasoning_and_text(name):
    tokenizer = template_tokenizer(name)
    opening, middle, ending = MARKS[name]
    (prompt,) = served(tokenizer, [user("Q"), assistant("")])
    ids = tokenizer.encode(f"{opening}Why{middle}Rain.{ending}", add_special_tokens=False)
    parser = ResponseParser(tokenizer, run_config().data)
    answer = parser.trim(parser.parse(ids, prompt, parser.stop_ids(frozenset())), prompt)
    assert answer.stopped and answer.message == assistant("Rain.", token_ids=ids, **WHY)
