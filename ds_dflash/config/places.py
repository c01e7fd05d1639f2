"""The names of files and folders that users give, none of which may be a URL."""

import os
import re
from pathlib import Path
from typing import TypeVar

from ds_dflash.errors import UserError, explained

CACHE_VARIABLE = "DS_DFLASH_CACHE"
# One slash after the colon is enough, since a Path turns s3://bucket into s3:/bucket.
_URL = re.compile(r"\s*([A-Za-z][\w+.:-]*):(?:/|$)(.*)", re.DOTALL)
_Name = TypeVar("_Name", str, Path)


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
    remedy = "Mount the storage, or copy the files, and give the local path"
    if Path(f"{url[1]}:").is_dir():
        remedy += (
            f". For the local folder named '{url[1]}:', start the path with {Path.cwd()}{os.sep}"
        )
    raise UserError(f"{shown} is a URL, and not a path on this machine. {remedy}")


def local_path(key: str, name: Path | str) -> Path:
    """Return a path that the user gave, with ``~`` expanded. Raises ``UserError`` for a URL.

    ``key`` is what the message calls it: the config key, flag, argument or variable that gave it.
    """
    with explained(key, UserError):
        not_a_url(str(name))
    # Unlike Path.expanduser, it leaves ~name as it is where there is no such user.
    return Path(os.path.expanduser(name))  # noqa: PTH111
