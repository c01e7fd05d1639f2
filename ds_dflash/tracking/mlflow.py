"""The MLflow client of training and evaluation: which store, which experiment, and one run in it.

A *store* is where MLflow keeps its runs: a server, or a database such as a SQLite file. An MLflow
run is not a training run, whose ``output_dir`` is called the *folder* here.

Only this file imports MLflow, and only when a client is made, since that import takes seconds.
"""

import json
import logging
import math
import os
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

from filelock import FileLock

from ds_dflash import migrations
from ds_dflash.config.places import expand_home, local_path
from ds_dflash.config.schema import MlflowConfig
from ds_dflash.disk import publish
from ds_dflash.errors import UserError, explained, reason, setting_name
from ds_dflash.redaction import HIDDEN, LogFilter, has_unescaped_password, redact, split_secrets
from ds_dflash.run_folder import RunFolder

_KIND_TAG = "ds_dflash.kind"
"""The tag that marks an MLflow run as ours. Its value is "train" or "eval"."""
_PARENT_TAG = "mlflow.parentRunId"
TRAINING_TAGS = {_KIND_TAG: "train"}
_SQLITE = "sqlite:///"
_MONITOR_PAUSE_S = 30.0
# These are MLflow's limits.
_METRICS_PER_CALL = 1000
_PARAMETER_CHARACTERS = 6000

# Which store


def named_uri(configured: str | None) -> str | None:
    """Return the store that the user has named: in the config, else in the environment."""
    return configured or os.environ.get("MLFLOW_TRACKING_URI")


def overrules_environment(configured: str | None) -> bool:
    """Say whether the config names another store than MLFLOW_TRACKING_URI does.

    The run and experiment IDs in the environment then belong to the wrong store.
    """
    return bool(configured) and named_uri(None) not in (None, "", configured)


def tracking_uri(configured: str | None) -> str:
    """Return the store that the user has named, else a SQLite file in the working folder.

    The path of a SQLite file is made absolute.
    """
    uri = expand_home(named_uri(configured) or f"{_SQLITE}mlflow.db")
    file = _sqlite_file(uri)
    if file is not None:
        return f"{_SQLITE}{local_path('The SQLite file of MLflow', file).absolute()}"
    # The HTTP library would take a part of the password for a host or a path, and send it there.
    if uri.lower().startswith("http") and has_unescaped_password(uri):
        raise UserError(
            f"In the password of {split_secrets(uri)[0]} write /, ? and # as %2F, %3F and %23."
        )
    return uri


def choose_store(folder: RunFolder, config: MlflowConfig) -> str:
    """Return a run's store, which is the same from any working folder until another is named."""
    state = upload_state(folder)
    named = named_uri(config.tracking_uri)
    uri = tracking_uri(config.tracking_uri)
    last = state.get("uri")
    if not last:
        return uri
    # The same relative name of a SQLite file means the same file, even from another working folder.
    if named and not (_sqlite_file(uri) and named == state["named"]):
        return uri
    # The folder remembers the URI with its password masked, and that cannot be used to connect.
    if HIDDEN in last:
        raise UserError(
            f"This run's metrics go to {last}. Set mlflow.tracking_uri to it, with its password."
        )
    # A folder that was copied to another machine has left its SQLite file behind.
    last_file = _sqlite_file(last)
    return uri if last_file and not last_file.exists() else last


def check_store(folder: RunFolder, config: MlflowConfig) -> None:
    """Raise ``UserError`` for all that is known to be wrong without asking the store."""
    uri = choose_store(folder, config)
    state = upload_state(folder)
    # A folder that has a run in this store needs no experiment.
    if not state.get("run_id") or state.get("uri") != split_secrets(uri)[0]:
        Destination.of_launch(config).check_name(uri)


def upload_state(folder: RunFolder) -> dict[str, Any]:
    """Read what the folder remembers of its MLflow run.

    That is the store's ``uri``, and the same as the user ``named`` it; the ``run_id`` once there is
    a run; the ``sent_bytes`` of the metrics file; the ``unsent`` artifacts; and the last launch's
    ``destination``, with the ``destination_uri`` of the store that it is in.
    """
    path = folder.mlflow_state
    remedy = "If it is a run's, delete it, and a new MLflow run gets all the metrics."
    with explained(f"{path} cannot be read", OSError, ValueError, TypeError, remedy=remedy):
        stored = dict(json.loads(path.read_bytes())) if path.exists() else {}
        return migrations.upgrade_mlflow_state(stored)


def explain(error: Exception, uri: str) -> str:
    """Return what an error of MLflow says, without the secrets of the URI, which it may quote."""
    redacted_uri, secrets = split_secrets(uri)
    return redact(reason(error).replace(uri, redacted_uri), secrets)


def _sqlite_file(uri: str) -> Path | None:
    return Path(uri.removeprefix(_SQLITE)) if uri.startswith(_SQLITE) else None


def _create_sqlite_store(uri: str) -> None:
    """Create the store, unless it exists, so that it appears whole or not at all.

    MLflow would build it in place, in many steps and with no lock. Jobs that start together then
    break each other's steps, and one that is killed leaves a store that none can open.
    """
    from mlflow import MlflowClient
    from sqlalchemy import make_url

    url = make_url(uri)
    file = Path(str(url.database)).resolve()
    if file.exists():
        return
    lock = file.with_name(f"{file.name}.lock")
    with FileLock(lock), TemporaryDirectory(prefix=f".{file.name}-", dir=file.parent) as folder:
        if not file.exists():
            built = Path(folder, file.name)
            MlflowClient(url.set(database=str(built)).render_as_string())
            publish(built, file)
    lock.unlink(missing_ok=True)


# One run


class MlflowRun:
    """A client for one run in one store. Its ``id`` is None until the run is created or chosen.

    It gives up on a dead server in seconds, where MLflow by default tries for minutes.
    """

    def __init__(self, uri: str, retries: int, run_id: str | None = None) -> None:
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", str(retries))
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "10")
        # MLflow starts its telemetry on import.
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        import mlflow

        _, secrets = split_secrets(uri)
        if secrets:
            _hide_in_logs(secrets)
        self._uri = uri
        self._mlflow = mlflow
        if _sqlite_file(uri):
            _create_sqlite_store(uri)
        self.client = mlflow.MlflowClient(uri)
        self.id = run_id

    def experiment_id(self, name: str) -> str:
        """Return an experiment's ID. If the store has none of that name, it is created."""
        found = self.client.get_experiment_by_name(name)
        if found:
            return found.experiment_id
        try:
            return self.client.create_experiment(name)
        except self._mlflow.MlflowException:
            # Another job may have created it meanwhile.
            found = self.client.get_experiment_by_name(name)
            if not found:
                raise
            return found.experiment_id

    def experiment_name(self, experiment_id: str) -> str | None:
        """Return an experiment's name, or None if it is unknown or deleted."""
        found = self._get_or_none(self.client.get_experiment, experiment_id)
        return found.name if found and found.lifecycle_stage == "active" else None

    def find_run(self, run_id: str) -> Any:
        """Return any run of the store, or None if it is unknown or deleted."""
        found = self._get_or_none(self.client.get_run, run_id)
        return found if found and found.info.lifecycle_stage == "active" else None

    def exists(self) -> bool:
        return self.id is not None and self.find_run(self.id) is not None

    def create(
        self, experiment: str, name: str, tags: Mapping[str, str] = {}, parent: str | None = None
    ) -> None:
        """Create the run. If this store has the training run ``parent``, nest the run under it."""
        if parent:
            tags = {**tags, "ds_dflash.training_run_id": parent}
            parent_run = self.find_run(parent)
            if parent_run:
                self.create_under(parent_run, name, tags)
                return
        self._create(self.experiment_id(experiment), name, tags)

    def create_under(self, parent_run: Any, name: str, tags: Mapping[str, str]) -> None:
        """Create the run as a child of one that ``find_run`` returned, and in its experiment."""
        parent = parent_run.info
        self._create(parent.experiment_id, name, {**tags, _PARENT_TAG: parent.run_id})

    def log_metrics(self, points: Iterable[tuple[str, float, int, int]]) -> None:
        """Log points, each with a name, a value, a time in milliseconds and a step."""
        metrics = [self._mlflow.entities.Metric(*point) for point in points]
        for start in range(0, len(metrics), _METRICS_PER_CALL):
            self.client.log_batch(self.id, metrics=metrics[start : start + _METRICS_PER_CALL])

    def log_settings(self, settings: Mapping[str, Any]) -> None:
        """Log settings as the run's parameters.

        MLflow refuses a second value for a parameter, so one that a later launch changes is a tag.
        """
        logged = self.client.get_run(self.id).data.params
        params = []
        tags = []
        for key, value in settings.items():
            text = str(value)[:_PARAMETER_CHARACTERS]
            if key not in logged:
                params.append(self._mlflow.entities.Param(key, text))
            elif logged[key] != text:
                tags.append(self._mlflow.entities.RunTag(f"resumed.{key}", text))
        self.client.log_batch(self.id, params=params, tags=tags)

    def set_tags(self, tags: Mapping[str, str]) -> None:
        entities = [self._mlflow.entities.RunTag(key, value) for key, value in tags.items()]
        self.client.log_batch(self.id, tags=entities)

    def log_file(self, path: Path, name: str) -> None:
        """Store a file as the artifact ``name``."""
        # MLflow names an artifact after its file, so it gets a copy with that name.
        with TemporaryDirectory() as folder:
            copy = Path(folder, name)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)
            self.client.log_artifacts(self.id, folder)

    @contextmanager
    def system_metrics(self) -> Iterator[None]:
        """Let MLflow's own thread log system metrics, straight to the store, during this block."""
        from mlflow.system_metrics.system_metrics_monitor import SystemMetricsMonitor

        done = threading.Event()

        class RetryingMonitor(SystemMetricsMonitor):
            def monitor(self) -> None:
                # MLflow's own loop ends for good at the first call that fails.
                while not done.is_set():
                    super().monitor()
                    done.wait(_MONITOR_PAUSE_S)

        monitor = RetryingMonitor(self.id, resume_logging=True, tracking_uri=self._uri)
        monitor.start()
        try:
            yield
        finally:
            done.set()
            monitor.finish()

    def _create(self, experiment_id: str, name: str, tags: Mapping[str, str]) -> None:
        self.id = self.client.create_run(experiment_id, run_name=name, tags=dict(tags)).info.run_id

    def _get_or_none(self, get: Callable[[str], Any], key: str) -> Any:
        try:
            return get(key)
        except self._mlflow.MlflowException as error:
            if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
                raise
            return None


def wants_system_metrics() -> bool:
    """Say whether MLflow's environment variables ask for system metrics.

    Their values are checked here too, as MLflow's monitor reads them too late to report a mistake.
    """
    from mlflow import environment_variables as variables

    with explained("MLflow's settings for system metrics cannot be used", ValueError):
        if not variables.MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING.get():
            return False
        for variable in (
            variables.MLFLOW_SYSTEM_METRICS_SAMPLING_INTERVAL,
            variables.MLFLOW_SYSTEM_METRICS_SAMPLES_BEFORE_LOGGING,
        ):
            if not 0 <= (variable.get() or 0) < math.inf:
                raise ValueError(f"{variable.name} must be a positive number")
    return True


def _hide_in_logs(secrets: list[str]) -> None:
    # MLflow prints a link to each run that ends.
    os.environ["MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT"] = "true"
    # It also logs the errors of database drivers on a handler of its own.
    for handler in logging.getLogger("mlflow").handlers:
        handler.addFilter(LogFilter(secrets))


# Which experiment


@dataclass(frozen=True)
class Destination:
    """Where in its store a new run goes, by the config and by MLflow's environment variables.

    The last three fields are MLFLOW_EXPERIMENT_NAME, MLFLOW_EXPERIMENT_ID and MLFLOW_RUN_ID. A
    run's folder stores all fields under their names, so they cannot be renamed.
    """

    configured: str
    """The value of ``mlflow.experiment``. The run's config.yaml has it even if it is the default,
    so that file does not show whether the user set it."""
    chosen: bool = True
    """Whether the user set that key. If so, it wins over the environment's experiment."""
    experiment_name: str | None = None
    experiment_id: str | None = None
    run_id: str | None = None

    @classmethod
    def of_launch(cls, config: MlflowConfig) -> Self:
        """Read the destination from the config and this process's environment."""
        run_id = os.environ.get("MLFLOW_RUN_ID") or None
        if "experiment" in config.model_fields_set:
            return cls(config.experiment, run_id=run_id)
        return cls(
            config.experiment,
            chosen=False,
            experiment_name=os.environ.get("MLFLOW_EXPERIMENT_NAME") or None,
            experiment_id=os.environ.get("MLFLOW_EXPERIMENT_ID") or None,
            run_id=run_id,
        )

    def check_name(self, uri: str) -> None:
        """Refuse the experiment's name if the store would. No call is made."""
        is_databricks = uri.partition("://")[0] == "databricks"
        goes_by_id = not self.chosen and (self.run_id or self.experiment_id)
        name = self.experiment_name or self.configured
        if is_databricks and not goes_by_id and not name.startswith("/"):
            key = "MLFLOW_EXPERIMENT_NAME" if self.experiment_name else "mlflow.experiment"
            raise UserError(
                "Databricks names an experiment by an absolute path in the workspace, and would "
                f"refuse '{name:.100}'. Set {setting_name(key)} to one, such as "
                "/Users/you@example.com/drafters."
            )

    def check(self, run: MlflowRun, store: str) -> None:
        """Refuse the IDs that MLflow itself would refuse. ``store`` is the URI, for messages."""
        remedy = "Correct or unset it, or name its store."
        if self.run_id:
            if not run.find_run(self.run_id):
                raise UserError(
                    f"MLFLOW_RUN_ID: {store} has no active run '{self.run_id:.100}'. {remedy}"
                )
        elif self.experiment_id:
            name = run.experiment_name(self.experiment_id)
            if not name:
                raise UserError(
                    f"MLFLOW_EXPERIMENT_ID: {store} has no active experiment "
                    f"'{self.experiment_id:.100}'. {remedy}"
                )
            if self.experiment_name not in (None, name):
                raise UserError(
                    f"MLFLOW_EXPERIMENT_ID is that of '{name}', not of MLFLOW_EXPERIMENT_NAME. "
                    "Unset one."
                )

    def begin(self, run: MlflowRun, name: str) -> None:
        """Give ``run`` its ID: that of the environment's run if it can be used, else a new one."""
        given = self._given_run(run)
        if not given:
            run.create(self.experiment(run), name, TRAINING_TAGS)
        elif _KIND_TAG in given.data.tags:
            # That run already tracks another folder, as when a script calls ``fit`` twice.
            run.create_under(given, name, TRAINING_TAGS)
        else:
            run.id = self.run_id

    def experiment(self, run: MlflowRun) -> str:
        """Return the name of the experiment for a new run."""
        name_of_id = self.experiment_id and run.experiment_name(self.experiment_id)
        return self.experiment_name or name_of_id or self.configured

    def _given_run(self, run: MlflowRun) -> Any:
        """Return the run that MLFLOW_RUN_ID names, unless the config chose another experiment."""
        given = run.find_run(self.run_id) if self.run_id else None
        if not given or not self.chosen:
            return given
        return given if run.experiment_name(given.info.experiment_id) == self.configured else None
