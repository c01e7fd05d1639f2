"""A config past a limit is refused by name. tests/stress/config_limits.py measures how quickly."""

import contextlib

import pytest

import ds_dflash
from ds_dflash import UserError, cli
from ds_dflash.config.load import load_config
from ds_dflash.config.schema import RunConfig
from tests.stress.config_limits import CASES

NUMBERS = [key for key, field in RunConfig.dotted_fields() if any(k in str(field.annotation) for k in ("int", "float"))]
ONLY_COMPARED = (
    *("drafter.mask_token_id", "loss.top_k", "loss.gamma", "train.max_grad_norm", "generate.temperature"),
    *("topology.target_ranks", "topology.drafter_ranks", "train.log_every_steps", "train.eval_every_steps"),
    *("checkpoint.every_steps", "checkpoint.every_minutes", "checkpoint.keep"),
    *("generate.retries", "failure.max_skipped_steps"),
    *("warmup.timeout_s", "failure.timeout_s", "failure.startup_timeout_s", "failure.connect_timeout_s"),
)
"""Against the target or the launch, or where a huge value means "never"."""


@pytest.mark.parametrize("name", CASES)
def test_an_input_past_a_limit_is_refused_in_a_few_lines(name, tmp_path, capsys):
    assert cli.main(CASES[name].arguments(tmp_path)) == 2
    error = capsys.readouterr().err
    assert CASES[name].refusal in error and len(error) < 3000


def test_a_dict_that_holds_itself_is_refused():
    config = {"target": {"model": "m"}, "data": {"train": "d"}}
    config["generate"] = {"extra_body": config}
    with pytest.raises(UserError, match="32 deep"):
        ds_dflash.check(config)


def test_every_number_that_sizes_something_has_a_limit(run_config):
    accepted = []
    for key in NUMBERS:
        with contextlib.suppress(UserError):
            accepted += [key] * bool(load_config(run_config, [f"{key}={10**30}"]))
    assert len(NUMBERS) > 50 and sorted(accepted) == sorted(ONLY_COMPARED)


@pytest.mark.parametrize("flag", ["--gpu-gib=1e308", "--gpu-gib=nan"])
def test_a_flag_past_its_limit_is_refused(run_config, capsys, flag):
    assert cli.main(["check", "--config", str(run_config), flag]) == 2
    assert "--gpu-gib must be a number" in capsys.readouterr().err
