"""A run's folder of checkpoints: adding to it, thinning it, and finding where to go on from."""

import contextlib
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path
from typing import Any

from ds_dflash.config.resuming import changes_of_meaning
from ds_dflash.disk import publish
from ds_dflash.errors import UserError
from ds_dflash.training.checkpoints.storage import (
    Damaged,
    Manifest,
    is_checkpoint,
    read_manifest,
    verify,
    write_manifest,
)

BEST = "eval/accepted_length"
EVALUATED_SHARE = "eval/held_out_share"
"""Of the held-out segments, where an evaluation has left some out."""
# With what an interrupted write of ours, of safetensors or of NFS leaves.
_OURS = re.compile(
    r"drafter-\d+\.safetensors|manifest\.json(\.\d+\.partial)?|\.tmp\w{6}|\.nfs[0-9a-f]+"
)


class Checkpoints:
    """Only a whole checkpoint ever has a name of the form ``step-N``."""

    def __init__(self, output_dir: Path) -> None:
        self.root = output_dir / "checkpoints"

    def path(self, step: int) -> Path:
        return self.root / f"step-{step}"

    def partial(self, step: int) -> Path:
        """Where it is while it is written or removed."""
        return self.root / f"partial-{step}"

    def steps(self) -> list[int]:
        """Oldest first."""
        return self._numbers("step")

    def commit(self, manifest: Manifest, keep: int) -> None:
        """Give a fully written checkpoint its name. Only then drop all but the newest ``keep`` and the best."""
        run = before.run_id if (before := self.newest()) else uuid.uuid4().hex
        write_manifest(self.partial(manifest.step), manifest.model_copy(update={"run": run}))
        publish(self.partial(manifest.step), self.path(manifest.step))
        self._thin(keep)

    def add_metrics(self, step: int, metrics: dict[str, float], keep: int) -> None:
        """A checkpoint is written before its step is evaluated. The result may make it the best."""
        write_manifest(self.path(step), read_manifest(self.path(step)).with_metrics(metrics))
        self._thin(keep)

    def _thin(self, keep: int) -> None:
        """What another run wrote stays, and so does a checkpoint in which the user has put something."""
        best = self.best()
        for step in sorted(self._of_this_run())[:-keep]:
            if step != best and _holds_only_ours(self.path(step)):
                shutil.rmtree(self.path(step).rename(self.partial(step)))

    def clean_up(self, step: int, damaged: dict[int, str], report: Callable[[str], None]) -> None:
        """Before going on from ``step``, delete partial checkpoints and set damaged ones aside."""
        for partial in map(self.partial, self._numbers("partial")):
            shutil.rmtree(partial)
        for later, fault in damaged.items():
            aside = next(
                path for n in count() if not (path := self.root / f"damaged-{later}.{n}").exists()
            )
            report(
                f"{fault} It is now {self.path(later).rename(aside)}; going on from step {step}."
            )

    def find_resume_point(self, settings: dict[str, Any]) -> tuple[int, dict[int, str]]:
        """With the faults of the later checkpoints. It changes nothing."""
        self._require_no_strangers()
        damaged: dict[int, str] = {}
        for step in reversed(self.steps()):
            try:
                manifest = verify(self.path(step))
            except Damaged as error:
                damaged[step] = str(error)
                continue
            if changes := changes_of_meaning(manifest.settings, settings):
                raise UserError(
                    f"Cannot resume from {self.path(step)}: {'; '.join(changes)}. Restore that, or choose another "
                    "output_dir; drafter.init_from can start a new run from an export."
                )
            return step, damaged
        if damaged:
            raise UserError(
                f"{' '.join(damaged.values())} No checkpoint is whole; move them away to start afresh."
            )
        return 0, {}

    def newest(self) -> Manifest | None:
        """The newest readable manifest, if there is one."""
        return next((manifest for _, manifest in self._manifests()), None)

    def best(self) -> int | None:
        """The step with the highest accepted length on held-out data, if any has been evaluated.

        Only those count that were evaluated on the same data as the newest.
        """
        evaluated = {
            step: found.metrics
            for step, found in self._of_this_run().items()
            if BEST in found.metrics
        }
        shares = {step: metrics.get(EVALUATED_SHARE) for step, metrics in evaluated.items()}
        scores = {
            step: evaluated[step][BEST]
            for step, share in shares.items()
            if share == shares[max(shares)]
        }
        return max(scores, key=lambda step: (scores[step], step), default=None)

    def score(self, step: int) -> float | None:
        """Its accepted length on held-out data, if it has been evaluated."""
        try:
            return read_manifest(self.path(step)).metrics.get(BEST)
        except Damaged:
            return None

    def evaluated_share(self, step: int) -> float:
        return read_manifest(self.path(step)).metrics.get(EVALUATED_SHARE, 1.0)

    def _of_this_run(self) -> dict[int, Manifest]:
        found = dict(self._manifests())
        return {
            step: manifest
            for step, manifest in found.items()
            if manifest.run_id == found[max(found)].run_id
        }

    def _manifests(self) -> Iterator[tuple[int, Manifest]]:
        """The readable ones, newest first."""
        for step in reversed(self.steps()):
            with contextlib.suppress(Damaged, NotADirectoryError):
                yield step, read_manifest(self.path(step))

    def _numbers(self, kind: str) -> list[int]:
        matches = (
            re.fullmatch(rf"{kind}-([1-9][0-9]*)", path.name)
            for path in self.root.glob(f"{kind}-*")
        )
        return sorted(int(match[1]) for match in matches if match)

    def _require_no_strangers(self) -> None:
        """Under our names, which we would delete, rename or write to."""
        partials, wholes = map(self.partial, self._numbers("partial")), map(self.path, self.steps())
        strangers = [path for path in partials if not _holds_only_ours(path)]
        strangers += [
            path for path in wholes if not (_holds_only_ours(path) or is_checkpoint(path))
        ]
        if self.root.exists() and not self.root.is_dir():
            strangers.append(self.root)
        if strangers:
            raise UserError(
                f"output_dir: ds-dflash did not write {strangers[0]}. Move it, or choose another folder."
            )


def _holds_only_ours(folder: Path) -> bool:
    return (
        folder.is_dir()
        and not folder.is_symlink()
        and all(_OURS.fullmatch(each.name) for each in folder.iterdir())
    )


def checkpoint_settings(output_dir: Path) -> dict[str, Any] | None:
    """Those of the newest. None if there is no checkpoint, and empty if none can be read."""
    if not has_checkpoints(output_dir):
        return None
    newest = Checkpoints(output_dir).newest()
    return newest.settings if newest else {}


def has_checkpoints(output_dir: Path) -> bool:
    return bool(Checkpoints(output_dir).steps())
