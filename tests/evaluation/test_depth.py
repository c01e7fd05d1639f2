"""Accepted length by depth, requests that are made deep, and the bounds on a deep proof."""

import json
import random

import numpy as np
import pytest

import ds_dflash
from ds_dflash.config.evaluation import validate_options
from ds_dflash.decoding.cache_sizing import NoRoomForCache
from ds_dflash.decoding.sampling import GREEDY
from ds_dflash.decoding.scheduler import Request, Round
from ds_dflash.errors import UserError
from ds_dflash.evaluation.by_depth import figures_by_depth
from ds_dflash.evaluation.comparison import Comparison
from ds_dflash.evaluation.deepening import Deepener
from ds_dflash.evaluation.intervals import length_interval
from ds_dflash.evaluation.report_table import show_tables
from ds_dflash.evaluation.report_upload import report_metrics
from ds_dflash.evaluation.speed import Pace
from ds_dflash.evaluation.timed_contexts import TimedContexts
from ds_dflash.evaluation.workload import Workload, target_of
from ds_dflash.run.proof_bounds import MEAN_PROMPT_TOKENS, within_budget
from tests import tiny
from tests.evaluation.test_command import write_rows
from tests.saved_drafters import export, make_drafter


def decoded(key, prompt_tokens, produced=(1,)):
    rounds = [Round([0] * 3, count - 1, count) for count in produced]
    return Request(key, [key] * (prompt_tokens + 1 + sum(produced)), prompt_tokens, 99, random.Random(), rounds)


def chat(question, answer=None, system=None):
    turns = {"system": system, "user": question, "assistant": answer}
    return {"messages": [{"role": role, "content": text} for role, text in turns.items() if text]}


@pytest.fixture
def deepener(tiny_target, tmp_path):
    def make(*records, depth=300, **more):
        path = write_rows(tmp_path / "chats.jsonl", *records)
        given = {"target": tiny_target(), "drafter": "unused", "prompts": path, "max_new_tokens": 4, "depth": depth}
        options = validate_options(given | more)
        workload = Workload(options, target_of(options))

        def answer(prompts):
            return [{"role": "assistant", "content": "written"}] * len(prompts)

        return Deepener(workload.prompt_sets[str(path)], workload.reader, answer, 0)

    return make


def test_a_round_counts_at_the_depth_of_its_anchor():
    drafted = [decoded(0, 3000, [1, 1]), decoded(1, 505, [4, 2, 1, 3]), decoded(2, 10, [4]), decoded(3, 1500, [])]
    keys = "first_depth", "last_depth", "deepest", "requests", "rounds", "accepted_length"
    assert [tuple(each[key] for key in keys) for each in figures_by_depth(drafted, "abcd", 3)] == [
        (0, 511, 511, 2, 4, 11 / 4),
        (512, 1023, 512, 1, 1, 3),
        (2048, 4095, 3001, 1, 2, 1),
    ]


def test_a_request_is_asked_behind_the_others_with_their_answers(deepener):
    records = chat("first", "logged", "Be brief."), chat("second"), chat("second"), chat("x" * 400, "long")
    made = deepener(*records)
    prompts = made.at(300).prompts
    for record, prompt in zip(records[:3], prompts, strict=False):
        question = next(each for each in record["messages"] if each["role"] == "user")
        assert prompt.messages[-1] == question and question not in prompt.messages[:-1]
        text = tiny.byte_tokenizer().apply_chat_template(prompt.messages, add_generation_prompt=True, tokenize=False)
        assert tiny.byte_tokenizer().decode(prompt.ids) == text and len(prompt.ids) >= 300
    assert [each["role"] for each in prompts[0].messages[:3]] == ["system", "user", "assistant"]
    assert len(prompts[3].messages) == 1 and len(made.with_copies_at([300]).prompts) == 4 + 3
    texts = [each["content"] for each in made.at(900).prompts[3].messages[:-1]]
    assert set(zip(texts[::2], texts[1::2], strict=True)) == {("first", "logged"), ("second", "written")}


def test_a_depth_is_just_reached_and_never_overflows_the_context(deepener):
    made = deepener(*(chat(f"q{number}", "a") for number in range(10, 30)))
    turn = len(made.at(100).prompts[0].ids) - len(made.at(1).prompts[0].ids)
    assert all(200 <= len(each.ids) < 200 + turn for each in made.at(200).prompts)
    assert all(1020 - turn < len(each.ids) <= 1020 for each in made.at(1020).prompts)
    assert ["repeat" in str(made.at(depth).notes) for depth in (200, 1020)] == [False, True]


@pytest.mark.parametrize(
    ("records", "depth", "message"),
    [
        ([chat("a"), chat("b")], 1021, "at most 1,020"),
        ([chat("a"), {"text": "b"}], 300, "line 2 has no such turn"),
        ([chat("a")], 300, "only one of"),
        ([chat("a"), chat("a")], 300, "the other conversations ask the same"),
    ],
)
def test_requests_that_cannot_be_made_deep_are_refused(deepener, records, depth, message):
    with pytest.raises(UserError, match=message):
        deepener(*records, depth=depth).at(depth)


def test_a_template_that_forgets_earlier_turns_is_named(deepener, tmp_path):
    (tmp_path / "last.jinja").write_text("{% set messages = messages[-1:] %}" + tiny.TEMPLATE)
    with pytest.raises(UserError, match="leaves earlier turns out"):
        deepener(chat("a"), chat("b"), chat_template=str(tmp_path / "last.jinja")).at(100)


def test_eval_reports_each_depth(tiny_target, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(Comparison, "_timer", lambda *_: Pace(10))
    path = write_rows(tmp_path / "chats.jsonl", chat("a"), chat("b", "c"))
    drafter = export(make_drafter(), tmp_path / "drafter")
    report = ds_dflash.evaluate(tiny_target(), drafter, path, depth=600, max_new_tokens=4)
    assert [(each["first_depth"], each["requests"]) for each in report.by_depth] == [(0, 2), (512, 2)]
    assert sum(each["rounds"] for each in report.by_depth) == report.rounds and report.lossless
    assert report_metrics(report)["accepted_length_from_depth_000512"] == report.by_depth[1]["accepted_length"]
    show_tables([report])
    assert "512 to 1,023" in capsys.readouterr().out


def test_a_timed_batch_spans_the_depths_and_only_its_longest_are_cut():
    drafted = [decoded(key, tokens) for key, tokens in enumerate([9000, 100, 300, 5000, 200])]

    def lengths(size, budget):
        return list(map(len, TimedContexts(drafted, budget).batch(size)))

    assert lengths(1, 2600) == [300]
    assert lengths(5, None) == lengths(5, 14600) == [100, 200, 300, 5000, 9000]
    assert lengths(5, 2600) == [100, 200, 300, 1000, 1000]
    assert lengths(5, 10) == [100, 200, 256, 256, 256]


@pytest.mark.slow
def test_deep_contexts_are_cut_until_the_cache_holds_the_batch(target_model):
    def figures(timed_tokens):
        prompts = [[number] * 600 for number in (1, 2)]
        options = {"engine_options": {"cache_tokens": 1024}, "timed_tokens": timed_tokens}
        comparison, drafter = Comparison(target_model(), prompts, 12, (), GREEDY, 0, **options), make_drafter()
        drafted = comparison.decode(drafter, None)
        return [comparison.figures(drafter, drafted, size, "greedy") for size in (1, 2)]

    assert [each["context_limit"] for each in figures(10**6)] == [None, 302]
    with pytest.raises(NoRoomForCache):
        figures(None)


def test_progress_is_reported_within_a_deep_prompt(target_model, monkeypatch):
    monkeypatch.setattr("ds_dflash.decoding.engine.PREFILL_TOKENS", 100)
    shown = []
    comparison = Comparison(target_model(), [[1] * 450], 2, (), GREEDY, 0, progress=lambda *each: shown.append(each))
    drafter = make_drafter()
    drafted = comparison.decode(drafter, None)
    # Five passes of prefill and one round.
    assert shown == [("Decoding with drafts of 3: response", done, 1) for done in [0] * 6 + [1]]
    comparison.figures(drafter, drafted, 1, "greedy")
    assert ("Timing 1 at a time with drafts of 3: step", 5, None) in shown
    assert ("Timing 1 at a time without drafts: step", 5, None) in shown


def test_the_proofs_budget_passes_over_no_long_prompt():
    short, long = [0], [0] * 5 * MEAN_PROMPT_TOKENS
    assert within_budget([short, long, short], 6) == [short, long, short]
    assert within_budget([short, long, short], 3) == [short, long]
    assert within_budget([long], 1) == [long]


@pytest.mark.slow
@pytest.mark.parametrize("has_room", [True, False])
def test_the_proof_goes_as_deep_as_the_memory_lets_it(run_config, tmp_path, monkeypatch, capsys, has_room):
    decode = Comparison.decode

    def decode_in_memory(comparison, *args):
        if not has_room and comparison.longest_sequence > 512:
            raise NoRoomForCache("no room")
        return decode(comparison, *args)

    monkeypatch.setattr(Comparison, "decode", decode_in_memory)
    monkeypatch.setattr(Comparison, "_timer", lambda *_: Pace(10))
    held_out = write_rows(tmp_path / "held_out.jsonl", chat("a", "bc"), chat("x" * 520, "bc"))
    settings = [f"output_dir={tmp_path / 'out'}", f"data.eval={held_out}", "train.max_steps=1"]
    settings += ["proof.max_prompts=9", "generate.max_new_tokens=6"]
    folder = ds_dflash.fit(ds_dflash.load_config(run_config, settings)).drafter
    by_depth = json.loads((tmp_path / "out/proof.json").read_text())["steps"]["1"]["by_depth"]
    assert [each["first_depth"] for each in by_depth] == ([0, 512] if has_room else [0])
    ending, reach = capsys.readouterr().out, f"measured up to {by_depth[-1]['deepest']:,} tokens deep"
    assert f"Decoding without drafts: response {1 + has_room}/{1 + has_room}" in ending
    assert reach in ending and reach in (folder / "README.md").read_text()
    assert ("which left out 1 held-out prompt" in ending, bool(list(folder.glob("*.svg")))) == (not has_room, has_room)


def test_two_conversations_that_agree_by_chance_give_no_narrow_interval():
    # Two roundings with a variance of 1/12 each, over 24 rounds, and Student's t for one degree of freedom.
    factor = np.exp(12.706 * np.sqrt(2 * 2 / 12) / 24)
    length = 23 / 12
    two, many = (length_interval(np.array([[23.0, 12.0]] * count), 3) for count in (2, 100))
    assert two == pytest.approx([length / factor, length * factor], rel=1e-4)
    assert length / 1.01 < many[0] < length < many[1] < length * 1.01
