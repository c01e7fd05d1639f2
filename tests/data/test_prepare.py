import multiprocessing
import random
import subprocess
import sys
from collections import Counter
from datetime import datetime

import numpy as np
import pytest
from transformers.utils import chat_template_utils

from ds_dflash.data.prepare import prepare
from ds_dflash.errors import UserError
from tests import tiny
from tests.data.helpers import assistant, chat, run_config, segments_in, template_tokenizer, user, write_lines

TOKENIZER = tiny.byte_tokenizer()


@pytest.fixture
def run(tmp_path):
    """Prepares rows, or a source, with a cache of this test's own."""

    def run(train, tokenizer=TOKENIZER, progress=None, **data):
        if isinstance(train, list) and "path" not in train[0]:
            train = write_lines(tmp_path / "train.jsonl", train)
        config = run_config(train, **{"row_tokens": 128, "cache_dir": tmp_path / "cache", **data})
        return prepare(config.data, tokenizer, 400, progress)

    return run


def numbered(count, start=0):
    return [chat(f"q{number}", f"a{number}" + "x" * (number % 23)) for number in range(start, start + count)]


def never(stage, done):
    raise AssertionError("the rows were built again")


@pytest.mark.parametrize("seed", range(8))
def test_rows_hold_exactly_the_segments_that_have_an_anchor(run, seed):
    rng = random.Random(seed)
    row_tokens = rng.choice([8, 37, 128])
    rows, expected = [], Counter()
    for _ in range(150):
        ids = [rng.randrange(400) for _ in range(rng.randrange(1, 60))]
        mask = [rng.random() < 0.5 for _ in ids]
        rows.append({"input_ids": ids, "loss_mask": mask})
        kept = "".join("01"[flag] for flag in mask[:row_tokens]).rstrip("0")
        if "11" in kept:
            expected[tuple(ids[: len(kept)]), tuple(mask[: len(kept)])] += 1
    prepared = run(rows, row_tokens=row_tokens, anchors_per_row=3, eval_share=0.1, max_bad_share=1)
    assert Counter(segments_in([*prepared.train, *prepared.eval])) == expected
    stats = prepared.stats
    assert (stats.conversations, stats.skipped) == (expected.total(), 150 - expected.total())
    assert stats.tokens == sum(len(ids) for ids, _ in expected.elements())
    assert stats.supervised_tokens == sum(sum(mask) for _, mask in expected.elements())
    assert (stats.rows, stats.eval_rows) == (len(prepared.train), len(prepared.eval))
    real = sum(len(ids) for ids, _ in segments_in(prepared.train))
    assert stats.padding_share == pytest.approx(1 - real / (stats.rows * row_tokens))
    anchors = 0
    for row in prepared.train:
        assert (row.tokens.dtype, row.positions.dtype, row.supervised.dtype) == (np.int64, np.int64, np.bool_)
        assert len(row.tokens) == row_tokens and row.positions[0] == 0
        assert ((row.positions[1:] == 0) | (np.diff(row.positions) == 1)).all()
        anchors += min(3, (row.supervised[:-1] & row.supervised[1:] & (row.positions[1:] > 0)).sum())
    assert stats.anchors_per_supervised_token == anchors / sum(row.supervised.sum() for row in prepared.train)


def test_a_sorted_file_is_mixed_across_rows(run):
    prepared = run([{"input_ids": [token] * 7 + [last]} for token in (1, 2) for last in range(3, 400)], eval_share=0)
    assert all({1, 2} <= set(row.tokens.tolist()) for row in prepared.train)


def test_used_tokens_leave_out_padding_and_what_was_cut(run):
    prepared = run([{"input_ids": [7, 399, 9]}, {"input_ids": [8, 8, 8, 8, 11]}], row_tokens=4)
    assert [token for token in range(-9, 500) if prepared.uses_token(token)] == [7, 8, 9, 399]


@pytest.mark.parametrize("seed", range(3))
def test_nothing_is_on_both_sides(run, seed):
    def turns(name):
        answers = [assistant(f"{name}{turn}", reasoning_content="r") for turn in "ab"]
        return {"messages": [user(name), answers[0], user("more"), answers[1]]}

    tokenizer = template_tokenizer("qwen3")
    prepared = run([turns(f"<{number % 40}>") for number in range(120)], tokenizer, eval_share=0.25, split_seed=seed)
    train, held = (
        Counter(tokenizer.decode(list(ids)).split("\n")[1] for ids, _ in segments_in(rows))
        for rows in (prepared.train, prepared.eval)
    )
    assert not train.keys() & held.keys() and len(train) + len(held) == 40
    assert len(held) in (9, 10)
    # Two segments each, once for the three copies.
    assert (set(train.values()), set(held.values())) == ({2}, {2})


def test_the_cap_on_held_out_rows_gives_the_rest_to_training(run):
    prepared = run(numbered(300), eval_share=0.5, max_eval_rows=3)
    assert len(prepared.eval) in (2, 3)
    assert len(segments_in(prepared.train)) + len(segments_in(prepared.eval)) == 300


@pytest.mark.parametrize(
    ("rows", "share", "sides"),
    [(numbered(2), 0.02, (1, 1)), (numbered(1) * 5, 0.02, (0, 1)), (numbered(50), 0, (0, 50))],
)
def test_something_is_held_out_whenever_it_can_be(run, rows, share, sides):
    prepared = run(rows, eval_share=share)
    assert (len(segments_in(prepared.eval)), len(segments_in(prepared.train))) == sides


def test_given_held_out_data_is_taken_out_of_training(run, tmp_path):
    held = str(write_lines(tmp_path / "eval.jsonl", numbered(5, start=18)))
    prepared = run(numbered(20), eval=held)
    assert (len(segments_in(prepared.train)), len(segments_in(prepared.eval))) == (18, 5)
    assert prepared.notes == ["Left 2 conversations out of training for being in data.eval too."]
    with pytest.raises(UserError, match=r"is in data\.eval too"):
        run(held, eval=held)


def test_weights_repeat_and_thin_their_sources(run, tmp_path):
    sources = []
    for token, weight in enumerate([2.5, 0.25, 1], 1):
        path = write_lines(tmp_path / f"{token}.jsonl", [{f"ids{token}": [token, 9, item]} for item in range(40)])
        sources.append({"path": str(path), "weight": weight, "columns": {"input_ids": f"ids{token}"}})
    copies = Counter(ids for ids, _ in segments_in(run(sources, eval_share=0).train))
    assert Counter((ids[0], count) for ids, count in copies.items()) == {(1, 2): 20, (1, 3): 20, (2, 1): 10, (3, 1): 40}


def test_notes_locate_rows_under_the_present_path(run, tmp_path):
    too_long = [chat("q", "a" * 200), chat("q" * 1000, "a")]
    first = run([*numbered(2), "{broken", {"input_ids": [1, 400]}, *too_long, chat("q", "")])
    assert (first.stats.conversations, first.stats.skipped, first.stats.truncated) == (3, 4, 1)
    moved = (tmp_path / "train.jsonl").rename(tmp_path / "moved.jsonl")
    notes = run(moved, progress=never).notes
    causes = {3: "not valid JSON", 4: "token id 400 is outside", 6: "raise data.row_tokens", 7: "answer is empty"}
    for note, (line, cause) in zip(notes, causes.items(), strict=False):
        assert f"({moved}, line {line})" in note and cause in note
    assert notes[4].startswith("Cut 1 of 3 conversations (") and "moved.jsonl, line 5) at 128 tokens" in notes[4]


@pytest.mark.parametrize(
    ("rows", "data", "message"),
    [
        ([""], {}, "has no records"),
        ([{"turns": ["a", "b"]}, {"prompt": "c"}], {}, "run `ds-dflash generate`"),
        (numbered(3), {"row_tokens": 8}, r"(?s)No record.*raise data\.row_tokens"),
        (numbered(50) + ["{"] * 11, {}, r"(?s)11 of the 61 records.*data\.max_bad_share.*line 51.*not valid JSON"),
        ([*numbered(50), "{"], {"max_bad_share": 0}, "1 of the 51 records"),
        (["{"] * 3000 + numbered(1), {}, "None of the first 1,000 records"),
    ],
    ids=range(6),
)
def test_unusable_data_stops_the_run_and_leaves_no_entry(run, tmp_path, rows, data, message):
    with pytest.raises(UserError, match=message):
        run(rows, **data)
    assert not [path for path in (tmp_path / "cache" / "data").iterdir() if path.is_dir()]


def test_the_fingerprint_follows_the_content_and_not_its_form_or_place(run, tmp_path):
    first = run(numbered(30))
    pairs = [
        {"prompt": row["messages"][0]["content"], "completion": row["messages"][1]["content"]} for row in numbered(30)
    ]
    assert run(write_lines(tmp_path / "b.json", pairs), cache_dir=tmp_path / "other").fingerprint == first.fingerprint
    other = tiny.byte_tokenizer()
    other.add_tokens(["xx"])
    changed = [
        run([*numbered(29), chat("q", "changed")]),
        run(numbered(30), row_tokens=129),
        run(numbered(30), split_seed=1),
        run(numbered(30), other),
        run(numbered(30), chat_template="{{ note }}" + tiny.TEMPLATE, template_args={"note": "a"}),
        run(numbered(30), chat_template="{{ note }}" + tiny.TEMPLATE, template_args={"note": "b"}),
        run(numbered(30), chat_template="c" + tiny.TEMPLATE),
    ]
    assert len({prepared.fingerprint for prepared in [first, *changed]}) == 8


def test_the_number_of_anchors_needs_no_new_rows(run):
    few = run(numbered(30), anchors_per_row=1).stats.anchors_per_supervised_token
    assert run(numbered(30), progress=never, anchors_per_row=2).stats.anchors_per_supervised_token == 2 * few


def test_a_date_in_the_prompt_does_not_change_a_cached_run(run, tmp_path, monkeypatch):
    dated = "{{ strftime_now('%Y-%m-%d') }}" + tiny.TEMPLATE
    today = run(numbered(5), chat_template=dated).fingerprint
    monkeypatch.setattr(chat_template_utils, "datetime", type("Past", (), {"now": lambda: datetime(2001, 1, 1)}))
    assert run(numbered(5), chat_template=dated).fingerprint == today
    assert run(numbered(5), chat_template=dated, cache_dir=tmp_path / "other").fingerprint != today


@pytest.mark.parametrize(("name", "warned"), [("qwen3", True), ("qwen2_5", False)])
def test_the_cost_of_a_template_that_rewrites_its_history_is_told(run, name, warned):
    rows = [{"messages": [user(f"q{number}" * 20), assistant("a" * 300)] * 4} for number in range(5)]
    prepared = run(rows, template_tokenizer(name), row_tokens=4096, template_args={"enable_thinking": False})
    told = "Training takes about 2.5 times the tokens: 5 conversations became 20 segments"
    assert [told in note for note in prepared.notes if "segments" in note] == [True] * warned


def test_data_that_changes_while_it_is_read_is_not_cached(run, tmp_path):
    with pytest.raises(UserError, match="changed while"):
        run(numbered(5), progress=lambda stage, done: write_lines(tmp_path / "train.jsonl", numbered(6)))


def test_a_cache_that_cannot_be_written_names_its_key(run, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=r"data\.cache_dir"):
        run(numbered(3), cache_dir=tmp_path / "file")


def test_of_eight_processes_one_builds(run, tmp_path, capfd):
    path = write_lines(tmp_path / "a.jsonl", numbered(500))
    context = multiprocessing.get_context("fork")
    barrier, results = context.Barrier(8), context.Queue()

    def rank():
        stages = []
        barrier.wait()
        results.put((run(path, progress=lambda stage, done: stages.append(stage)).fingerprint, bool(stages)))

    ranks = [context.Process(target=rank) for _ in range(8)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    assert [process.exitcode for process in ranks] == [0] * 8
    fingerprints, built = zip(*(results.get() for _ in ranks), strict=True)
    assert (len(set(fingerprints)), sum(built)) == (1, 1)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"train": []}, "data.train: is empty"),
        ({"train": [{"path": "a", "wieght": 2}]}, "a weight and columns"),
        ({"train": [{"path": "a", "weight": 0}]}, "greater than 0"),
        ({"columns": {"reply": "a"}}, "'response'"),
        ({"template_args": {"tokenize": True}}, "'tokenize' is set by the trainer"),
    ],
)
def test_mistakes_in_the_data_section(data, message):
    with pytest.raises(UserError, match=message):
        run_config(**data)


def test_the_package_imports_nothing_heavy():
    heavy = "{'torch', 'transformers', 'datasets', 'pyarrow'}"
    code = f"import sys, ds_dflash.data.prepare, ds_dflash.cli; assert not {heavy} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
