"""One MLflow run for each job, with every metric, whatever happens to the job or to MLflow."""

import contextlib
import json
import os
import urllib.request
from pathlib import Path
from unittest.mock import Mock

import pytest
import yaml
from mlflow import MlflowClient, MlflowException

from ds_dflash import cli
from ds_dflash.config.schema import MlflowConfig
from ds_dflash.errors import UserError
from ds_dflash.run_folder import RunFolder
from ds_dflash.tracking.tracker import Tracker, Uploader
from tests.faults import at, die, hold, impatient, in_step, mlflow_run, reached, throw, together, until
from tests.jobs import Job, free_port, start_ranks
from tests.tracking.test_secrets import SECRET, leaking_files

PUBLIC_METRICS = {
    *("train/loss", "train/accepted_length", "eval/accepted_length"),
    *("perf/tokens_per_s", "perf/target_wait_fraction", "perf/drafter_wait_fraction"),
}


def history(uri, folder, key):
    points = MlflowClient(uri).get_metric_history(mlflow_run(folder).info.run_id, key)
    return sorted((point.step, point.value) for point in points)


def assert_complete(uri, job):
    """MLflow has each point of the folder's file, once."""
    keys = {key for line in (job.folder / "metrics.jsonl").open() for key in json.loads(line).get("metrics", {})}
    assert keys >= PUBLIC_METRICS
    assert sorted(job.metric("train/loss")) == [1, 2, 3, 4, 5, 6]
    for key in keys:
        assert history(uri, job.folder, key) == sorted(job.metric(key).items())


def runs_of(uri, experiment):
    client = MlflowClient(uri)
    return client.search_runs([client.get_experiment_by_name(experiment).experiment_id])


def test_a_resumed_job_is_one_run_with_one_point_for_each_step(run_config, store, tmp_path):
    recipe, folder = ("mlflow.experiment=resumed", "checkpoint.every_steps=3"), tmp_path / "out"
    # Rank 0 dies, so another has to close the run. Steps 4 and 5 have been logged, and will be done again.
    Job(run_config, folder, 2, recipe, at(0, in_step(6), die)).start().wait(succeeds=False)
    assert [run.info.status for run in runs_of(store, "resumed")] == ["FAILED"]
    job = Job(run_config, folder, 2, (*recipe, "checkpoint.keep=5")).start().wait()
    (run,) = runs_of(store, "resumed")
    assert run.info.status == "FINISHED"
    assert_complete(store, job)
    assert (run.data.params["train.lr"], run.data.params["checkpoint.keep"]) == ("0.003", "2")
    assert run.data.tags["resumed.checkpoint.keep"] == "5"
    artifact = MlflowClient(store).download_artifacts(run.info.run_id, "config.yaml", str(tmp_path))
    assert yaml.safe_load(Path(artifact).read_text()) == yaml.safe_load((folder / "config.yaml").read_text())


def test_a_fresh_start_with_other_settings_is_another_run(run_config, store, tmp_path):
    folder, recipe = tmp_path / "out", ("mlflow.experiment=afresh",)
    Job(run_config, folder, 1, recipe, at(0, in_step(4), throw, KeyError())).start().wait(succeeds=False)
    job = Job(run_config, folder, 1, (*recipe, "train.lr=0.001")).start().wait()
    found = {run.data.params["train.lr"]: run.info.status for run in runs_of(store, "afresh")}
    assert found == {"0.003": "FAILED", "0.001": "FINISHED"}
    assert job.metric("train/lr")[1] == 0.001
    assert_complete(store, job)


def answers(url):
    with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=5):
        return True
    return False


def serve(store, port, folder):
    """What `mlflow server` runs, without the two new processes that would each import MLflow."""
    from mlflow.server import app, constants

    os.environ[constants.BACKEND_STORE_URI_ENV_VAR] = store
    os.environ[constants.SERVE_ARTIFACTS_ENV_VAR] = "true"
    os.environ[constants.ARTIFACT_ROOT_ENV_VAR] = "mlflow-artifacts:/"
    os.environ[constants.ARTIFACTS_DESTINATION_ENV_VAR] = str(folder / "artifacts")
    app.run("127.0.0.1", port)


@contextlib.contextmanager
def mlflow_server(store, port, folder):
    (server,) = start_ranks(1, serve, store, port, folder, output=folder / "server.txt")
    try:
        until(lambda: not server.is_alive() or answers(f"http://127.0.0.1:{port}"))
        assert server.is_alive()
        yield
    finally:
        server.kill()
        server.join()


def test_no_metric_is_lost_when_the_server_stops_and_restarts(run_config, store, tmp_path):
    port, folder, down, noticed, up = free_port(), *(tmp_path / name for name in ("out", "down", "noticed", "up"))
    uri = f"http://127.0.0.1:{port}"
    gates = (at(0, in_step(step), hold, gate) for step, gate in ((3, down), (4, noticed), (6, up)))
    login = uri.replace("//", f"//me:{SECRET}@")
    config = tmp_path / "run.yaml"
    config.write_text(run_config.read_text().replace(store, login))
    job = Job(config, folder, 2, ("mlflow.experiment=outage",), together(*gates))
    with contextlib.ExitStack() as stack:
        with mlflow_server(store, port, tmp_path):
            for process in job.start().processes:
                stack.callback(process.kill)
            reached(down)
            until(lambda: "run_id" in (folder / "mlflow.json").read_text())
            until(lambda: len(history(uri, folder, "train/loss")) == 2)
        until(lambda: not answers(uri))
        down.touch()
        until(lambda: "MLflow upload failed" in (folder / "logs/rank-0.log").read_text())
        noticed.touch()
        reached(up)
        with mlflow_server(store, port, tmp_path):
            up.touch()
            assert job.wait().output.count("warning: MLflow takes no metrics") == 1
            assert_complete(uri, job)
            assert [run.info.status for run in runs_of(uri, "outage")] == ["FINISHED"]
    assert set(leaking_files(tmp_path)) == {config, folder / "config.yaml"}


def test_sync_sends_a_run_that_never_reached_mlflow(run_config, store, tmp_path, capsys):
    nobody = f"mlflow.tracking_uri=http://127.0.0.1:{free_port()}"
    job = Job(run_config, tmp_path / "out", 1, (nobody,), impatient).start().wait()
    assert "ds-dflash sync" in job.output
    assert cli.main(["sync", str(job.folder)]) == 2
    assert "did not take the metrics" in capsys.readouterr().err
    for _ in range(2):
        assert cli.main(["sync", str(job.folder), f"mlflow.tracking_uri={store}"]) == 0
    assert_complete(store, job)
    assert mlflow_run(job.folder).info.status == "FINISHED"


def test_sync_closes_a_run_whose_ranks_were_all_killed(run_config, store, tmp_path):
    job = Job(run_config, tmp_path / "out", hook=at(0, in_step(3), die)).start().wait(succeeds=False)
    with (job.folder / "metrics.jsonl").open("ab") as file:
        file.write(b'\0\0\0\n{"step": 3, "ti')
    assert cli.main(["sync", str(job.folder)]) == 0
    assert mlflow_run(job.folder).info.status == "KILLED"
    assert [step for step, _ in history(store, job.folder, "train/loss")] == [1, 2]


@pytest.mark.parametrize("uri", [None, "sqlite:///mlflow.db"], ids=["default", "relative"])
def test_a_run_keeps_its_sqlite_file_from_another_working_folder(store, tmp_path, monkeypatch, uri):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    config = MlflowConfig(tracking_uri=uri)
    for step, working in enumerate((Path(store.removeprefix("sqlite:///")).parent, tmp_path), 1):
        monkeypatch.chdir(working)
        tracker = Tracker(RunFolder(tmp_path), config)
        tracker.log(step, {"x": step})
        assert tracker.close("FINISHED", 300)
    assert history(store, tmp_path, "x") == [(1, 1), (2, 2)]
    assert not (tmp_path / "mlflow.db").exists()


def test_a_password_is_not_remembered(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:secret@127.0.0.1:{free_port()}")
    Uploader(RunFolder(tmp_path), MlflowConfig())
    assert "secret" not in (tmp_path / "mlflow.json").read_text()
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    with pytest.raises(UserError, match="with its password"):
        Uploader(RunFolder(tmp_path), MlflowConfig())


def test_an_artifact_store_that_fails_holds_back_no_metric(store, tmp_path, monkeypatch):
    monkeypatch.setattr(MlflowClient, "log_text", Mock(side_effect=MlflowException("no bucket")))
    tracker = Tracker(RunFolder(tmp_path), MlflowConfig(tracking_uri=store))
    tracker.describe({"seed": 0}, "seed: 0")
    tracker.log(1, {"x": 2})
    assert tracker.close("FINISHED", 300)
    assert history(store, tmp_path, "x") == [(1, 2)] and mlflow_run(tmp_path).info.status == "FINISHED"


def test_an_sqlite_file_may_be_at_home(store, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(Path(store.removeprefix("sqlite:///")).parent))
    assert Uploader(RunFolder(tmp_path), MlflowConfig(tracking_uri="sqlite:///~/mlflow.db")).uri == store
