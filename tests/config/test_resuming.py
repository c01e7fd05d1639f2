"""The marks on the schema's fields decide which changes a run may resume with."""

import pytest

from ds_dflash import migrations
from ds_dflash.config import resuming
from ds_dflash.config.load import flatten, validate_config
from ds_dflash.config.resuming import changes_of_meaning, response_settings, resume_rule
from ds_dflash.config.schema import TrainConfig

CONFIG = validate_config({"target": {"model": "m"}, "data": {"train": "d"}})
SAVED = flatten(CONFIG) | {"target_fingerprint": "t", "data_fingerprint": "d", "steps": 5}
FIXED_IN_THE_FIRST_RELEASE = (
    *("seed", "target.precision", "target.random_weights", "data.row_tokens", "data.anchors_per_row", "loss."),
    *("drafter.", "train.max_grad_norm", "train.rows_per_step", "train.draws_per_row", "train.precision"),
    *("train.optimizer", "train.lr", "train.weight_decay"),
)
FIXED_SINCE = (
    *("recipe", "train.momentum", "train.all_matrices", "train.conv_lr_share"),
    *("train.scale_features", "train.scale_logits"),
)


@pytest.mark.parametrize("key", flatten(CONFIG))
def test_each_key_may_change_as_in_the_first_release(key):
    fixed = key.startswith(FIXED_IN_THE_FIRST_RELEASE + FIXED_SINCE) and key != "drafter.init_from"
    expected = [f"{key} was {SAVED[key]!r}, now 'other'"] if fixed else []
    assert changes_of_meaning(SAVED, SAVED | {key: "other"}) == expected


def test_a_change_of_content_names_the_keys_that_may_have_caused_it():
    (fault,) = changes_of_meaning(SAVED, SAVED | {"data_fingerprint": "e", "data.train": "e", "target.model": "n"})
    assert fault == "the prepared data changed (data.train was 'd', now 'e')"


@pytest.mark.parametrize(
    ("schedule", "steps", "allowed"), [("flat", 6, True), ("flat", 4, False), ("cosine", 6, False)]
)
def test_only_a_run_with_a_flat_rate_may_grow(schedule, steps, allowed):
    saved = SAVED | {"train.lr_schedule": schedule}
    faults = changes_of_meaning(saved, saved | {"steps": steps, "train.max_steps": steps})
    assert ["train.lr_schedule=flat" in fault for fault in faults] == ([] if allowed else [True])


def test_a_key_added_later_is_checked_without_a_list_and_old_runs_had_its_default(monkeypatch):
    class Later(TrainConfig):
        dropout: float = 0.0

    monkeypatch.setitem(resuming._FIELDS, "train.dropout", Later.model_fields["dropout"])
    assert resume_rule("train.dropout") is None
    old = migrations.upgrade_settings(SAVED, resuming.SETTING_DEFAULTS | {"train.dropout": 0.0})
    assert changes_of_meaning(old, SAVED | {"train.dropout": 0.0}) == []
    assert changes_of_meaning(old, SAVED | {"train.dropout": 0.1}) == ["train.dropout was 0.0, now 0.1"]


def test_generate_is_bound_to_what_decides_its_responses():
    bound = response_settings(CONFIG)
    assert {"seed", "target.model", "data.template_args", "generate.temperature"} <= bound.keys()
    assert not {"generate.batch_size", "generate.endpoint", "train.lr"} & bound.keys()
