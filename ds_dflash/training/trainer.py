"""The drafter loop."""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from ds_dflash.errors import UserError
from ds_dflash.job.monitor import Monitor
from ds_dflash.pipeline.rank import Rank
from ds_dflash.pipeline.schedule import Schedule
from ds_dflash.training.checkpoints.saver import Saver
from ds_dflash.training.checkpoints.storage import INHERITED_LENGTH, Manifest
from ds_dflash.training.drafter_role import DrafterRole
from ds_dflash.training.metrics import MetricSums
from ds_dflash.training.optimizer import learning_rate
from ds_dflash.training.payload import Payload
from ds_dflash.training.zero_engine import ZeroEngine


class Loop:
    """Runs on every drafter rank in step. ``settings`` and ``figures`` go into each checkpoint."""

    def __init__(
        self,
        rank: Rank,
        role: DrafterRole,
        engine: ZeroEngine,
        saver: Saver,
        settings: dict[str, Any],
        figures: dict[str, float],
    ) -> None:
        self._rank, self._role, self._engine, self._saver = rank, role, engine, saver
        self._settings, self._figures = settings, figures
        self._setup, self._config, self._watchdog = role.setup, role.setup.config, rank.watchdog
        self._place = dist.get_rank(), dist.get_world_size()
        self._tally = self._new_tally()
        self._skipped_in_a_row = 0

    def run(self, schedule: Schedule, payloads: Iterator[Payload]) -> int:
        """Train to the end, or until asked to stop. Returns the last step taken, which has been saved."""
        monitor = self._begin(schedule, payloads)
        taken = copied = schedule.done
        for step in schedule.remaining:
            if not self._step(step, schedule, payloads):
                break
            taken, last = step, step == schedule.steps
            if step % self._config.train.log_every_steps == 0 or last:
                monitor.training(step, self._training_metrics(step))
            # The copy comes first, so that a failure in the evaluation does not cost the step.
            saves = step % self._config.checkpoint.every_steps == 0 or last
            if saves or schedule.evaluates(step):
                self._saver.copy(self._manifest(step))
                copied = step
            if saves:
                self._saver.write()
            if last:
                self._saver.wait()
            if schedule.evaluates(step):
                monitor.evaluation(step, self._evaluate(step, schedule, payloads))
        if copied < taken:
            self._saver.copy(self._manifest(taken))
        self._saver.write()
        self._saver.wait()
        return taken

    def _begin(self, schedule: Schedule, payloads: Iterator[Payload]) -> Monitor:
        """Evaluate a warm start, or a step whose evaluation was cut short, before the monitor's clock starts."""
        first = self._evaluate(schedule.done, schedule, payloads) if schedule.evaluates_first else {}
        if first and schedule.done == 0:
            self._figures[INHERITED_LENGTH] = first["eval/accepted_length"]
        monitor = Monitor(self._setup, self._rank, schedule.done, self._figures.get(INHERITED_LENGTH, 0.0))
        if first:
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

    def _account(self, step: int, tally: MetricSums, applied: bool) -> None:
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
        self._watchdog.waiting(f"waiting for the other ranks to finish step {step}")
        self._rank.meet_to_evaluate(step)
        self._watchdog.working(f"evaluating after step {step}")
        metrics = self._role.evaluate(schedule.held_out_items(*self._place), payloads)
        if step:
            self._saver.add_metrics(step, _finite(metrics))
        return metrics

    def _training_metrics(self, step: int) -> dict[str, float]:
        metrics = self._tally.pooled("train") | {
            "train/lr": learning_rate(self._config.train, step, self._setup.steps),
            "train/gradient_norm": self._engine.gradient_norm,
            "train/skipped_steps": step - self._engine.updates,
        }
        return _finite(metrics)

    def _manifest(self, step: int) -> Manifest:
        return Manifest(
            step=step,
            updates=self._engine.updates,
            shape=self._setup.shape,
            settings=self._settings,
            metrics=_finite(self._figures),
            parameters={name: tuple(value.shape) for name, value in self._role.drafter.named_parameters()},
            files={},
        )

    def _new_tally(self) -> MetricSums:
        return MetricSums(self._setup.shape.draft_tokens, self._role.device)


def _finite(metrics: dict[str, float]) -> dict[str, float]:
    return {key: value for key, value in metrics.items() if math.isfinite(value)}
