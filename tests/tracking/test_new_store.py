"""A store or an experiment that does not exist yet, when jobs start together or are interrupted."""

import multiprocessing
from unittest import mock

import pytest
from mlflow import MlflowClient

from ds_dflash.tracking.mlflow import MlflowRun

JOBS = 3


def start_run(uri, barrier):
    barrier.wait()
    MlflowRun(uri, retries=0).create("shared", "run")


@pytest.mark.slow
def test_jobs_that_start_together_share_one_new_store(tmp_path):
    uri = f"sqlite:///{tmp_path}/new/mlflow.db"
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(JOBS)
    jobs = [context.Process(target=start_run, args=(uri, barrier)) for _ in range(JOBS)]
    for job in jobs:
        job.start()
    for job in jobs:
        job.join()
    assert [job.exitcode for job in jobs] == [0] * JOBS
    client = MlflowClient(uri)
    assert len(client.search_runs([client.get_experiment_by_name("shared").experiment_id])) == JOBS
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["mlflow.db"]


def test_an_interruption_leaves_no_half_built_store(tmp_path):
    with mock.patch("alembic.command.upgrade", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        MlflowRun(f"sqlite:///{tmp_path}/mlflow.db", retries=0)
    assert not (tmp_path / "mlflow.db").exists()


def test_an_experiment_that_another_job_has_just_created_is_used(store):
    run = MlflowRun(store, retries=0)
    created = run.client.get_experiment(run.experiment_id("created meanwhile"))
    with mock.patch.object(run.client, "get_experiment_by_name", side_effect=[None, created]):
        assert run.experiment_id("created meanwhile") == created.experiment_id
