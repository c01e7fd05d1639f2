"""Inputs that are given as URLs: data, targets and drafters. They are read from a local copy."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ds_dflash.config.places import download_folder
from ds_dflash.errors import UserError
from ds_dflash.storage.local_copy import LocalCopy
from ds_dflash.storage.store import Store

_BEFORE_PATTERN = re.compile(r"([^*\[]+://[^*\[]+)/([^/]*[*\[].*)")
_pinned: dict[str, "Download"] = {}


class Download:
    """The file, folder or glob at a URL, as the store lists it when this is made."""

    def __init__(self, url: str) -> None:
        self._url = url
        self.store, self._versions = _find(url)
        self.names = sorted(self._versions)
        """The files, as paths below both the ``store`` and the local ``folder``."""
        self.is_folder = self.store.url == url
        self.is_file = [url] == [f"{self.store.url}/{name}" for name in self.names]
        self.folder = download_folder(url)
        self._copy = LocalCopy(self.store, self.folder)
        with self._copy.locked():
            self._copy.drop_outdated(self._versions)

    def fetch(self, names: Iterable[str]) -> Path:
        """Download those of these files that exist and are not here yet. Returns their folder."""
        missing = [
            name for name in names if name in self._versions and not (self.folder / name).exists()
        ]
        if missing:
            with self._copy.locked():
                self._copy.download(self._versions, missing)
        return self.folder

    def require_folder(self) -> "Download":
        if not self.is_folder:
            raise UserError(f"{self._url} is no folder. Name the one that holds config.json.")
        return self


def download(url: str) -> Download:
    """What is at a URL now, or what was there when it was pinned."""
    url = url.rstrip("/")
    return _pinned.get(url) or Download(url)


def download_model(url: str) -> Path:
    """The local copy of a drafter or a checkpoint, whose subfolders are left out."""
    found = download(url).require_folder()
    return found.fetch(name for name in found.names if "/" not in name)


@contextmanager
def pinned(url: str) -> Iterator[Download]:
    """Ask the store only once in this block, so that a later outage does not stop a job."""
    url = url.rstrip("/")
    _pinned[url] = download(url)
    try:
        yield _pinned[url]
    finally:
        _pinned.pop(url, None)


def _find(url: str) -> tuple[Store, dict[str, str]]:
    """The folder in which a URL's files are, and their versions."""
    store = Store(url)
    version = store.version("")
    if version:
        folder, _, name = url.rpartition("/")
        return Store(folder), {name: version}
    pattern = _BEFORE_PATTERN.fullmatch(url)
    if pattern:
        store = Store(pattern[1])
    versions = store.matches(pattern[2]) if pattern else store.versions()
    if not versions:
        raise UserError(f"No file matches {url}. Check the bucket's name and the path.")
    return store, versions
