"""A conversation of many rows trains as it would in one long row, on any ranks and across a stop."""

import json
import random

import numpy as np
import pytest
import torch

from ds_dflash.compiler import Compiler
from ds_dflash.config.load import load_config
from ds_dflash.data.rows.row import candidates
from ds_dflash.distributed.routing import Item
from ds_dflash.errors import UserError
from ds_dflash.run.resolve import resolve_run
from ds_dflash.target.model import Target
from ds_dflash.training.drafter_role import DrafterRole
from ds_dflash.training.target_role import TargetRole
from tests import tiny
from tests.drafters import CPU, relative_error
from tests.jobs import Job, distance, final_weights, logged, rewind

LOSS = ("loss.ce=1", "loss.kl=1", "loss.features=1", "loss.slot_sampling=false", "drafter.sliding_window=12")


@pytest.fixture(scope="module")
def long_data(tmp_path_factory):
    path = tmp_path_factory.mktemp("long") / "requests.jsonl"
    rng = random.Random(3)
    # Replies far apart, so that some passes complete no row.
    sparse = {"input_ids": rng.choices(range(6), k=630), "loss_mask": ([0] * 195 + [1] * 15) * 3}
    path.write_text("".join(json.dumps(record) + "\n" for record in [*tiny.branching_requests(rng, 5), sparse]))
    return path


def resolved(run_config, *overrides):
    return resolve_run(load_config(run_config, list(overrides)), [0])


def epoch(run, stages):
    """The states at all anchors, and the loss and gradients summed over them."""
    compiler = Compiler("none", CPU)
    roles = [
        TargetRole(run.resolved, run.target, run.dataset.row, layers, CPU, compiler, dataset=run.dataset)
        for layers in run.resolved.stage_layers(stages)
    ]
    drafter = DrafterRole(run.resolved, run.target, run.dataset.row, CPU, compiler)
    states, loss = {}, 0
    for task in run.dataset.routing.tasks(map(Item, range(run.stats.rows))):
        stream = None
        for earlier, role in zip([None, *roles], roles, strict=False):
            if earlier:
                role.payload.features[: len(earlier.payload.features)] = earlier.payload.features
            stream = role.compute(task, stream, role.payload)
        if task.delivers:
            payload, (draw,) = roles[-1].payload, drafter.draws(task.item)
            row_loss = drafter.objective(payload.features, payload.teacher, drafter.batch(draw)).loss
            row_loss.backward()
            loss += row_loss.item()
            depths = draw.row.positions if draw.row.depths is None else draw.row.depths
            assert np.array_equal(draw.anchors, candidates(draw.row))
            for anchor in draw.anchors:
                states.setdefault(depths[anchor], []).append(payload.features[:, anchor].flatten().clone())
    by_depth = torch.stack([torch.stack(states[depth]).sum(0) for depth in sorted(states)])
    return by_depth, loss, torch.cat([each.grad.flatten() for each in drafter.objective.parameters()])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "stages", "variant"),
    [("qwen3", 1, "dflash"), ("gemma3_text", 1, "dflash2"), ("qwen3_5", 1, "dspark"), ("qwen3_5", 3, "dflash")],
)
def test_many_rows_give_the_features_loss_and_gradients_of_one(
    run_config, long_data, tmp_path, family, stages, variant
):
    target = tiny.save_target(tmp_path / "target", family)
    shared = (f"target.model={target}", f"data.train={long_data}", "data.eval_share=0", f"drafter.variant={variant}")
    short = resolved(run_config, *shared, *LOSS, "data.row_tokens=64", "data.anchors_per_row=64")
    whole = resolved(run_config, *shared, *LOSS, "data.row_tokens=1024", "data.anchors_per_row=640")
    assert short.dataset.chains and not whole.dataset.chains
    (states, loss, gradients), expected = epoch(short, stages), epoch(whole, 1)
    assert relative_error(states, expected[0]) < 1e-5
    assert loss == pytest.approx(expected[1], rel=1e-5)
    assert relative_error(gradients, expected[2]) < 1e-4


def test_the_weights_depend_neither_on_the_split_nor_on_a_stop_within_a_conversation(run_config, long_data, tmp_path):
    overrides = (f"data.train={long_data}", f"data.eval={tmp_path / 'eval.jsonl'}", "data.row_tokens=64", "loss.kl=1")
    overrides += ("train.scale_features=true", "checkpoint.every_steps=2", "checkpoint.keep=5")
    ids = random.Random(0).choices(range(6), k=600)
    (tmp_path / "eval.jsonl").write_text(json.dumps({"input_ids": ids, "loss_mask": ([0] * 260 + [1] * 40) * 2}))
    alone = Job(run_config, tmp_path / "alone", 1, overrides).start().wait()
    routing = resolved(run_config, *overrides).dataset.routing
    stop = next(step for step in (2, 4) if routing.locate(Item(6 * step))[1] > 0)
    split = ("topology.target_stages=2", "topology.drafter_ranks=2")
    resumed = Job(run_config, rewind(alone.folder, tmp_path / "resumed", stop), 6, (*overrides, *split)).start().wait()
    colocated = Job(run_config, tmp_path / "colocated", 2, (*overrides, "topology.colocate=true")).start().wait()
    assert f"Resuming after step {stop}" in resumed.output
    for job in (resumed, colocated):
        assert distance(final_weights(job.folder), final_weights(alone.folder)) < 1e-4
        for key in ("eval/loss", "eval/accepted_length_from_depth_000000", "eval/accepted_length_from_depth_000512"):
            assert logged(job.folder, key)[6] == pytest.approx(logged(alone.folder, key)[6], rel=1e-4)
    exported = json.loads((alone.folder / "drafter" / "config.json").read_text())
    assert (exported["sliding_window"], set(exported["layer_types"])) == (32, {"sliding_attention"})


@pytest.mark.parametrize(
    "drafter", ["drafter.sliding_window=null", "drafter.sliding_layers=[0]", "drafter.sliding_window=100"]
)
def test_a_drafter_that_sees_beyond_a_row_is_not_trained_on_pieces(run_config, long_data, drafter):
    overrides = (f"data.train={long_data}", "data.max_bad_share=1", drafter)
    run = resolved(run_config, *overrides)
    assert not run.dataset.chains
    assert any("at 128 tokens; raise data.row_tokens, or give all drafter" in note for note in run.stats.notes)
    with pytest.raises(UserError, match="needs a window in every drafter layer"):
        resolved(run_config, *overrides, "data.context_tokens=500")


def test_a_context_beyond_the_targets_is_refused(run_config):
    assert resolved(run_config).resolved.settings["data.context_tokens"] == 1024
    with pytest.raises(UserError, match="the target's config allows 1,024 tokens"):
        resolved(run_config, "data.context_tokens=2000")
    with pytest.raises(UserError, match="the target's config allows 1,024 tokens"):
        resolved(run_config, "data.context_tokens=2048", "data.row_tokens=2048")


def test_a_stopped_run_keeps_a_context_beyond_the_targets(run_config, train, tmp_path, monkeypatch):
    folder = rewind(train(1).folder, tmp_path, 6)
    monkeypatch.setattr(Target, "max_context_tokens", lambda *_, **__: 100)
    run = resolved(run_config, f"output_dir={folder}", "data.context_tokens=1024")
    assert run.resolved.settings["data.context_tokens"] == 1024
    with pytest.raises(UserError, match="the target's config allows 100 tokens"):
        resolved(run_config, f"output_dir={folder}", "data.context_tokens=128")


def test_a_warm_start_without_a_window_resumes_from_its_own_config(train):
    start = f"drafter.init_from={train(1, 'drafter.sliding_window=null').folder / 'drafter'}"
    run = resolved(train(1, start, "train.max_steps=1").folder / "config.yaml")
    assert (run.resolved.shape.sliding_window, run.resolved.settings["data.context_tokens"]) == (None, 1024)


def test_a_warm_start_gets_a_window_only_for_long_conversations(run_config, long_data, train):
    start = f"drafter.init_from={train(1, 'drafter.sliding_window=null').folder / 'drafter'}"
    assert resolved(run_config, start).resolved.shape.sliding_layers == ()
    shape = resolved(run_config, start, f"data.train={long_data}").resolved.shape
    assert (shape.sliding_window, shape.sliding_layers) == (64, (0, 1))
