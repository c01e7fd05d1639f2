"""A run's folder of checkpoints: adding to it, thinning it, and finding where to go on from."""

import contextlib
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ds_dflash.config.resuming import changes_of_meaning
from ds_dflash.disk import publish
from ds_dflash.errors import UserError
from ds_dflash.training.checkpoints.storage import Damaged, Manifest, read_manifest, verify, write_manifest

BEST = "eval/accepted_length"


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
        matches = (re.fullmatch(r"step-(\d+)", path.name) for path in self.root.glob("step-*"))
        return sorted(int(match[1]) for match in matches if match)

    def commit(self, manifest: Manifest, keep: int) -> None:
        """Give a fully written checkpoint its name. Only then drop all but the newest ``keep`` and the best."""
        write_manifest(self.partial(manifest.step), manifest)
        publish(self.partial(manifest.step), self.path(manifest.step))
        self._thin(keep)

    def add_metrics(self, step: int, metrics: dict[str, float], keep: int) -> None:
        """A checkpoint is written before its step is evaluated. The result may make it the best."""
        write_manifest(self.path(step), read_manifest(self.path(step)).with_metrics(metrics))
        self._thin(keep)

    def _thin(self, keep: int) -> None:
        steps = self.steps()
        scores = {step: score for step in steps if (score := self.score(step)) is not None}
        best = max(scores, key=lambda step: (scores[step], step), default=None)
        for step in steps[:-keep]:
            if step != best:
                shutil.rmtree(self.path(step).rename(self.partial(step)))

    def resume_point(self, settings: dict[str, Any], report: Callable[[str], None]) -> int:
        """The newest whole checkpoint's step, or 0 for a new run. Damaged ones are set aside, not deleted."""
        for partial in self.root.glob("partial-*"):
            shutil.rmtree(partial)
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
            for later, fault in damaged.items():
                aside = self.root / f"damaged-{later}.{len(list(self.root.glob('damaged-*')))}"
                report(f"{fault} It is now {self.path(later).rename(aside)}; going on from step {step}.")
            return step
        if damaged:
            raise UserError(f"{' '.join(damaged.values())} No checkpoint is whole; move them away to start afresh.")
        return 0

    def newest(self) -> Manifest | None:
        """The newest readable manifest, if there is one."""
        for step in reversed(self.steps()):
            with contextlib.suppress(Damaged):
                return read_manifest(self.path(step))
        return None

    def score(self, step: int) -> float | None:
        """Its accepted length on held-out data, if it has been evaluated."""
        try:
            return read_manifest(self.path(step)).metrics.get(BEST)
        except Damaged:
            return None
