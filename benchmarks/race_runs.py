"""What a process of the race does. It keeps one entrant's target and compiled code between runs."""

import os
import time
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple

import torch
import xxhash
from safetensors.torch import load_file, save_file

from benchmarks.race_results import Curve, Seconds
from benchmarks.shapes import one_rank
from benchmarks.side_by_side import kernel_times
from ds_dflash.device import pick_device
from ds_dflash.distributed.launch import Launch
from ds_dflash.distributed.routing import Item
from ds_dflash.run.rank import Rank
from ds_dflash.run.resolve import Run
from ds_dflash.run.train_phase import load_target_role, load_trainer
from ds_dflash.training.checkpoints.export import export
from ds_dflash.training.checkpoints.folder import Checkpoints
from ds_dflash.training.checkpoints.storage import ACCEPTED_LENGTH
from ds_dflash.training.features import FeatureSource, LocalFeatures
from ds_dflash.training.payload import Payload

_UNTIMED_STEPS = 2


class Entrant(NamedTuple):
    """A recipe, and the class that trains it."""

    config: Path
    overrides: tuple[str, ...]
    trainer: str = "benchmarks.race_runs:Ours"


class CachedFeatures:
    """Computes each row's hidden states once and keeps them on disk, for runs that are not timed.

    Processes may share ``folder``, if they have the same model and tapped layers.
    """

    def __init__(self, features: LocalFeatures, folder: Path) -> None:
        self.buffer = features.buffer
        self._features = features
        self._folder = folder

    def fetch(self, item: Item) -> Payload:
        target = self._features.target
        row_hash = xxhash.xxh3_64_hexdigest(target.read_row(item).tokens.tobytes())
        name = f"{row_hash}-{target.config.target_precision}"
        files = {
            self._folder / f"{name}-{index}-{tensor.numel()}": tensor
            for index, tensor in enumerate(self.buffer.tensors())
        }
        if all(path.exists() for path in files):
            for path, tensor in files.items():
                tensor.copy_(load_file(path)["values"])
            return self.buffer
        self._features.fetch(item)
        for path, tensor in files.items():
            partial = path.with_suffix(f".{os.getpid()}")
            save_file({"values": tensor}, partial)
            partial.replace(path)
        return self.buffer


class Ours:
    """Trains through ``Trainer``, on one rank."""

    def __init__(self, run: Run) -> None:
        self.rank = Rank(run.config, Launch())
        self.rank.connect(run.topology)
        self.target = load_target_role(run, self.rank)

    def features(self, cache_dir: Path | None) -> FeatureSource:
        features = LocalFeatures(self.target, self.rank.state)
        return CachedFeatures(features, cache_dir) if cache_dir else features

    def start(self, run: Run, cache_dir: Path | None) -> None:
        """Begin a new run, with the same target and tapped layers."""
        if self.rank.on_release:
            self.rank.on_release()
        self._checkpoints = Checkpoints(run.config.folder)
        self.target.read_row = run.dataset.row
        features = self.features(cache_dir)
        self._trainer = load_trainer(run, self.rank, features, run.dataset.schedule(0))

    def step(self) -> None:
        self._trainer.step()

    def accepted_length(self) -> float:
        return self._trainer.evaluate()[ACCEPTED_LENGTH]

    def export(self, folder: Path) -> None:
        self._trainer.save()
        export(self._checkpoints.path(self._trainer.steps_done), folder)


@cache
def _trainer_of(entrant: Entrant) -> Ours:
    trainer_class = resolve_name(entrant.trainer)
    return trainer_class(one_rank(entrant.config, entrant.overrides))


def _start(
    entrant: Entrant, overrides: Sequence[str], cache_dir: Path | None = None
) -> tuple[Ours, Run]:
    trainer = _trainer_of(entrant)
    run = one_rank(entrant.config, [*entrant.overrides, *overrides])
    trainer.start(run, cache_dir)
    return trainer, run


def warm_up(entrant: Entrant) -> None:
    """Load the entrant, and compile its steps."""
    trainer, _ = _start(entrant, [f"train.max_steps={_UNTIMED_STEPS}"])
    for _ in range(_UNTIMED_STEPS):
        trainer.step()
    torch.cuda.empty_cache()


def step_seconds(entrant: Entrant, repeats: int) -> Seconds:
    """Time a mean step, with the target's forward pass."""
    trainer, _ = _start(entrant, [f"train.max_steps={_UNTIMED_STEPS + 2 * repeats}"])
    device = pick_device()

    def run_steps(count: int) -> None:
        for _ in range(count):
            trainer.step()
        torch.get_device_module(device).synchronize()

    run_steps(_UNTIMED_STEPS)
    start = time.perf_counter()
    run_steps(repeats)
    seconds = {"wall": (time.perf_counter() - start) / repeats}
    if device.type == "cuda":
        profiled = max(repeats // 8, 1)
        kernels = kernel_times(lambda: run_steps(profiled))
        seconds["kernels"] = sum(ms for _, ms, _ in kernels) / profiled / 1000
    return seconds


def curve(
    entrant: Entrant,
    overrides: Sequence[str],
    cache_dir: Path | None,
    evaluations: int,
    export_to: Path | None = None,
) -> Curve:
    """Train a whole run, and evaluate it at even intervals."""
    trainer, run = _start(entrant, overrides, cache_dir)
    steps = run.resolved.train.max_steps
    lengths = {}
    for step in range(1, steps + 1):
        trainer.step()
        if step * evaluations // steps > (step - 1) * evaluations // steps:
            lengths[step] = round(trainer.accepted_length(), 4)
    print(*entrant.overrides, *overrides, lengths, flush=True)
    if export_to:
        trainer.export(export_to)
    return lengths
