"""Hosts that share no folder, and what can happen to them, as hooks for ``Job``."""

import os
import shutil
import signal
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ds_dflash.storage import lease, uploader
from ds_dflash.storage.store import Store
from tests.faults import on_hosts, together
from tests.jobs import Job


def quick(rank: int = 0) -> None:
    """Upload at once, and take over soon from a job that was killed."""
    uploader.UPLOAD_EVERY_S = 0.2
    lease.RENEW_EVERY_S = 0.5
    lease.EXPIRES_AFTER_S = 2


@dataclass
class Machines:
    """Each host has a disk of its own, as its working folder and cache. ``nodes`` has each rank's host."""

    folder: Path
    nodes: tuple[int, ...]

    @property
    def disks(self) -> list[Path]:
        return [self.folder / f"disk-{node}" for node in sorted(set(self.nodes))]

    def job(self, config: Path, url: str, *overrides: str, hooks: tuple = ()) -> Job:
        for disk in self.disks:
            disk.mkdir(parents=True, exist_ok=True)
        hook = together(on_hosts(self.nodes, self.disks), _cache_in_working_folder, *hooks)
        return Job(config, self.folder / "unused", len(self.nodes), (f"output_dir={url}", *overrides), hook).start()

    def wipe(self) -> None:
        for disk in self.disks:
            shutil.rmtree(disk)

    def run_folder(self) -> Path:
        """The first host's copy of the run."""
        (folder,) = self.disks[0].glob("cache/runs/*/copy/*")
        return folder


def _cache_in_working_folder(rank: int) -> None:
    os.environ["DS_DFLASH_CACHE"] = str(Path.cwd() / "cache")


def killed_before_upload(pattern: str) -> partial:
    """A hook that kills the lead as it is about to upload a file whose name matches."""
    return partial(_killed_before_upload, pattern)


def _killed_before_upload(pattern: str, rank: int) -> None:
    real = Store.upload

    def upload(store: Store, path: Path, name: str) -> None:
        if Path("/", name).match(pattern):
            os.kill(os.getpid(), signal.SIGKILL)
        real(store, path, name)

    Store.upload = upload
