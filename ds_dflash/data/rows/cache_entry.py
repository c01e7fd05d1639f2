"""A folder of the data cache: two files of rows, and ``meta.json``, which is written last and vouches for them."""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import xxhash
from filelock import FileLock

from ds_dflash.data.files.permissions import ReadAccess
from ds_dflash.data.rows.store import Rows
from ds_dflash.disk import sync, write_whole

TRAIN, EVAL, _DESCRIPTION = "train.bin", "eval.bin", "meta.json"
_Opened = TypeVar("_Opened")


class DamagedEntry(Exception):
    """The entry was once whole, and is no longer what was written."""


def fingerprint(row_tokens: int, train_hash: str, eval_hash: str) -> str:
    return xxhash.xxh3_128_hexdigest(f"{row_tokens} {train_hash} {eval_hash}".encode())


def describe(folder: Path, description: dict[str, Any]) -> None:
    """Make the entry whole."""
    write_whole(
        folder / _DESCRIPTION, json.dumps({**description, "checksum": _checksum(description)})
    )


def read_entry(folder: Path, row_tokens: int) -> tuple[dict[str, Any], Rows, Rows] | None:
    """The description, the training rows and the held-out rows, all verified. None if the entry was never finished."""
    try:
        text = (folder / _DESCRIPTION).read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return None
    try:
        description = dict(json.loads(text))
        # The first release wrote no checksum.
        if (stored := description.pop("checksum", None)) and stored != _checksum(description):
            raise ValueError
        counts, expected = (
            (description["stats"]["rows"], description["stats"]["eval_rows"]),
            description["fingerprint"],
        )
    except (ValueError, KeyError, TypeError):
        raise DamagedEntry(f"{_DESCRIPTION} is not what was written") from None
    try:
        train, held = (
            Rows(folder / TRAIN, counts[0], row_tokens),
            Rows(folder / EVAL, counts[1], row_tokens),
        )
    except (ValueError, TypeError, FileNotFoundError):
        raise DamagedEntry("a file of rows is missing or has the wrong size") from None
    if fingerprint(row_tokens, train.digest, held.digest) != expected:
        raise DamagedEntry("its rows are not those that were written")
    return description, train, held


def open_or_fill(
    folder: Path,
    open_entry: Callable[[], _Opened | None],
    fill: Callable[[], None],
    warn: Callable[[str], None],
    audience: ReadAccess,
) -> _Opened:
    """Of many processes, one fills a missing or damaged entry while the others wait."""
    with contextlib.suppress(DamagedEntry):  # or just being rebuilt
        if opened := open_entry():
            return opened
    with FileLock(f"{folder}.lock"):
        try:
            if opened := open_entry():
                return opened
        except DamagedEntry as damage:
            warn(f"The data cache in {folder} was damaged ({damage}), so it was built again.")
        # Under the lock, whatever is there was left by a killed process or is damaged.
        _clear(folder)
        try:
            # Its mode guards whatever is written in it, temporary files too.
            folder.mkdir(audience.folder_mode(folder.parent), exist_ok=True)
            fill()
            for warning in audience.restrict(folder, Path(f"{folder}.lock")):
                warn(warning)
        except BaseException:
            _clear(folder)
            raise
        sync(folder.parent)
        if opened := open_entry():
            return opened
    raise DamagedEntry("the new entry is gone")


def _clear(folder: Path) -> None:
    """Remove the entry's own files, and the folder if it holds nothing else. A run that has them open keeps them."""
    for name in (_DESCRIPTION, TRAIN, EVAL):
        (folder / name).unlink(missing_ok=True)
    for draft in folder.glob(f"{_DESCRIPTION}.[0-9]*.partial"):
        draft.unlink()
    with contextlib.suppress(OSError):
        folder.rmdir()


def _checksum(description: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(description).encode())
