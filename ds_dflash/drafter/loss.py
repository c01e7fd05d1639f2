"""The training signal of every variant, and which draft tokens were right."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ds_dflash.config.models import LossConfig
from ds_dflash.drafter.batch import Batch
from ds_dflash.drafter.layers import Projection
from ds_dflash.drafter.logits import FrozenHead, Logits
from ds_dflash.drafter.model import Drafter
from ds_dflash.drafter.slots import decay_weights, default_gamma
from ds_dflash.drafter.variants.dflash import SlotChunk
from ds_dflash.kernels.softmax import top_ids, widen
from ds_dflash.kernels.transfer import to_device

DPACE_ALPHA = 0.5
_SMALLEST_TAIL = 1e-6
"""One minus a sum of fp32 probabilities means nothing below this."""


class Teacher(NamedTuple):
    """The target's most likely next tokens at each position, [positions, k], in falling order."""

    ids: Tensor
    probs: Tensor


class Scores(NamedTuple):
    loss: Tensor
    """A weighted sum over slots. The caller normalises it, over the whole step."""
    correct: Tensor
    """[blocks, draft tokens]: the greedy draft token is the data's, given that the ones before it were."""


class Objective(nn.Module):
    """A drafter, the target's head and a loss, as one function of a batch."""

    def __init__(self, drafter: Drafter, head: FrozenHead, config: LossConfig) -> None:
        super().__init__()
        self.drafter, self.head, self.config = drafter, head, config
        self.decay = decay_weights(
            drafter.shape.draft_tokens, config.gamma or default_gamma(drafter.shape.block_size)
        )
        self._decay = to_device(self.decay, head.weight.device).float()
        self.feature_head = None
        if config.features:
            self.feature_head = Projection(drafter.shape.hidden_size, drafter.shape.hidden_size).to(
                head.weight
            )
            nn.init.zeros_(self.feature_head.weight)

    def trained_parameters(self) -> list[tuple[str, nn.Parameter]]:
        """The drafter's under their own names, and the one that only the loss has."""
        return [
            (name.removeprefix("drafter."), parameter)
            for name, parameter in self.named_parameters()
        ]

    def forward(self, features: Tensor, teacher: Teacher | None, batch: Batch) -> Scores:
        wanted = torch.is_grad_enabled()
        # Without gradients the layers would need graphs of their own, which would lengthen the warm-up.
        with torch.enable_grad():
            hidden = self.drafter(
                features, batch.embeddings, batch.positions, batch.masks, batch.keep
            )
        hidden = hidden if wanted else hidden.detach()
        losses, hits, start = [], [], 0
        for states in hidden.split([slots for _, slots in batch.chunks]):
            loss, hit = self._chunk(
                states, features[-1], teacher, batch, slice(start, start + len(states))
            )
            losses.append(loss)
            hits.append(hit)
            start += len(states)
        correct = _grid(torch.cat(hits), batch.cells, batch.reach, False) & (batch.reach > 0)
        return Scores(torch.stack(losses).sum(), correct)

    def _chunk(
        self, hidden: Tensor, tapped: Tensor, teacher: Teacher | None, batch: Batch, part: slice
    ) -> tuple[Tensor, Tensor]:
        config, variant = self.config, self.drafter.variant
        previous, source, written = batch.previous[part], batch.source[part], batch.labels[part]
        logits = Logits(self.head, hidden, variant.logit_bias(previous))

        none = written.new_empty(len(written), 0)
        favoured = none if teacher is None else teacher.ids[source].long()
        label = favoured[:, :1] if config.labels == "target" else written[:, None]
        candidates = top_ids(logits.values, variant.top_k) if variant.top_k else none
        groups = (label, favoured, candidates)
        at_label, at_favoured, at_candidates = logits.pick(torch.cat(groups, 1)).split(
            [g.shape[1] for g in groups], 1
        )

        log_label = at_label[:, 0] - logits.lse
        terms, overlap = -(config.ce or 0.0) * log_label, log_label.exp()
        if config.kl or config.tv:
            assert teacher is not None
            kl, tv = divergences(teacher.probs[source], at_favoured - logits.lse[:, None])
            terms, overlap = terms + (config.kl or 0.0) * kl + (config.tv or 0.0) * tv, 1 - tv
        if self.feature_head is not None:
            terms = terms + config.features * _feature_error(
                self.feature_head, hidden, tapped[source]
            )
        ids, picked, soft = (
            torch.cat([candidates, label], 1),
            torch.cat([at_candidates, at_label], 1),
            None,
        )
        if config.selector_soft:
            assert teacher is not None
            soft = ((ids[:, :, None] == favoured[:, None]) * teacher.probs[source][:, None]).sum(2)
        chunk = SlotChunk(logits, previous, ids, picked, overlap, config.selector_soft, soft)
        terms, best = variant.add_loss(terms, chunk)
        weights = self._weights(batch, batch.cells[part], log_label.detach())
        return logits.connect((weights * terms).sum()), best == written

    def _weights(self, batch: Batch, cells: Tensor, log_label: Tensor) -> Tensor:
        if self.config.weights == "decay":
            return (batch.reach * self._decay).flatten()[cells]
        smoothed = _grid((1 - DPACE_ALPHA) * log_label.exp() + DPACE_ALPHA, cells, batch.reach, 1.0)
        return (smoothed.cumprod(1) * batch.reach).flip(1).cumsum(1).flip(1).flatten()[cells]


def divergences(target_probs: Tensor, log_probs: Tensor) -> tuple[Tensor, Tensor]:
    """KL(target, draft) and total variation over [slots, k] tokens and one more outcome for all the others."""
    probs = log_probs.exp()
    target_tail, tail = (
        (1 - part.sum(1)).clamp_min(_SMALLEST_TAIL) for part in (target_probs, probs)
    )
    kl = (torch.xlogy(target_probs, target_probs) - target_probs * log_probs).sum(1)
    tv = ((target_probs - probs).abs().sum(1) + (target_tail - tail).abs()) / 2
    return kl + target_tail * (target_tail / tail).log(), tv


def _feature_error(head: Projection, hidden: Tensor, states: Tensor) -> Tensor:
    """The mean squared error in each of the target's normalised ``states`` [slots, H]."""
    width = hidden.shape[1:]
    return (
        widen(head(F.rms_norm(hidden, width, eps=1e-6)) - F.layer_norm(states, width))
        .square()
        .mean(1)
    )


def _grid(values: Tensor, cells: Tensor, like: Tensor, fill: float) -> Tensor:
    return values.new_full((like.numel(),), fill).scatter_(0, cells, values).view_as(like)
