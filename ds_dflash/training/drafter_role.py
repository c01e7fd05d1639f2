"""The drafter's side of the job: its model, its batches and its evaluation."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor, nn

from ds_dflash.compiler import Compiler
from ds_dflash.data.rows.anchors import candidates, draw_anchors
from ds_dflash.data.rows.order import row_rng
from ds_dflash.data.rows.row import Row
from ds_dflash.distributed.schedule import Item
from ds_dflash.drafter.batch import Batch, labelled, make_batch
from ds_dflash.drafter.logits import FrozenHead
from ds_dflash.drafter.loss import Objective
from ds_dflash.drafter.model import Drafter
from ds_dflash.drafter.slots import Slots, all_slots, sample_slots
from ds_dflash.exports.served_files import read_weights
from ds_dflash.target.parts import load_ends
from ds_dflash.training.metrics import MetricSums, walk_rounds
from ds_dflash.training.payload import Payload, training_dtype
from ds_dflash.training.setup import Setup

_FIRST_SPREAD = 0.6
"""The standard deviation of a new drafter's logits, with ``train.scale_logits``."""


@dataclass(frozen=True)
class Draw:
    """One set of anchors on a row."""

    row: Row
    anchors: NDArray[np.int64]
    anchor_weight: float
    slots: Slots
    weight: float
    """The sum of its labelled slots' weights: its part of the step's normaliser."""


class DrafterRole:
    """The drafter, the two ends of the target that it borrows, and the batches that it is fed."""

    def __init__(self, setup: Setup, device: torch.device, compiler: Compiler) -> None:
        self.setup, self.device, self._sparse = setup, device, compiler.sparse
        config, dtype = setup.config, training_dtype(setup)
        self._embedding, head = load_ends(config.target, dtype, device)
        torch.manual_seed(config.seed)
        with device:
            self.drafter = Drafter(setup.shape).to(dtype)
        if config.drafter.init_from is not None:
            # What a plain drafter lacks of a larger variant starts out changing nothing.
            self.drafter.load_state_dict(
                self.drafter.state_dict() | read_weights(config.drafter.init_from)
            )
        elif config.train.scale_logits:
            nn.init.constant_(
                self.drafter.norm.weight, _FIRST_SPREAD / float(head.var(0).float().sum().sqrt())
            )
        self.drafter.compile_parts(compiler)
        self.objective = Objective(
            self.drafter, FrozenHead(head, config.train.precision == "fp8"), config.loss
        )
        self._all_slots = all_slots(
            config.data.anchors_per_row, setup.shape.draft_tokens, setup.shape.vocab_size
        )

    def draws(self, item: Item) -> list[Draw]:
        """A training row's anchors. They depend on its number only, not on the rank."""
        config, row, draws = self.setup.config, self.setup.row(item), []
        for index in range(config.train.draws_per_row):
            rng = row_rng(config.seed, item.number, index)
            anchors, anchor_weight = draw_anchors(row, config.data.anchors_per_row, rng)
            slots = self._all_slots
            if config.loss.slot_sampling:
                slots = sample_slots(config.data.anchors_per_row, self.objective.decay, rng)
            draws.append(self._draw(row, anchors, anchor_weight, slots))
        return draws

    def batch(self, draw: Draw) -> Batch:
        return make_batch(
            self.setup.shape,
            draw.row,
            draw.anchors,
            draw.slots,
            self._embedding,
            self.device,
            self._sparse,
            draw.anchor_weight,
        )

    def gradients(self, payload: Payload, draw: Draw) -> tuple[Tensor, ...]:
        """Forward and backward alone. Nothing accumulates, so DeepSpeed's hooks do not fire."""
        loss = self.objective(payload.features, payload.teacher, self.batch(draw)).loss
        return torch.autograd.grad(loss / max(draw.weight, 1), list(self.objective.parameters()))

    def rehearse(self, payload: Payload) -> None:
        """Run every mode once, to compile."""
        if self.setup.config.train.precision == "fp8":
            self.drafter.cast_to_fp8()
        self.gradients(payload, self.draws(Item(0))[0])
        if len(self.setup.held_out):
            self._evaluate_row(
                self.setup.row(Item(0)),
                payload,
                MetricSums(self.setup.shape.draft_tokens, self.device),
            )

    def evaluate(self, items: Sequence[Item], payloads: Iterator[Payload]) -> dict[str, float]:
        """Metrics over all drafters' held-out rows. A collective."""
        tally, walked = (
            MetricSums(self.setup.shape.draft_tokens, self.device),
            np.zeros(2, np.int64),
        )
        for item, payload in zip(items, payloads, strict=False):
            walked += self._evaluate_row(self.setup.row(item), payload, tally)
        totals = torch.from_numpy(walked).to(self.device)
        dist.all_reduce(totals)
        tokens, rounds = totals.tolist()
        return tally.pooled("eval") | {"eval/accepted_length": tokens / rounds}

    @torch.no_grad()
    def _evaluate_row(self, row: Row, payload: Payload, tally: MetricSums) -> tuple[int, int]:
        """Draft at every position of the responses, in batches of the training shape, then walk the rounds."""
        anchors, size, runs = candidates(row), self.setup.config.data.anchors_per_row, []
        self.objective.eval()
        for start in range(0, max(len(anchors), 1), size):
            draw = self._draw(row, anchors[start : start + size], 1.0, self._all_slots)
            batch = self.batch(draw)
            scores = self.objective(payload.features, payload.teacher, batch)
            tally.add(scores, batch.reach, draw.weight)
            runs.append(scores.correct.cumprod(1).sum(1)[: len(draw.anchors)])
        self.objective.train()
        return walk_rounds(anchors, torch.cat(runs).cpu().numpy())

    def _draw(
        self, row: Row, anchors: NDArray[np.int64], anchor_weight: float, slots: Slots
    ) -> Draw:
        weight = (
            anchor_weight
            * (labelled(row, anchors, self.setup.shape.draft_tokens) * self.objective.decay).sum()
        )
        return Draw(row, anchors, anchor_weight, slots, float(weight))
