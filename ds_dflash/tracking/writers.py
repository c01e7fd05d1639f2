"""Writing metrics for TensorBoard, as CSV files, and to W&B, beside MLflow.

A *writer* serves one of the three. A *section* is the part of the DeepSpeed config that asks for
one: ``tensorboard``, ``csv_monitor`` or ``wandb``.

DeepSpeed's own writers are not used. They need a process group, which does not exist while
responses are generated. Its CSV writer also repeats the header on resuming, and its W&B writer
starts a new run each time and loses any step that is not the newest.
"""

import csv
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from pydantic import ValidationError

from ds_dflash.config.deepspeed import monitor_sections
from ds_dflash.config.places import expand_home
from ds_dflash.config.schema import RunConfig
from ds_dflash.errors import UserError, reason
from ds_dflash.redaction import redact
from ds_dflash.run_folder import RunFolder
from ds_dflash.terminal import quiet_libraries

Record = dict[str, Any]
"""One line of the run's metrics file."""
_OPEN_WRITERS = "mirrors"
"""The key of the records that say which writers are open, each with its location."""


def enabled_sections(config: RunConfig) -> dict[str, Any]:
    """Check the writers' sections, and return the enabled ones as DeepSpeed reads them."""
    enabled = {}
    for name, given in monitor_sections(config).items():
        section = _read_section(name, given)
        if not section.enabled:
            continue
        # Python takes a folder of logs, such as ./wandb, for a package, but one with no origin.
        if name != "csv_monitor" and not getattr(find_spec(name), "origin", None):
            raise UserError(
                f"deepspeed: {name} is enabled, but not installed. Run `pip install {name}`."
            )
        enabled[name] = section
    return enabled


def _read_section(name: str, given: Mapping[str, Any]) -> Any:
    # The import is slow, so only a config with such a section pays for it.
    with quiet_libraries():
        from deepspeed.monitor.config import DeepSpeedMonitorConfig
    schema = DeepSpeedMonitorConfig.model_fields[name].annotation
    for key in given:
        if key not in schema.model_fields:
            known = ", ".join(schema.model_fields)
            raise UserError(
                f"deepspeed: {name} has no key '{key:.100}'; these can be set: {known}."
            )
    try:
        return schema(**given)
    except ValidationError as error:
        detail = error.errors()[0]
        raise UserError(f"deepspeed: {name}.{detail['loc'][0]}: {detail['msg']}.") from None


class Writer:
    """Writes metrics for one tracker."""

    def describe(self, settings: Mapping[str, Any]) -> None:
        """Record the run's settings, if the tracker has a place for them."""

    def log(self, step: int, time_ms: int, metrics: Mapping[str, float]) -> None:
        raise NotImplementedError

    def close(self, failed: bool) -> None:
        """Flush everything. The process may end right afterwards, with no exit handlers."""


class TensorBoardWriter(Writer):
    def __init__(self, folder: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(folder))

    def log(self, step: int, time_ms: int, metrics: Mapping[str, float]) -> None:
        for key, value in metrics.items():
            self._writer.add_scalar(key, value, step, walltime=time_ms / 1000)
        self._writer.flush()

    def close(self, failed: bool) -> None:
        self._writer.close()


class CsvWriter(Writer):
    """Writes a file for each metric, with the name and the header that DeepSpeed would give it."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder

    def log(self, step: int, time_ms: int, metrics: Mapping[str, float]) -> None:
        for key, value in metrics.items():
            with (self._folder / f"{key.replace('/', '_')}.csv").open("a", newline="") as file:
                table = csv.writer(file)
                if file.tell() == 0:
                    table.writerow(("step", key.rpartition("/")[2]))
                table.writerow((step, value))


class WandbWriter(Writer):
    """Logs to one W&B run. W&B's own environment variables fill in what the config leaves out."""

    def __init__(self, section: Any, output_dir: Path, run_id: str, name: str | None) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        project = section.project
        if "project" not in section.model_fields_set:
            project = os.environ.get("WANDB_PROJECT") or project
        self._run = wandb.init(
            id=run_id,
            resume="allow",
            reinit="create_new",
            project=project,
            entity=section.team,
            group=section.group,
            name=name or os.environ.get("WANDB_NAME") or output_dir.absolute().name,
            dir=os.environ.get("WANDB_DIR") or output_dir,
            # The command line, which is among the metadata, may hold a password.
            settings=wandb.Settings(console="off", x_disable_meta=True),
        )
        # W&B's own step counter may only rise, and takes one record for each step. So ours is
        # logged as a metric, against which all others are plotted.
        self._run.define_metric("*", step_metric="step")
        # A call blocks while W&B's own process is stuck, which must not hold up the training.
        self._calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._make_calls, name="wandb", daemon=True)
        self._thread.start()

    def describe(self, settings: Mapping[str, Any]) -> None:
        self._enqueue(partial(self._run.config.update, dict(settings), allow_val_change=True))

    def log(self, step: int, time_ms: int, metrics: Mapping[str, float]) -> None:
        self._enqueue(partial(self._run.log, {**metrics, "step": step}))

    def close(self, failed: bool) -> None:
        self._calls.put(None)
        self._thread.join()
        self._run.finish(exit_code=int(failed))
        if self._error:
            raise self._error

    def _enqueue(self, call: Callable[[], None]) -> None:
        if self._error:
            raise self._error
        self._calls.put(call)

    def _make_calls(self) -> None:
        try:
            while call := self._calls.get():
                call()
        except Exception as error:
            self._error = error


_FILE_WRITERS: dict[str, Callable[[Path], Writer]] = {
    "tensorboard": TensorBoardWriter,
    "csv_monitor": CsvWriter,
}


class Writers:
    """All of a launch's writers. One that fails gets no more metrics, and the training goes on.

    The metrics file records which are open, so that a later launch can give each what it has
    missed. A writer's *location* is its folder, or for W&B the ID of its run.
    """

    def __init__(
        self, folder: RunFolder, append: Callable[[Record], None], warn: Callable[[str], None]
    ) -> None:
        """Start with no writer open. ``append`` adds a record to the metrics file."""
        self._folder = folder
        self._append = append
        self._warn = warn
        self._writers: dict[str, Writer] = {}
        self._locations: dict[str, str] = {}
        """The location of each writer that still works."""

    def open(
        self, sections: Mapping[str, Any], run_name: str | None, records: list[Record]
    ) -> None:
        """Open a writer for each section, and give it those ``records`` that it has missed."""
        create: Callable[[], Writer]
        for name, section in sections.items():
            if name in _FILE_WRITERS:
                location = self._folder_for(name, section)
                create = partial(_FILE_WRITERS[name], self._folder.root / location)
                remedy = "Check its output_path"
            else:
                location = _wandb_run_id(name, records)
                create = partial(WandbWriter, section, self._folder.root, location, run_name)
                remedy = "WANDB_MODE=offline needs no server"
            try:
                self._writers[name] = create()
                for record in _missed_records(name, location, records):
                    self._writers[name].log(**record)
            except Exception as error:  # Each library raises its own errors.
                raise UserError(
                    f"deepspeed: {name} cannot be opened: {_safe_reason(error)}. {remedy}."
                ) from None
            self._locations[name] = location
            self._append({_OPEN_WRITERS: self._locations})

    def describe(self, settings: Mapping[str, Any]) -> None:
        self._call_each(lambda writer: writer.describe(settings))

    def log(self, record: Mapping[str, Any]) -> None:
        self._call_each(lambda writer: writer.log(**record))

    def close(self, failed: bool, timeout_s: float) -> None:
        """Close all writers at once, and warn of each that fails or takes too long."""
        deadline = time.monotonic() + timeout_s
        working = self._locations
        self._locations = {}
        problems = dict.fromkeys(working, "it did not finish in time")

        def close_one(name: str) -> None:
            try:
                self._writers[name].close(failed)
                problems.pop(name, None)
            except Exception as error:
                problems[name] = _safe_reason(error)

        threads = [
            threading.Thread(target=close_one, args=(name,), daemon=True) for name in self._writers
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(deadline - time.monotonic())
        for name in working:
            problem = problems.get(name)
            if problem:
                self._warn(f"{name} may lack the last metrics: {problem}.")

    def _call_each(self, call: Callable[[Writer], None]) -> None:
        for name in list(self._locations):
            try:
                call(self._writers[name])
            except Exception as error:
                # The writer has no location any more if another thread has closed it meanwhile.
                if self._locations.pop(name, None):
                    cause = _safe_reason(error)
                    self._warn(f"{name} gets no more metrics until the next launch: {cause}.")
                    self._append({_OPEN_WRITERS: self._locations})

    def _folder_for(self, name: str, section: Any) -> str:
        """Return a file writer's folder. The default is relative to the run's, which may move."""
        # ``job_name`` is DeepSpeed's key for the subfolder that the files go to.
        job_name = section.job_name if "job_name" in section.model_fields_set else ""
        root = self._folder.root
        if not section.output_path:
            return str(self._folder.metric_files(name).relative_to(root) / job_name)
        subfolder = job_name or root.absolute().name
        return str(Path(expand_home(section.output_path), subfolder).absolute())


def default_folders(folder: RunFolder, records: Iterable[Record]) -> set[Path]:
    """Return the folders inside the run's that writers with no ``output_path`` have used."""
    used = set()
    for record in records:
        for name, location in record.get(_OPEN_WRITERS, {}).items():
            default = folder.metric_files(name)
            if name in _FILE_WRITERS and Path(location).parts[0] == default.name:
                used.add(default)
    return used


def _wandb_run_id(name: str, records: Iterable[Record]) -> str:
    """Return the ID that an earlier launch used, else the environment's, else a new one."""
    for record in records:
        run_id = record.get(_OPEN_WRITERS, {}).get(name)
        if run_id:
            return run_id
    return os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:16]


def _missed_records(name: str, location: str, records: Iterable[Record]) -> list[Record]:
    """Return the records of metrics that came since a writer was last open at this location."""
    missed: list[Record] = []
    is_open = False
    for record in records:
        if "launch" in record or _OPEN_WRITERS in record:
            is_open = record.get(_OPEN_WRITERS, {}).get(name) == location
            if is_open:
                missed.clear()
        elif "metrics" in record and not is_open:
            missed.append(record)
    return missed


def _safe_reason(error: Exception) -> str:
    return redact(reason(error), [os.environ.get("WANDB_API_KEY", "")])[:300]
