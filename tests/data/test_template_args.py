"""Mistakes in ``data.template_args`` are named."""

from itertools import compress

import pytest
import yaml

from ds_dflash.data.prepare import prepare
from ds_dflash.data.template.chat_template import TemplateRejection, check_template_args, prompt_ids
from ds_dflash.errors import UserError
from tests.data.helpers import chat, run_config, segments_in, template_tokenizer, user, write_lines


def check(name, written):
    return check_template_args(template_tokenizer(name), run_config(template_args=yaml.safe_load(written)).data)


@pytest.mark.parametrize(
    ("name", "written", "message"),
    [
        ("qwen3", "{enable_thinking:false}", "'enable_thinking:false' is one key with no value.*space after the colon"),
        ("qwen3", "{enable_thinking: }", "'enable_thinking' has no value"),
        ("qwen3", "{enable_thinkng: false}", "does not read 'enable_thinkng'; did you mean 'enable_thinking'"),
        ("qwen3", "{enable-thinking: false}", "did you mean 'enable_thinking'"),
        ("qwen3_training", "{thinking: false}", "did you mean 'enable_thinking'"),
        ("deepseekv3_v6", "{enable_thinking: true}", "did you mean 'thinking'"),
        ("gptoss", "{reasoning_efort: low}", "did you mean 'reasoning_effort'"),
        ("qwen3", '{enable_thinking: "false"}', "'enable_thinking' is 'false', not a boolean.*write false"),
        ("qwen3", "{enable_thinking: 0}", "is 0, not a boolean"),
        ("gemma4_v5", '{enable_thinking: "False"}', "not a boolean"),
        ("glm5", '{enable_thinking: "off"}', "not a boolean"),
    ],
)
def test_a_mistake_that_changes_the_prompt_is_refused(name, written, message):
    with pytest.raises(UserError, match=f"data.template_args.*{message}"):
        check(name, written)


@pytest.mark.parametrize(
    ("name", "written", "warning"),
    [
        ("qwen3", "{enable_thinking: false}", None),
        ("gptoss", '{reasoning_effort: "off", model_identity: "No"}', None),
        ("gptoss", "{enable_thinking: false}", "does not read 'enable_thinking', so it has no effect"),
        ("qwen3", "{enable_thinking: false, thinking: false}", "does not read 'thinking'"),
        ("qwen3", '{enable_thinking: "true"}', "not a boolean; write true"),
    ],
)
def test_what_gives_the_prompt_that_was_meant_gets_at_most_a_warning(name, written, warning):
    assert [warning in note for note in check(name, written)] == [True] * bool(warning)


def test_rows_from_the_cache_come_with_the_warning_too(chats):
    tokenizer, config = template_tokenizer("llama3"), run_config(chats, template_args={"enable_thinking": False})
    for _ in range(2):
        assert "does not read 'enable_thinking'" in prepare(config.data, tokenizer, len(tokenizer)).notes[0]


@pytest.mark.parametrize("thinking", [True, False])
def test_a_rows_own_arguments_go_over_those_of_the_run(thinking):
    tokenizer, data = template_tokenizer("qwen3"), run_config(template_args={"enable_thinking": not thinking}).data
    served = tokenizer.apply_chat_template([user("Q")], add_generation_prompt=True, enable_thinking=thinking)
    assert prompt_ids(tokenizer, [user("Q")], None, data, {"enable_thinking": thinking}) == served["input_ids"]
    assert prompt_ids(tokenizer, [user("Q")], None, data) != served["input_ids"]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"enable_thinkng": False}, "did you mean 'enable_thinking'"),
        ({"enable_thinking": "false"}, "not a boolean"),
        ({"chat_template": "{{ 1 }}"}, "'chat_template' is set by the trainer"),
    ],
)
def test_a_mistake_in_a_rows_own_arguments_rejects_that_row(args, message):
    data = run_config(template_args={"enable_thinking": True}).data
    with pytest.raises(TemplateRejection, match=f"in its template arguments.*{message}"):
        prompt_ids(template_tokenizer("qwen3"), [user("Q")], None, data, args)


def test_each_row_is_trained_under_its_own_arguments(tmp_path):
    given = [{"enable_thinking": True}, {}, {"enable_thinkng": True}, {"colour": "red"}, {"colour": "blue"}]
    rows = [{**chat(f"Q{at}", "Up."), "chat_template_kwargs": args} for at, args in enumerate(given)]
    tokenizer, path = template_tokenizer("qwen3"), write_lines(tmp_path / "chats.jsonl", rows)
    config = run_config(path, template_args={"enable_thinking": False}, eval_share=0)
    prepared = prepare(config.data, tokenizer, len(tokenizer))
    answers = {
        tokenizer.decode(list(ids)).split()[1][:2]: tokenizer.decode(list(compress(ids, flags)))
        for ids, flags in segments_in(prepared.train)
    }
    assert answers == {"Q0": "<think>\n\n</think>\n\nUp.<|im_end|>"} | dict.fromkeys(
        ["Q1", "Q3", "Q4"], "Up.<|im_end|>"
    )
    skipped, unread = prepared.notes
    assert "line 3): in its template arguments" in skipped and "did you mean 'enable_thinking'" in skipped
    assert unread.startswith("In the template arguments of 2 records, the chat template does not read 'colour'")
