"""Whatever compares chats tells apart two that differ only in an image."""

import json
from types import SimpleNamespace

import pytest

from ds_dflash.data.conversations import read as reading
from ds_dflash.data.conversations.conversation import BadRecord, image_part, text_part, with_parts_as_content
from ds_dflash.data.conversations.read import Reservoir, SourceReader
from ds_dflash.data.files.sources import resolve
from ds_dflash.data.real_prompts import RealPrompts
from ds_dflash.data.rows.legacy import LEGACY_POLICY, without_image_columns
from ds_dflash.data.template.templated_text import UNKNOWN_FORM, TemplatedTextParser
from ds_dflash.data.tokens.continuations import ContinuationIndex, RecordLinks
from ds_dflash.data.tokens.tokenising import ResolvedSource
from ds_dflash.errors import UserError
from ds_dflash.generation.conversations import Result
from ds_dflash.generation.matching import PromptComparison
from ds_dflash.generation.prompt_file import PromptFile
from ds_dflash.images.urls import to_url
from tests import tiny
from tests.data.helpers import assistant, chat, png, run_config, to_conversation, user, write_lines

ANSWER = assistant("It shows a plain coloured field.")


def shown(colour, text="What is this?"):
    return user([image_part(to_url(png(colour))), text_part(text)])


def test_a_chat_continues_only_the_one_with_its_image():
    chats = [[shown("red"), ANSWER], [shown("blue"), ANSWER], [shown("blue"), ANSWER, user("Sure?"), assistant("Yes")]]
    records = [to_conversation(messages) for messages in chats]
    index = ContinuationIndex(records)
    assert [index.link(record)[1] for record in records] == [RecordLinks(-1, 0), RecordLinks(-1, 1), RecordLinks(1, -1)]


def test_prompts_are_held_out_by_their_image_and_are_no_examples(tmp_path):
    chats = [[shown((shade, 0, 0))] for shade in range(10)] + [[user("Hello")], [user("Look"), shown("red")]]
    data = run_config(None, prompts=str(write_lines(tmp_path / "a.jsonl", [{"messages": each} for each in chats]))).data
    real = RealPrompts(data, tiny.byte_tokenizer())
    assert sum(real.is_held_out(to_conversation(messages)) for messages in chats) == 2
    real = RealPrompts(data.model_copy(update={"eval_share": 0}), tiny.byte_tokenizer())
    assert [example.turns for example in real.examples()] == [["Hello"]]


def test_a_rendered_chat_does_not_lose_its_images():
    parser = TemplatedTextParser(tiny.byte_tokenizer(), run_config().data)
    plain = to_conversation([shown("red")])
    rendered = to_conversation([shown("red", "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n")])
    assert parser.as_chat(plain) == plain and parser.as_chat(rendered).reason == UNKNOWN_FORM


def test_the_sample_of_prompts_is_smaller_if_they_are_large(monkeypatch):
    monkeypatch.setattr(reading, "_SAMPLE_BYTES", 100)
    sample = Reservoir()
    for number in range(1000):
        sample.offer(number, 10)
    assert len(sample.items) == 10 and max(sample.items) > 500


def test_a_changed_image_is_a_changed_prompt(tmp_path):
    source = str(write_lines(tmp_path / "a.jsonl", [{"prompt": "<image>\nQ", "image": "a.png"}]))
    requests = SimpleNamespace(tokenizer_id="id", build=lambda *_: None)

    def with_image(colour):
        (tmp_path / "a.png").write_bytes(png(colour))
        prompts = PromptFile(source, run_config().data)
        return prompts, PromptComparison(prompts, requests, None, served=False)

    def output(question):
        return {"messages": [question, ANSWER], "tokenizer": "id"}

    red, comparison = with_image("red")
    answered = output(with_parts_as_content(red.sample[0].messages[0]))
    result = Result(0, json.loads(json.dumps(answered)), {}, None)
    out = write_lines(tmp_path / "out.jsonl", [answered])
    assert comparison.is_generated_file(out) and comparison.is_exact(result) and not comparison.find_mismatch(out)

    blue, comparison = with_image("blue")
    assert blue.digest != red.digest and not comparison.is_exact(result) and comparison.find_mismatch(out)
    with pytest.raises(UserError, match="or one of its images changed"):
        red.require_unchanged()

    # Earlier releases answered the text alone.
    assert not comparison.find_mismatch(write_lines(out, [output(user("<image>\nQ"))]))
    assert comparison.find_mismatch(write_lines(out, [output(user("<image>\nOther"))]))


def test_rows_are_rebuilt_from_the_records_as_earlier_releases_read_them(tmp_path):
    records = [{"messages": [shown("red"), ANSWER]}, chat("<image>Q", "A") | {"image": "a.png"}]
    path = str(write_lines(tmp_path / "a.jsonl", records))
    (source,) = without_image_columns([ResolvedSource(path, resolve(path), {})])
    reader = SourceReader(source.parts, run_config().data, source.columns)
    skipped, kept = (LEGACY_POLICY.as_chat(None, record) for record in reader)
    assert isinstance(skipped, BadRecord) and kept.messages == [user("<image>Q"), assistant("A")]
