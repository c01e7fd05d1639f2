"""The names of files and folders that users give, and where the local copy of a URL is."""

import hashlib
import os
import re
from pathlib import Path
from typing import TypeVar

from ds_dflash.errors import UserError, explained
from ds_dflash.redaction import split_secrets
from ds_dflash.run_folder import RunFolder

CACHE_VARIABLE = "DS_DFLASH_CACHE"
# One slash after the colon is enough, since a Path turns s3://bucket into s3:/bucket.
_URL = re.compile(r"\s*([A-Za-z][\w+.:-]*):(?:/|$)(.*)", re.DOTALL)
_STORE_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*:///?[^/\s].*")
_LACKS_COLON = re.compile(r"(s3a?|gs|gcs|az|abfss?|file|https?);?//", re.IGNORECASE)
"""As a folder's name, such a slip would leave a run on a machine that may not last."""
_Name = TypeVar("_Name", str, Path)
_host = "copy"
"""Which of a run's local copies this process works in."""


def expand_home(name: str) -> str:
    return str(Path(name).expanduser()) if name == "~" or name.startswith("~/") else name


def not_a_url(name: _Name) -> _Name:
    """Return ``name``, or raise ``UserError`` if it is a URL.

    Python would take ``s3://bucket`` for a folder inside one named ``s3:``.
    """
    url = _URL.fullmatch(str(name))
    if url is None:
        return name
    shown = f"{url[1]}://{url[2].removeprefix('/')}"
    remedy = "Here, only a local path will do"
    if Path(f"{url[1]}:").is_dir():
        remedy += (
            f". For the local folder named '{url[1]}:', start the path with {Path.cwd()}{os.sep}"
        )
    raise UserError(f"{shown} is a URL, and not a path on this machine. {remedy}")


def is_url(name: Path | str) -> bool:
    """Whether it names a place in an object store, or in another file system of fsspec."""
    return isinstance(name, str) and bool(_STORE_URL.fullmatch(name))


def path_or_url(name: str) -> str:
    """Return ``name``, or raise ``UserError`` if it is a malformed URL or holds a secret."""
    if not is_url(name):
        if _URL.fullmatch(name) or _LACKS_COLON.match(name):
            shown = split_secrets(name)[0]
            raise UserError(f"{shown} is neither a path nor a URL of the form s3://bucket/path")
        return name
    shown, secrets = split_secrets(name)
    if secrets or "?" in name:
        raise UserError(
            f"{shown} has a password or a query, which would reach logs and checkpoints. "
            "Give the store's keys and options in the environment"
        )
    return name.rstrip("/")


def given_place(key: str, name: Path | str) -> Path | str:
    """Return a URL as text, and anything else as ``local_path`` does."""
    with explained(key, UserError):
        place = path_or_url(str(name))
    return place if is_url(place) else local_path(key, name)


def local_path(key: str, name: Path | str) -> Path:
    """Return a path that the user gave, with ``~`` expanded. Raises ``UserError`` for a URL.

    ``key`` is what the message calls it: the config key, flag, argument or variable that gave it.
    """
    with explained(key, UserError):
        not_a_url(str(name))
    # Unlike Path.expanduser, it leaves ~name as it is where there is no such user.
    return Path(os.path.expanduser(name))  # noqa: PTH111


# Local copies. Each has a folder for its records, its *home*, two levels above its files.


def default_cache() -> Path:
    return local_path(CACHE_VARIABLE, os.environ.get(CACHE_VARIABLE) or "~/.cache/ds_dflash")


def run_folder(place: Path | str) -> RunFolder:
    """The folder in which a run works: ``place`` itself, or the local copy of that URL."""
    if isinstance(place, str) and is_url(place):
        return RunFolder(_copy_of(place, "runs", _host), place)
    return RunFolder(Path(place))


def use_own_copy(node: int) -> None:
    """Keep this host's files of a run apart from rank 0's, even if the two share their cache."""
    global _host
    _host = f"node-{node}"


def download_folder(url: str, kind: str = "downloads") -> Path:
    """The folder that holds what has been downloaded of a URL, other than a run's."""
    return _copy_of(url, kind, "copy")


def home_of_copy(copy: Path) -> Path:
    return copy.parent.parent


def _copy_of(url: str, kind: str, which: str) -> Path:
    home = hashlib.sha256(url.encode(errors="replace")).hexdigest()[:16]
    # A run is named after its folder.
    name = re.sub(r"^\.|[^\w.-]", "_", url.rpartition("/")[2])[:100]
    return default_cache().absolute() / kind / home / which / name
