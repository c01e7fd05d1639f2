"""A local folder with files of a store, which remembers how each was when both sides had it."""

import json
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from ds_dflash.config.places import home_of_copy
from ds_dflash.disk import publish, write_whole
from ds_dflash.errors import explained
from ds_dflash.storage.store import Store

_SAVE_EVERY_S = 2


class Synced(NamedTuple):
    """A file's versions on the two sides, when they last had the same content."""

    local: str
    stored: str | None


class LocalCopy:
    """The copy in ``root`` of files in a ``store``. Those that it ``ignores`` are only local."""

    def __init__(
        self, store: Store, root: Path, ignores: Callable[[str], bool] = lambda name: False
    ) -> None:
        self.store = store
        self.root = root
        self.synced: dict[str, Synced] = {}
        self.writer: str | None = None
        """The ID under which jobs have uploaded from this copy, if any have."""
        self._ignores = ignores
        self._home = home_of_copy(root)
        self._record = self._home / "synced.json"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep this machine's other processes from downloading to it meanwhile."""
        remedy = "DS_DFLASH_CACHE can name another disk."
        with explained(f"Cannot copy {self.store.url} to {self.root}", OSError, remedy=remedy):
            make_private_copy(self.root)
            with FileLock(self._home / "lock"):
                self._load()
                yield

    def versions(self) -> dict[str, str]:
        """The version of each local file, by name."""
        return local_versions(self.root, self._ignores)

    def drop_outdated(self, stored: Mapping[str, str], keeps_changes: bool = False) -> None:
        """Delete the local files that are not the same as those in the store.

        With ``keeps_changes``, what was written here since the last upload stays. What was deleted
        here comes back, as that may have been done only to free the disk.
        """
        local = self.versions()
        for name in local.keys() | self.synced.keys():
            synced = self.synced.get(name)
            is_changed = synced is None or synced.local != local.get(name)
            if is_changed and keeps_changes and name in local:
                continue
            if is_changed or name not in stored or self.synced[name].stored != stored[name]:
                self.synced.pop(name, None)
                remove_with_empty_folders(self.root / name, self.root)
        self.save()

    def download(self, stored: Mapping[str, str], names: Iterable[str]) -> None:
        """Download those of these files that are not here.

        One with an ignored name is left out, or it would count as deleted here.
        """
        saved_at = time.monotonic()
        try:
            for name in names:
                if not (self.root / name).exists() and not self._ignores(name):
                    self._download(name, stored[name])
                # After each of many small files, saving would take longer than downloading.
                if time.monotonic() - saved_at > _SAVE_EVERY_S:
                    self.save()
                    saved_at = time.monotonic()
        finally:
            self.save()

    def _download(self, name: str, version: str) -> None:
        path = self.root / name
        draft = self._home / "download.partial"
        self.store.download(name, draft)
        path.parent.mkdir(parents=True, exist_ok=True)
        publish(draft, path)
        self.synced[name] = Synced(_local_version(path), version)

    @contextmanager
    def snapshot(self, names: Iterable[str]) -> Iterator[Path]:
        """A folder with these files as they are now, taken in this order."""
        folder = self._home / "uploading"
        shutil.rmtree(folder, ignore_errors=True)
        try:
            for name in names:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                _keep(self.root / name, folder / name)
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def upload(self, name: str, snapshot: Path, version: str) -> None:
        """Upload a file of a ``snapshot``, which was taken when it had at least this version."""
        self.store.upload(snapshot / name, name)
        self.synced[name] = Synced(version, self.store.version(name))
        self.save()

    def remove_from_store(self, name: str) -> None:
        self.store.remove(name)
        self.synced.pop(name, None)
        self.save()

    def save(self) -> None:
        write_whole(self._record, json.dumps({"writer": self.writer, "files": self.synced}))

    def _load(self) -> None:
        record = json.loads(self._record.read_bytes()) if self._record.exists() else {}
        self.writer = record.get("writer")
        self.synced = {name: Synced(*pair) for name, pair in record.get("files", {}).items()}


def make_private_copy(root: Path) -> None:
    """Make a copy's folder. Who may read the store is not known, so only its owner can enter."""
    home_of_copy(root).mkdir(0o700, parents=True, exist_ok=True)
    root.mkdir(parents=True, exist_ok=True)


def local_versions(root: Path, ignores: Callable[[str], bool]) -> dict[str, str]:
    """The version of each file below ``root``, by name. Others may be changing them meanwhile."""
    versions = {}
    for folder, subfolders, files in os.walk(root):
        parent = Path(folder).relative_to(root)
        subfolders[:] = [name for name in subfolders if not ignores(str(parent / name))]
        for name in (str(parent / file) for file in files):
            if not ignores(name):
                with suppress(FileNotFoundError):
                    versions[name] = _local_version(root / name)
    return versions


def remove_with_empty_folders(path: Path, root: Path) -> None:
    """Delete a file below ``root``. An empty ``step-N`` would pass for a damaged checkpoint."""
    path.unlink(missing_ok=True)
    with suppress(OSError):
        for folder in path.relative_to(root).parents[:-1]:
            (root / folder).rmdir()


def _local_version(path: Path) -> str:
    status = path.stat()
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ino}"


def _keep(path: Path, kept: Path) -> None:
    # Weights are large and never changed in place, so a link will do where the disk has links.
    if path.suffix == ".safetensors":
        with suppress(OSError):
            kept.hardlink_to(path)
            return
    shutil.copyfile(path, kept)
