"""What an MLflow run is called, where it goes and what it carries, by the config and by MLflow's own variables."""

import json
import shutil
import threading
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
from mlflow import MlflowClient, MlflowException
from mlflow.utils.validation import _validate_tag

import ds_dflash
from ds_dflash.config.load import dump_config, load_config, validate_config
from ds_dflash.config.schema import MlflowConfig
from ds_dflash.errors import UserError
from ds_dflash.run.rank import single_rank
from ds_dflash.run.startup import Startup
from ds_dflash.run_folder import RunFolder
from ds_dflash.tracking import mlflow as mlflow_client
from ds_dflash.tracking import tracker
from ds_dflash.tracking.tracker import Tracker, Uploader
from ds_dflash.training.checkpoints.folder import Checkpoints
from tests.faults import die, mlflow_run, until
from tests.jobs import REPOSITORY, Job, free_port
from tests.tracking.test_secrets import SECRET, leaking_files
from tests.tracking.test_tracker import history


@pytest.fixture
def client(store, monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    monkeypatch.setattr(tracker, "_UPLOAD_EVERY_S", 0.02)
    return MlflowClient(store)


@pytest.fixture
def launch(client, store, tmp_path):
    """One that logs a point and ends. Gives its run, and keeps its warnings."""

    def run(name="out", step=1, **mlflow):
        (folder := tmp_path / name).mkdir(exist_ok=True)
        mlflow_section = {"tracking_uri": store} | mlflow
        config = validate_config({"target": {"model": "m"}, "data": {"train": "d"}, "mlflow": mlflow_section})
        RunFolder(folder).write_config(dump_config(config))
        opened = Tracker(RunFolder(folder), config.mlflow, warn=run.warnings.append)
        opened.log(step, {"x": step})
        return mlflow_run(folder) if opened.close("FINISHED", 0 if "tracking_uri" in mlflow else 300) else None

    run.warnings = []
    return run


@pytest.fixture
def other_store(client, store, tmp_path):
    """A copy, since making one takes seconds. Ask for it before the test makes its runs."""
    return f"sqlite:///{shutil.copy(store.removeprefix('sqlite:///'), tmp_path / 'other.db')}"


def experiment_of(run, uri):
    return MlflowClient(uri).get_experiment(run.info.experiment_id).name


def test_a_job_records_its_software_hardware_and_fingerprints(train):
    folder = train(1).folder
    run, settings = mlflow_run(folder), Checkpoints(RunFolder(folder)).newest().settings
    expected = {f"version.{name}": version(name) for name in ("transformers", "deepspeed")}
    expected |= {"version.ds_dflash": ds_dflash.__version__, "version.torch": torch.__version__}
    expected |= {"hardware.device": "CPU", "hardware.ranks": "1", "hardware.hosts": "1"}
    assert expected.items() <= run.data.tags.items() and float(run.data.tags["hardware.device_memory_gib"]) > 0
    assert [run.data.params[key] == settings[key] for key in ("data_fingerprint", "target_fingerprint")] == [True] * 2


@pytest.mark.parametrize(
    "given",
    [
        *(f"tags={{{json.dumps(name)}: x}}" for name in ("", "a,b", "a\n", "/a", "a//b", "a/", "..a", ".", "n" * 251)),
        *("tags={mlflow.runName: x}", "tags=[a]", "tags.a=[1]", "tags.a=null", f"tags.a={'v' * 5001}"),
        *('tags.a="\\0"', 'tags.a="\\ud800"', "run_name= ", f"run_name={'n' * 251}"),
    ],
    ids=lambda given: given[:30],
)
def test_a_name_or_tag_that_a_store_would_refuse_is_refused_at_load(run_config, given):
    with pytest.raises(UserError, match=r"^mlflow\.(tags|run_name): "):
        load_config(run_config, [f"mlflow.{given}"])


def test_tags_become_text_that_mlflow_takes(run_config):
    given = f"mlflow.tags={{'a b/é:1-_.': 1.5, 7: true, day: 2026-01-02, {'n' * 250}: {'v' * 5000}}}"
    tags = load_config(run_config, [given]).mlflow.tags
    assert list(tags.values())[:3] == ["1.5", "true", "2026-01-02"]
    assert {key: _validate_tag(key, value).value for key, value in tags.items()} == tags


def test_name_and_tags_change_on_resuming_and_reach_another_store(other_store, launch, tmp_path):
    first = launch(run_name="one", tags={"a": "1", "b": "1", "link": f"https://me:{SECRET}@host/x"})
    second = launch(step=2, run_name="two", tags={"a": "2"})
    assert (first.info.run_name, first.info.run_id) == ("one", second.info.run_id)
    ds_dflash.sync(tmp_path / "out", f"mlflow.tracking_uri={other_store}", "mlflow.tags.c=3")
    moved = mlflow_run(tmp_path / "out")
    assert moved.info.run_id != first.info.run_id and moved.data.tags["c"] == "3"
    assert [(run.info.run_name, run.data.tags["a"], run.data.tags["b"]) for run in (second, moved)] == [
        ("two", "2", "1")
    ] * 2
    assert not leaking_files(tmp_path)


def test_the_environment_names_the_experiment_unless_the_config_does(launch, client, store, monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", client.create_experiment("by id"))
    assert experiment_of(launch("a"), store) == "by id"
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "by name")
    with pytest.raises(UserError, match="that of 'by id', not of MLFLOW_EXPERIMENT_NAME"):
        launch("b")
    assert experiment_of(launch("c", experiment="ds_dflash"), store) == "ds_dflash"
    monkeypatch.delenv("MLFLOW_EXPERIMENT_ID")
    assert experiment_of(launch("d"), store) == "by name"


@pytest.mark.parametrize(
    ("variable", "overrides", "expected"),
    [("NAME", [], "0"), ("NAME", ["mlflow.experiment=told"], "told"), ("ID", [], "ds_dflash")],
)
def test_sync_follows_the_launchs_experiment_but_no_id_into_another_store(
    launch, store, tmp_path, monkeypatch, variable, overrides, expected
):
    with monkeypatch.context() as environment:
        environment.setenv(f"MLFLOW_EXPERIMENT_{variable}", "0")
        launch(tracking_uri=f"http://127.0.0.1:{free_port()}")
    ds_dflash.sync(tmp_path / "out", f"mlflow.tracking_uri={store}", *overrides)
    assert experiment_of(mlflow_run(tmp_path / "out"), store) == expected


def test_a_given_run_becomes_that_of_one_folder(launch, client, store, monkeypatch):
    given, later = (client.create_run("0", run_name="theirs").info.run_id for _ in range(2))
    monkeypatch.setenv("MLFLOW_RUN_ID", given)
    assert experiment_of(launch("elsewhere", experiment="mine"), store) == "mine" and len(launch.warnings) == 1
    run = launch()
    assert (run.info.run_id, run.info.run_name, run.data.metrics) == (given, "theirs", {"x": 1})
    assert len(launch.warnings) == 1
    assert launch("second").data.tags["mlflow.parentRunId"] == given
    monkeypatch.setenv("MLFLOW_RUN_ID", later)
    assert launch(step=2).info.run_id == given and f"is {given}, not" in launch.warnings[-1]
    assert not client.get_run(later).data.metrics


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("RUN_ID", "f" * 32), ("EXPERIMENT_ID", "99999"), ("EXPERIMENT_ID", "abc")),
        *(("ENABLE_SYSTEM_METRICS_LOGGING", "maybe"), ("SYSTEM_METRICS_SAMPLING_INTERVAL", "-1")),
        ("SYSTEM_METRICS_SAMPLES_BEFORE_LOGGING", "many"),
    ],
)
def test_a_wrong_variable_is_named(launch, monkeypatch, name, value):
    monkeypatch.setenv("MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING", "true")
    monkeypatch.setenv(f"MLFLOW_{name}", value)
    with pytest.raises(UserError, match=f"MLFLOW_{name}"):
        launch()


def test_a_run_of_the_first_release_goes_on_whatever_the_environment_says(launch, client, store, tmp_path, monkeypatch):
    folder = shutil.copytree(REPOSITORY / "tests/fixtures/released/stopped", tmp_path / "out")
    own, other = (client.create_run("0", run_name="old").info.run_id for _ in range(2))
    state = json.loads((folder / "mlflow.json").read_text())
    (folder / "mlflow.json").write_text(json.dumps(state | {"uri": store, "run_id": own}))
    monkeypatch.setenv("MLFLOW_RUN_ID", other)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "newer")
    run = launch()
    assert (run.info.run_id, run.info.run_name, run.data.metrics) == (own, "old", {"x": 1})


def test_system_metrics_outlast_a_failed_call_and_end_with_the_launch(client, store, tmp_path, monkeypatch):
    real, refused = MlflowClient.get_run, []

    def get_run(self, run_id):
        if threading.current_thread().name == "SystemMetricsMonitor" and not refused:
            refused.append(run_id)
            raise MlflowException("out of reach")
        return real(self, run_id)

    monkeypatch.setattr(MlflowClient, "get_run", get_run)
    monkeypatch.setattr(mlflow_client, "_MONITOR_PAUSE_S", 0)
    for name, value in ("ENABLE_SYSTEM_METRICS_LOGGING", "1"), ("SYSTEM_METRICS_SAMPLING_INTERVAL", "0.02"):
        monkeypatch.setenv(f"MLFLOW_{name}", value)
    opened = Tracker(RunFolder(tmp_path), MlflowConfig(tracking_uri=store))
    until(lambda: refused and "system/cpu_utilization_percentage" in mlflow_run(tmp_path).data.metrics)
    assert opened.close("FINISHED", 300)
    assert "SystemMetricsMonitor" not in [thread.name for thread in threading.enumerate()]


def test_a_figure_is_logged_again_at_its_step_only_on_request(launch, store, tmp_path):
    launch(step=3)
    opened = Tracker(RunFolder(tmp_path / "out"), MlflowConfig(tracking_uri=store))
    opened.log(3, {"x": 1})
    opened.log(3, {"x": 2}, again=True)
    assert opened.close("FINISHED", 300)
    assert history(store, tmp_path / "out", "x") == [(3, 2), (3, 3)]
    assert mlflow_run(tmp_path / "out").data.metrics == {"x": 2}


def test_an_artifact_store_that_hangs_holds_back_nothing_and_sync_sends_the_file(launch, client, store, tmp_path):
    run_id, folder, hanging, gate = launch().info.run_id, tmp_path / "out", threading.Event(), threading.Event()
    (folder / "plot.png").write_bytes(content := b"\x89PNG\0\xff")

    def hang(*_):
        hanging.set()
        gate.wait(300)
        raise OSError("no bucket")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(MlflowClient, "log_artifacts", hang)
        opened = Tracker(RunFolder(folder), MlflowConfig(tracking_uri=store))
        opened.attach(folder / "plot.png", "proof/acceptance.png")
        assert hanging.wait(300)
        opened.log(2, {"x": 2})
        until(lambda: len(history(store, folder, "x")) == 2)
        gate.set()
        assert opened.close("FINISHED", 300) and opened.unsent == ["proof/acceptance.png"]
    ds_dflash.sync(folder)
    assert Path(client.download_artifacts(run_id, "proof/acceptance.png")).read_bytes() == content
    assert not Uploader(RunFolder(folder), MlflowConfig()).unsent


def test_only_a_file_of_the_folder_without_secrets_is_attached(launch, client, store, tmp_path):
    run_id, folder = launch().info.run_id, tmp_path / "out"
    for path in folder / "card.md", tmp_path / "outside":
        path.write_text("text")
    opened = Tracker(RunFolder(folder), MlflowConfig(tracking_uri=store))
    for path, name in ("../outside", "a"), ("config.yaml", "a"), ("card.md", "../a"):
        with pytest.raises(ValueError, match="must be inside"):
            opened.attach(folder / path, name)
    opened.attach(folder / "card.md", "README.md")
    assert opened.close("FINISHED", 300)
    assert [each.path for each in client.list_artifacts(run_id)] == ["README.md"]


def die_once_open(rank):
    """As a launch does that is killed while it answers prompts."""

    def settle(startup):
        own = startup._rank
        if own.is_lead:
            own.tracking.open()
            die(own)
        own.world.get("never")

    Startup.resolve = settle


def test_a_launch_that_dies_before_it_knows_its_settings_is_closed(run_config, client, tmp_path):
    folder, labels = tmp_path / "out", ("mlflow.run_name=early", "mlflow.tags.team=search")
    Job(run_config, folder, 2, labels, die_once_open).start().wait(succeeds=False)
    run = mlflow_run(folder)
    assert (run.info.status, run.info.run_name, run.data.params) == ("FAILED", "early", {})
    assert (run.data.tags["team"], run.data.tags["hardware.ranks"]) == ("search", "2")
    Job(run_config, folder, 1, labels, die_once_open).start().wait(succeeds=False)
    ds_dflash.sync(folder)
    assert (mlflow_run(folder).info.run_id, mlflow_run(folder).info.status) == (run.info.run_id, "KILLED")


def test_opening_sets_a_failed_run_running_and_a_fresh_start_puts_that_back(run_config, client, tmp_path):
    config = load_config(run_config, [f"output_dir={tmp_path}", "deepspeed.csv_monitor.enabled=true"])
    with single_rank(config) as rank:
        rank.tracking.open().log(1, {"x": 1})
        assert rank.tracking.open().close("FAILED", 300)
    with single_rank(config.model_copy(update={"seed": 1})) as rank:
        rank.tracking.open()
        until(lambda: mlflow_run(tmp_path).info.status == "RUNNING")
        kept = rank.tracking.start_new_run()
        rank.tracking.open().log(1, {"x": 2})
        assert rank.tracking.open().close("FINISHED", 300)
    found = [
        (mlflow_run(each).info.status, (each / "csv_monitor/x.csv").read_text(), load_config(each / "config.yaml").seed)
        for each in (kept, tmp_path)
    ]
    assert found == [("FAILED", "step,x\n1,1\n", 0), ("FINISHED", "step,x\n1,2\n", 1)]
