"""The files under a URL. Only this file calls fsspec, and a run with local paths never gets here.

A file's *name* is its path below the URL. Its *version* is a text that changes with its content.
"""

import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

from ds_dflash.errors import UserError, reason
from ds_dflash.redaction import redact, store_keys

_OBJECT_STORES = {"s3", "gs", "gcs", "abfs", "az"}
"""These have no folders, and show a file only once it is whole."""
_VERSION_FIELDS = ("ETag", "etag", "blob_id", "mtime", "last_modified", "Last-Modified", "created")
"""What the backends call that detail of a file. The first that it has is taken."""


class StoreError(UserError):
    """The store is out of reach, or has refused a request."""


class Missing(StoreError):
    """There is no such file or bucket."""


class Store:
    """The folder at ``url``."""

    def __init__(self, url: str, own_connections: bool = False) -> None:
        import fsspec

        self.url = url
        scheme = url.partition("://")[0]
        try:
            fsspec.get_filesystem_class(scheme)
        except ImportError as error:
            remedy = "Run `pip install s3fs`" if scheme == "s3" else reason(error)
            raise UserError(f"{url} needs a package that is not installed. {remedy}.") from None
        except ValueError:
            raise UserError(f"{url}: no installed package knows {scheme}:// URLs.") from None
        with self._trying("open"):
            self._fs, root = fsspec.url_to_fs(url, skip_instance_cache=own_connections)
        self._root = root.rstrip("/")
        protocols = self._fs.protocol
        names = {protocols} if isinstance(protocols, str) else set(protocols)
        self._has_folders = names.isdisjoint(_OBJECT_STORES)

    # Reading

    def versions(self, folder: str = "") -> dict[str, str]:
        """The version of each file at any depth of a folder, by name."""
        with self._trying("list"):
            return self._by_name(self._fs.find(self._path(folder), detail=True))

    def matches(self, pattern: str) -> dict[str, str]:
        """The same for the files that a glob matches."""
        with self._trying("list"):
            return self._by_name(self._fs.glob(self._path(pattern), detail=True))

    def version(self, name: str) -> str | None:
        """None if that is no file."""
        with suppress(Missing), self._trying("read", name):
            details = self._fs.info(self._path(name))
            return _version(details) if details["type"] == "file" else None
        return None

    def read(self, name: str, start: int | None = None, end: int | None = None) -> bytes:
        with self._trying("read", name):
            return self._fs.cat_file(self._path(name), start=start, end=end)

    def download(self, name: str, path: Path) -> None:
        with self._trying("download", name):
            self._fs.get_file(self._path(name), str(path))

    # Writing

    def upload(self, path: Path, name: str) -> None:
        with self._trying("write", name), self._writing_whole(name) as remote:
            self._fs.put_file(str(path), remote)

    def write(self, name: str, content: bytes) -> None:
        with self._trying("write", name), self._writing_whole(name) as remote:
            self._fs.pipe_file(remote, content)

    def create(self, name: str, content: bytes) -> None:
        """Write a new file. Of several who try at once, all but one get an error."""
        with self._trying("write", name):
            self._make_folder_for(name)
            self._fs.pipe_file(self._path(name), content, mode="create")

    def remove(self, name: str) -> None:
        with suppress(Missing), self._trying("delete", name):
            self._fs.rm_file(self._path(name))
        folder = str(PurePosixPath(name).parent)
        if self._has_folders and folder != ".":
            # It fails unless the folder is empty now.
            with suppress(StoreError), self._trying("delete", folder):
                self._fs.rmdir(self._path(folder))

    def require_write_access(self) -> None:
        """Raise unless files can be listed, written and deleted."""
        name = f"access-test-{uuid.uuid4().hex}"
        # This comes first, as some servers make a missing bucket when it is written to.
        self.versions(name)
        self.write(name, b"")
        self.remove(name)

    @contextmanager
    def _writing_whole(self, name: str) -> Iterator[str]:
        """Give the path to write to, so that a kill leaves no half of a file under ``name``."""
        path = self._path(name)
        if not self._has_folders:
            yield path
            return
        self._make_folder_for(name)
        yield f"{path}.partial"
        self._fs.mv(f"{path}.partial", path)

    def _make_folder_for(self, name: str) -> None:
        # In an object store this would make a bucket out of a typing mistake.
        if self._has_folders:
            self._fs.makedirs(self._path(name).rpartition("/")[0], exist_ok=True)

    def _path(self, name: str) -> str:
        # Each request begins here, and none may be answered from an earlier listing.
        self._fs.invalidate_cache()
        return f"{self._root}/{name}" if name else self._root

    def _by_name(self, listing: Mapping[str, Any]) -> dict[str, str]:
        prefix = f"{self._root}/"
        versions = {}
        for path, details in listing.items():
            name = path.removeprefix(prefix)
            # A key may be any text, and must not lead out of the local copy.
            is_plain = {"", ".", ".."}.isdisjoint(name.split("/"))
            if path.startswith(prefix) and is_plain and details["type"] == "file":
                versions[name] = _version(details)
        # Some tools mark a folder with an empty file of its name.
        folders = {str(folder) for name in versions for folder in PurePosixPath(name).parents}
        return {name: version for name, version in versions.items() if name not in folders}

    @contextmanager
    def _trying(self, verb: str, name: str = "") -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each backend raises its own library's errors.
            kind = Missing if isinstance(error, FileNotFoundError) else StoreError
            place = f"{self.url}/{name}" if name else self.url
            cause = redact(reason(error), store_keys(os.environ))
            raise kind(f"Cannot {verb} {place}: {cause}.") from None


def _version(details: Mapping[str, Any]) -> str:
    marks = (details[field] for field in _VERSION_FIELDS if details.get(field))
    # Without any mark, a file cannot be known to be the same as before.
    return f"{details.get('size')} {next(marks, None) or uuid.uuid4().hex}"
