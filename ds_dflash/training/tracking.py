"""One MLflow run for each output folder. Metrics go to a file first, so MLflow can neither slow nor lose them."""

import json
import logging
import os
import re
import threading
import time
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from ds_dflash.config.schema import MlflowConfig
from ds_dflash.errors import UserError

METRICS, STATE = "metrics.jsonl", "mlflow.json"
_PERIOD_S, _BATCH = 2.0, 1000
_log = logging.getLogger(__name__)


def tracking_uri(config: MlflowConfig) -> str:
    """The configured store, else the environment's, else a SQLite file in the working folder."""
    return config.tracking_uri or os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{Path('mlflow.db').absolute()}"


def redact(text: str) -> str:
    """Without the passwords of any URIs in it."""
    return re.sub(r"(://[^/:@\s]*):[^/\s]*@", r"\1:***@", text)


class Uploader:
    """Brings MLflow level with the folder's metrics file. ``mlflow.json`` holds the run's id and how far it has got."""

    def __init__(self, output_dir: Path, config: MlflowConfig) -> None:
        # Retrying is our job: MLflow's own would block for minutes.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "10")
        import mlflow

        self._folder, self._experiment, self.uri = output_dir, config.experiment, tracking_uri(config)
        try:
            self._client = mlflow.MlflowClient(self.uri)
        except Exception as error:
            reason = str(error).strip().splitlines()[0]
            raise UserError(redact(f"mlflow.tracking_uri: '{self.uri}' cannot be used: {reason}")) from None
        path = output_dir / STATE
        self._state: dict[str, Any] = json.loads(path.read_text()) if path.exists() else {}
        self._opened = False

    def upload(self) -> None:
        """Send all that is new. Raises if MLflow is out of reach; calling again is safe."""
        if not self._opened:
            self._open()
        with (self._folder / METRICS).open("rb") as file:
            file.seek(self._state["sent_bytes"])
            while lines := [line for line in islice(file, 100) if line.endswith(b"\n")]:
                self._send([json.loads(line) for line in lines])
                self._save(sent_bytes=self._state["sent_bytes"] + sum(map(len, lines)))
                file.seek(self._state["sent_bytes"])

    def _open(self) -> None:
        if not self._run_exists():
            experiment = self._client.get_experiment_by_name(self._experiment)
            identifier = experiment.experiment_id if experiment else self._client.create_experiment(self._experiment)
            run = self._client.create_run(identifier, run_name=self._folder.absolute().name)
            self._save(run_id=run.info.run_id, sent_bytes=0)
        self._opened = True

    def _run_exists(self) -> bool:
        """If not, as in a store that the user has switched to, the new run gets the whole history."""
        from mlflow.exceptions import MlflowException

        try:
            return bool(self._state) and self._client.get_run(self._state["run_id"]).info.lifecycle_stage == "active"
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return False

    def _send(self, records: list[dict[str, Any]]) -> None:
        from mlflow.entities import Metric

        metrics = [
            Metric(key, value, record["time_ms"], record["step"])
            for record in records
            for key, value in record.get("metrics", {}).items()
        ]
        for start in range(0, len(metrics), _BATCH):
            self._client.log_batch(self._state["run_id"], metrics=metrics[start : start + _BATCH])
        for record in records:
            if "settings" in record:
                self._client.update_run(self._state["run_id"], status="RUNNING")
                self._describe(record["settings"], record["config"])
            if "status" in record:
                self._client.set_terminated(self._state["run_id"], record["status"])

    def _describe(self, settings: Mapping[str, str], config: str) -> None:
        """MLflow refuses a second value for a parameter, so one that a later launch changes becomes a tag."""
        from mlflow.entities import Param, RunTag

        run_id = self._state["run_id"]
        first = self._client.get_run(run_id).data.params
        params = [Param(key, value) for key, value in settings.items() if key not in first]
        tags = [RunTag(f"resumed.{key}", value) for key, value in settings.items() if first.get(key, value) != value]
        self._client.log_batch(run_id, params=params, tags=tags)
        try:
            self._client.log_text(run_id, config, "config.yaml")
        except (OSError, ImportError):
            # A server may name an artifact store that only it can reach; that must not hold back the metrics.
            _log.exception("The config could not be stored as an MLflow artifact")

    def _save(self, **changes: Any) -> None:
        self._state |= changes
        partial = self._folder / f"{STATE}.{os.getpid()}"
        partial.write_text(json.dumps(self._state))
        partial.replace(self._folder / STATE)


class Tracker:
    """Appends to the metrics file, and uploads it from a thread of its own."""

    def __init__(self, output_dir: Path, config: MlflowConfig) -> None:
        self._uploader = Uploader(output_dir, config)
        self.uri = redact(self._uploader.uri)
        self.problem: str | None = None
        """Why the last upload failed, if it did."""
        path = output_dir / METRICS
        if path.exists():
            # A kill may have left half a line.
            os.truncate(path, path.read_bytes().rfind(b"\n") + 1)
        self._file = path.open("a", buffering=1)
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="mlflow", daemon=True)
        self._thread.start()

    def describe(self, settings: Mapping[str, Any], config: str) -> None:
        """Record this launch's parameters and resolved config."""
        values = {key: redact(str(value))[:6000] for key, value in settings.items()}
        self._append({"settings": values, "config": redact(config)})

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        """Record metrics."""
        self._append({"step": step, "time_ms": int(time.time() * 1000), "metrics": metrics})

    def close(self, status: str, patience_s: float) -> bool:
        """End the run, and say whether MLflow got everything in time."""
        self._append({"status": status})
        self._closing.set()
        self._thread.join(patience_s)
        return not self._thread.is_alive()

    def _append(self, record: Mapping[str, Any]) -> None:
        self._file.write(json.dumps(record) + "\n")

    def _run(self) -> None:
        while True:
            closing = self._closing.is_set()
            try:
                self._uploader.upload()
            except Exception as error:
                self.problem = redact(str(error).strip().splitlines()[0][:300] if str(error) else repr(error))
                _log.warning("MLflow upload failed: %s", self.problem)
                time.sleep(_PERIOD_S)
                continue
            self.problem = None
            if closing:
                return
            self._closing.wait(_PERIOD_S)
