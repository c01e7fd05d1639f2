"""From a folder's metrics file to its one MLflow run."""

import json
import logging
import os
import threading
from collections.abc import Mapping
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path, PurePath
from typing import Any

from ds_dflash import migrations
from ds_dflash.config.schema import MlflowConfig
from ds_dflash.disk import write_whole
from ds_dflash.errors import UserError, explained
from ds_dflash.redaction import HIDDEN, redact, split_secrets
from ds_dflash.tracking.destination import TRAINING_TAGS, Destination
from ds_dflash.tracking.metrics_file import METRICS, parse_records
from ds_dflash.tracking.mlflow_client import (
    MlflowRun,
    explain,
    named_uri,
    overrules_environment,
    sqlite_file,
    tracking_uri,
)

STATE = "mlflow.json"
_log = logging.getLogger(__name__)


class Uploader:
    """Brings MLflow level with the folder's metrics file. A launch gives its ``destination``, which is remembered."""

    def __init__(
        self, output_dir: Path, config: MlflowConfig, destination: Destination | None = None
    ) -> None:
        self._folder, self._config, self._state = output_dir, config, upload_state(output_dir)
        self.uri, self._opened, self._lock = (
            choose_store(output_dir, config),
            False,
            threading.RLock(),
        )
        self._retired = False
        self.shown, named = split_secrets(self.uri)[0], named_uri(config.tracking_uri)
        try:
            # Retrying is our job.
            self.run = MlflowRun(self.uri, retries=0, run_id=self._state.get("run_id"))
        except Exception as error:
            raise UserError(
                f"mlflow.tracking_uri: '{self.shown}' cannot be used: {self.explain(error)}."
            ) from None
        self._destination = destination or self._remembered_destination()
        if named or self.uri != self._state.get("uri"):
            self._save(uri=self.shown, named=named and split_secrets(named)[0])
        if destination:
            self._save(destination=asdict(destination), destination_uri=self.shown)

    def explain(self, error: Exception) -> str:
        return explain(error, self.uri)

    def follow_environment(self) -> str | None:
        """Check the environment's IDs now, unless MLflow is out of reach. Returns a note if its run is not used."""
        wanted = self._destination
        if not (wanted.run_id or wanted.experiment_id):
            return None
        try:
            if not overrules_environment(self._config.tracking_uri) and not self.run.exists():
                wanted.check(self.run, self.shown)
            self._open()
        except UserError:
            raise
        except Exception:  # The first upload meets it again, and reports it.
            return None
        if wanted.run_id in (None, self.run.id):
            return None
        return f"This folder's MLflow run is {self.run.id}, not the one that MLFLOW_RUN_ID names."

    def upload(self) -> None:
        """Send all that is new. Raises if MLflow is out of reach; calling again is safe."""
        self.upload_records()
        self.upload_artifacts()

    def upload_records(self) -> None:
        """All but the artifacts, which become ``unsent``."""
        try:
            self._open()
            with (self._folder / METRICS).open("rb") as file:
                file.seek(self._state["sent_bytes"])
                while not self._retired and (
                    lines := [line for line in islice(file, 100) if line.endswith(b"\n")]
                ):
                    artifacts = self._send(list(parse_records(lines)))
                    with self._lock:
                        sent = self._state["sent_bytes"] + sum(map(len, lines))
                        self._save(sent_bytes=sent, unsent=self.unsent | artifacts)
                    file.seek(sent)
        except Exception as error:
            # Its traceback may end up in a log, and MLflow's own errors quote the password.
            raise ConnectionError(self.explain(error)) from None

    @property
    def unsent(self) -> dict[str, Any]:
        """Artifacts by name, each with its ``text`` or its ``path`` in the folder."""
        return self._state.get("unsent", {})

    def upload_artifacts(self) -> None:
        """One that fails stays ``unsent``, since a server may name a store that only some machines can reach."""
        for name, source in self.unsent.items():
            try:
                if "text" in source:
                    self.run.client.log_text(self.run.id, source["text"], name)
                elif (path := self._folder / inner_path(source["path"])).exists():
                    self.run.log_file(path, inner_path(name))
                else:
                    _log.warning("%s is gone, so MLflow does not get it", path)
                with self._lock:
                    self._save(
                        unsent={
                            key: each for key, each in self.unsent.items() if each is not source
                        }
                    )
            except Exception as error:  # Each kind of artifact store raises its own library's.
                _log.warning(
                    "%s could not be stored as an MLflow artifact: %s", name, self.explain(error)
                )

    def end_run(self, status: str) -> None:
        """Mark the run without going through the file."""
        self.run.client.set_terminated(self.run.id, status)

    def retire(self) -> None:
        """A call that is still waiting for MLflow must leave the folder alone, as it may soon be another run's."""
        with self._lock:
            self._retired = True

    def _remembered_destination(self) -> Destination:
        kept = self._state.get("destination")
        if not kept or kept["configured"] != self._config.experiment:
            return Destination(self._config.experiment)
        if self._state["destination_uri"] == self.shown:
            return Destination(**kept)
        # In another store, the same number is another experiment.
        return replace(Destination(**kept), experiment_id=None, run_id=None)

    def _open(self) -> None:
        if self._opened:
            return
        # In a store that the user has switched to, a new run gets the whole history.
        if not self.run.exists():
            self._destination.begin(self.run, self._folder.absolute().name)
            self._save(run_id=self.run.id, sent_bytes=0, unsent={})
        self._label(TRAINING_TAGS)
        self._opened = True

    def _label(self, tags: Mapping[str, str]) -> None:
        """Today's config wins over what earlier launches recorded."""
        self.run.set_tags({**tags, **configured_tags(self._config)})

    def _send(self, records: list[dict[str, Any]]) -> dict[str, Any]:
        """Returns the artifacts among them."""
        artifacts = {}
        self.run.log_metrics(
            (key, value, record["time_ms"], record["step"])
            for record in records
            for key, value in record.get("metrics", {}).items()
        )
        for record in records:
            if migrations.begins_launch(record):
                self.run.client.update_run(self.run.id, status="RUNNING")
            if "launch" in record:
                self._label(record["launch"]["tags"])
            if "settings" in record:
                self.run.log_settings(record["settings"])
                artifacts["config.yaml"] = {"text": record["config"]}
            if "artifact" in record:
                artifacts[record["artifact"]] = {"path": record["path"]}
            if "status" in record:
                self.end_run(record["status"])
        return artifacts

    def _save(self, **changes: Any) -> None:
        with self._lock:
            self._state |= changes
            if not self._retired:
                write_whole(self._folder / STATE, json.dumps(self._state))


def configured_tags(config: MlflowConfig) -> dict[str, str]:
    """MLflow keeps a run's name as a tag too."""
    tags = config.tags | ({"mlflow.runName": config.run_name} if config.run_name else {})
    return {key: redact(value) for key, value in tags.items()}


def inner_path(name: str) -> str:
    """A relative path that stays in its folder, and is not the one file there that keeps secrets."""
    path = PurePath(os.path.normpath(name))
    if path.is_absolute() or path.parts[:1] in ((), ("..",), ("config.yaml",)):
        raise ValueError(f"'{name}' must be inside its folder, and not be config.yaml")
    return str(path)


def upload_state(output_dir: Path) -> dict[str, Any]:
    """The folder's store, its ``run_id`` there once there is one, and how much of the metrics file has been sent."""
    path, remedy = (
        output_dir / STATE,
        "If it is a run's, delete it, and a new MLflow run gets all the metrics.",
    )
    with explained(f"{path} cannot be read", OSError, ValueError, TypeError, remedy=remedy):
        stored = dict(json.loads(path.read_bytes())) if path.exists() else {}
        return migrations.upgrade_mlflow_state(stored)


def choose_store(output_dir: Path, config: MlflowConfig) -> str:
    """A run stays in its store, whatever the working folder, until the user names another."""
    state, named, uri = (
        upload_state(output_dir),
        named_uri(config.tracking_uri),
        tracking_uri(config.tracking_uri),
    )
    last = state.get("uri")
    if not last or (named and not (sqlite_file(uri) and named == state["named"])):
        return uri
    if HIDDEN in last:
        raise UserError(
            f"This run's metrics go to {last}. Set mlflow.tracking_uri to it, with its password."
        )
    # A folder that was copied to another machine has left its SQLite file behind.
    return last if (kept := sqlite_file(last)) is None or kept.exists() else uri
