"""Runs of the race. An entrant has a process to itself, so its runs share the target and the compiled code."""

import time
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple

import torch

from benchmarks.kept_states import KeptRows
from benchmarks.shapes import one_rank
from benchmarks.side_by_side import kernel_times
from ds_dflash.device import pick_device
from ds_dflash.distributed.launch import Launch
from ds_dflash.run.phases import load_target_role, load_trainer
from ds_dflash.run.rank import Rank
from ds_dflash.run.resolve import Run
from ds_dflash.run_folder import RunFolder
from ds_dflash.training.checkpoints.export import export
from ds_dflash.training.checkpoints.folder import Checkpoints
from ds_dflash.training.checkpoints.storage import ACCEPTED_LENGTH
from ds_dflash.training.features import FeatureSource, LocalFeatures

_UNTIMED = 2


class Entrant(NamedTuple):
    config: Path
    overrides: tuple[str, ...]
    trainer: str = "benchmarks.race_runs:Ours"


class Ours:
    """Trains through ``Trainer``, on one rank."""

    def __init__(self, run: Run) -> None:
        self.rank = Rank(run.config, Launch())
        self.rank.connect(run.topology)
        self.target = load_target_role(run, self.rank)

    def rows(self, kept: Path | None) -> FeatureSource:
        rows = LocalFeatures(self.target, self.rank.state)
        return KeptRows(rows, kept) if kept else rows

    def start(self, run: Run, kept: Path | None) -> None:
        """Begin a new run, with the same target and tapped layers."""
        if self.rank.on_release:
            self.rank.on_release()
        self._output_dir = run.config.output_dir
        self.target.read_row = run.dataset.row
        self._trainer = load_trainer(run, self.rank, self.rows(kept), run.dataset.schedule(0))

    def step(self) -> None:
        self._trainer.step()

    def accepted_length(self) -> float:
        return self._trainer.evaluate()[ACCEPTED_LENGTH]

    def export(self, folder: Path) -> None:
        self._trainer.save()
        export(
            Checkpoints(RunFolder(self._output_dir)).path(self._trainer.steps_done),
            folder,
        )


@cache
def _loaded(entrant: Entrant) -> Ours:
    return resolve_name(entrant.trainer)(one_rank(entrant.config, entrant.overrides))


def _started(
    entrant: Entrant, overrides: Sequence[str], kept: Path | None = None
) -> tuple[Ours, Run]:
    trainer, run = _loaded(entrant), one_rank(entrant.config, [*entrant.overrides, *overrides])
    trainer.start(run, kept)
    return trainer, run


def warm_up(entrant: Entrant) -> None:
    trainer, _ = _started(entrant, [f"train.max_steps={_UNTIMED}"])
    for _ in range(_UNTIMED):
        trainer.step()
    torch.cuda.empty_cache()


def step_seconds(entrant: Entrant, repeats: int) -> dict[str, float]:
    """A mean step, with the target's forward pass: by the wall clock and, on a GPU, as the time that kernels run."""
    (trainer, _), device = (
        _started(entrant, [f"train.max_steps={_UNTIMED + 2 * repeats}"]),
        pick_device(),
    )

    def steps(count: int) -> float:
        for _ in range(count):
            trainer.step()
        torch.get_device_module(device).synchronize()
        return time.perf_counter()

    start = steps(_UNTIMED)
    seconds = {"wall": (steps(repeats) - start) / repeats}
    if device.type == "cuda":
        few = max(repeats // 8, 1)
        seconds["kernels"] = sum(ms for _, ms, _ in kernel_times(lambda: steps(few))) / few / 1000
    return seconds


def curve(
    entrant: Entrant,
    overrides: Sequence[str],
    kept: Path,
    points: int,
    exported: Path | None = None,
) -> dict[int, float]:
    """The held-out accepted length by step, at even distances."""
    (trainer, run), lengths = _started(entrant, overrides, kept), {}
    for step in range(1, run.resolved.train.max_steps + 1):
        trainer.step()
        if (
            step * points // run.resolved.train.max_steps
            > (step - 1) * points // run.resolved.train.max_steps
        ):
            lengths[step] = round(trainer.accepted_length(), 4)
    print(*entrant.overrides, *overrides, lengths, flush=True)
    if exported:
        trainer.export(exported)
    return lengths
