"""A run's folder of checkpoints: adding one, deleting old ones, and finding where to resume."""

import contextlib
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path
from typing import Any

from ds_dflash.config.resuming import changes_of_meaning
from ds_dflash.decoding.sampling import Sampling
from ds_dflash.decoding.served import stored_sampling
from ds_dflash.disk import publish
from ds_dflash.errors import UserError
from ds_dflash.run_folder import RunFolder
from ds_dflash.training.checkpoints.storage import (
    ACCEPTED_LENGTH,
    EVALUATED_SHARE,
    MANIFEST,
    SERVED_LENGTH,
    DamagedCheckpoint,
    Manifest,
    is_checkpoint,
    read_manifest,
    verify,
    write_manifest,
)

# Files of ours that a checkpoint's manifest may not list. Temporary files, which an interrupted
# write of ours, of safetensors or of NFS leaves, have random names. And the shards, one for each
# drafter rank, are written before their manifest.
_TEMPORARY_FILE = re.compile(r"manifest\.json\.\d+\.partial|\.tmp\w{6}|\.nfs[0-9a-f]+")
_SHARD = re.compile(r"drafter-\d+\.safetensors")


class Checkpoints:
    """The checkpoints of one run. Only a fully written one is ever named ``step-N``."""

    def __init__(self, folder: RunFolder) -> None:
        self.root = folder.checkpoints

    def path(self, step: int) -> Path:
        return self.root / f"step-{step}"

    def partial(self, step: int) -> Path:
        """Return where a checkpoint is while it is being written or deleted."""
        return self.root / f"partial-{step}"

    # Looking

    def steps(self) -> list[int]:
        """Return the steps that have a checkpoint, oldest first."""
        return self._steps_named_by(self.path)

    def newest(self) -> Manifest | None:
        """Return the newest readable manifest, if there is one."""
        return next((manifest for _, manifest in self._manifests()), None)

    def settings(self) -> dict[str, Any] | None:
        """Return the settings of the newest checkpoint.

        They are None if there is no checkpoint, and empty if none can be read.
        """
        if not self.steps():
            return None
        newest = self.newest()
        return newest.settings if newest else {}

    def best(self) -> int | None:
        """Return the step with the highest ``best_metric``, if any was evaluated."""
        metrics = self._comparable_metrics()
        key = _deciding_metric(metrics)
        return max(metrics, key=lambda step: (metrics[step][key], step), default=None)

    def best_metric(self) -> str:
        """Return the key of the accepted length that decides which step is the best."""
        return _deciding_metric(self._comparable_metrics())

    def score(self, step: int, metric: str = ACCEPTED_LENGTH) -> float | None:
        """Return a step's accepted length on held-out data, if it has been evaluated."""
        try:
            return read_manifest(self.path(step)).metrics.get(metric)
        except DamagedCheckpoint:
            return None

    def evaluated_share(self, step: int) -> float:
        """Return the share of the held-out data on which a step was evaluated."""
        return read_manifest(self.path(step)).metrics.get(EVALUATED_SHARE, 1.0)

    # Saving

    def commit(self, manifest: Manifest, keep: int) -> None:
        """Add the manifest to the shards in ``partial``, and give the checkpoint its name.

        Only then are all checkpoints deleted but the newest ``keep`` and the best.
        """
        previous = self.newest()
        run_id = previous.run_id if previous else uuid.uuid4().hex
        write_manifest(self.partial(manifest.step), manifest.model_copy(update={"run": run_id}))
        publish(self.partial(manifest.step), self.path(manifest.step))
        self._delete_old(keep)

    def add_metrics(self, step: int, metrics: dict[str, float], keep: int) -> None:
        """Record a step's evaluation, which comes after its checkpoint and may make it the best."""
        write_manifest(self.path(step), read_manifest(self.path(step)).with_metrics(metrics))
        self._delete_old(keep)

    def _delete_old(self, keep: int) -> None:
        """Delete all but the newest and the best, unless another run or the user wrote in them."""
        best = self.best()
        manifests = self._manifests_of_this_run()
        for step in sorted(manifests)[:-keep]:
            if step != best and _holds_only_our_files(self.path(step), manifests[step]):
                shutil.rmtree(self.path(step).rename(self.partial(step)))

    # Resuming

    def find_resume_point(self, settings: dict[str, Any]) -> tuple[int, dict[int, str]]:
        """Return the newest undamaged checkpoint's step, or 0, and the damage to each later one.

        It raises ``UserError`` if the run cannot resume with these ``settings``, and changes no
        file.
        """
        self._refuse_users_files()
        damage: dict[int, str] = {}
        for step in reversed(self.steps()):
            try:
                manifest = verify(self.path(step))
            except DamagedCheckpoint as error:
                damage[step] = str(error)
                continue
            changes = changes_of_meaning(manifest.settings, settings)
            if changes:
                raise UserError(
                    f"Cannot resume from {self.path(step)}: {'; '.join(changes)}. Restore that, or "
                    "choose another output_dir; drafter.init_from can start a new run from an "
                    "export."
                )
            return step, damage
        if damage:
            raise UserError(
                f"{' '.join(damage.values())} No checkpoint is whole; move them away to start "
                "afresh."
            )
        return 0, {}

    def clean_up(self, step: int, damage: dict[int, str], report: Callable[[str], None]) -> None:
        """Make way for new checkpoints, given what ``find_resume_point`` returned.

        Half-written ones are deleted. Damaged ones are renamed, and the user is told.
        """
        for unfinished in self._steps_named_by(self.partial):
            shutil.rmtree(self.partial(unfinished))
        for later, description in damage.items():
            names = (self.root / f"damaged-{later}.{number}" for number in count())
            aside = next(path for path in names if not path.exists())
            self.path(later).rename(aside)
            report(f"{description} It is now {aside}; going on from step {step}.")

    def _refuse_users_files(self) -> None:
        """Refuse anything of the user's under a name that we would delete, rename or write to."""
        partials = map(self.partial, self._steps_named_by(self.partial))
        foreign = [path for path in partials if not _holds_only_our_files(path)]
        for path in map(self.path, self.steps()):
            if not _holds_only_our_files(path) and not is_checkpoint(path):
                foreign.append(path)
        if self.root.exists() and not self.root.is_dir():
            foreign.append(self.root)
        if foreign:
            raise UserError(
                f"output_dir: ds-dflash did not write {foreign[0]}. Move it, or choose another "
                "folder."
            )

    def _steps_named_by(self, path_of: Callable[[int], Path]) -> list[int]:
        """Return, in order, the steps for which ``path_of`` names something in the folder."""
        steps = []
        for path in self.root.glob("*-*"):
            number = path.name.rpartition("-")[2]
            if number.isdecimal() and int(number) > 0 and path == path_of(int(number)):
                steps.append(int(number))
        return sorted(steps)

    def _manifests(self) -> Iterator[tuple[int, Manifest]]:
        """Yield each step with a readable manifest, and that manifest, newest first."""
        for step in reversed(self.steps()):
            with contextlib.suppress(DamagedCheckpoint, NotADirectoryError):
                yield step, read_manifest(self.path(step))

    def _manifests_of_this_run(self) -> dict[int, Manifest]:
        """Return the manifests, by step, of the run that wrote the newest."""
        manifests = dict(self._manifests())
        if not manifests:
            return {}
        run_id = manifests[max(manifests)].run_id
        return {step: each for step, each in manifests.items() if each.run_id == run_id}

    def _comparable_metrics(self) -> dict[int, dict[str, float]]:
        """Return, by step, the metrics with the data and the sampling of the last evaluation."""
        evaluated = {
            step: manifest
            for step, manifest in self._manifests_of_this_run().items()
            if ACCEPTED_LENGTH in manifest.metrics
        }
        if not evaluated:
            return {}
        conditions = _conditions(evaluated[max(evaluated)])
        return {
            step: manifest.metrics
            for step, manifest in evaluated.items()
            if _conditions(manifest) == conditions
        }


def _conditions(manifest: Manifest) -> tuple[float | None, Sampling]:
    return manifest.metrics.get(EVALUATED_SHARE), stored_sampling(manifest.settings)


def _deciding_metric(metrics: dict[int, dict[str, float]]) -> str:
    """Prefer the served length, but only if every step has one, so that like meets like."""
    if metrics and all(SERVED_LENGTH in of_step for of_step in metrics.values()):
        return SERVED_LENGTH
    return ACCEPTED_LENGTH


def _holds_only_our_files(folder: Path, manifest: Manifest | None = None) -> bool:
    """Say whether deleting a checkpoint's folder would take nothing of the user's."""
    if not folder.is_dir() or folder.is_symlink():
        return False
    for path in folder.iterdir():
        is_shard = path.name in manifest.files if manifest else _SHARD.fullmatch(path.name)
        if not (is_shard or path.name == MANIFEST or _TEMPORARY_FILE.fullmatch(path.name)):
            return False
    return True
