"""Databricks' rule for an experiment's name is known without a call to it."""

import json

import pytest

import ds_dflash
from ds_dflash import UserError, load_config
from ds_dflash.evaluation.report_upload import EvalTracker
from ds_dflash.run.preflight import check_outputs
from ds_dflash.tracking.mlflow import MlflowRun


@pytest.fixture
def configured(run_config, tmp_path, monkeypatch):
    monkeypatch.setattr(MlflowRun, "__init__", lambda *_, **__: pytest.fail("a client was made"))

    def load(uri="databricks", experiment=None, **environment):
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        chosen = [f"mlflow.experiment={experiment}"] if experiment else []
        return load_config(run_config, [f"output_dir={tmp_path}", f"mlflow.tracking_uri={uri}", *chosen])

    return load


@pytest.mark.parametrize(
    ("given", "told"),
    [
        ({}, "'ds_dflash'. Set mlflow.experiment"),
        ({"uri": "databricks://team", "experiment": "Users/me/x"}, "'Users/me/x'. Set mlflow.experiment"),
        ({"MLFLOW_EXPERIMENT_NAME": "drafters"}, "'drafters'. Set MLFLOW_EXPERIMENT_NAME"),
        ({"experiment": "drafters", "MLFLOW_RUN_ID": "1"}, "'drafters'. Set mlflow.experiment"),
    ],
)
def test_check_refuses_a_name_that_is_no_absolute_path(configured, given, told):
    with pytest.raises(UserError, match=f"absolute path .*{told}"):
        ds_dflash.check(configured(**given), ranks=1)


@pytest.mark.parametrize(
    "given",
    [
        {"experiment": "/Shared/drafters"},
        {"MLFLOW_EXPERIMENT_NAME": "/Shared/drafters"},
        {"MLFLOW_EXPERIMENT_ID": "12"},
        {"MLFLOW_RUN_ID": "1"},
        {"uri": "http://127.0.0.1:1/databricks"},
    ],
    ids=str,
)
def test_an_absolute_path_an_id_or_another_store_passes(configured, given):
    check_outputs(configured(**given))


def test_a_folder_that_has_its_run_there_needs_no_name(configured, tmp_path):
    (tmp_path / "mlflow.json").write_text(json.dumps({"uri": "databricks", "named": "databricks", "run_id": "1"}))
    check_outputs(configured())
    with pytest.raises(UserError, match="absolute path"):
        check_outputs(configured("databricks://other"))


@pytest.mark.usefixtures("configured")
def test_eval_refuses_it_too():
    with pytest.raises(UserError, match="absolute path"):
        EvalTracker("databricks", "drafters")
