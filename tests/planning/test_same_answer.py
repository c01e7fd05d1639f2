"""``prepare``, ``check``, ``plan`` and the launch agree on a run's sizes, and on what they refuse."""

import re

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file

import ds_dflash
from ds_dflash import UserError, load_config
from ds_dflash.planning.throughput import Costs
from ds_dflash.run.resolve import resolve_run
from tests.jobs import rewind
from tests.saved_drafters import export, make_drafter

pytestmark = pytest.mark.slow


@pytest.fixture
def configured(run_config, tmp_path):
    """Gives a config that leaves the anchors, the batch and the recipe to their defaults."""
    tree = yaml.safe_load(run_config.read_text()) | {"output_dir": str(tmp_path / "out"), "drafter": {}}
    del tree["recipe"], tree["data"]["anchors_per_row"], tree["train"]["rows_per_step"]
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(tree))
    return lambda *overrides: load_config(tmp_path / "run.yaml", overrides)


@pytest.mark.parametrize("setting", ["drafter.block_size=16", "drafter.block_size=64", "data.anchors_per_row=3"])
def test_prepare_counts_the_anchors_that_training_draws(configured, setting):
    config = configured(setting)
    stats = ds_dflash.prepare(config).stats
    assert stats == resolve_run(config, [0]).prepared.stats
    assert stats.anchors_per_supervised_token < 0.5


def test_prepare_counts_the_anchors_that_a_stopped_run_began_with(configured, train, tmp_path):
    config = configured("recipe=tuned", "drafter={num_layers: 2, block_size: 4, target_layer_ids: [1, 2, 4]}")
    afresh = ds_dflash.prepare(config).stats
    rewind(train(1).folder, tmp_path / "out", 6)
    begun = ds_dflash.prepare(config).stats
    assert begun == ds_dflash.prepare(configured("data.anchors_per_row=16")).stats != afresh


@pytest.mark.parametrize("ranks", [1, 8])
@pytest.mark.parametrize("length", ["train.max_steps=7", "train.max_steps=null"])
def test_check_and_both_plans_give_the_launchs_rows_and_steps(configured, monkeypatch, ranks, length):
    monkeypatch.setattr("ds_dflash.planning.timing.measure_costs", lambda *_: Costs(1.0, 1.0))
    config = configured(length)
    launch = resolve_run(config, [0] * ranks)
    train = launch.resolved.train
    checked = re.search(r"(\d+) steps of (\d+) row", ds_dflash.check(config, ranks))
    assert checked.groups() == (str(train.max_steps), str(train.rows_per_step))
    for gpu in (None, "h100"):
        plan = ds_dflash.plan(config, ranks, gpu=gpu)
        assert (plan["steps"], plan["rows"]) == (train.max_steps, train.max_steps * train.rows_per_step)
        assert (plan["data"]["tokens"], plan["data"]["counted"]) == (launch.prepared.stats.tokens, True)


def with_tensors(**changes):
    def spoil(folder):
        tensors = load_file(folder / "model.safetensors") | changes
        save_file({name: each for name, each in tensors.items() if each is not None}, folder / "model.safetensors")

    return spoil


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda folder: (folder / "mask_embedding.pt").touch(), "mask_embedding.pt"),
        (lambda folder: (folder / "model.safetensors").unlink(), "has no model.safetensors"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut off"), "cannot be used"),
        (with_tensors(stranger=torch.ones(1)), "such as stranger"),
        (with_tensors(**{"fc.weight": None}), "fc.weight is missing"),
        (with_tensors(**{"fc.weight": torch.ones(2, 2)}), r"fc.weight has size \[2, 2\]"),
    ],
)
def test_check_refuses_a_warm_start_as_the_launch_does_before_any_response(configured, chats, tmp_path, spoil, said):
    export(make_drafter(), tmp_path / "first")
    spoil(tmp_path / "first")
    start = f"drafter.init_from={tmp_path / 'first'}"
    messages = set()
    for config in configured(start), configured(start, f"data.prompts={chats}"):
        for command in ds_dflash.check, ds_dflash.fit:
            with pytest.raises(UserError, match=said) as error:
                command(config)
            messages.add(str(error.value))
    assert len(messages) == 1
    assert not list((tmp_path / "out").glob("*responses*"))


def test_check_notes_a_missing_key_for_the_server(configured, chats, monkeypatch):
    served = "generate.endpoint=http://127.0.0.1:1/v1", "generate.api_key_env=SERVER_KEY"
    config = configured(f"data.prompts={chats}", *served)
    assert "generate.api_key_env" in ds_dflash.check(config)
    monkeypatch.setenv("SERVER_KEY", "made-up")
    assert "generate.api_key_env" not in ds_dflash.check(config)
