"""What a Python program can call, and that its process is afterwards as it was."""

import json
import os
import signal
import subprocess
import sys
import weakref

import pytest
import torch
import yaml
from mlflow import MlflowClient

import ds_dflash
from ds_dflash import UserError, cli
from ds_dflash.config.schema import TrainConfig
from ds_dflash.drafter.model import Drafter
from ds_dflash.run_folder import RunFolder
from ds_dflash.training.checkpoints.folder import Checkpoints
from ds_dflash.training.checkpoints.storage import ACCEPTED_LENGTH
from ds_dflash.training.trainer import Trainer
from tests.faults import mlflow_run
from tests.jobs import CPU_ONLY, REPOSITORY, distance, final_weights

pytestmark = pytest.mark.slow


@pytest.fixture
def config(run_config, tmp_path, monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    return yaml.safe_load(run_config.read_text()) | {"output_dir": tmp_path / "out"}


def before_step(monkeypatch, number, action):
    real = Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda self: (self.steps_done + 1 == number and action(self), real(self))[1])


def test_a_script_fits_twice_survives_a_mistake_and_gets_the_same_on_three_ranks(run_config, store, tmp_path):
    command = [sys.executable, REPOSITORY / "tests/fit_script.py", run_config]
    environment = os.environ | CPU_ONLY | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONSAFEPATH": "1"}
    output = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    found = json.loads(output.splitlines()[-1])
    assert found["states"][0] == found["states"][1]
    assert "seed was 0, now 1" in found["refusal"]
    assert output.count("step 6/6") == 3 and "2 target + 1 drafter ranks" in output
    first, second, launched = (final_weights(tmp_path / name) for name in ("first", "second", "launched"))
    assert distance(second, first) == 0
    assert distance(launched, first) < 1e-4
    for name in ("first", "second", "launched"):
        run = MlflowClient(store).get_run(found[name]["mlflow_run_id"])
        assert (found[name]["drafter"], found[name]["steps"], run.info.status) == (f"{name}/drafter", 6, "FINISHED")
        assert found[name]["accepted_length"] == run.data.metrics[ACCEPTED_LENGTH]
    graphs = [json.loads((tmp_path / name / "warmup.json").read_text())[0]["graphs"] for name in ("first", "second")]
    assert graphs[0] == graphs[1] > 0


def test_fit_gives_the_launchers_weights_frees_its_models_and_is_done_the_second_time(config, train, monkeypatch):
    drafters, real = weakref.WeakSet(), Drafter.__init__
    monkeypatch.setattr(Drafter, "__init__", lambda self, shape: (real(self, shape), drafters.add(self))[0])
    result = ds_dflash.fit(config)
    assert not drafters
    assert distance(final_weights(config["output_dir"]), final_weights(train(1).folder)) == 0
    assert ds_dflash.load_drafter(result.drafter).shape.block_size == 4
    assert ds_dflash.fit(config) == result


def test_ctrl_c_saves_the_step_before_it_reaches_the_caller(config, train, monkeypatch):
    # A shell has its background jobs ignore it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        before_step(patch, 3, lambda _: signal.raise_signal(signal.SIGINT))
        ds_dflash.fit(config)
    assert Checkpoints(RunFolder(config["output_dir"])).steps() == [2]
    assert mlflow_run(config["output_dir"]).info.status == "KILLED"
    with monkeypatch.context() as patch:
        before_step(patch, 5, lambda _: signal.raise_signal(signal.SIGUSR1))
        stopped = ds_dflash.fit(config)
    assert (stopped.drafter, stopped.steps, stopped.accepted_length) == (None, 4, None)
    assert ds_dflash.fit(config).mlflow_run_id == stopped.mlflow_run_id
    assert distance(final_weights(config["output_dir"]), final_weights(train(1).folder)) == 0


def test_a_failure_is_raised_as_it_is_with_the_remedy_and_the_run_marked(config, monkeypatch):
    before_step(monkeypatch, 2, lambda _: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(RuntimeError, match=r"ds_dflash: out of memory.*data.anchors_per_row"):
        ds_dflash.fit(config)
    assert mlflow_run(config["output_dir"]).info.status == "FAILED"
    assert not torch.distributed.is_initialized()


def test_a_mistake_that_only_the_ranks_find_is_a_user_error(config):
    with pytest.raises(UserError, match=r"needs 6 ranks, but the launch has 2"):
        ds_dflash.fit(config | {"topology": {"target_ranks": 5}}, ranks=2)


@pytest.mark.parametrize(
    ("change", "ranks", "message"),
    [
        (lambda config: config | {"train": {"lrr": 1}}, 1, "did you mean train.lr"),
        (
            lambda config: ds_dflash.RunConfig(**config).model_copy(
                update={"train": TrainConfig.model_construct(lr=-1)}
            ),
            1,
            "train.lr: must be greater",
        ),
        (lambda config: config | {"data": {"train": "/no/such.jsonl"}}, 1, "No file matches"),
        (lambda config: "/no/such.yaml", 1, "Cannot read the config"),
        (lambda config: None, 1, "a path, a dict or a RunConfig"),
        (lambda config: config, 0, "at least 1"),
        (lambda config: config, "2", "whole number"),
    ],
)
def test_a_mistake_is_a_user_error(config, change, ranks, message):
    with pytest.raises(UserError, match=message):
        ds_dflash.fit(change(config), ranks)


def test_a_loop_of_ones_own_trains_as_fit_does_and_fit_takes_it_up(config, train):
    with ds_dflash.open_trainer(config) as trainer:
        assert trainer.step() and trainer.step()
        assert trainer.metrics()["train/skipped_steps"] == 0
        length = trainer.evaluate()[ACCEPTED_LENGTH]
        trainer.save()
        with pytest.raises(UserError, match="already has a torch"):
            ds_dflash.fit(config | {"output_dir": config["output_dir"] / "other"})
        with pytest.raises(UserError, match="another job is running"), RunFolder(config["output_dir"]).lock():
            pass
    assert Checkpoints(RunFolder(config["output_dir"])).score(2) == length
    with ds_dflash.open_trainer(config) as trainer:
        assert trainer.steps_done == 2
        trainer.train()
        assert not trainer.step()
    assert ds_dflash.fit(config).accepted_length == train(1).metric(ACCEPTED_LENGTH)[6]
    assert distance(final_weights(config["output_dir"]), final_weights(train(1).folder)) == 0


def test_each_command_is_a_function_that_leaves_the_environment_alone(config, train, chats, store, tmp_path):
    renamed = {"eval": "evaluate", "train": "fit"}
    assert {renamed.get(name, name) for name in cli.COMMANDS} < set(ds_dflash.__all__)
    run, environment = train(1).folder, dict(os.environ)
    assert "5 target + 3 drafter ranks" in ds_dflash.check(config)
    assert ds_dflash.prepare(config).stats.rows > 0
    assert [split["targets"] for split in ds_dflash.plan(config, ranks=2)["splits"]] == [1]
    brief = {"target": config["target"], "generate": {"max_new_tokens": 2}}
    written = ds_dflash.generate(brief, chats, tmp_path / "responses.jsonl")
    assert len(written.read_text().splitlines()) == len(chats.read_text().splitlines())
    drafter = ds_dflash.export(Checkpoints(RunFolder(run)).path(6), tmp_path / "drafter")
    assert ds_dflash.evaluate(config["target"]["model"], drafter, chats, limit=1, max_new_tokens=4).lossless
    assert ds_dflash.sync(run) == store
    assert (dict(os.environ), torch.distributed.is_initialized()) == (environment, False)
    assert all(hasattr(ds_dflash, name) for name in ds_dflash.__all__)
