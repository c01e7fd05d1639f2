"""Training one recipe in this process, for its step time or its curve of accepted length."""

from dataclasses import replace
from functools import cache
from itertools import count
from pathlib import Path

from benchmarks.kept_states import fill_payload
from benchmarks.shapes import one_rank
from ds_dflash.pipeline.compiler import Compiler
from ds_dflash.pipeline.device import local_device
from ds_dflash.pipeline.schedule import Item
from ds_dflash.planning.timing import lone_engine, seconds
from ds_dflash.training.drafter_role import DrafterRole
from ds_dflash.training.optimizer import learning_rate
from ds_dflash.training.payload import Payload
from ds_dflash.training.target_role import TargetRole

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
def _target(config: Path, recipe: str) -> tuple[TargetRole, Compiler]:
    setup = one_rank(config, [override for part in recipe.split("+") for override in PARTS[part]])
    compiler = Compiler(setup.config.compile.backend, local_device())
    return TargetRole(setup, 0, False, local_device(), compiler), compiler


class Run:
    """The trainer's target, drafter and engine on one rank, with no checkpoints and no tracking."""

    def __init__(self, config: Path, recipe: str, steps: int, rate: float, seed: int, kept: Path | None = None) -> None:
        self._kept = kept
        self.target, compiler = _target(config, recipe)
        settings = self.target.setup.config.updated("train", lr=rate).model_copy(update={"seed": seed})
        self.setup = self.target.setup = replace(self.target.setup, config=settings, steps=steps)
        self.role = DrafterRole(self.setup, self.target.device, compiler)
        self.engine = lone_engine(self.role, settings)
        self.role.rehearse(self.target.payload)

    def step(self, step: int) -> None:
        """Train."""
        self.engine.set_rate(learning_rate(self.setup.config.train, step, self.setup.steps))
        rows = {item: self.role.draws(item) for item in self.setup.schedule(0).training_items(step, 0, 1)}
        weight = sum(draw.weight for draws in rows.values() for draw in draws)
        for item, draws in rows.items():
            payload = self._payload(item)
            for draw in draws:
                self.engine.accumulate(payload, self.role.batch(draw), 1 / max(weight, 1))
                self.engine.advance()

    def evaluate(self) -> float:
        """The held-out accepted length."""
        items = [Item(number, held_out=True) for number in range(len(self.setup.data.eval))]
        return self.role.evaluate(items, map(self._payload, items))["eval/accepted_length"]

    def _payload(self, item: Item) -> Payload:
        if self._kept is None:
            return next(self.target.feed([item]))
        fill_payload(self.target, item, self._kept)
        return self.target.payload


def step_seconds(config: Path, recipe: str, repeats: int) -> float:
    """The median step."""
    run, steps = Run(config, recipe, repeats + 2, 1e-4, 0), count(1)
    return seconds(lambda: run.step(next(steps)), run.target.device, repeats)


def curve(config: Path, recipe: str, steps: int, rate: float, seed: int, kept: Path | None) -> list[float]:
    """The accepted length after each quarter of a run."""
    run, points = Run(config, recipe, steps, rate, seed, kept), []
    for step in range(1, steps + 1):
        run.step(step)
        if step % (steps // POINTS) == 0:
            points.append(run.evaluate())
    print(f"{recipe}: {steps} steps at {rate:g}, seed {seed}: {[round(point, 4) for point in points]}", flush=True)
    return points
