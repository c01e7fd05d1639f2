"""A run's metrics file, and keeping the folder's one MLflow run up to date with it.

Metrics go to the file first, so MLflow can neither slow the training nor lose them. Each line of
the file is a JSON record, of one of these kinds:

    {"launch": {"job", "tags"}}      a launch has begun, with this job ID and these MLflow tags
    {"settings", "config"}           its settings by dotted key, and its config as YAML
    {"step", "time_ms", "metrics"}   metrics by name
    {"artifact", "path"}             a file in the folder that MLflow should store
    {"mirrors"}                      which of TensorBoard, CSV and W&B are open, and where
    {"status"}                       how the launch ended, as an MLflow status such as FAILED
"""

import contextlib
import json
import logging
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path, PurePath
from typing import IO, Any

from ds_dflash import migrations
from ds_dflash.config.resuming import SETTING_DEFAULTS
from ds_dflash.config.schema import MlflowConfig
from ds_dflash.disk import write_whole
from ds_dflash.errors import UserError
from ds_dflash.redaction import redact, shown_config, shown_setting, split_secrets
from ds_dflash.run_folder import RunFolder
from ds_dflash.tracking.mlflow import (
    TRAINING_TAGS,
    Destination,
    MlflowRun,
    choose_store,
    explain,
    named_uri,
    overrules_environment,
    upload_state,
    wants_system_metrics,
)
from ds_dflash.tracking.writers import Record, Writers, default_folders

_UPLOAD_EVERY_S = 2.0
_RECORDS_PER_UPLOAD = 100
_CONFIG_ARTIFACT = "config.yaml"
_log = logging.getLogger(__name__)

# The metrics file


def read_records(folder: RunFolder) -> Iterator[Record]:
    with contextlib.suppress(FileNotFoundError), folder.metrics.open("rb") as file:
        yield from _parse_records(file, folder)


def last_settings(folder: RunFolder) -> dict[str, Any]:
    """Return the settings of the last launch that recorded any. They are empty for a new folder."""
    settings = _last_value(folder, "settings")
    return migrations.upgrade_settings(settings, SETTING_DEFAULTS) if settings else {}


def last_job(folder: RunFolder) -> str | None:
    """Return the ID of the last job that opened the folder's run."""
    launch = _last_value(folder, "launch")
    return launch["job"] if launch else None


def last_status(folder: RunFolder) -> str | None:
    """Return the status of the last launch that recorded how it ended."""
    return _last_value(folder, "status")


def end_launch(folder: RunFolder, status: str) -> None:
    """Record how the last launch ended, unless that launch has recorded it itself."""
    is_open = False
    for record in read_records(folder):
        if "status" in record:
            is_open = False
        elif migrations.begins_launch(record):
            is_open = True
    if is_open:
        with _open_to_append(folder.metrics) as file:
            file.write(json.dumps({"status": status}) + "\n")


def set_aside(folder: RunFolder) -> Path:
    """Move the run's metrics, MLflow state and config to a new subfolder, and return that.

    The next launch in the folder is then tracked as a new run.
    """
    earlier = folder.new_earlier_run()
    writers_folders = default_folders(folder, read_records(folder))
    for path in (*writers_folders, folder.mlflow_state, folder.metrics, folder.config):
        with contextlib.suppress(FileNotFoundError):
            path.rename(earlier / path.name)
    return earlier


def _parse_records(lines: Iterable[bytes], folder: RunFolder) -> Iterator[Record]:
    for line in lines:
        try:
            record = dict(json.loads(line))
        except (ValueError, TypeError):
            # A power cut can leave such a line, and it must not hold back all that follow.
            _log.warning("A damaged line of %s is left out", folder.metrics.name)
            continue
        yield migrations.upgrade_metrics_record(record)


def _last_value(folder: RunFolder, key: str) -> Any:
    values = [record[key] for record in read_records(folder) if key in record]
    return values[-1] if values else None


def _open_to_append(path: Path) -> IO[str]:
    content = path.read_bytes() if path.exists() else b""
    if content and not content.endswith(b"\n"):
        # A kill or a full disk has left half a line.
        os.truncate(path, content.rfind(b"\n") + 1)
    return path.open("a", buffering=1)


# Logging during a launch


class Tracker:
    """Appends a launch's records to the metrics file, and uploads them from a thread of its own.

    Making one sets the MLflow run to RUNNING.
    """

    def __init__(
        self,
        folder: RunFolder,
        config: MlflowConfig,
        tags: Mapping[str, str] = {},
        job: str | None = None,
        warn: Callable[[str], None] = _log.warning,
    ) -> None:
        self._folder = folder
        self._uploader = Uploader(folder, config, Destination.of_launch(config))
        self._wants_system_metrics = wants_system_metrics()
        note = self._uploader.check_environment()
        if note:
            warn(note)
        self.uri = self._uploader.redacted_uri
        self.problem: str | None = None
        """Why the last upload failed, if it did."""
        self._last_steps: dict[str, int] = {}
        """The highest step at which an earlier launch logged each metric."""
        for record in read_records(folder):
            for key in record.get("metrics", {}):
                self._last_steps[key] = max(record["step"], self._last_steps.get(key, 0))
        self._file = _open_to_append(folder.metrics)
        self._append({"launch": {"job": job, "tags": {**tags, **_configured_tags(config)}}})
        self._writers = Writers(folder, self._append, warn)
        self._unwritten_status: str | None = None
        """The final status, if the metrics file could not take it. MLflow then gets it directly."""
        self._closing = threading.Event()
        self._thread = _start_thread(self._upload_until_closed, "mlflow")

    def open_writers(self, sections: Mapping[str, Any], run_name: str | None) -> None:
        """Also log to TensorBoard, CSV files or W&B, and send each the metrics that it has missed.

        ``sections`` are the enabled ones' sections of the DeepSpeed config, by name.
        """
        if sections:
            self._writers.open(sections, run_name, list(read_records(self._folder)))

    def describe(self, settings: Mapping[str, Any], config: str) -> None:
        """Record the launch's settings and YAML config, without secrets or the user's text."""
        redacted = shown_setting("", dict(settings))
        self._append({"settings": redacted, "config": shown_config(config)})
        self._writers.describe(redacted)

    def log(self, step: int, metrics: Mapping[str, float], again: bool = False) -> None:
        """Record metrics.

        If a resumed run repeats a step, the values that were logged first stay, or charts would
        zigzag. With ``again``, the new values are logged as well.
        """
        new = {
            key: value
            for key, value in metrics.items()
            if again or step > self._last_steps.get(key, -1)
        }
        if not new:
            return
        record = {"step": step, "time_ms": int(time.time() * 1000), "metrics": new}
        # The writers come first. If one fails, the file then shows it as closed before this record,
        # so a later launch knows that the writer has missed the record.
        self._writers.log(record)
        self._append(record)

    def attach(self, path: Path, name: str) -> None:
        """Make a file in the run's folder the artifact ``name``. It is read when it is sent."""
        if not path.is_file():
            raise FileNotFoundError(f"{path} is not a file")
        artifact = _path_in_folder(name, self._folder)
        source = _path_in_folder(os.path.relpath(path, self._folder.root), self._folder)
        self._append({"artifact": artifact, "path": source})

    @property
    def unsent(self) -> list[str]:
        """The names of the artifacts that their store has not taken."""
        return list(self._uploader.unsent)

    def close(self, status: str, timeout_s: float) -> bool:
        """End the run, and say whether all metrics were sent and all artifacts tried in time."""
        deadline = time.monotonic() + timeout_s
        try:
            self._append({"status": status})
        except OSError:
            # A full disk is one of the things that end a run, and MLflow may be on another disk.
            self._unwritten_status = status
        self._closing.set()
        self._writers.close(status == "FAILED", timeout_s)
        self._thread.join(deadline - time.monotonic())
        self._uploader.detach()
        with contextlib.suppress(OSError):
            self._file.close()
        return not self._thread.is_alive()

    def _append(self, record: Mapping[str, Any]) -> None:
        self._file.write(json.dumps(record) + "\n")

    def _upload_until_closed(self) -> None:
        # Artifacts go from a second thread, since their store may take minutes to fail and the
        # metrics must not wait for that. Each is tried once, and once more at the end.
        sender: threading.Thread | None = None
        tried: list[tuple[str, Any]] = []
        with contextlib.ExitStack() as system_metrics:
            while not self._file.closed:
                closing = self._closing.is_set()
                if not self._try_upload(closing, system_metrics):
                    time.sleep(_UPLOAD_EVERY_S)
                    continue
                if closing:
                    if sender:
                        sender.join()
                    self._uploader.upload_artifacts()
                    return
                waiting = list(self._uploader.unsent.items())
                is_sending = sender is not None and sender.is_alive()
                if not is_sending and any(artifact not in tried for artifact in waiting):
                    tried = waiting
                    sender = _start_thread(self._uploader.upload_artifacts, "mlflow artifacts")
                self._closing.wait(_UPLOAD_EVERY_S)

    def _try_upload(self, closing: bool, system_metrics: contextlib.ExitStack) -> bool:
        """Upload the new records, and say whether that worked. If not, ``problem`` says why."""
        try:
            self._uploader.upload_records()
            if closing and self._unwritten_status:
                self._uploader.end_run(self._unwritten_status)
            # System metrics need the run, which exists only after the first upload.
            if self._wants_system_metrics and not closing:
                system_metrics.enter_context(self._uploader.run.system_metrics())
                self._wants_system_metrics = False
        except Exception as error:  # Each kind of store raises its own library's errors.
            is_new = not self.problem
            self.problem = self._uploader.explain(error)[:300]
            if is_new:
                _log.warning("MLflow upload failed: %s", self.problem)
            return False
        self.problem = None
        return True


def _start_thread(work: Callable[[], None], name: str) -> threading.Thread:
    thread = threading.Thread(target=work, name=name, daemon=True)
    thread.start()
    return thread


# Uploading


class Uploader:
    """Sends MLflow what it lacks of the metrics file, and remembers how far it has come.

    A launch passes a ``destination``: the experiment or run that its metrics should go to. The
    folder remembers it for ``ds-dflash sync``, which passes none.
    """

    def __init__(
        self, folder: RunFolder, config: MlflowConfig, destination: Destination | None = None
    ) -> None:
        self._folder = folder
        self._config = config
        self._state = upload_state(folder)
        self._lock = threading.RLock()
        self._is_open = False
        self._is_detached = False
        self.uri = choose_store(folder, config)
        self.redacted_uri = split_secrets(self.uri)[0]
        """The store's URI without its secrets."""
        try:
            # The client need not retry, since ``Tracker`` repeats a failed upload.
            self.run = MlflowRun(self.uri, retries=0, run_id=self._state.get("run_id"))
        except Exception as error:
            raise UserError(
                f"mlflow.tracking_uri: '{self.redacted_uri}' cannot be used: {self.explain(error)}."
            ) from None
        self._destination = destination or self._remembered_destination()
        named = named_uri(config.tracking_uri)
        if named or self.uri != self._state.get("uri"):
            self._save(uri=self.redacted_uri, named=named and split_secrets(named)[0])
        if destination:
            self._save(destination=asdict(destination), destination_uri=self.redacted_uri)

    def explain(self, error: Exception) -> str:
        return explain(error, self.uri)

    def check_environment(self) -> str | None:
        """Check the IDs in MLflow's environment variables now, unless MLflow is out of reach.

        If the run that they name is not used, return a note for the user.
        """
        wanted = self._destination
        if not (wanted.run_id or wanted.experiment_id):
            return None
        try:
            if not overrules_environment(self._config.tracking_uri) and not self.run.exists():
                wanted.check(self.run, self.redacted_uri)
            self._open()
        except UserError:
            raise
        except Exception:  # The first upload meets the same error, and reports it.
            return None
        if wanted.run_id in (None, self.run.id):
            return None
        return f"This folder's MLflow run is {self.run.id}, not the one that MLFLOW_RUN_ID names."

    def upload(self) -> None:
        """Send all that is new, or raise ``ConnectionError``. Calling it again is safe."""
        self.upload_records()
        self.upload_artifacts()

    def upload_records(self) -> None:
        """Send all new records. The artifacts that they name are added to ``unsent``."""
        try:
            self._open()
            with self._folder.metrics.open("rb") as file:
                while not self._is_detached:
                    file.seek(self._state["sent_bytes"])
                    batch = islice(file, _RECORDS_PER_UPLOAD)
                    # The last line may still be being written.
                    lines = [line for line in batch if line.endswith(b"\n")]
                    if not lines:
                        break
                    artifacts = self._send(list(_parse_records(lines, self._folder)))
                    with self._lock:
                        sent_bytes = self._state["sent_bytes"] + sum(map(len, lines))
                        self._save(sent_bytes=sent_bytes, unsent=self.unsent | artifacts)
        except Exception as error:
            # The traceback may end up in a log, and MLflow's own errors quote the password.
            raise ConnectionError(self.explain(error)) from None

    @property
    def unsent(self) -> dict[str, Any]:
        """The artifacts still to send, by name, each with a ``text`` or a ``path``."""
        return self._state.get("unsent", {})

    def upload_artifacts(self) -> None:
        """Try to send each artifact.

        One that fails stays ``unsent``: a server may name a store that only some machines can
        reach.
        """
        for name, source in self.unsent.items():
            try:
                self._send_artifact(name, source)
                with self._lock:
                    # A newer version may have been queued under the same name meanwhile.
                    rest = {key: each for key, each in self.unsent.items() if each is not source}
                    self._save(unsent=rest)
            except Exception as error:  # Each kind of store raises its own library's errors.
                _log.warning(
                    "%s could not be stored as an MLflow artifact: %s", name, self.explain(error)
                )

    def end_run(self, status: str) -> None:
        """Set the run's final status in MLflow directly, with no record in the file."""
        self.run.client.set_terminated(self.run.id, status)

    def detach(self) -> None:
        """Write no more to the folder. It may be another run's by the time a slow call returns."""
        with self._lock:
            self._is_detached = True

    def _remembered_destination(self) -> Destination:
        fields = self._state.get("destination")
        if not fields or fields["configured"] != self._config.experiment:
            return Destination(self._config.experiment)
        if self._state["destination_uri"] == self.redacted_uri:
            return Destination(**fields)
        # In another store, the same ID is another experiment.
        return replace(Destination(**fields), experiment_id=None, run_id=None)

    def _open(self) -> None:
        """Make sure that the folder's MLflow run exists in the store, and tag it."""
        if self._is_open:
            return
        # In a store that the user has switched to, a new run gets the whole history.
        if not self.run.exists():
            self._destination.begin(self.run, self._folder.root.absolute().name)
            self._save(run_id=self.run.id, sent_bytes=0, unsent={})
        self._set_tags(TRAINING_TAGS)
        self._is_open = True

    def _set_tags(self, tags: Mapping[str, str]) -> None:
        # Today's config wins over what earlier launches recorded.
        self.run.set_tags({**tags, **_configured_tags(self._config)})

    def _send(self, records: list[Record]) -> dict[str, Any]:
        """Send records, and return the artifacts that they name."""
        self.run.log_metrics(
            (key, value, record["time_ms"], record["step"])
            for record in records
            for key, value in record.get("metrics", {}).items()
        )
        artifacts = {}
        for record in records:
            if migrations.begins_launch(record):
                self.run.client.update_run(self.run.id, status="RUNNING")
            if "launch" in record:
                self._set_tags(record["launch"]["tags"])
            if "settings" in record:
                self.run.log_settings(record["settings"])
                artifacts[_CONFIG_ARTIFACT] = {"text": record["config"]}
            if "artifact" in record:
                artifacts[record["artifact"]] = {"path": record["path"]}
            if "status" in record:
                self.end_run(record["status"])
        return artifacts

    def _send_artifact(self, name: str, source: Mapping[str, str]) -> None:
        if "text" in source:
            self.run.client.log_text(self.run.id, source["text"], name)
            return
        path = self._folder.root / _path_in_folder(source["path"], self._folder)
        if path.exists():
            self.run.log_file(path, _path_in_folder(name, self._folder))
        else:
            _log.warning("%s is gone, so MLflow does not get it", path)

    def _save(self, **changes: Any) -> None:
        with self._lock:
            self._state |= changes
            if not self._is_detached:
                write_whole(self._folder.mlflow_state, json.dumps(self._state))


def _configured_tags(config: MlflowConfig) -> dict[str, str]:
    tags = dict(config.tags)
    if config.run_name:
        # MLflow keeps a run's name as a tag too.
        tags["mlflow.runName"] = config.run_name
    return {key: redact(value) for key, value in tags.items()}


def _path_in_folder(name: str, folder: RunFolder) -> str:
    """Normalise a path, which must be in the folder and not be the config, as that has secrets."""
    path = PurePath(os.path.normpath(name))
    if path.is_absolute() or not path.parts or path.parts[0] in ("..", folder.config.name):
        raise ValueError(f"'{name}' must be inside its folder, and not be {folder.config.name}")
    return str(path)
