"""The job's MLflow run: opening it, closing it, and sending later what it missed."""

import platform
import threading
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path

import psutil
import torch
import yaml

import ds_dflash
from ds_dflash.config.load import dump_config, read_tree, validate_config
from ds_dflash.config.schema import RunConfig
from ds_dflash.device import device_name
from ds_dflash.distributed.rendezvous import World
from ds_dflash.distributed.verdict import Outcome
from ds_dflash.errors import UserError
from ds_dflash.run_folder import RunFolder
from ds_dflash.storage.stored_run import refresh, working_in
from ds_dflash.terminal import Terminal
from ds_dflash.tracking.tracker import (
    Tracker,
    Uploader,
    end_launch,
    last_job,
    last_status,
    set_aside,
)
from ds_dflash.tracking.writers import enabled_sections

MLFLOW_TIMEOUT_S = 20
"""The wait for the last upload. The launcher gives a rank 30 s to end before it kills it."""
_MLFLOW_STATUS = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}


class JobTracking:
    """The job's MLflow run, and any other trackers that the DeepSpeed config enables.

    Only the lead opens it. On the other ranks, ``log`` does nothing. ``starting`` is called with a
    description of each slow part of opening.
    """

    def __init__(
        self,
        config: RunConfig,
        world: World,
        device: torch.device,
        terminal: Terminal,
        starting: Callable[[str], None],
    ) -> None:
        self._config = config
        self._folder = config.folder
        self._world = world
        self._device = device
        self._terminal = terminal
        self._starting = starting
        self._tracker: Tracker | None = None

    @property
    def is_open(self) -> bool:
        return self._tracker is not None

    @property
    def problem(self) -> str | None:
        """Why the last upload to MLflow failed, if it did."""
        return self._tracker.problem if self._tracker else None

    def open(self) -> Tracker:
        """The tracker, opened if need be.

        A job that writes responses opens it before the config is resolved.
        """
        if self._tracker is not None:
            return self._tracker
        self._starting("opening MLflow")
        config = self._config
        other_trackers = enabled_sections(config)
        tags = self._version_tags() | self._hardware_tags()
        self._tracker = Tracker(
            config.folder, config.mlflow, tags, self._world.job_id, self._terminal.warn
        )
        self._write_mlflow_section()
        if other_trackers:
            self._starting(f"opening {', '.join(other_trackers)}")
        self._tracker.open_writers(other_trackers, config.mlflow.run_name)
        return self._tracker

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        if self._tracker is not None:
            self._tracker.log(step, metrics)

    def start_new_run(self) -> Path:
        """Move the earlier run's records to the folder that is returned.

        If this launch has already opened that run, it ends with the status that it had before.
        """
        tracker = self._tracker
        self._tracker = None
        if tracker is not None:
            tracker.close(last_status(self._config.folder) or "KILLED", MLFLOW_TIMEOUT_S)
        return set_aside(self._config.folder)

    def close(self, outcome: Outcome) -> None:
        tracker = self.open()
        # After SIGTERM, the kill is not far off.
        timeout_s = MLFLOW_TIMEOUT_S / 4 if outcome.terminated else MLFLOW_TIMEOUT_S
        in_time = tracker.close(_MLFLOW_STATUS[outcome.state], timeout_s)
        if in_time and not tracker.unsent:
            return
        missing = "all metrics"
        if tracker.unsent and not tracker.problem:
            missing = ", ".join(tracker.unsent)
        self._terminal.say(
            f"MLflow has not taken {missing}. "
            f"`ds-dflash sync` on {self._folder.url or self._folder.root} sends the rest."
        )

    def close_for_lost_lead(self, outcome: Outcome) -> None:
        """End the MLflow run from another rank, as the lead is dead or out of reach."""

        def close() -> None:
            # The lead may have died before it opened the run, or even before it had the folder.
            if last_job(self._config.folder) == self._world.job_id:
                end_launch(self._config.folder, _MLFLOW_STATUS[outcome.state])
                Uploader(self._config.folder, self._config.mlflow).upload()

        thread = threading.Thread(target=close, daemon=True)
        thread.start()
        thread.join(MLFLOW_TIMEOUT_S)

    def _write_mlflow_section(self) -> None:
        """Put the ``mlflow`` section into the folder's ``config.yaml``, where ``sync`` reads it.

        The other sections of an earlier launch's config stay, as this launch may yet fail its
        checks.
        """
        given = yaml.safe_load(dump_config(self._config))
        try:
            tree = {**yaml.safe_load(self._folder.config.read_bytes()), "mlflow": given["mlflow"]}
        except (FileNotFoundError, yaml.YAMLError, TypeError):
            # A kill leaves an empty file, and a power cut leaves zeros.
            tree = given
        self._folder.write_config(yaml.safe_dump(tree, sort_keys=False, allow_unicode=True))

    def _version_tags(self) -> dict[str, str]:
        versions = {
            "ds_dflash": ds_dflash.__version__,
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "transformers": version("transformers"),
            "deepspeed": version("deepspeed"),
        }
        if self._device.type == "cuda":
            versions["cuda"] = str(torch.version.cuda)
            versions["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
        return {f"version.{name}": value for name, value in versions.items()}

    def _hardware_tags(self) -> dict[str, str]:
        memory = psutil.virtual_memory().total
        if self._device.type == "cuda":
            memory = torch.cuda.get_device_properties(self._device).total_memory
        hosts = {member.node: member.host for member in self._world.members}
        return {
            "hardware.device": device_name(self._device),
            "hardware.device_memory_gib": f"{memory / 2**30:.1f}",
            "hardware.ranks": str(len(self._world.members)),
            "hardware.hosts": str(len(hosts)),
            "hardware.host_names": ", ".join(hosts.values())[:5000],
        }


def sync_metrics(folder: RunFolder, overrides: Sequence[str]) -> str:
    """Send MLflow all that it lacks of a folder in which no job runs. Returns the store's URI."""
    refresh(folder)
    if not folder.config.is_file():
        place = folder.place_of(folder.root)
        raise UserError(f"{place} has no {folder.config.name}. Name the output_dir of a run.")
    # The other sections may name files that are gone.
    tree = {"target": {"model": "unused"}, "mlflow": read_tree(folder.config).get("mlflow")}
    config = validate_config(tree, overrides)
    with working_in(folder, advances_run=False) if folder.url else folder.lock():
        # No job holds the lock, so a launch that has not recorded its end was killed outright.
        end_launch(folder, "KILLED")
        uploader = Uploader(folder, config.mlflow)
        try:
            uploader.upload()
        except ConnectionError as error:
            raise UserError(
                f"MLflow at {uploader.redacted_uri} did not take the metrics: {error}"
            ) from None
    return uploader.redacted_uri
