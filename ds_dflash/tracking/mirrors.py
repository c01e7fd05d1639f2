"""The trackers that DeepSpeed's ``tensorboard``, ``csv_monitor`` and ``wandb`` sections ask for, beside MLflow."""

import os
import threading
import time
import uuid
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ds_dflash.config.deepspeed import monitor_sections
from ds_dflash.config.places import expand_home
from ds_dflash.config.schema import RunConfig
from ds_dflash.errors import UserError, reason
from ds_dflash.redaction import redact
from ds_dflash.terminal import quiet_libraries
from ds_dflash.tracking.metrics_file import read_records
from ds_dflash.tracking.mirror_writers import (
    CsvWriter,
    MirrorWriter,
    TensorBoardWriter,
    WandbWriter,
)

_FILE_WRITERS = {"tensorboard": TensorBoardWriter, "csv_monitor": CsvWriter}


def enabled_sections(config: RunConfig) -> dict[str, Any]:
    """Each as DeepSpeed's own schema reads it. That import is slow, so only a config with such a section has it."""
    enabled = {}
    for name, given in monitor_sections(config).items():
        with quiet_libraries():
            from deepspeed.monitor.config import DeepSpeedMonitorConfig
        schema = DeepSpeedMonitorConfig.model_fields[name].annotation
        if unknown := [key for key in given if key not in schema.model_fields]:
            known = ", ".join(schema.model_fields)
            raise UserError(
                f"deepspeed: {name} has no key '{unknown[0]:.100}'; these can be set: {known}."
            )
        try:
            section = schema(**given)
        except ValidationError as error:
            detail = error.errors()[0]
            raise UserError(f"deepspeed: {name}.{detail['loc'][0]}: {detail['msg']}.") from None
        if section.enabled:
            # A folder of logs with the package's name passes for a package, but one with no origin.
            if name != "csv_monitor" and not getattr(find_spec(name), "origin", None):
                raise UserError(
                    f"deepspeed: {name} is enabled, but not installed. Run `pip install {name}`."
                )
            enabled[name] = section
    return enabled


def own_folders(output_dir: Path) -> set[str]:
    """Those inside the output folder that the run's mirrors have written to by default."""
    places = [
        each for record in read_records(output_dir) for each in record.get("mirrors", {}).items()
    ]
    return {
        name for name, place in places if name in _FILE_WRITERS and Path(place).parts[0] == name
    }


class Mirrors:
    """The metrics file records which are open, and where, so that a later launch can give each what it has missed."""

    def __init__(
        self,
        output_dir: Path,
        append: Callable[[dict[str, Any]], None],
        warn: Callable[[str], None],
    ) -> None:
        self._folder, self._append, self._warn = output_dir, append, warn
        self._writers: dict[str, MirrorWriter] = {}
        self._places: dict[str, str] = {}
        """Of those that work: a folder, or W&B's ID of the run."""

    def open(self, sections: Mapping[str, Any], run_name: str | None = None) -> None:
        for name, section in sections.items():
            place = self._place(name, section)
            try:
                if name in _FILE_WRITERS:
                    writer = self._writers[name] = _FILE_WRITERS[name](self._folder / place)
                else:
                    writer = self._writers[name] = WandbWriter(
                        section, self._folder, place, run_name
                    )
                for record in self._missed(name, place):
                    writer.log(**record)
            except Exception as error:  # Each library raises its own.
                remedy = (
                    "Check its output_path"
                    if name in _FILE_WRITERS
                    else "WANDB_MODE=offline needs no server"
                )
                raise UserError(
                    f"deepspeed: {name} cannot be opened: {_told(error)}. {remedy}."
                ) from None
            self._places[name] = place
            self._append({"mirrors": self._places})

    def describe(self, settings: Mapping[str, Any]) -> None:
        self._each(lambda writer: writer.describe(settings))

    def log(self, record: Mapping[str, Any]) -> None:
        self._each(lambda writer: writer.log(**record))

    def close(self, failed: bool, patience_s: float) -> None:
        working, self._places, deadline = self._places, {}, time.monotonic() + patience_s
        problems = dict.fromkeys(working, "it did not finish in time")

        def close_one(name: str) -> None:
            try:
                self._writers[name].close(failed)
                problems.pop(name, None)
            except Exception as error:
                problems[name] = _told(error)

        closers = [
            threading.Thread(target=close_one, args=(name,), daemon=True) for name in self._writers
        ]
        for closer in closers:
            closer.start()
        for closer in closers:
            closer.join(deadline - time.monotonic())
        for name in working:
            if problem := problems.get(name):
                self._warn(f"{name} may lack the last metrics: {problem}.")

    def _each(self, call: Callable[[MirrorWriter], None]) -> None:
        for name in list(self._places):
            try:
                call(self._writers[name])
            except Exception as error:
                # It is not there if another thread has closed it meanwhile.
                if self._places.pop(name, None):
                    self._warn(
                        f"{name} gets no more metrics until the next launch: {_told(error)}."
                    )
                    self._append({"mirrors": self._places})

    def _place(self, name: str, section: Any) -> str:
        if name not in _FILE_WRITERS:
            earlier = (record.get("mirrors", {}).get(name) for record in read_records(self._folder))
            return (
                next(filter(None, earlier), None)
                or os.environ.get("WANDB_RUN_ID")
                or uuid.uuid4().hex[:16]
            )
        job_name = section.job_name if "job_name" in section.model_fields_set else ""
        if not section.output_path:
            return str(Path(name, job_name))
        return str(
            Path(
                expand_home(section.output_path), job_name or self._folder.absolute().name
            ).absolute()
        )

    def _missed(self, name: str, place: str) -> list[dict[str, Any]]:
        missed: list[dict[str, Any]] = []
        is_open = False
        for record in read_records(self._folder):
            if record.keys() & {"launch", "mirrors"}:
                if is_open := record.get("mirrors", {}).get(name) == place:
                    missed.clear()
            elif "metrics" in record and not is_open:
                missed.append(record)
        return missed


def _told(error: Exception) -> str:
    return redact(reason(error), [os.environ.get("WANDB_API_KEY", "")])[:300]
