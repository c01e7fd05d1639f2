"""The weights depend on the config, and not on how the ranks are used."""

import dataclasses
import functools

import numpy as np
import pytest
from safetensors.torch import load_file

from ds_dflash.training.dataset import Dataset
from tests import tiny
from tests.jobs import distance, final_weights

ROUNDING = 1e-4
ZERO2 = "deepspeed={zero_optimization: {stage: 2}}"


def split(targets, drafters):
    return targets + drafters, f"topology.target_ranks={targets}"


@pytest.mark.parametrize("launch", [split(2, 1), split(1, 3), (8,), (*split(2, 2), ZERO2)], ids=str)
def test_any_split_gives_the_weights_and_metrics_of_one_rank(train, launch):
    alone, job = train(1), train(*launch)
    assert distance(final_weights(job.folder), final_weights(alone.folder)) < ROUNDING
    for key in ("train/loss", "train/accepted_length", "train/gradient_norm", "eval/accepted_length"):
        assert job.metric(key) == pytest.approx(alone.metric(key), rel=1e-4)


@pytest.mark.parametrize("recipe", [(), ("train.optimizer=muon", ZERO2)], ids=["adamw", "muon-zero2"])
def test_colocated_ranks_give_the_weights_of_a_split_with_as_many_drafters(train, recipe):
    apart, job = train(*split(1, 3), *recipe), train(3, "topology.colocate=true", *recipe)
    assert "3 ranks, each with both roles" in job.output
    assert distance(final_weights(job.folder), final_weights(apart.folder)) == 0
    for key in ("train/loss", "eval/accepted_length", "data/target_agreement"):
        assert job.metric(key) == apart.metric(key)
    assert {*job.metric("perf/drafter_wait_fraction").values(), *job.metric("perf/target_wait_fraction").values()} == {
        0
    }


@pytest.mark.parametrize("stage", [1, 2])
def test_overlapping_the_gradient_exchange_changes_nothing(train, stage):
    zero = f"deepspeed={{zero_optimization: {{stage: {stage}, overlap_comm: true, reduce_bucket_size: 3000}}}}"
    job = train(5, "topology.target_stages=3", "topology.drafter_ranks=2", zero)
    assert distance(final_weights(job.folder), final_weights(train(1).folder)) < ROUNDING


def test_the_comparison_would_notice_other_anchors(train):
    other = train(1, "data.anchors_per_row=15")
    assert distance(final_weights(other.folder), final_weights(train(1).folder)) > 100 * ROUNDING


@pytest.mark.parametrize(
    "recipe",
    [
        ("drafter.variant=dflash2", "loss.weights=dpace", "loss.labels=target", "train.draws_per_row=2"),
        ("drafter.variant=dspark", "drafter.sliding_window=6", "drafter.sliding_layers=[0]", ZERO2),
        ("train.optimizer=muon", "loss.kl=1", "train.max_grad_norm=0.1", "train.weight_decay=0.1"),
        ("train.optimizer=muon", ZERO2),
    ],
    ids=["dflash2-dpace-reuse", "dspark-window", "muon-kl", "muon-zero2"],
)
def test_every_recipe_is_independent_of_the_split(train, recipe):
    alone, job = train(1, *recipe), train(*split(1, 3), *recipe)
    assert distance(final_weights(job.folder), final_weights(alone.folder)) < 10 * ROUNDING
    assert job.metric("train/loss") == pytest.approx(alone.metric("train/loss"), rel=1e-4)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "qwen3_5"])
def test_stages_do_not_change_the_weights(train, tiny_target, family):
    # With a teacher, the last stage sends more than states; without, one of three stages taps nothing.
    recipe = f"target.model={tiny_target(family)}", "train.max_steps=3", "drafter.target_layer_ids=[0,4]"
    recipe += ("loss.kl=1",) if family == "qwen3" else ()
    whole = train(2, *recipe)
    for ranks, stages in ((5, 2) if family == "qwen3" else (3, 2), (4, 3)):
        job = train(ranks, "topology.drafter_ranks=1", f"topology.target_stages={stages}", *recipe)
        assert distance(final_weights(job.folder), final_weights(whole.folder)) == 0
        assert job.metric("data/target_agreement") == whole.metric("data/target_agreement")


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_family_trains_and_exports(train, tiny_target, family):
    job = train(1, f"target.model={tiny_target(family)}", "train.precision=bf16", "train.rows_per_step=2")
    loss = job.metric("train/loss")
    assert loss[6] < loss[1]
    assert {str(value.dtype) for value in load_file(job.folder / "drafter/model.safetensors").values()} == {
        "torch.bfloat16"
    }
    config = (job.folder / "drafter/config.json").read_text()
    assert "partial_rotary_factor" not in config
    assert "mrope" not in config


def empty_rows(numbers, rank):
    real = Dataset.row

    def row(self, item):
        found = real(self, item)
        blank = not item.held_out and item.number in numbers
        return dataclasses.replace(found, supervised=np.zeros_like(found.supervised)) if blank else found

    Dataset.row = row


def test_rows_without_anchors_neither_hang_nor_change_the_result(train):
    # In step 2, one drafter has nothing to learn from; in step 3, none has.
    hook = functools.partial(empty_rows, (7, 10, *range(12, 18)))
    alone, job = train(1, hook=hook), train(*split(1, 3), ZERO2, hook=hook)
    assert distance(final_weights(job.folder), final_weights(alone.folder)) < ROUNDING
    assert sorted(job.metric("train/loss")) == [1, 2, 4, 5, 6]
    assert job.metric("train/skipped_steps")[6] == 0


@pytest.mark.parametrize(("rows", "shown"), [(1, "1 held-out row"), (5, "5 held-out rows")])
def test_held_out_rows_count_once_however_they_fall(train, tmp_path, rows, shown):
    held_out = tiny.save_chats(tmp_path / "held_out.jsonl", seed=1)
    recipe = f"data.eval={held_out}", f"data.max_eval_rows={rows}", "train.eval_every_steps=2", "train.max_steps=4"
    alone, job = train(1, *recipe), train(*split(2, 2), *recipe)
    assert f"and {shown}\n" in job.output
    assert sorted(job.metric("eval/loss")) == [2, 4]
    for key in ("eval/loss", "eval/accepted_length", "eval/accuracy_slot_01"):
        assert job.metric(key) == pytest.approx(alone.metric(key), rel=1e-4)
