"""The drafter's side of training: its model, its batches and its evaluation."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor, nn

from ds_dflash.compiler import Compiler
from ds_dflash.data.rows.row import Row, candidates, draw_anchors, row_rng
from ds_dflash.depth import DEPTH_EDGES
from ds_dflash.distributed.routing import Item
from ds_dflash.drafter.batch import Batch, labelled, make_batch
from ds_dflash.drafter.logits import FrozenHead
from ds_dflash.drafter.loss import Objective
from ds_dflash.drafter.model import Drafter
from ds_dflash.drafter.slots import Slots, all_slots, sample_slots
from ds_dflash.exports.files import read_weights
from ds_dflash.target.model import Target
from ds_dflash.training.checkpoints.storage import ACCEPTED_LENGTH, SERVED_LENGTH
from ds_dflash.training.metrics import MetricSums, count_by_depth, round_starts
from ds_dflash.training.payload import Payload
from ds_dflash.training.resolved import ResolvedConfig
from ds_dflash.training.served_length import ServedLength

_INITIAL_LOGIT_STD = 0.6
"""The standard deviation of a new drafter's logits, with ``train.scale_logits``."""
_MIN_ROUNDS_AT_DEPTH = 10
"""A range of depth with fewer rounds gets no figure, as that would be mostly chance."""


@dataclass(frozen=True)
class Draw:
    """One random choice of anchors on a row. An anchor is a token from which a block is drafted."""

    row: Row
    anchors: NDArray[np.int64]
    anchor_weight: float
    """How many of the row's possible anchors each drawn one stands for in the loss."""
    slots: Slots
    """Which of the blocks' slots the loss scores."""
    weight: float
    """The summed loss weight of the slots that have a label, as they lie inside the response.

    A step's loss is divided by the sum of its draws' weights.
    """


class DrafterRole:
    """Holds the drafter and the target's embedding and head, and makes batches from rows."""

    def __init__(
        self,
        config: ResolvedConfig,
        target: Target,
        read_row: Callable[[Item], Row],
        device: torch.device,
        compiler: Compiler,
    ) -> None:
        self.config = config
        self.read_row = read_row
        self.device = device
        self._sparse = compiler.sparse
        shape = config.shape
        self._embedding, head = target.load_embedding_and_head(config.dtype, device)
        torch.manual_seed(config.seed)
        with device:
            self.drafter = Drafter(shape).to(config.dtype)
        if config.init_from is not None:
            # A larger variant may start from a plain drafter. The weights that it adds keep their
            # initial values, with which they have no effect.
            self.drafter.load_state_dict(self.drafter.state_dict() | read_weights(config.init_from))
        elif config.train.scale_logits:
            # The standard deviation of the logits, for an input whose channels have variance 1.
            head_gain = float(head.var(0).float().sum().sqrt())
            nn.init.constant_(self.drafter.norm.weight, _INITIAL_LOGIT_STD / head_gain)
        self.drafter.compile_parts(compiler)
        frozen_head = FrozenHead(head, config.train.precision == "fp8")
        self.objective = Objective(self.drafter, frozen_head, config.loss)
        self._all_slots = all_slots(config.anchors_per_row, shape.draft_tokens, shape.vocab_size)

    def draws(self, item: Item) -> list[Draw]:
        """A training row's draws of anchors. They depend on its number, and not on the rank."""
        config = self.config
        row = self.read_row(item)
        draws = []
        earlier: list[int] = []
        for index in range(config.train.draws_per_row):
            rng = row_rng(config.seed, item.number, index)
            anchors, anchor_weight = draw_anchors(row, config.anchors_per_row, rng, earlier)
            earlier += anchors.tolist()
            slots = self._all_slots
            if config.loss.slot_sampling:
                slots = sample_slots(config.anchors_per_row, self.objective.decay, rng)
            draws.append(self._draw(row, anchors, anchor_weight, slots))
        return draws

    def batch(self, draw: Draw) -> Batch:
        return make_batch(
            self.config.shape,
            draw.row,
            draw.anchors,
            draw.slots,
            self._embedding,
            self.device,
            self._sparse,
            draw.anchor_weight,
        )

    def gradients(self, payload: Payload, draw: Draw) -> tuple[Tensor, ...]:
        """Run forward and backward. Nothing accumulates, so DeepSpeed's hooks do not fire."""
        loss = self.objective(payload.features, payload.teacher, self.batch(draw)).loss
        return torch.autograd.grad(loss / max(draw.weight, 1), list(self.objective.parameters()))

    def warm_up(self, payload: Payload, evaluates: bool) -> None:
        """Compile, by running a row as in training and, with ``evaluates``, as in evaluation."""
        if self.config.train.precision == "fp8":
            self.drafter.cast_to_fp8()
        self.gradients(payload, self.draws(Item(0))[0])
        if evaluates:
            self._evaluate_row(
                self.read_row(Item(0)), payload, self.new_sums(), self._new_estimate()
            )

    def new_sums(self) -> MetricSums:
        return MetricSums(self.config.shape.draft_tokens, self.device)

    def evaluate(self, items: Sequence[Item], payloads: Iterator[Payload]) -> dict[str, float]:
        """The metrics over all drafter ranks' held-out rows. It is a collective."""
        sums = self.new_sums()
        served = self._new_estimate()
        tokens_and_rounds = np.zeros((len(DEPTH_EDGES), 2), np.int64)
        for item, payload in zip(items, payloads, strict=False):
            tokens_and_rounds += self._evaluate_row(self.read_row(item), payload, sums, served)
        totals = torch.from_numpy(tokens_and_rounds).to(self.device)
        dist.all_reduce(totals)
        tokens, rounds = totals.sum(0).tolist()
        metrics = sums.pooled("eval") | {ACCEPTED_LENGTH: tokens / rounds}
        for depth, (tokens, rounds) in zip(DEPTH_EDGES, totals.tolist(), strict=True):
            if rounds >= _MIN_ROUNDS_AT_DEPTH:
                metrics[f"{ACCEPTED_LENGTH}_from_depth_{depth:06d}"] = tokens / rounds
        if served:
            metrics[SERVED_LENGTH] = served.pooled()
        return metrics

    def _new_estimate(self) -> ServedLength | None:
        """An estimate for the served sampling, unless that is greedy.

        It needs the target's probabilities. Without them, only greedy drafts can be judged, and on
        responses that the target sampled, ``ACCEPTED_LENGTH`` is a server's figure for those.
        """
        config = self.config
        if config.sampling.temperature == 0 or not (config.loss.kl or config.loss.tv):
            return None
        return ServedLength(self.objective, config.sampling)

    @torch.no_grad()
    def _evaluate_row(
        self, row: Row, payload: Payload, sums: MetricSums, served: ServedLength | None
    ) -> NDArray[np.int64]:
        """Draft at every response token, and return the row's tokens and rounds by depth."""
        anchors = candidates(row)  # every position that can be an anchor
        # Batches have the shape of training's, so that nothing is compiled again.
        size = self.config.anchors_per_row
        accepted = []
        self.objective.eval()
        for start in range(0, max(len(anchors), 1), size):
            draw = self._draw(row, anchors[start : start + size], 1.0, self._all_slots)
            batch = self.batch(draw)
            hidden = self.objective.slot_states(payload.features, batch)
            scores = self.objective.score(hidden, payload.features, payload.teacher, batch)
            sums.add(scores, batch.weights, draw.weight)
            accepted.append(scores.correct.cumprod(1).sum(1)[: len(draw.anchors)])
            if served:
                assert payload.teacher is not None
                served.add_batch(hidden, payload.teacher, batch)
        self.objective.train()
        if served:
            served.end_row(anchors)
        starts = round_starts(anchors, torch.cat(accepted).cpu().numpy())
        depths = row.positions if row.depths is None else row.depths
        return count_by_depth(depths[anchors], starts)

    def _draw(
        self, row: Row, anchors: NDArray[np.int64], anchor_weight: float, slots: Slots
    ) -> Draw:
        has_label = labelled(row, anchors, self.config.shape.draft_tokens)
        # ``decay`` is the loss weight of each slot of a block.
        weight = anchor_weight * (has_label * self.objective.decay).sum()
        return Draw(row, anchors, anchor_weight, slots, float(weight))
