"""The optimizers under DeepSpeed, the metrics, and starting from another drafter."""

import json

import pytest
import torch

from ds_dflash import cli
from ds_dflash.compiler import Compiler
from ds_dflash.config.load import load_config
from ds_dflash.config.schema import ResolvedTrain
from ds_dflash.distributed.routing import Item
from ds_dflash.drafter.loss import Scores
from ds_dflash.errors import UserError
from ds_dflash.exports.files import read_weights
from ds_dflash.planning import timing
from ds_dflash.run.resolve import resolve_run
from ds_dflash.training.drafter_role import DrafterRole
from ds_dflash.training.metrics import MetricSums
from ds_dflash.training.optimizer import learning_rate
from tests.drafters import CPU, newton_schulz_in_fp64, relative_error
from tests.jobs import Job, distance, final_weights, rewind


def lone(run_config, *overrides):
    run = resolve_run(load_config(run_config, ["train.rows_per_step=1", *overrides]), [0])
    role = DrafterRole(run.resolved, run.target, run.dataset.row, CPU, Compiler("none", CPU))
    return role, timing.random_payload(run.resolved, CPU)


@pytest.mark.parametrize("stage", [1, 2])
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_steps_are_those_of_torchs_own_optimizers(run_config, monkeypatch, optimizer, stage):
    monkeypatch.setattr("torch.optim._muon._zeropower_via_newtonschulz", newton_schulz_in_fp64)
    tolerance = 1e-3
    overrides = f"train.optimizer={optimizer}", "train.weight_decay=0.5", "train.max_grad_norm=0.05"
    overrides += ("train.momentum=0.8",)
    role, payload = lone(run_config, *overrides, f"deepspeed={{zero_optimization: {{stage: {stage}}}}}")
    twin, _ = lone(run_config, *overrides)
    before = {name: value.clone() for name, value in twin.drafter.state_dict().items()}
    engine, parameters = timing.single_batch_engine(role), list(twin.drafter.parameters())
    matrices, rest = ([each for each in parameters if each.ndim == ndim] for ndim in (2, 1))
    plain = [torch.optim.AdamW(rest, 0.01, weight_decay=0), torch.optim.AdamW(matrices, 0.01, weight_decay=0.5)]
    if optimizer == "muon":
        plain[1] = torch.optim.Muon(matrices, 0.01, weight_decay=0.5, momentum=0.8, adjust_lr_fn="match_rms_adamw")

    engine.set_rate(0.01)
    for number in range(3):
        (draw,) = role.draws(Item(number))
        engine.accumulate(payload, role.batch(draw), 1 / draw.weight)
        assert engine.advance()
        for parameter, gradient in zip(parameters, twin.gradients(payload, draw), strict=True):
            parameter.grad = gradient
        norm = torch.nn.utils.clip_grad_norm_(parameters, 0.05)
        assert engine.gradient_norm == pytest.approx(norm.item(), rel=tolerance)
        assert norm > 0.05
        for each in plain:
            each.step()
    changes = [
        {name: value - before[name] for name, value in each.drafter.state_dict().items()} for each in (role, twin)
    ]
    assert relative_error(*(torch.cat([value.flatten() for value in each.values()]) for each in changes)) < tolerance


def test_rotary_angles_stay_exact_in_a_bf16_engine(run_config):
    role, _ = lone(run_config, "train.precision=bf16")
    timing.single_batch_engine(role)
    assert role.drafter.fc.weight.dtype == torch.bfloat16
    cos, sin = role.drafter.rotary(torch.tensor([8000]))
    angles = 8000 / 10000 ** (torch.arange(0, 16, 2).double() / 16)
    assert max((cos[0] - angles.cos()).abs().max(), (sin[0] - angles.sin()).abs().max()) < 1e-3


@pytest.mark.parametrize("batches", [[4], [1, 3], [1, 1, 1, 1]])
def test_runs_of_3_2_1_0_are_an_accepted_length_of_two_and_a_half(run_config, batches):
    role, _ = lone(run_config)
    timing.single_batch_engine(role)
    tally = MetricSums(3, CPU)
    for correct in torch.tensor([[1, 1, 1], [1, 1, 0], [1, 0, 1], [0, 1, 1]], dtype=torch.bool).split(batches):
        tally.add(Scores(torch.tensor(6.0 * len(correct)), correct), torch.ones(correct.shape), 2.0 * len(correct))
    metrics = tally.pooled("train")
    assert (metrics["train/accepted_length"], metrics["train/loss"], metrics["train/accuracy_slot_02"]) == (
        2.5,
        3,
        0.75,
    )


def test_the_rate_rises_then_follows_a_cosine(run_config):
    train = resolve_run(load_config(run_config, ["train.lr=1", "train.max_steps=100"]), [0]).resolved.train
    rates = [learning_rate(train, step) for step in range(1, 101)]
    assert rates[:5] == [0.25, 0.5, 0.75, 1, 1]
    assert rates[52] == pytest.approx(0.5)
    assert 0 < rates[-1] < 0.001


def test_a_flat_rate_rises_stays_and_falls_in_a_line():
    train = ResolvedTrain(
        lr=1.0, lr_schedule="flat", lr_warmup_steps=2, lr_decay_share=0.3, max_steps=10, epochs=1, rows_per_step=1
    )
    assert [learning_rate(train, step) for step in range(1, 11)] == [0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25]


@pytest.mark.parametrize("variant", ["dflash", "dflash2"])
def test_a_warm_start_begins_with_the_exports_function(train, run_config, variant):
    first = train(1)
    start = f"drafter={{init_from: {first.folder / 'drafter'}, variant: {variant}}}"
    job = train(1, start, "train.lr=1e-12", "train.max_steps=1")
    for key in ("eval/accepted_length", "eval/accuracy_slot_01", "eval/accuracy_slot_03"):
        assert job.metric(key)[1] == first.metric(key)[6]
    assert "was better" not in job.output
    inherited = read_weights(str(first.folder / "drafter"))
    assert distance({name: final_weights(job.folder)[name] for name in inherited}, inherited) < 1e-6
    architecture = json.loads((job.folder / "drafter/config.json").read_text())["architectures"]
    assert architecture == [{"dflash": "DFlashDraftModel", "dflash2": "DFlash2DraftModel"}[variant]]


def test_a_warm_start_is_measured_first_and_warns_if_it_ends_worse(train):
    first = train(1, "train.max_steps=30", "train.lr=0.01")
    inherited, start = first.metric("eval/accepted_length")[30], f"drafter.init_from={first.folder / 'drafter'}"
    wrecked = train(5, start, "train.lr=10", "train.max_steps=1")
    assert wrecked.metric("eval/accepted_length")[0] == inherited
    assert f"starts from {first.folder / 'drafter'}" in wrecked.output
    assert f"warning: drafter.init_from was better, at {inherited:.3f}" in wrecked.output


def test_a_resumed_warm_start_remembers_what_it_started_from(train, run_config, tmp_path):
    first = train(1, "train.max_steps=30", "train.lr=0.01")
    inherited, source = first.metric("eval/accepted_length")[30], first.folder / "drafter"
    recipe = f"drafter.init_from={source}", "train.lr=10", "train.max_steps=2", "checkpoint.every_steps=1"
    folder = rewind(train(1, *recipe).folder, tmp_path / "out", 1)
    job = Job(run_config, folder, 1, recipe).start().wait()
    assert "Resuming after step 1" in job.output
    assert f"warning: drafter.init_from was better, at {inherited:.3f}" in job.output
    card = (folder / "drafter/README.md").read_text()
    assert f"that it started from | {inherited:.4g} |" in card
    assert "| Started from | a local drafter |" in card and str(source) not in card


def test_a_warm_start_says_when_it_changes_the_function(train, run_config, capsys):
    check = ["check", "--config", str(run_config), f"drafter.init_from={train(1).folder / 'drafter'}"]
    for variant, warns in (("dflash2", False), ("dspark", True)):
        assert cli.main([*check, f"drafter.variant={variant}"]) == 0
        assert ("drafter.init_from differs in which token each slot predicts" in capsys.readouterr().out) == warns
    assert cli.main([*check, "drafter.block_size=8"]) == 0
    assert "drafter.init_from differs in the block's size" in capsys.readouterr().out


@pytest.mark.parametrize("change", ["mask_token_id=260", "num_layers=3", "target_layer_ids=[0, 2, 4]"])
def test_a_warm_start_refuses_what_would_change_its_meaning(train, run_config, change):
    overrides = [f"drafter.init_from={train(1).folder / 'drafter'}", f"drafter.{change}"]
    with pytest.raises(UserError, match=f"drafter.{change.split('=')[0]} is .*, but drafter.init_from has"):
        resolve_run(load_config(run_config, overrides), [0])


def test_the_data_is_checked_against_the_targets_own_choices(train, run_config, chats, tmp_path):

    own = tmp_path / "own.jsonl"
    generate = ["generate", "--config", str(run_config), "--prompts", str(chats), "--out", str(own)]
    assert cli.main([*generate, "generate.max_new_tokens=12", "target.precision=fp32"]) == 0
    job = train(1, f"data.train={own}", "train.max_steps=1")
    assert job.metric("data/target_agreement")[0] == 1
    assert "greedy choice" not in job.output
    assert "of the response tokens are the target's greedy choice" in train(1).output
