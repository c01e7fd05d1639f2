"""Taking the output folder for one job, and making sure that all hosts mean the same one."""

import errno
import fcntl
import os
import time
from pathlib import Path
from typing import IO

from ds_dflash.errors import UserError
from ds_dflash.pipeline.rendezvous import World

CONFIG = "config.yaml"
_HEADER = "# The resolved config, written by ds_dflash at every launch.\n"
_PROPAGATION_S = 5


def claim(folder: Path, world: World) -> IO[str] | None:
    """A collective. Rank 0 gets the lock, which lasts while it is kept open and cannot outlive the process."""
    held = lock(folder, world.job_id) if world.rank == 0 else None
    world.gather("locked")
    deadline = time.monotonic() + _PROPAGATION_S
    while not (seen := _holder(folder) == world.job_id) and time.monotonic() < deadline:
        time.sleep(0.2)
    if blind := {
        member.host for member, sees in zip(world.members, world.gather("sees", seen), strict=True) if not sees
    }:
        raise UserError(
            f"output_dir ({folder}) on {', '.join(sorted(blind))} is not the folder that {world.members[0].host} "
            "sees. It must be on a file system that all hosts share."
        )
    return held


def write_config(folder: Path, text: str) -> None:
    """Replace the last launch's resolved config."""
    partial = folder / f"{CONFIG}.partial"
    # `ds-dflash sync` needs the password that the MLflow URI may hold, and nobody else does.
    partial.touch(0o600)
    partial.write_text(_HEADER + text)
    partial.replace(folder / CONFIG)


def lock(folder: Path, holder: str) -> IO[str]:
    """Keep other jobs out of the folder while the returned file is open."""
    if (folder / CONFIG).is_file() and not (folder / CONFIG).read_bytes().startswith(_HEADER.encode()):
        raise UserError(f"output_dir: the run would overwrite your {folder / CONFIG}. Choose another folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = (folder / "lock").open("a")
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        file.truncate(0)
        file.write(holder)
        file.flush()
        # NFS would keep the content from other hosts for as long as the file is open.
        os.fsync(file.fileno())
    except OSError as error:
        if error.errno == errno.EAGAIN:
            raise UserError(f"output_dir: another job is running in {folder}. Stop it, or choose another.") from None
        raise UserError(f"output_dir: cannot write to {folder}: {error.strerror}.") from None
    return file


def _holder(folder: Path) -> str | None:
    try:
        return (folder / "lock").read_text()
    except OSError:
        return None
