"""The trainer. It needs no launcher: the job, ``fit`` and the benchmarks all train through it."""

import math
from collections.abc import Callable

import torch
import torch.distributed as dist

from ds_dflash.distributed.rank import Rank
from ds_dflash.distributed.schedule import Schedule
from ds_dflash.errors import UserError
from ds_dflash.training.checkpoints.history import BEST, EVALUATED_SHARE, Checkpoints
from ds_dflash.training.checkpoints.saver import Saver
from ds_dflash.training.checkpoints.storage import INHERITED_LENGTH, Manifest, Reader
from ds_dflash.training.drafter_role import DrafterRole
from ds_dflash.training.metrics import MetricSums
from ds_dflash.training.optimizer import learning_rate
from ds_dflash.training.payload import training_dtype
from ds_dflash.training.row_sources import RowSource
from ds_dflash.training.scaled_rows import ScaledRows
from ds_dflash.training.setup import Setup
from ds_dflash.training.zero_engine import ZeroEngine

Metrics = dict[str, float]


class Trainer:
    """Takes up ``schedule``, from its checkpoint if steps are done. All drafter ranks must make the same calls."""

    def __init__(self, setup: Setup, rank: Rank, rows: RowSource, schedule: Schedule) -> None:
        self.setup, self.schedule, self.steps_done = setup, schedule, schedule.done
        self.figures: Metrics = {}
        """They go into every checkpoint, and from there into the drafter's card."""
        self._rank, self._rows, self._place = rank, rows, (dist.get_rank(), dist.get_world_size())
        self._role = DrafterRole(setup, rank.device, rank.compiler)
        self._engine = ZeroEngine(self._role.objective, setup.config, training_dtype(setup))
        stateful: list[ZeroEngine | ScaledRows] = [self._engine]
        if setup.config.train.scale_features:
            self._rows = ScaledRows(rows, setup, rank, self._role.drafter, self._engine)
            stateful.append(self._rows)
        if schedule.done:
            saved = Reader(Checkpoints(setup.config.output_dir).path(schedule.done))
            for part in stateful:
                part.restore(saved)
            self.figures = {
                key: value
                for key, value in saved.manifest.metrics.items()
                if key == INHERITED_LENGTH
            }
        self._saver = Saver(
            setup, rank, (entry for part in stateful for entry in part.state()), schedule.done
        )
        self._sums, self._skipped_in_a_row, self._rehearsed = self._new_sums(), 0, False
        rank.rescue = self._saver.rescue
        rank.closers += [self._saver.close, self._engine.close]

    def train(self, report: Callable[[int, Metrics], object] = lambda step, metrics: None) -> None:
        """Train to the end, or until asked to stop. The last step taken is then on the disk."""
        config, schedule = self.setup.config, self.schedule
        if schedule.evaluates_first and self.steps_done == schedule.done:
            report(self.steps_done, self.evaluate())
        while self.step():
            step, last = self.steps_done, self.steps_done == schedule.steps
            if step % config.train.log_every_steps == 0 or last:
                report(step, self.metrics())
            if step % config.checkpoint.every_steps == 0 or last:
                self.save(wait=last)
            if schedule.evaluates(step):
                report(step, self.evaluate())
        self.save()

    def step(self) -> bool:
        """Take the next optimizer step. Returns False instead if there is none, or any rank has been asked to stop."""
        step, role, engine = self.steps_done + 1, self._role, self._engine
        if step > self.schedule.steps:
            return False
        self.rehearse()
        draws = {
            item: role.draws(item) for item in self.schedule.training_items(step, *self._place)
        }
        weight, stop = self._agree(step, sum(draw.weight for row in draws.values() for draw in row))
        if stop:
            return False
        engine.set_rate(learning_rate(self.setup.config.train, step, self.schedule.steps))
        sums, applied = self._new_sums(), False
        for item in draws:
            payload = self._rows.fetch(item)  # the target's tapped states for this row
            for draw in draws[item]:
                self._rank.working(f"training step {step}")
                batch = role.batch(draw)
                scores = engine.accumulate(
                    payload, batch, 1 / max(weight, 1)
                )  # forward and backward
                sums.add(scores, batch.reach, draw.weight)
                self._rank.waiting(f"in the optimizer at step {step}")
                applied = (
                    engine.advance()
                )  # the optimizer's update, if that was the step's last batch
        self._account(step, sums, applied)
        return True

    def evaluate(self) -> Metrics:
        """The metrics on the held-out rows. A checkpoint of this step gets them too."""
        step, rank = self.steps_done, self._rank
        if not self.schedule.eval_rows:
            raise UserError(
                "There is no held-out data to evaluate on. Set data.eval, or raise data.eval_share."
            )
        self.rehearse()
        # The copy comes first, so that a failure in the evaluation does not cost the step.
        self._saver.copy(self._manifest())
        rank.waiting(f"waiting for the other ranks to finish step {step}")
        rank.meet_to_evaluate(step)
        rank.working(f"evaluating after step {step}")
        items = self.schedule.held_out_items(*self._place)
        metrics = self._role.evaluate(items, map(self._rows.fetch, items))
        if self.setup.held_out.validation_share < 1:
            metrics[EVALUATED_SHARE] = self.setup.held_out.validation_share
        if step:
            self._saver.add_metrics(step, _finite(metrics))
        elif self.setup.config.drafter.init_from is not None:
            self.figures[INHERITED_LENGTH] = metrics[BEST]
        return metrics

    def save(self, wait: bool = True) -> None:
        """Make a checkpoint of the last step, unless there is one. Without ``wait``, it is written beside training."""
        self._saver.copy(self._manifest())
        self._saver.write()
        if wait:
            self._saver.wait()

    def metrics(self) -> Metrics:
        """The training metrics, pooled over the steps since the last call."""
        last_step = {
            "train/lr": learning_rate(
                self.setup.config.train, self.steps_done, self.schedule.steps
            ),
            "train/gradient_norm": self._engine.gradient_norm,
            "train/skipped_steps": self.steps_done - self._engine.updates,
        }
        return _finite(self._sums.pooled("train") | last_step)

    def rehearse(self) -> None:
        """Compile now, and not in the first step. It is no collective."""
        if not self._rehearsed:
            self._role.rehearse(self._rows.buffer)
        self._rehearsed = True

    def _agree(self, step: int, weight: float) -> list[float]:
        """The weight of the step's labels on all ranks, which normalises its loss, and whether to stop."""
        if self._rank.proposal is not None:
            raise UserError(self._rank.proposal.message)
        self._rank.waiting(f"waiting for the other drafters to begin step {step}")
        shared = torch.tensor(
            [weight, self._rank.stop_requested], dtype=torch.float64, device=self._rank.device
        )
        dist.all_reduce(shared)
        return shared.tolist()

    def _account(self, step: int, sums: MetricSums, applied: bool) -> None:
        self.steps_done, self._skipped_in_a_row = step, 0 if applied else self._skipped_in_a_row + 1
        if applied:
            self._sums.merge(sums)
        elif self._skipped_in_a_row < self.setup.config.failure.max_skipped_steps:
            self._rank.terminal.say(
                f"warning: step {step} was skipped, as its gradient was not finite."
            )
        else:
            raise UserError(
                f"The gradient was not finite in {self._skipped_in_a_row} steps in a row, up to step {step} "
                "(failure.max_skipped_steps); none reached the weights. Either the target's hidden states hold NaN, "
                "or train.lr is too high."
            )

    def _manifest(self) -> Manifest:
        return Manifest(
            step=self.steps_done,
            updates=self._engine.updates,
            shape=self.setup.shape,
            settings=self.setup.settings,
            metrics=_finite(self.figures),
            parameters={
                name: tuple(value.shape) for name, value in self._role.drafter.named_parameters()
            },
            files={},
            family=self.setup.facts.model_type,
            adapter_base=self.setup.facts.adapter_base,
        )

    def _new_sums(self) -> MetricSums:
        return MetricSums(self.setup.shape.draft_tokens, self._rank.device)


def _finite(metrics: Metrics) -> Metrics:
    return {key: value for key, value in metrics.items() if math.isfinite(value)}
