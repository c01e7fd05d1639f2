"""Taking the output folder: for one job, whose hosts must all mean the same one, or to send its metrics."""

import re
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from ds_dflash.config.load import read_tree, validate_config
from ds_dflash.disk import write_whole
from ds_dflash.distributed.rendezvous import World
from ds_dflash.errors import UserError, explained
from ds_dflash.tracking.tracker import METRICS, STATE, Uploader, end_launch
from ds_dflash.training.checkpoints.proof_record import PROOF

CONFIG, SECONDS, PLOT = "config.yaml", "phase_seconds.json", "proof_acceptance.png"
_HEADER = "# The resolved config, written by ds_dflash at every launch.\n"
_PROPAGATION_S = 5
# How each file has begun in every release.
_BEGINNINGS = {
    CONFIG: re.escape(_HEADER.encode()),
    METRICS: rb'\{"launch": \{"job"|\{"settings": \{"output_dir"|\{"step": \d+, "time_ms"|\{"status": "[A-Z]+"\}',
    STATE: rb'\{"uri": ',
    "warmup.json": rb'\[\n \{\n  "rank": ',
    SECONDS: rb'\{"seconds": ',
    PROOF: rb'\{\n "measured": ',
    PLOT: rb"(?s)\x89PNG.*ds_dflash",
    "lock": rb"([0-9a-f]{32}|sync)\Z",
}


def check_own_files(folder: Path) -> None:
    """All that a run would replace or append to must be from a run."""
    with explained(f"output_dir: cannot read {folder}", OSError):
        if not (
            nearest := next(each for each in (folder, *folder.parents) if each.exists())
        ).is_dir():
            raise UserError(f"output_dir: {nearest} is a file. Choose another folder.")
        others = [
            folder / name
            for name in _BEGINNINGS
            if (folder / name).exists() and not _is_ours(folder / name)
        ]
        if not any((folder / name).exists() for name in ("lock", CONFIG)):
            others += folder.glob("logs/rank-*.log")
    if others:
        raise UserError(
            f"output_dir: the run would overwrite your {others[0]}. Move it, or choose another folder."
        )


def _is_ours(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(100)
    # A kill leaves an empty file, and a power cut may leave zeros.
    return start[:1] in (b"", b"\0") or bool(re.match(_BEGINNINGS[path.name], start))


@contextmanager
def lock(folder: Path) -> Iterator[None]:
    """Keep other jobs out of the folder. The lock cannot outlive the process."""
    check_own_files(folder)
    with explained(f"output_dir: cannot write to {folder}", OSError):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(folder / "lock").acquire(blocking=False)
        except Timeout:
            raise UserError(
                f"output_dir: another job is running in {folder}. Stop it, or choose another."
            ) from None
    with held:
        yield


def claim(folder: Path, world: World, held: ExitStack) -> None:
    """A collective. Rank 0 puts the lock in ``held``, and leaves a mark that every host must see."""
    mark = folder / f"job-{world.job_id}"
    if world.rank == 0:
        held.enter_context(lock(folder))
        mark.touch()
    world.gather("locked")
    deadline = time.monotonic() + _PROPAGATION_S
    while not mark.exists() and time.monotonic() < deadline:
        time.sleep(0.2)
    seen = zip(world.members, world.gather("sees", mark.exists()), strict=True)
    if world.rank == 0:
        mark.unlink()
    if blind := sorted({member.host for member, sees in seen if not sees}):
        raise UserError(
            f"output_dir ({folder}) on {', '.join(blind)} is not the folder that {world.members[0].host} "
            "sees. It must be on a file system that all hosts share."
        )


def write_config(folder: Path, text: str) -> None:
    # `ds-dflash sync` needs the password that the MLflow URI may hold, and nobody else does.
    write_whole(folder / CONFIG, _HEADER + text, mode=0o600)


def sync_metrics(folder: Path, overrides: Sequence[str]) -> str:
    """Bring MLflow level with a folder in which no job runs, and return the store's address."""
    if not (folder / CONFIG).is_file():
        raise UserError(f"{folder} has no {CONFIG}. Name the output_dir of a run.")
    # Only this section, as the rest may name files that are gone, or be past limits that came later.
    tree = {"target": {"model": "unused"}, "mlflow": read_tree(folder / CONFIG).get("mlflow")}
    config = validate_config(tree, overrides)
    with lock(folder):
        # No job holds the lock, so a launch that has not said how it ended was killed outright.
        end_launch(folder, "KILLED")
        uploader = Uploader(folder, config.mlflow)
        try:
            uploader.upload()
        except ConnectionError as error:
            raise UserError(
                f"MLflow at {uploader.shown} did not take the metrics: {error}"
            ) from None
    return uploader.shown
