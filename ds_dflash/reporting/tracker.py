"""One MLflow run for each output folder. Metrics go to a file first, so MLflow can neither slow nor lose them."""

import contextlib
import json
import logging
import os
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import IO, Any

import yaml

from ds_dflash.config.schema import MlflowConfig
from ds_dflash.disk import write_whole
from ds_dflash.errors import UserError, explained
from ds_dflash.redaction import HIDDEN, shown_setting, split_secrets
from ds_dflash.reporting.mlflow_client import MlflowRun, explain, named_uri, sqlite_file, tracking_uri

METRICS, STATE = "metrics.jsonl", "mlflow.json"
_PERIOD_S = 2.0
_log = logging.getLogger(__name__)


class Uploader:
    """Brings MLflow level with the folder's metrics file."""

    def __init__(self, output_dir: Path, config: MlflowConfig) -> None:
        self._folder, self._experiment, self._state = output_dir, config.experiment, upload_state(output_dir)
        self.uri, self._opened = choose_store(output_dir, config), False
        self.shown, named = split_secrets(self.uri)[0], named_uri(config.tracking_uri)
        try:
            # Retrying is our job.
            self._run = MlflowRun(self.uri, retries=0, run_id=self._state.get("run_id"))
        except Exception as error:
            raise UserError(f"mlflow.tracking_uri: '{self.shown}' cannot be used: {self.explain(error)}.") from None
        if named or self.uri != self._state.get("uri"):
            self._save(uri=self.shown, named=named and split_secrets(named)[0])

    def explain(self, error: Exception) -> str:
        return explain(error, self.uri)

    def upload(self) -> None:
        """Send all that is new. Raises if MLflow is out of reach; calling again is safe."""
        try:
            self._upload()
        except Exception as error:
            # Its traceback may end up in a log, and MLflow's own errors quote the password.
            raise ConnectionError(self.explain(error)) from None

    def _upload(self) -> None:
        # In a store that the user has switched to, a new run gets the whole history.
        if not self._opened and not self._run.exists():
            self._run.create(self._experiment, self._folder.absolute().name)
            self._save(run_id=self._run.id, sent_bytes=0)
        self._opened = True
        with (self._folder / METRICS).open("rb") as file:
            file.seek(self._state["sent_bytes"])
            while lines := [line for line in islice(file, 100) if line.endswith(b"\n")]:
                self._send(list(_parse(lines)))
                self._save(sent_bytes=self._state["sent_bytes"] + sum(map(len, lines)))
                file.seek(self._state["sent_bytes"])

    def end_run(self, status: str) -> None:
        """Mark the run without going through the file."""
        self._run.client.set_terminated(self._run.id, status)

    def _send(self, records: list[dict[str, Any]]) -> None:
        self._run.log_metrics(
            (key, value, record["time_ms"], record["step"])
            for record in records
            for key, value in record.get("metrics", {}).items()
        )
        for record in records:
            if "settings" in record:
                self._run.client.update_run(self._run.id, status="RUNNING")
                # Earlier releases left some secrets in the file.
                shown = _shown(record)
                self._run.log_settings(shown["settings"])
                self._run.log_config(shown["config"])
            if "status" in record:
                self.end_run(record["status"])

    def _save(self, **changes: Any) -> None:
        self._state |= changes
        write_whole(self._folder / STATE, json.dumps(self._state))


class Tracker:
    """Appends to the metrics file, and uploads it from a thread of its own."""

    def __init__(self, output_dir: Path, config: MlflowConfig) -> None:
        self._uploader = Uploader(output_dir, config)
        self.uri = self._uploader.shown
        self.problem: str | None = None
        """Why the last upload failed, if it did."""
        self._logged = {key: record["step"] for record in _read(output_dir) for key in record.get("metrics", {})}
        """The last step at which an earlier launch logged each metric."""
        self._file = _open_to_append(output_dir)
        self._unwritten_status: str | None = None
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="mlflow", daemon=True)
        self._thread.start()

    def describe(self, settings: Mapping[str, Any], config: str) -> None:
        self._append(_shown({"settings": settings, "config": config}))

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        """Record metrics. A step that is done again after a resume keeps its first point, or charts would zigzag."""
        if new := {key: value for key, value in metrics.items() if step > self._logged.get(key, -1)}:
            self._append({"step": step, "time_ms": int(time.time() * 1000), "metrics": new})

    def close(self, status: str, patience_s: float) -> bool:
        """End the run, and say whether MLflow got everything in time."""
        try:
            self._append({"status": status})
        except OSError:
            # A full disk is one of the things that end a run, and MLflow may be on another.
            self._unwritten_status = status
        self._closing.set()
        self._thread.join(patience_s)
        with contextlib.suppress(OSError):
            self._file.close()
        return not self._thread.is_alive()

    def _append(self, record: Mapping[str, Any]) -> None:
        self._file.write(json.dumps(record) + "\n")

    def _run(self) -> None:
        while not self._file.closed:
            closing = self._closing.is_set()
            try:
                self._uploader.upload()
                if closing and self._unwritten_status:
                    self._uploader.end_run(self._unwritten_status)
            except Exception as error:
                known, self.problem = self.problem, self._uploader.explain(error)[:300]
                if not known:
                    _log.warning("MLflow upload failed: %s", self.problem)
                time.sleep(_PERIOD_S)
                continue
            self.problem = None
            if closing:
                return
            self._closing.wait(_PERIOD_S)


def upload_state(output_dir: Path) -> dict[str, Any]:
    """The folder's store, its ``run_id`` there once there is one, and how much of the metrics file has been sent."""
    path, remedy = output_dir / STATE, "If it is a run's, delete it, and a new MLflow run gets all the metrics."
    with explained(f"{path} cannot be read", OSError, ValueError, TypeError, remedy=remedy):
        return dict(json.loads(path.read_bytes())) if path.exists() else {}


def choose_store(output_dir: Path, config: MlflowConfig) -> str:
    """A run stays in its store, whatever the working folder, until the user names another."""
    state, named, uri = upload_state(output_dir), named_uri(config.tracking_uri), tracking_uri(config.tracking_uri)
    last = state.get("uri")
    if not last or (named and not (sqlite_file(uri) and named == state["named"])):
        return uri
    if HIDDEN in last:
        raise UserError(f"This run's metrics go to {last}. Set mlflow.tracking_uri to it, with its password.")
    # A folder that was copied to another machine has left its SQLite file behind.
    return last if (kept := sqlite_file(last)) is None or kept.exists() else uri


def last_settings(output_dir: Path) -> dict[str, Any]:
    """Those of the folder's last launch; none for a new folder."""
    return [{}, *(record["settings"] for record in _read(output_dir) if "settings" in record)][-1]


def set_aside(output_dir: Path) -> Path:
    """Make the next launch a new MLflow run. Returns the folder that the old one's files are moved to."""
    folder = output_dir / f"earlier-run-{time.time_ns() // 1_000_000}"
    folder.mkdir()
    for name in (STATE, METRICS, "config.yaml"):
        with contextlib.suppress(FileNotFoundError):
            (output_dir / name).rename(folder / name)
    return folder


def end_launch(output_dir: Path, status: str) -> None:
    """Record how the last launch ended, unless it has done so itself."""
    marks = [record for record in _read(output_dir) if "metrics" not in record]
    if marks and "status" not in marks[-1]:
        with _open_to_append(output_dir) as file:
            file.write(json.dumps({"status": status}) + "\n")


def _open_to_append(output_dir: Path) -> IO[str]:
    path = output_dir / METRICS
    if path.exists() and (content := path.read_bytes())[-1:] not in (b"", b"\n"):
        # A kill or a full disk has left half a line.
        os.truncate(path, content.rfind(b"\n") + 1)
    return path.open("a", buffering=1)


def _read(output_dir: Path) -> Iterator[dict[str, Any]]:
    with contextlib.suppress(FileNotFoundError), (output_dir / METRICS).open("rb") as file:
        yield from _parse(file)


def _parse(lines: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    for line in lines:
        try:
            yield dict(json.loads(line))
        except (ValueError, TypeError):
            # A power cut can leave one, and it must not hold back all that follow.
            _log.warning("A damaged line of %s is left out", METRICS)


def _shown(record: Mapping[str, Any]) -> dict[str, Any]:
    """A launch's settings and config, without secrets."""
    tree = shown_setting("", yaml.safe_load(record["config"]))
    config = yaml.safe_dump(tree, sort_keys=False, allow_unicode=True)
    return {"settings": shown_setting("", dict(record["settings"])), "config": config}
