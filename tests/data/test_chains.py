"""Long conversations: each token is computed once, and each anchor has its window and its labels in one row."""

import json
import math
import random
from collections import Counter

import pytest

from ds_dflash.config.data import DataConfig
from ds_dflash.data.prepare import prepare
from ds_dflash.data.rows.chains import Branch
from ds_dflash.data.rows.pieces import cut_pieces
from ds_dflash.data.rows.row import candidates
from ds_dflash.data.rows.window import WindowRule
from ds_dflash.drafter.batch import labelled
from tests import tiny

ROW = 64
TOKENIZER = tiny.byte_tokenizer()


def prepared(folder, records, window=8, block=4, **data):
    path = folder / "ids.jsonl"
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    settings = {"row_tokens": ROW, "anchors_per_row": 16, "context_tokens": 100_000, "eval_share": 0} | data
    config = DataConfig(train=str(path), cache_dir=folder / "cache", **settings)
    rule = WindowRule(block, window, "never" if window else "always")
    return prepare(config, TOKENIZER, tiny.VOCAB, window_rule=rule)


def anchors_of(rows, window, block):
    """What each anchor is trained on: its depth, its context and its labels."""
    found = Counter()
    for row in rows:
        anchors = candidates(row)
        depths = row.positions if row.depths is None else row.depths
        for anchor, labels in zip(anchors, labelled(row, anchors, block).sum(1), strict=True):
            start = anchor - min(row.positions[anchor], window - 1)
            found[depths[anchor], anchor - start, row.tokens[start : anchor + 1 + labels].tobytes()] += 1
    return found


@pytest.mark.parametrize("seed", range(12))
def test_every_anchor_is_in_one_row_with_what_it_has_in_a_long_row(tmp_path, seed):
    rng = random.Random(seed)
    records, window, block = tiny.branching_requests(rng, 8), rng.choice([4, 9, 32]), rng.choice([2, 4])
    short = prepared(tmp_path, records, window, block)
    whole = prepared(tmp_path, records, window, block, row_tokens=4096, context_tokens=4096)
    assert short.stats.long_conversations and not whole.stats.long_conversations
    expected = anchors_of(whole.train, window, block)
    assert anchors_of(short.train, window, block) == expected
    assert anchors_of((row for *_, row in short.train.whole_segments()), window, block) == expected
    assert short.stats.train_supervised_tokens == whole.stats.train_supervised_tokens
    for rows in short.train.chains:
        assert rows.anchor_counts() == [len(candidates(rows.row(number))) for number in range(len(rows))]
        assert min(rows.anchor_counts()) > 0


@pytest.mark.parametrize("seed", range(12))
def test_chunks_continue_only_states_that_were_kept_and_few_are(tmp_path, seed):
    """A target's state is here the tokens so far."""
    data = prepared(tmp_path, tiny.branching_requests(random.Random(seed), 8))
    for rows in data.train.chains:
        pasts, kept, current, most_kept = [], {}, (), 0
        for number, chunks in enumerate(rows.chain.chunks):
            tokens = iter(rows.stored_pass(number).tokens.tolist())
            assert sum(chunk.length for chunk in chunks) == ROW
            for chunk in chunks:
                if chunk.start != len(current):
                    current = kept[chunk.start] if chunk.start else ()
                kept = {start: state for start, state in kept.items() if start < chunk.start}
                if chunk.keeps_start:
                    kept[chunk.start] = current
                most_kept = max(most_kept, len(kept))
                for _ in range(chunk.length):
                    current += (next(tokens),)
                    pasts.append(current)
        assert rows.chain.most_kept_states == most_kept <= math.log2(len(rows.chain.branches)) + 1
        for index, branch in enumerate(rows.chain.branches):
            segment = tuple(rows.whole_segment(index).tokens.tolist())
            offsets = [offset for part in rows.chain.offsets(index, 0, branch.length) for offset in part]
            assert [pasts[offset] for offset in offsets] == [segment[: stop + 1] for stop in range(branch.length)]


def thinking_chat(turns):
    """Each later prompt shows the earlier answers without their reasoning, so each turn is a segment."""
    rng, history, records = random.Random(0), [], []
    for _ in range(turns):
        question, thought, answer = (rng.choices(range(256), k=length) for length in (20, 30, 10))
        history += question
        records.append({"input_ids": history + thought + answer, "loss_mask": [0] * len(history) + [1] * 40})
        history += answer
    opening = {"input_ids": records[0]["input_ids"][:10], "loss_mask": [0] * 5 + [1] * 5}
    return [opening, *records]


def test_a_shared_start_is_computed_once(tmp_path):
    records = thinking_chat(30)
    distinct = {tuple(each["input_ids"][: stop + 1]) for each in records for stop in range(len(each["input_ids"]))}
    data = prepared(tmp_path, records)
    assert data.stats.train_tokens == len(distinct) < sum(len(each["input_ids"]) for each in records) / 5
    assert not data.notes


def test_unsupervised_stretches_take_no_rows(tmp_path):
    ids = random.Random(0).choices(range(256), k=3 * 1010)
    data = prepared(tmp_path, [{"input_ids": ids, "loss_mask": ([0] * 1000 + [1] * 10) * 3}])
    assert (data.stats.rows, data.train.chains[0].chain.passes) == (1, 48)
    assert data.train[0].depths[candidates(data.train[0])].max() == 3028


def test_anchors_are_as_dense_as_in_short_data_and_passes_as_full(tmp_path):
    rng = random.Random(0)

    def stats(lengths):
        records = [{"input_ids": rng.choices(range(256), k=length)} for length in lengths]
        return prepared(tmp_path, records).stats

    short = stats(rng.choices(range(10, 60), k=300))
    mixed = stats(rng.choices(range(65, 900), k=30) + rng.choices(range(4, 60), k=120))
    assert mixed.anchors_per_supervised_token >= short.anchors_per_supervised_token
    assert mixed.padding_share < 0.05


def test_conversations_just_over_a_row_do_not_all_share_one_chain(tmp_path):
    data = prepared(tmp_path, [{"input_ids": [number] * (ROW + 1)} for number in range(40)])
    assert [rows.chain.passes for rows in data.train.chains] == [17, 17, 9]


@pytest.mark.parametrize("seed", range(6))
def test_a_retried_reply_keeps_no_earlier_states_waiting(tmp_path, seed):
    rng = random.Random(seed)
    history, mask = rng.choices(range(256), k=1000), ([0] * 20 + [1] * 20) * 25
    records = [
        {"input_ids": [*history, 0, *rng.choices(range(256), k=9)], "loss_mask": [*mask, 0] + [1] * 9} for _ in "ab"
    ]
    (rows,) = prepared(tmp_path, records).train.chains
    assert all(rows.last_passes[row] - number <= 2 for number, row in rows.last_rows.items())


def test_a_conversation_past_the_limit_is_named(tmp_path):
    records = [{"input_ids": [number] * length} for number, length in enumerate([90, 300, 200])]
    data = prepared(tmp_path, records, context_tokens=200)
    (note,) = data.notes
    assert note.startswith("Cut 1 of 3 conversations (") and "ids.jsonl, line 2) at 200 tokens" in note
    assert data.stats.train_tokens == 490


@pytest.mark.parametrize(
    ("lengths", "row_tokens", "window"),
    [
        ([300] * 9, 4096, 256),
        ([270] * 9, 4096, 128),
        ([300] * 9 + [4000], 4096, 1024),
        ([9000], 512, 256),
        ([6], 64, 4),
    ],
)
def test_the_window_is_the_largest_that_a_tenth_of_the_anchors_fill(tmp_path, lengths, row_tokens, window):
    records = [{"input_ids": [number] * length} for number, length in enumerate(lengths)]
    assert prepared(tmp_path, records, None, row_tokens=row_tokens).auto_window == window


def test_held_out_long_conversations_give_whole_prompts_and_are_divided(tmp_path):
    records = tiny.branching_requests(random.Random(1), 16)
    data = prepared(tmp_path, records, eval_share=0.4, max_eval_rows=1000)
    held_out = data.held_out(divided=True)
    prompts = held_out.proof_prompts(10**6, 10**6, 0)
    assert max(map(len, prompts)) > ROW
    assert all(any(record["input_ids"][: len(prompt)] == prompt for record in records) for prompt in prompts)
    validation = anchors_of(map(held_out.validation_row, range(len(held_out))), 8, 4)
    proof = anchors_of(held_out.proof_rows(), 8, 4)
    assert validation and proof and validation + proof == anchors_of(data.eval, 8, 4)


def test_the_pieces_that_a_stopped_run_resumes_on_stay_the_same():
    branches = [Branch(0, 90, [(10, 90)]), Branch(10, 150, [(100, 110), (114, 120), (140, 150)])]
    assert cut_pieces(branches, 64, 8, 4) == [
        [(0, 3, 66, 10, 62)],
        [(0, 55, 90, 62, 89), (1, 93, 120, 100, 119)],
        [(1, 133, 150, 140, 149)],
    ]
