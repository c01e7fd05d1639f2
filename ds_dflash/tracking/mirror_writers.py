"""Writing metrics for TensorBoard, as CSV files, and to W&B.

DeepSpeed's own writers need a process group, which does not exist while responses are generated. Its CSV writer also
repeats the header on resuming, and its W&B writer starts a new run each time and loses any step that is not the newest.
"""

import csv
import os
import threading
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any


class MirrorWriter:
    def describe(self, settings: Mapping[str, Any]) -> None:
        """Only some trackers have a place for them."""

    def log(self, step: int, time_ms: int, metrics: Mapping[str, float]) -> None:
        raise NotImplementedError

    def close(self, failed: bool) -> None:
        """The process may end right after it, with no exit handlers."""


class TensorBoardWriter(MirrorWriter):
    def __init__(self, folder: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(folder))

    def log(self, step: int, time_ms: int, metrics: Mapping[str, float]) -> None:
        for key, value in metrics.items():
            self._writer.add_scalar(key, value, step, walltime=time_ms / 1000)
        self._writer.flush()

    def close(self, failed: bool) -> None:
        self._writer.close()


class CsvWriter(MirrorWriter):
    """A file for each metric, named and headed as DeepSpeed's are."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder

    def log(self, step: int, time_ms: int, metrics: Mapping[str, float]) -> None:
        for key, value in metrics.items():
            with (self._folder / f"{key.replace('/', '_')}.csv").open("a", newline="") as file:
                header = [] if file.tell() else [("step", key.rpartition("/")[2])]
                csv.writer(file).writerows([*header, (step, value)])


class WandbWriter(MirrorWriter):
    """W&B's own variables fill in what the config leaves out."""

    def __init__(self, section: Any, output_dir: Path, run_id: str, name: str | None) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        named = "project" in section.model_fields_set
        self._run = wandb.init(
            id=run_id,
            resume="allow",
            reinit="create_new",
            project=section.project
            if named
            else os.environ.get("WANDB_PROJECT") or section.project,
            entity=section.team,
            group=section.group,
            name=name or os.environ.get("WANDB_NAME") or output_dir.absolute().name,
            dir=os.environ.get("WANDB_DIR") or output_dir,
            # The command line, which is among the metadata, may hold a password.
            settings=wandb.Settings(console="off", x_disable_meta=True),
        )
        # W&B's own step may only rise, and takes one record.
        self._run.define_metric("*", step_metric="step")
        # A call blocks while W&B's own process is stuck, which must not hold up the training.
        self._calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._work, name="wandb", daemon=True)
        self._thread.start()

    def describe(self, settings: Mapping[str, Any]) -> None:
        self._put(partial(self._run.config.update, dict(settings), allow_val_change=True))

    def log(self, step: int, time_ms: int, metrics: Mapping[str, float]) -> None:
        self._put(partial(self._run.log, {**metrics, "step": step}))

    def close(self, failed: bool) -> None:
        self._calls.put(None)
        self._thread.join()
        self._run.finish(exit_code=int(failed))
        if self._error:
            raise self._error

    def _put(self, call: Callable[[], None]) -> None:
        if self._error:
            raise self._error
        self._calls.put(call)

    def _work(self) -> None:
        try:
            while call := self._calls.get():
                call()
        except Exception as error:
            self._error = error
