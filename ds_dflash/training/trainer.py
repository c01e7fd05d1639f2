"""The training loop. It needs no launcher: the job, ``fit`` and the benchmarks all use it."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ds_dflash.distributed.rank_state import RankState
from ds_dflash.distributed.routing import Item
from ds_dflash.distributed.row_gate import RowGate
from ds_dflash.distributed.schedule import Schedule
from ds_dflash.distributed.verdict import Stopped
from ds_dflash.errors import UserError
from ds_dflash.training.checkpoints.saver import Saver
from ds_dflash.training.checkpoints.storage import (
    EVALUATED_SHARE,
    INITIAL_LENGTHS,
    Manifest,
    Reader,
)
from ds_dflash.training.drafter_role import DrafterRole
from ds_dflash.training.features import FeatureSource, ScaledFeatures
from ds_dflash.training.metrics import MetricSums
from ds_dflash.training.optimizer import learning_rate
from ds_dflash.training.payload import Payload
from ds_dflash.training.zero_engine import ZeroEngine

Metrics = dict[str, float]


class Trainer:
    """Trains through ``schedule``, from a checkpoint if some of its steps are done.

    All drafter ranks must make the same calls. ``run_fields`` are the fields of a checkpoint's
    manifest that describe the run, and ``held_out_share`` is the share of the held-out
    conversations that evaluation uses.
    """

    def __init__(
        self,
        role: DrafterRole,
        features: FeatureSource,
        schedule: Schedule,
        saver: Saver,
        state: RankState,
        warn: Callable[[str], None],
        run_fields: dict[str, Any],
        held_out_share: float,
    ) -> None:
        self.config = role.config
        self.schedule = schedule
        self.steps_done = schedule.done
        self.card_metrics: Metrics = {}
        """These go into every checkpoint, and from there into the drafter's model card."""
        self._role = role
        self._features = features
        self._saver = saver
        self._state = state
        self._warn = warn
        self._run_fields = run_fields
        self._held_out_share = held_out_share
        self._rank = dist.get_rank()
        self._ranks = dist.get_world_size()
        self._sums = role.new_sums()
        self._consecutive_skips = 0
        self._is_warm = False
        self._gate = RowGate(state, self._rank, self._ranks)
        self._saved_at: float | None = None
        """When the last checkpoint was begun, or else the first step."""
        self._clock_is_due = False

        self._engine = ZeroEngine(role.objective, self.config.train, self.config.deepspeed)
        stateful: list[ZeroEngine | ScaledFeatures] = [self._engine]
        if self.config.train.scale_features:
            self._features = ScaledFeatures(features, role, self._engine, state)
            stateful.append(self._features)
        if schedule.done:
            checkpoint = Reader(saver.checkpoints.path(schedule.done))
            for part in stateful:
                part.restore(checkpoint)
            metrics = checkpoint.manifest.metrics
            for key in INITIAL_LENGTHS.values():
                if key in metrics:
                    self.card_metrics[key] = metrics[key]
        saver.track([entry for part in stateful for entry in part.state()], schedule.done)

    def train(self, report: Callable[[int, Metrics], object] = lambda step, metrics: None) -> None:
        """Train to the end, or until asked to stop. The last step taken is then on the disk.

        It raises ``Stopped`` if an evaluation had to be given up.
        """
        schedule = self.schedule
        if schedule.evaluates_first and self.steps_done == schedule.done:
            report(self.steps_done, self.evaluate())
        while self.step():
            step = self.steps_done
            is_last = step == schedule.steps
            if step % self.config.train.log_every_steps == 0 or is_last:
                report(step, self.metrics())
            if self.checkpoint_is_due or is_last:
                self.save(wait=is_last)
            if schedule.evaluates(step):
                report(step, self.evaluate())
        self.save()

    @property
    def checkpoint_is_due(self) -> bool:
        """Whether the last step is to be saved, by its number or by the clock. All ranks agree."""
        return self._clock_is_due or self.steps_done % self.config.checkpoint.every_steps == 0

    def step(self) -> bool:
        """Take the next optimizer step. Returns False if none is left, or a rank must stop."""
        step = self.steps_done + 1
        if step > self.schedule.steps:
            return False
        self.warm_up()
        items = self.schedule.training_items(step, self._rank, self._ranks)
        draws = {item: self._role.draws(item) for item in items}
        own_weight = sum(draw.weight for row_draws in draws.values() for draw in row_draws)
        weight, stop = self._begin_step(step, own_weight)
        if stop:
            return False
        self._engine.set_rate(learning_rate(self.config.train, step))
        sums = self._role.new_sums()
        applied = False
        for index, item in enumerate(items):
            # Until the update, the weights and the optimizer's state are the last step's.
            if index and self._gate.is_closed():
                return False
            payload = self._features.fetch(item)  # the target's tapped states for this row
            for draw in draws[item]:
                self._state.working(f"training step {step}")
                batch = self._role.batch(draw)
                scores = self._engine.accumulate(payload, batch, 1 / max(weight, 1))
                sums.add(scores, batch.weights, draw.weight)
                self._state.waiting(f"in the optimizer at step {step}")
                applied = self._engine.advance()  # updates after the step's last batch
        self._finish_step(step, sums, applied)
        return True

    def evaluate(self) -> Metrics:
        """The metrics on the held-out rows. A checkpoint of this step gets them too."""
        step = self.steps_done
        if not self.schedule.eval_rows:
            raise UserError(
                "There is no held-out data to evaluate on. Set data.eval, or raise data.eval_share."
            )
        self.warm_up()
        # The state is copied to host memory first, so that the step can still be saved if the
        # evaluation fails.
        self._saver.snapshot(self._manifest())
        self._state.waiting(f"waiting for the other ranks to finish step {step}")
        self._state.evaluation_barrier(step)
        self._state.working(f"evaluating after step {step}")
        items = self.schedule.held_out_items(self._rank, self._ranks)
        metrics = self._role.evaluate(items, self._held_out_payloads(items))
        if self._held_out_share < 1:
            metrics[EVALUATED_SHARE] = self._held_out_share
        if step:
            self._saver.add_metrics(step, _finite(metrics))
        elif self.config.init_from is not None:
            for key, initial_key in INITIAL_LENGTHS.items():
                if key in metrics:
                    self.card_metrics[initial_key] = metrics[key]
        return metrics

    def save(self, wait: bool = True) -> None:
        """Checkpoint the last step, unless that is done. Without ``wait``, training goes on."""
        self._saver.snapshot(self._manifest())
        self._saver.write()
        self._saved_at = time.monotonic()
        self._clock_is_due = False
        if wait:
            self._saver.wait()

    def served_weights(self) -> dict[str, Tensor]:
        """On the first drafter rank: the weights that an export of this step would have."""
        weights = dict(self._role.drafter.state_dict())
        if isinstance(self._features, ScaledFeatures):
            ((_, piece, divisors),) = self._features.state()
            weights[piece.name] = weights[piece.name] / divisors
        return weights

    def metrics(self) -> Metrics:
        """The training metrics, pooled over the steps since the last call."""
        last_step = {
            "train/lr": learning_rate(self.config.train, self.steps_done),
            "train/gradient_norm": self._engine.gradient_norm,
            "train/skipped_steps": self.steps_done - self._engine.updates,
        }
        return _finite(self._sums.pooled("train") | last_step)

    def warm_up(self) -> None:
        """Compile now, and not in the first step. It is not a collective."""
        if not self._is_warm:
            self._role.warm_up(self._features.buffer, self.schedule.eval_rows > 0)
        self._is_warm = True

    def close(self) -> None:
        """Let a checkpoint that is being written finish, and free the optimizer's memory."""
        self._saver.close()
        self._engine.close()

    def _begin_step(self, step: int, weight: float) -> tuple[float, bool]:
        """Agree with the other ranks, whose clocks differ, on a step and on saving it.

        Returns the weight of all its labels, and whether to stop.
        """
        # Another thread, such as the checkpoint's writer, has found that the job must end.
        if self._state.proposal is not None:
            raise UserError(self._state.proposal.message)
        self._state.waiting(f"waiting for the other drafters to begin step {step}")
        now = time.monotonic()
        self._saved_at = self._saved_at or now
        minutes = self.config.checkpoint.every_minutes
        is_due = minutes is not None and now - self._saved_at >= 60 * minutes
        values = [weight, self._state.any_rank_stops, is_due]
        shared = torch.tensor(values, dtype=torch.float64, device=self._role.device)
        dist.all_reduce(shared)
        weight, stops, due = shared.tolist()
        self._clock_is_due = due > 0
        return weight, stops > 0

    def _held_out_payloads(self, items: Sequence[Item]) -> Iterator[Payload]:
        """Raises ``Stopped`` when time runs out, with the step saved. A resume evaluates it."""
        step = self.steps_done
        # Some ranks may have one row more, which the others never ask about.
        common_rows = self.schedule.eval_rows // self._ranks
        for index, item in enumerate(items):
            if 0 < index < common_rows and self._gate.is_closed():
                self.save()
                saved = f" step {step}, which is saved" if step else " the warm start"
                raise Stopped(f"Stopped while evaluating{saved}. The same command resumes.")
            yield self._features.fetch(item)

    def _finish_step(self, step: int, sums: MetricSums, applied: bool) -> None:
        self.steps_done = step
        if applied:
            self._consecutive_skips = 0
            self._sums.merge(sums)
            return
        self._consecutive_skips += 1
        if self._consecutive_skips >= self.config.max_skipped_steps:
            raise UserError(
                f"The gradient was not finite in {self._consecutive_skips} steps in a row, up to "
                f"step {step} (failure.max_skipped_steps); none reached the weights. Either the "
                "target's hidden states hold NaN, or train.lr is too high."
            )
        self._warn(f"step {step} was skipped, as its gradient was not finite.")

    def _manifest(self) -> Manifest:
        parameters = self._role.drafter.named_parameters()
        return Manifest(
            step=self.steps_done,
            updates=self._engine.updates,
            shape=self.config.shape,
            metrics=_finite(self.card_metrics),
            parameters={name: tuple(value.shape) for name, value in parameters},
            files={},
            **self._run_fields,
        )


def _finite(metrics: Metrics) -> Metrics:
    return {key: value for key, value in metrics.items() if math.isfinite(value)}
