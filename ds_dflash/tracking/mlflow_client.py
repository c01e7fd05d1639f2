"""The MLflow client of training and evaluation alike. Only this file imports MLflow, and only when it is needed."""

import logging
import math
import os
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ds_dflash.config.places import expand_home, local_path
from ds_dflash.errors import UserError, explained, reason
from ds_dflash.redaction import LogFilter, has_unescaped_password, redact, split_secrets

_BATCH = 1000
_SQLITE = "sqlite:///"
_MONITOR_PAUSE_S = 30.0


class MlflowRun:
    """One run in one store. It gives up on a dead server in seconds, where MLflow's default tries for minutes."""

    def __init__(self, uri: str, retries: int, run_id: str | None = None) -> None:
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", str(retries))
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "10")
        # MLflow starts its telemetry on import.
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        import mlflow

        if secrets := split_secrets(uri)[1]:
            _hide_in_logs(secrets)
        self._uri = uri
        self._mlflow, self.client, self.id = mlflow, mlflow.MlflowClient(uri), run_id

    def experiment_id(self, name: str) -> str:
        """Creates the experiment if the store has none of that name."""
        found = self.client.get_experiment_by_name(name)
        return found.experiment_id if found else self.client.create_experiment(name)

    def experiment_name(self, experiment_id: str) -> str | None:
        """None unless the store has it, undeleted."""
        found = self._found(self.client.get_experiment, experiment_id)
        return found.name if found and found.lifecycle_stage == "active" else None

    def active(self, run_id: str) -> Any:
        """The run, if the store has it, undeleted."""
        found = self._found(self.client.get_run, run_id)
        return found if found and found.info.lifecycle_stage == "active" else None

    def create(
        self, experiment: str, name: str, tags: Mapping[str, str] = {}, parent: str | None = None
    ) -> None:
        """If this store has the run ``parent``, the new one is nested under it, in its experiment."""
        tags = {**tags, **({"ds_dflash.training_run_id": parent} if parent else {})}
        if parent and (found := self.active(parent)):
            place, tags["mlflow.parentRunId"] = found.info.experiment_id, parent
        else:
            place = self.experiment_id(experiment)
        self.create_in(place, name, tags)

    def create_in(self, experiment_id: str, name: str, tags: Mapping[str, str]) -> None:
        self.id = self.client.create_run(experiment_id, run_name=name, tags=tags).info.run_id

    def exists(self) -> bool:
        return self.id is not None and self.active(self.id) is not None

    def log_metrics(self, points: Iterable[tuple[str, float, int, int]]) -> None:
        """Each has a name, a value, a time in milliseconds and a step."""
        metrics = [self._mlflow.entities.Metric(*point) for point in points]
        for start in range(0, len(metrics), _BATCH):
            self.client.log_batch(self.id, metrics=metrics[start : start + _BATCH])

    def log_settings(self, given: Mapping[str, Any]) -> None:
        """MLflow refuses a second value for a parameter, so one that a later launch changes becomes a tag."""
        entities, first = self._mlflow.entities, self.client.get_run(self.id).data.params
        settings = {key: str(value)[:6000] for key, value in given.items()}
        params = [entities.Param(key, value) for key, value in settings.items() if key not in first]
        changed = {key: value for key, value in settings.items() if first.get(key, value) != value}
        tags = [entities.RunTag(f"resumed.{key}", value) for key, value in changed.items()]
        self.client.log_batch(self.id, params=params, tags=tags)

    def set_tags(self, tags: Mapping[str, str]) -> None:
        self.client.log_batch(
            self.id, tags=[self._mlflow.entities.RunTag(*tag) for tag in tags.items()]
        )

    def log_file(self, path: Path, name: str) -> None:
        """MLflow names an artifact after its file."""
        with TemporaryDirectory() as folder:
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, Path(folder, name))
            self.client.log_artifacts(self.id, folder)

    @contextmanager
    def system_metrics(self) -> Iterator[None]:
        """Meanwhile MLflow's own thread logs them, straight to the store."""
        from mlflow.system_metrics.system_metrics_monitor import SystemMetricsMonitor

        done = threading.Event()

        class Lasting(SystemMetricsMonitor):
            def monitor(self) -> None:
                """MLflow's gives up for good at the first call that fails."""
                while not done.is_set():
                    super().monitor()
                    done.wait(_MONITOR_PAUSE_S)

        monitor = Lasting(self.id, resume_logging=True, tracking_uri=self._uri)
        monitor.start()
        try:
            yield
        finally:
            done.set()
            monitor.finish()

    def _found(self, get: Callable[[str], Any], key: str) -> Any:
        try:
            return get(key)
        except self._mlflow.MlflowException as error:
            if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
                raise
            return None


def wants_system_metrics() -> bool:
    """By MLflow's variables, which its monitor would read too late for a mistake to be reported."""
    from mlflow import environment_variables as known

    with explained("MLflow's settings for system metrics cannot be used", ValueError):
        if not known.MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING.get():
            return False
        for each in (
            known.MLFLOW_SYSTEM_METRICS_SAMPLING_INTERVAL,
            known.MLFLOW_SYSTEM_METRICS_SAMPLES_BEFORE_LOGGING,
        ):
            if not 0 <= (each.get() or 0) < math.inf:
                raise ValueError(f"{each.name} must be a positive number")
    return True


def named_uri(configured: str | None) -> str | None:
    """The configured store, else the environment's."""
    return configured or os.environ.get("MLFLOW_TRACKING_URI")


def overrules_environment(configured: str | None) -> bool:
    """Whether it is another store than the environment's, whose IDs then mean nothing."""
    return bool(configured) and named_uri(None) not in (None, "", configured)


def tracking_uri(configured: str | None) -> str:
    """The store that the user has named, else a SQLite file in the working folder. A file's path is absolute."""
    uri = expand_home(named_uri(configured) or f"{_SQLITE}mlflow.db")
    if (file := sqlite_file(uri)) is not None:
        return f"{_SQLITE}{local_path('The SQLite file of MLflow', file).absolute()}"
    # The HTTP library would take a part of the password for a host or a path, and send it there.
    if uri.lower().startswith("http") and has_unescaped_password(uri):
        raise UserError(
            f"In the password of {split_secrets(uri)[0]} write /, ? and # as %2F, %3F and %23."
        )
    return uri


def sqlite_file(uri: str) -> Path | None:
    return Path(uri.removeprefix(_SQLITE)) if uri.startswith(_SQLITE) else None


def explain(error: Exception, uri: str) -> str:
    """What MLflow says, which may quote any part of the URI."""
    return redact(reason(error).replace(uri, split_secrets(uri)[0]), split_secrets(uri)[1])


def _hide_in_logs(secrets: list[str]) -> None:
    """MLflow prints a link to each run that ends, and logs its drivers' errors on a handler of its own."""
    os.environ["MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT"] = "true"
    for handler in logging.getLogger("mlflow").handlers:
        handler.addFilter(LogFilter(secrets))
