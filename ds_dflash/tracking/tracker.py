"""One MLflow run for each output folder. Metrics go to a file first, so MLflow can neither slow nor lose them."""

import contextlib
import json
import logging
import os
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ds_dflash.config.schema import MlflowConfig
from ds_dflash.tracking.destination import Destination
from ds_dflash.tracking.metrics_file import (
    METRICS,
    end_launch,
    last_settings,
    open_to_append,
    read_records,
    shown_description,
)
from ds_dflash.tracking.mirrors import Mirrors, own_folders
from ds_dflash.tracking.mlflow_client import wants_system_metrics
from ds_dflash.tracking.uploader import (
    STATE,
    Uploader,
    choose_store,
    configured_tags,
    inner_path,
    upload_state,
)

__all__ = [
    "METRICS",
    "STATE",
    "Tracker",
    "Uploader",
    "choose_store",
    "end_launch",
    "last_settings",
    "set_aside",
    "upload_state",
]
_PERIOD_S = 2.0
_log = logging.getLogger(__name__)


class Tracker:
    """Appends to the metrics file, and uploads it from a thread of its own. Making one sets the run RUNNING."""

    def __init__(
        self,
        output_dir: Path,
        config: MlflowConfig,
        tags: Mapping[str, str] = {},
        job: str | None = None,
        warn: Callable[[str], None] = _log.warning,
    ) -> None:
        self._folder, self._uploader = (
            output_dir,
            Uploader(output_dir, config, Destination.of_launch(config)),
        )
        self._watches_system = wants_system_metrics()
        if note := self._uploader.follow_environment():
            warn(note)
        self.uri = self._uploader.shown
        self.problem: str | None = None
        """Why the last upload failed, if it did."""
        self._logged: dict[str, int] = {}
        """The highest step at which an earlier launch logged each metric."""
        for record in read_records(output_dir):
            for key in record.get("metrics", {}):
                self._logged[key] = max(record["step"], self._logged.get(key, 0))
        self._file = open_to_append(output_dir)
        self._append({"launch": {"job": job, "tags": {**tags, **configured_tags(config)}}})
        self.mirrors = Mirrors(output_dir, self._append, warn)
        self._unwritten_status: str | None = None
        self._closing = threading.Event()
        self._thread = _started(self._run, "mlflow")

    def describe(self, settings: Mapping[str, Any], config: str) -> None:
        self._append(shown := shown_description({"settings": settings, "config": config}))
        self.mirrors.describe(shown["settings"])

    def log(self, step: int, metrics: Mapping[str, float], again: bool = False) -> None:
        """Record metrics. Unless ``again``, a step that a resume repeats keeps its first point, or charts zigzag."""
        if new := {
            key: value
            for key, value in metrics.items()
            if again or step > self._logged.get(key, -1)
        }:
            # First, so that the file tells which points a mirror that fails has missed.
            self.mirrors.log(
                record := {"step": step, "time_ms": int(time.time() * 1000), "metrics": new}
            )
            self._append(record)

    def attach(self, path: Path, name: str) -> None:
        """Make a file inside the output folder the run's artifact ``name``. It is read when it is sent."""
        if not path.is_file():
            raise FileNotFoundError(f"{path} is not a file")
        self._append(
            {"artifact": inner_path(name), "path": inner_path(os.path.relpath(path, self._folder))}
        )

    @property
    def unsent(self) -> list[str]:
        """The artifacts that their store has not taken."""
        return list(self._uploader.unsent)

    def close(self, status: str, patience_s: float) -> bool:
        """End the run, and say whether MLflow got all metrics and answered for all artifacts in time."""
        deadline = time.monotonic() + patience_s
        try:
            self._append({"status": status})
        except OSError:
            # A full disk is one of the things that end a run, and MLflow may be on another.
            self._unwritten_status = status
        self._closing.set()
        self.mirrors.close(status == "FAILED", patience_s)
        self._thread.join(deadline - time.monotonic())
        self._uploader.retire()
        with contextlib.suppress(OSError):
            self._file.close()
        return not self._thread.is_alive()

    def _append(self, record: Mapping[str, Any]) -> None:
        self._file.write(json.dumps(record) + "\n")

    def _run(self) -> None:
        uploader, sender, tried = self._uploader, None, []
        with contextlib.ExitStack() as system_metrics:
            while not self._file.closed:
                closing = self._closing.is_set()
                try:
                    uploader.upload_records()
                    if closing and self._unwritten_status:
                        uploader.end_run(self._unwritten_status)
                    if self._watches_system and not closing:
                        system_metrics.enter_context(uploader.run.system_metrics())
                        self._watches_system = False
                except Exception as error:
                    known, self.problem = self.problem, uploader.explain(error)[:300]
                    if not known:
                        _log.warning("MLflow upload failed: %s", self.problem)
                    time.sleep(_PERIOD_S)
                    continue
                self.problem = None
                if closing:
                    if sender:
                        sender.join()
                    uploader.upload_artifacts()
                    return
                # An artifact store may take minutes to fail, and the metrics must not wait for that.
                waiting = list(uploader.unsent.items())
                if any(each not in tried for each in waiting) and not (
                    sender and sender.is_alive()
                ):
                    tried, sender = waiting, _started(uploader.upload_artifacts, "mlflow artifacts")
                self._closing.wait(_PERIOD_S)


def set_aside(output_dir: Path) -> Path:
    """Make the next launch a new run. Returns the folder that the old one's files are moved to."""
    folder = output_dir / f"earlier-run-{time.time_ns() // 1_000_000}"
    folder.mkdir()
    for name in (*own_folders(output_dir), STATE, METRICS, "config.yaml"):
        with contextlib.suppress(FileNotFoundError):
            (output_dir / name).rename(folder / name)
    return folder


def _started(work: Callable[[], None], name: str) -> threading.Thread:
    thread = threading.Thread(target=work, name=name, daemon=True)
    thread.start()
    return thread
