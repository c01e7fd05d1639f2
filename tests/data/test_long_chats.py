"""The short cuts for long chats give what rendering and tokenising each whole prompt gives, and save the work."""

import random

import pytest
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from ds_dflash.data.conversations.conversation import BadRecord, Conversation
from ds_dflash.data.template.answer_text import AnswerRenderer, UnsupportedToolCall, read_answer_form
from ds_dflash.data.template.chat_template import Template, TemplateRejection, encode
from ds_dflash.data.tokens.incremental import PieceEncoder
from ds_dflash.data.tokens.segments import Segmenter
from tests import tiny
from tests.data.helpers import assistant, run_config, template_tokenizer, user
from tests.data.random_chats import TOOLS, random_chat


def plainly(tokenizer, data, messages, tools):
    """The segments by their definition, or None for a bad row."""
    template, form, segments = Template(tokenizer, data), read_answer_form(tokenizer, data), []
    answers = AnswerRenderer(template, tokenizer)
    for index, message in enumerate(messages):
        history = messages[:index]
        if message["role"] != "assistant" or message.get("weight") == 0 or all(m["role"] != "user" for m in history):
            continue
        try:
            prompt = template.render(history, tools, prompt=True)
            for earlier in () if "token_ids" in message else history:
                answers.require_calls_shown(earlier, tools)
            text = "" if "token_ids" in message else answers.text(history, message, tools, prompt).written
        except UnsupportedToolCall:
            break
        except TemplateRejection:
            return None
        ids, together, alone = encode(tokenizer, [prompt, prompt + text, text])
        answer = together[len(ids) :] if together[: len(ids)] == ids else alone
        answer = form.turn(message["token_ids"]) if "token_ids" in message else answer
        known = segments.pop()[1] if segments and ids[: len(segments[-1][0])] == segments[-1][0] else b""
        segments.append((ids + answer, known.ljust(len(ids), b"\0") + b"\1" * len(answer)))
    cut = [(ids, mask[: data.row_tokens].rstrip(b"\0")) for ids, mask in segments]
    return [(ids[: len(mask)], mask) for ids, mask in cut if b"\1\1" in mask]


def assert_plain(tokenizer, chats, **data):
    data = run_config(**{"row_tokens": 100_000, **data}).data
    segmenter = Segmenter(tokenizer, data, len(tokenizer))
    for chat in chats:
        result = segmenter.tokenise(Conversation(**chat))
        found = None if isinstance(result, BadRecord) else [(part.tokens, part.supervised) for part in result.segments]
        assert found == plainly(tokenizer, data, chat["messages"], chat.get("tools"))


def turns(count):
    return [message for turn in range(count) for message in (user(f"Question {turn}"), assistant(f"Answer {turn}"))]


@pytest.mark.parametrize(
    "name",
    ["qwen2_5", "qwen3", "llama3_1", "gemma3", "gemma4_v2", "gptoss", "deepseekv3", "glm4moe", "mistral_v3", "phi3"],
)
def test_random_chats_under_real_templates(name):
    rng, tokenizer = random.Random(name), template_tokenizer(name)
    for thinking in (True, False):
        chats = [random_chat(rng, tokenizer, count) for count in (1, 3, 6, 10)]
        assert_plain(tokenizer, chats, template_args={"enable_thinking": thinking})


def test_random_chats_with_a_real_tokenizer():
    rng, tokenizer = random.Random(0), AutoTokenizer.from_pretrained(tiny.SMOLLM)
    assert_plain(tokenizer, [random_chat(rng, tokenizer, rng.randint(1, 12)) for _ in range(20)])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("{{ m.role }}", "{{ m.role }} {{ loop.index }}"),
        ("{{ m.role }}", "{{ m.role }}{{ '!' if loop.index > 16 }}"),
        ("{{ m.content }}", "{{ m.content if loop.revindex < 16 }}"),
        ("{% for m", "{{ 'Long' if messages | length > 16 }}{% for m"),
        ("{% for m", "{{ raise_exception('Too long') if messages | length > 16 }}{% for m"),
        ("{% for m", "{{ raise_exception('Gap') if messages[2] and 'Question 1' != messages[2].content }}{% for m"),
    ],
    ids=["numbered", "late mark", "forgets", "late header", "late rejection", "rejects a gap"],
)
def test_templates_that_go_by_the_middle_of_the_chat(old, new):
    template = tiny.TEMPLATE.replace(old, new)
    assert_plain(tiny.byte_tokenizer(), [{"messages": turns(14)}], chat_template=template)


def test_a_chat_that_is_cut_is_confirmed_too():
    numbered = tiny.TEMPLATE.replace("{{ m.role }}", "{{ m.role }}{{ '!' if loop.index > 16 }}")
    assert_plain(tiny.byte_tokenizer(), [{"messages": turns(60)}], chat_template=numbered, row_tokens=500)


def test_a_last_answer_that_drops_the_reasoning_of_a_call_long_before():
    messages = [user("Q")]
    for step in range(11):
        call = {"id": "a", "type": "function", "function": {"name": "clock", "arguments": {"city": "Oslo"}}}
        why = {"reasoning_content": "Why"} if step == 1 else {}
        messages += [assistant("", tool_calls=[call], **why), {"role": "tool", "content": "Noon"}]
    messages.append(assistant("Noon.", reasoning_content="So"))
    assert_plain(template_tokenizer("gptoss"), [{"messages": messages, "tools": TOOLS}])


def test_a_mark_of_thinking_in_the_middle_of_the_chat():
    messages = [*turns(1), user("<|think|>"), *turns(12)[1:]]
    messages[-5]["reasoning_content"] = "Why"
    assert_plain(template_tokenizer("gemma4_v2"), [{"messages": messages}])


@pytest.mark.parametrize("seed", range(60))
def test_pieces_give_the_ids_of_the_whole_whatever_the_added_tokens(seed):
    rng = random.Random(seed)
    letters = [*"<>ab \n\u2581\u0120\u010a"]
    merges = [(first, second) for first in letters for second in letters if rng.random() < 0.3]
    core = Tokenizer(models.BPE({text: at for at, text in enumerate([*letters, *map("".join, merges)])}, merges))
    core.normalizer = rng.choice(
        [None, normalizers.Sequence([]), normalizers.Strip(), normalizers.Prepend("\u2581"), normalizers.NFC()]
    )
    core.pre_tokenizer = rng.choice(
        [None, pre_tokenizers.Metaspace(prepend_scheme="first"), pre_tokenizers.Metaspace(), pre_tokenizers.ByteLevel()]
    )
    added = rng.sample(["<a>", "<b>", "<ab>", "<a>b", "b<", "><", "<a<", "\n\n", "ab", " <"], 4)
    flags = ("lstrip", "rstrip", "single_word", "normalized", "special")
    core.add_tokens([AddedToken(text, **{flag: rng.random() < 0.25 for flag in flags}) for text in added])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, split_special_tokens=rng.random() < 0.1)
    encoder = PieceEncoder(tokenizer, "".join(added))
    known = {}
    for _ in range(100):
        text = "".join(rng.choices([*added, *"<>ab \n"], k=rng.randint(0, 12)))
        assert [encoder.encode(text)] == [encoder.encode_reusing(text, known)] == encode(tokenizer, [text]), text
        assert sum(map(len, known)) <= len(text)


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "gemma3", "mistral", "phi3"])
def test_ten_times_the_turns_are_about_ten_times_the_work(name, monkeypatch):
    tokenizer, rendered, encoded = template_tokenizer(name), [], []
    render, encode = Template.render, PieceEncoder.encode
    monkeypatch.setattr(Template, "render", lambda *a, **k: rendered.append(len(a[1])) or render(*a, **k))
    monkeypatch.setattr(PieceEncoder, "encode", lambda *a: encoded.append(len(a[1])) or encode(*a))
    segmenter, work = Segmenter(tokenizer, run_config(row_tokens=100_000).data, len(tokenizer)), []
    for count in (20, 200):
        assert len(segmenter.tokenise(Conversation(turns(count))).segments) == 1
        work.append((sum(rendered), sum(encoded)))
        rendered.clear(), encoded.clear()
    assert all(long <= 12 * short for short, long in zip(*work, strict=True))
