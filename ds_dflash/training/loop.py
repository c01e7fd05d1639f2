"""The drafter loop."""

import math
import shutil
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from ds_dflash.errors import UserError
from ds_dflash.pipeline.schedule import Schedule
from ds_dflash.training.checkpoint import INHERITED_LENGTH, Manifest, write_pieces
from ds_dflash.training.drafter_role import DrafterRole
from ds_dflash.training.engine import Engine
from ds_dflash.training.monitor import Monitor
from ds_dflash.training.optimizer import learning_rate
from ds_dflash.training.payload import Payload
from ds_dflash.training.rank import Rank
from ds_dflash.training.resume import Checkpoints
from ds_dflash.training.tally import Tally


class Loop:
    """Runs on every drafter rank in step. ``settings`` and ``figures`` go into each checkpoint."""

    def __init__(
        self, rank: Rank, role: DrafterRole, engine: Engine, settings: dict[str, Any], figures: dict[str, float]
    ) -> None:
        self._rank, self._role, self._engine, self._settings, self._figures = rank, role, engine, settings, figures
        self._setup, self._config, self._watchdog = role.setup, role.setup.config, rank.watchdog
        self._place = dist.get_rank(), dist.get_world_size()
        self._tally = self._new_tally()
        self._skipped_in_a_row = 0

    def run(self, schedule: Schedule, payloads: Iterator[Payload]) -> int:
        """Train to the end, or until asked to stop. Returns the last step taken, which has been saved."""
        train, saved = self._config.train, schedule.done
        monitor = self._begin(schedule, payloads)
        held_out: dict[str, float] = {}
        for step in schedule.remaining:
            if not self._step(step, schedule, payloads):
                if saved < step - 1:
                    self._save(step - 1, held_out)
                return step - 1
            last, held_out = step == schedule.steps, {}
            if step % train.log_every_steps == 0 or last:
                monitor.training(step, self._training_metrics(step))
            if schedule.evaluates(step):
                held_out = self._evaluate(step, schedule, payloads)
                monitor.evaluation(step, held_out)
            if step % self._config.checkpoint.every_steps == 0 or last:
                self._save(step, held_out)
                saved = step
        return schedule.steps

    def _begin(self, schedule: Schedule, payloads: Iterator[Payload]) -> Monitor:
        """A warm start is measured before the monitor's clock starts."""
        if not schedule.evaluates_first:
            return Monitor(self._setup, self._rank, schedule.done, self._figures.get(INHERITED_LENGTH, 0.0))
        first = self._evaluate(schedule.done, schedule, payloads)
        self._figures[INHERITED_LENGTH] = first["eval/accepted_length"]
        monitor = Monitor(self._setup, self._rank, schedule.done, first["eval/accepted_length"])
        monitor.evaluation(schedule.done, first)
        return monitor

    def _step(self, step: int, schedule: Schedule, payloads: Iterator[Payload]) -> bool:
        """Returns False, having done nothing, if any rank has been asked to stop."""
        rows = [self._role.draws(item) for item in schedule.training_items(step, *self._place)]
        self._watchdog.waiting(f"waiting for the other drafters to begin step {step}")
        own = [sum(draw.weight for draws in rows for draw in draws), self._watchdog.stop_requested]
        shared = torch.tensor(own, dtype=torch.float64, device=self._role.device)
        dist.all_reduce(shared)
        weight, stop = shared.tolist()
        if stop:
            return False
        self._engine.set_rate(learning_rate(self._config.train, step, schedule.steps))
        tally, applied = self._new_tally(), False
        for draws, payload in zip(rows, payloads, strict=False):
            for draw in draws:
                self._watchdog.working(f"training step {step}")
                batch = self._role.batch(draw)
                tally.add(self._engine.accumulate(payload, batch, 1 / max(weight, 1)), batch.reach, draw.weight)
                self._watchdog.waiting(f"in the optimizer at step {step}")
                applied = self._engine.advance()
        self._account(step, tally, applied)
        return True

    def _account(self, step: int, tally: Tally, applied: bool) -> None:
        self._skipped_in_a_row = 0 if applied else self._skipped_in_a_row + 1
        if applied:
            self._tally.merge(tally)
        elif self._skipped_in_a_row < self._config.failure.max_skipped_steps:
            self._rank.terminal.say(f"warning: step {step} was skipped, as its gradient was not finite.")
        else:
            raise UserError(
                f"The gradient was not finite in {self._skipped_in_a_row} steps in a row, up to step {step} "
                "(failure.max_skipped_steps); none reached the weights. Either the target's hidden states hold NaN, "
                "or train.lr is too high."
            )

    def _evaluate(self, step: int, schedule: Schedule, payloads: Iterator[Payload]) -> dict[str, float]:
        self._watchdog.working(f"evaluating after step {step}")
        return self._role.evaluate(schedule.held_out_items(*self._place), payloads)

    def _training_metrics(self, step: int) -> dict[str, float]:
        metrics = self._tally.pooled("train") | {
            "train/lr": learning_rate(self._config.train, step, self._setup.steps),
            "train/gradient_norm": self._engine.gradient_norm,
            "train/skipped_steps": step - self._engine.updates,
        }
        return _finite(metrics)

    def _save(self, step: int, held_out: dict[str, float]) -> None:
        checkpoints, world = Checkpoints(self._config.output_dir), self._rank.world
        partial, (index, count) = checkpoints.partial(step), self._place
        names = [f"drafter-{number}.safetensors" for number in range(count)]
        try:
            self._watchdog.working(f"saving the checkpoint of step {step}")
            partial.mkdir(parents=True, exist_ok=True)
            world.put(f"saved/{step}/{names[index]}", write_pieces(partial / names[index], self._engine.state()))
            if self._rank.leads:
                self._watchdog.waiting(f"waiting for the other drafters to save step {step}")
                manifest = Manifest(
                    step=step,
                    updates=self._engine.updates,
                    shape=self._setup.shape,
                    settings=self._settings,
                    metrics=_finite(self._figures | held_out),
                    parameters={name: tuple(value.shape) for name, value in self._role.drafter.named_parameters()},
                    files={name: world.get(f"saved/{step}/{name}") for name in names},
                )
                self._watchdog.working(f"completing the checkpoint of step {step}")
                checkpoints.commit(manifest, self._config.checkpoint.keep)
        except OSError as error:
            shutil.rmtree(partial, ignore_errors=True)
            raise UserError(
                f"The checkpoint of step {step} cannot be written in {checkpoints.root}: {error.strerror or error}. "
                "Earlier ones are whole. Make room, then run the same command to resume."
            ) from None

    def _new_tally(self) -> Tally:
        return Tally(self._setup.shape.draft_tokens, self._role.device)


def _finite(metrics: dict[str, float]) -> dict[str, float]:
    return {key: value for key, value in metrics.items() if math.isfinite(value)}
