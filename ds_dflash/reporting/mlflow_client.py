"""The MLflow client of training and evaluation alike. Only this file imports MLflow, and only when it is needed."""

import logging
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ds_dflash.config.section import expand_home
from ds_dflash.errors import UserError, reason
from ds_dflash.redaction import LogFilter, has_unescaped_password, redact, split_secrets

_BATCH = 1000
_SQLITE = "sqlite:///"
_log = logging.getLogger(__name__)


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

    def create(self, experiment: str, name: str, tags: Mapping[str, str] = {}, parent: str | None = None) -> None:
        """If this store has the run ``parent``, the new one is nested under it, in its experiment."""
        tags = {**tags, **({"ds_dflash.training_run_id": parent} if parent else {})}
        if parent and (found := self._active(parent)):
            place, tags["mlflow.parentRunId"] = found.info.experiment_id, parent
        else:
            place = self.experiment_id(experiment)
        self.id = self.client.create_run(place, run_name=name, tags=tags).info.run_id

    def exists(self) -> bool:
        return self.id is not None and self._active(self.id) is not None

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

    def log_config(self, text: str) -> None:
        try:
            self.client.log_text(self.id, text, "config.yaml")
        except Exception as error:  # Each kind of artifact store raises its own library's.
            # A server may name an artifact store that only it can reach; that must not hold back the metrics.
            _log.warning("The config could not be stored as an MLflow artifact: %s", explain(error, self._uri))

    def _active(self, run_id: str) -> Any:
        try:
            run = self.client.get_run(run_id)
        except self._mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return run if run.info.lifecycle_stage == "active" else None


def named_uri(configured: str | None) -> str | None:
    """The configured store, else the environment's."""
    return configured or os.environ.get("MLFLOW_TRACKING_URI")


def tracking_uri(configured: str | None) -> str:
    """The store that the user has named, else a SQLite file in the working folder. A file's path is absolute."""
    uri = expand_home(named_uri(configured) or f"{_SQLITE}mlflow.db")
    if (file := sqlite_file(uri)) is not None:
        return f"{_SQLITE}{Path(expand_home(str(file))).absolute()}"
    # The HTTP library would take a part of the password for a host or a path, and send it there.
    if uri.lower().startswith("http") and has_unescaped_password(uri):
        raise UserError(f"In the password of {split_secrets(uri)[0]} write /, ? and # as %2F, %3F and %23.")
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
