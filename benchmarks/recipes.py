"""Training one recipe in this process, for its step time or its curve of accepted length."""

from dataclasses import replace
from functools import cache
from pathlib import Path

from benchmarks.kept_states import KeptRows
from benchmarks.shapes import one_rank
from ds_dflash.pipeline.device import pick_device
from ds_dflash.pipeline.launch import Launch
from ds_dflash.pipeline.rank import Rank
from ds_dflash.planning.timing import seconds
from ds_dflash.training.row_sources import LocalRows
from ds_dflash.training.target_role import TargetRole
from ds_dflash.training.trainer import Trainer

# A recipe is some of these, joined by "+".
PARTS = {
    "paper": (),
    "dpace": ("loss.weights=dpace",),
    "labels": ("loss.labels=target",),
    "kl": ("loss.kl=1",),
    "tv": ("loss.ce=0.1", "loss.tv=1.8"),
    "muon": ("train.optimizer=muon",),
    "reuse": ("train.draws_per_row=2",),
    "dflash2": ("drafter.variant=dflash2",),
    "dspark": ("drafter.variant=dspark",),
    "fp8": ("train.precision=fp8",),
    "fp8target": ("target.precision=fp8",),
    "allslots": ("loss.slot_sampling=false",),
}
POINTS = 4


@cache
def _target(config: Path, recipe: str) -> tuple[TargetRole, Rank]:
    """A process trains one recipe, so its runs share the target and the compiled code."""
    setup = one_rank(config, [override for part in recipe.split("+") for override in PARTS[part]])
    rank = Rank(setup.config, Launch())
    rank.connect(setup.topology)
    return TargetRole(setup, 0, False, rank.device, rank.compiler), rank


def _trainer(config: Path, recipe: str, steps: int, rate: float, seed: int, kept: Path | None = None) -> Trainer:
    target, rank = _target(config, recipe)
    while rank.closers:
        rank.closers.pop()()
    settings = target.setup.config.updated("train", lr=rate).model_copy(update={"seed": seed})
    setup = target.setup = replace(target.setup, config=settings, steps=steps)
    rows = LocalRows(target, rank)
    return Trainer(setup, rank, KeptRows(rows, kept) if kept else rows, setup.schedule(0))


def step_seconds(config: Path, recipe: str, repeats: int) -> float:
    """The median step."""
    return seconds(_trainer(config, recipe, repeats + 2, 1e-4, 0).step, pick_device(), repeats)


def curve(config: Path, recipe: str, steps: int, rate: float, seed: int, kept: Path | None) -> list[float]:
    """The accepted length after each quarter of a run."""
    trainer, points = _trainer(config, recipe, steps, rate, seed, kept), []
    while trainer.step():
        if trainer.steps_done % (steps // POINTS) == 0:
            points.append(trainer.evaluate()["eval/accepted_length"])
    print(f"{recipe}: {steps} steps at {rate:g}, seed {seed}: {[round(point, 4) for point in points]}", flush=True)
    return points
