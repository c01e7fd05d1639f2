"""When each check is made, and by which command."""

import errno
import json

import pytest
import yaml

import ds_dflash
from ds_dflash import UserError, cli, load_config
from ds_dflash.config.evaluation import validate_options
from ds_dflash.run import responses


@pytest.fixture
def configured(run_config, tmp_path, monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    own = [f"output_dir={tmp_path}/out", f"data.cache_dir={tmp_path}/cache", "train.max_steps=1"]
    return lambda *overrides: load_config(run_config, [*own, *overrides])


@pytest.mark.parametrize(
    ("settings", "told"),
    [
        (["deepspeed.zero_optimization.stage=3"], "set it to 1 or 2"),
        (["deepspeed.gradient_clipping=7", "recipe=tuned", "train.rows_per_step=null"], "train.max_grad_norm"),
        (["deepspeed.train_batch_size=7"], "train.rows_per_step makes it 6"),
        (["deepspeed.csv_monitor={enabled: true, job_nam: 2025-06-01}"], "has no key 'job_nam'"),
        (["drafter.block_size=500"], "must be above drafter.block_size"),
    ],
)
def test_a_mistake_that_needs_no_data_is_found_before_any_is_prepared(configured, tmp_path, settings, told):
    for command in ds_dflash.check, ds_dflash.fit:
        with pytest.raises(UserError, match=told):
            command(configured(*settings), ranks=1)
    assert not (tmp_path / "cache/data").exists()


def test_the_outputs_are_checked_before_stored_responses_are_completed(configured, chats, tmp_path, monkeypatch):
    (tmp_path / "out/drafter").mkdir(parents=True)
    (tmp_path / "out/drafter/notes").write_text("mine")
    (tmp_path / "out/responses.jsonl").touch()
    monkeypatch.setattr(responses, "open_jobs", lambda *_: pytest.fail("the responses were opened"))
    with pytest.raises(UserError, match="drafter"):
        ds_dflash.fit(configured(f"data.prompts={chats}"))


def test_a_run_takes_its_own_lock_on_a_file_system_without_flock(configured, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", flock)
    with ds_dflash.open_trainer(configured()) as trainer:
        assert trainer.step()


def test_a_trainer_needs_no_mlflow_password_and_shows_no_secret(configured, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/mlflow.json").write_text(json.dumps({"uri": "http://user:***@127.0.0.1:1", "run_id": "1"}))
    config = configured("mlflow.tracking_uri=null", "generate.extra_body={api_key: made-up-key}")
    with pytest.raises(UserError, match="metrics go to"):
        ds_dflash.check(config)
    with ds_dflash.open_trainer(config) as trainer:
        assert "made-up-key" in str(trainer.config.settings)
        assert "made-up-key" not in repr(trainer.config)


def test_a_measured_plan_refuses_a_mask_token_that_the_launch_would(configured):
    with pytest.raises(UserError, match="occurs in the data"):
        ds_dflash.plan(configured("drafter.mask_token_id=68"))


def test_only_the_commands_that_read_the_data_ask_for_it(run_config, chats, tmp_path, capsys):
    tree = yaml.safe_load(run_config.read_text()) | {"generate": {"max_new_tokens": 2}}
    path = tmp_path / "run.yaml"
    path.write_text(yaml.safe_dump(tree | {"data": {}}))
    for command in ds_dflash.check, ds_dflash.prepare, ds_dflash.plan, ds_dflash.fit:
        with pytest.raises(UserError, match=r"data\.train: required, unless data\.prompts"):
            command(path)

    path.write_text(yaml.safe_dump(tree | {"data": {"train": "s3:/bucket/chats.jsonl"}}))
    assert cli.main(["check", "--config", str(path)]) == 2
    assert "is neither a path nor a URL" in capsys.readouterr().err
    assert validate_options({"config": path, "prompts": chats}).target == tree["target"]["model"]
    assert cli.main(["generate", "--config", str(path), f"--prompts={chats}", f"--out={tmp_path}/a.jsonl"]) == 0
    assert ds_dflash.generate(path, chats, tmp_path / "b.jsonl").read_text() == (tmp_path / "a.jsonl").read_text()
