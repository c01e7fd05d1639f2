"""Computes a batch's loss for any variant, and which of its draft tokens were right.

A slot's *label* is the token that it should predict. The *scored* slots are those that the loss
covers. It goes through them in *chunks*, so that only one chunk's logits exist at a time.
``config`` is the run's ``loss`` section: its ``ce``, ``kl``, ``tv`` and ``features`` are the
weights of the cross-entropy, the KL divergence, the total variation and ``_feature_error``.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ds_dflash.config.models import ResolvedLoss
from ds_dflash.device import to_device
from ds_dflash.drafter.batch import Batch
from ds_dflash.drafter.layers import Projection
from ds_dflash.drafter.logits import FrozenHead, Logits
from ds_dflash.drafter.model import Drafter
from ds_dflash.drafter.slots import decay_weights
from ds_dflash.drafter.variants.dflash import SlotChunk
from ds_dflash.kernels.softmax import top_ids, widen

DPACE_ALPHA = 0.5
"""For ``loss.weights: dpace``, the share by which each label's probability is moved towards 1."""
_SMALLEST_TAIL = 1e-6
"""The least probability left for the tokens outside the top k. Less would be only fp32 rounding."""


class Teacher(NamedTuple):
    """The target's most likely next tokens at each position, [positions, k], in falling order."""

    ids: Tensor
    probs: Tensor


class Scores(NamedTuple):
    """The result of one batch."""

    loss: Tensor
    """A weighted sum over slots. The caller normalises it, over the whole step."""
    correct: Tensor
    """[blocks, draft tokens]: whether the greedy draft token is right, given right earlier ones."""


class Objective(nn.Module):
    """A drafter, the target's LM head and a loss, as one function of a batch."""

    def __init__(self, drafter: Drafter, head: FrozenHead, config: ResolvedLoss) -> None:
        super().__init__()
        shape = drafter.shape
        self.drafter = drafter
        self.head = head
        self.config = config
        self.decay = decay_weights(shape.draft_tokens, config.gamma)
        """[draft tokens]: weights that fall by a factor of e every ``gamma`` slots of a block."""
        self._decay_on_device = to_device(self.decay, head.weight.device).float()
        self._lacks_embedding = drafter.variant.reads_blocks
        self.feature_head = None
        """Predicts the last tapped layer's state from a slot's. It is trained but not exported."""
        if config.features:
            self.feature_head = Projection(shape.hidden_size, shape.hidden_size).to(head.weight)
            nn.init.zeros_(self.feature_head.weight)

    def trained_parameters(self) -> list[tuple[str, nn.Parameter]]:
        """List the drafter's parameters under their own names, and the feature head's."""
        return [
            (name.removeprefix("drafter."), parameter)
            for name, parameter in self.named_parameters()
        ]

    def forward(
        self,
        features: Tensor,  # [tapped layers, row tokens, hidden]: the target's hidden states
        teacher: Teacher | None,
        batch: Batch,
    ) -> Scores:
        return self.score(self.slot_states(features, batch), features, teacher, batch)

    def slot_states(self, features: Tensor, batch: Batch) -> Tensor:
        """Run the drafter, and return the scored slots' states [scored, hidden]."""
        if self._lacks_embedding:
            # Other variants leave the table on the host.
            self.drafter.variant.use_embedding(batch.embedding.detach().to(features.device))
            self._lacks_embedding = False
        # Without gradients the layers would need compiled graphs of their own, which would lengthen
        # the warm-up.
        with torch.enable_grad():
            # Only the slots that get a loss are returned: those that batch.keep lists.
            hidden = self.drafter(
                features,
                batch.embeddings,
                batch.positions,
                batch.masks,
                batch.keep,
                batch.before_anchors,
            )
        return hidden if torch.is_grad_enabled() else hidden.detach()

    def score(
        self, hidden: Tensor, features: Tensor, teacher: Teacher | None, batch: Batch
    ) -> Scores:
        """Compute the loss from what ``slot_states`` returned."""
        losses = []
        hits = []
        start = 0
        for states in hidden.split([slots for _, slots in batch.chunks]):
            part = slice(start, start + len(states))
            loss, hit = self._score_chunk(states, features[-1], teacher, batch, part)
            losses.append(loss)
            hits.append(hit)
            start = part.stop
        correct = _to_grid(torch.cat(hits), batch.grid_indices, batch.weights, fill=False)
        # A slot past the end of its response has no label, and so a weight of 0.
        correct = correct & (batch.weights > 0)
        return Scores(torch.stack(losses).sum(), correct)

    def _score_chunk(
        self,
        states: Tensor,  # the chunk's part of what ``slot_states`` returned
        target_states: Tensor,  # [row tokens, hidden], of the last tapped layer
        teacher: Teacher | None,
        batch: Batch,
        part: slice,  # the chunk, among the batch's scored slots
    ) -> tuple[Tensor, Tensor]:
        """Return the chunk's weighted loss, and whether each slot's greedy token is the data's."""
        config = self.config
        variant = self.drafter.variant
        previous = batch.previous[part]  # the token before each label
        source = batch.source[part]  # that token's index in the row
        data_labels = batch.labels[part]
        hidden = states
        if variant.reads_blocks:
            hidden = states[:, : self.drafter.shape.hidden_size].contiguous()
        logits = Logits(self.head, hidden, variant.logit_bias(previous))

        # The loss reads the logits of three groups of ids, each [slots, k]: the label, the target's
        # likeliest tokens, and the drafter's (the candidates). The last two may be empty.
        no_ids = data_labels.new_empty(len(data_labels), 0)
        teacher_ids = no_ids if teacher is None else teacher.ids[source].long()
        label_ids = teacher_ids[:, :1] if config.labels == "target" else data_labels[:, None]
        candidate_ids = top_ids(logits.values, variant.top_k) if variant.top_k else no_ids
        groups = (label_ids, teacher_ids, candidate_ids)
        picked = logits.pick(torch.cat(groups, 1))
        at_label, at_teacher, at_candidates = picked.split([ids.shape[1] for ids in groups], 1)

        label_log_prob = at_label[:, 0] - logits.lse
        terms = -config.ce * label_log_prob  # [slots]: each one's loss
        # The overlap of the two distributions is the chance that a sampled draft token is accepted.
        # Without the target's distribution, the label stands in for it.
        overlap = label_log_prob.exp()
        if config.kl or config.tv:
            assert teacher is not None
            kl, tv = divergences(teacher.probs[source], at_teacher - logits.lse[:, None])
            terms = terms + config.kl * kl + config.tv * tv
            overlap = 1 - tv
        if self.feature_head is not None:
            error = _feature_error(self.feature_head, hidden, target_states[source])
            terms = terms + config.features * error

        variant_ids = torch.cat([candidate_ids, label_ids], 1)
        variant_logits = torch.cat([at_candidates, at_label], 1)
        target_probs = None
        if config.selector_soft:
            # This share of the selector's loss uses the target's probabilities, not the label.
            assert teacher is not None
            same_id = variant_ids[:, :, None] == teacher_ids[:, None]
            target_probs = (same_id * teacher.probs[source][:, None]).sum(2)
        chunk = SlotChunk(
            logits=logits,
            previous=previous,
            ids=variant_ids,
            picked=variant_logits,
            overlap=overlap,
            soft_share=config.selector_soft,
            target_probs=target_probs,
            states=states,
        )
        terms, greedy = variant.add_loss(terms, chunk)
        weights = self._loss_weights(batch, batch.grid_indices[part], label_log_prob.detach())
        # The logits were computed outside autograd, to save memory. This attaches their gradient.
        return logits.connect((weights * terms).sum()), greedy == data_labels

    def _loss_weights(self, batch: Batch, grid_indices: Tensor, label_log_prob: Tensor) -> Tensor:
        """Return the weight of each slot of a chunk in the loss."""
        if self.config.weights == "decay":
            return (batch.weights * self._decay_on_device).flatten()[grid_indices]
        # ``loss.weights: dpace`` (D-PACE) weighs a slot by the part of the expected accepted length
        # that depends on it: the sum, over it and all later slots, of the chance that the draft is
        # right up to there.
        smoothed = (1 - DPACE_ALPHA) * label_log_prob.exp() + DPACE_ALPHA
        smoothed = _to_grid(smoothed, grid_indices, batch.weights, fill=1.0)
        right_so_far = smoothed.cumprod(1) * batch.weights
        return right_so_far.flip(1).cumsum(1).flip(1).flatten()[grid_indices]


def divergences(target_probs: Tensor, log_probs: Tensor) -> tuple[Tensor, Tensor]:
    """Return KL(target, draft) and the total variation distance, each [slots].

    Both inputs are [slots, k], for the target's k likeliest tokens; ``log_probs`` are the
    drafter's. All the other tokens, the *tail*, count as one more outcome.
    """
    probs = log_probs.exp()
    target_tail = (1 - target_probs.sum(1)).clamp_min(_SMALLEST_TAIL)
    tail = (1 - probs.sum(1)).clamp_min(_SMALLEST_TAIL)
    kl = (torch.xlogy(target_probs, target_probs) - target_probs * log_probs).sum(1)
    tv = ((target_probs - probs).abs().sum(1) + (target_tail - tail).abs()) / 2
    return kl + target_tail * (target_tail / tail).log(), tv


def _feature_error(head: Projection, hidden: Tensor, target_states: Tensor) -> Tensor:
    """Return each slot's mean squared error in predicting the target's normalised state."""
    width = hidden.shape[1:]
    error = head(F.rms_norm(hidden, width, eps=1e-6)) - F.layer_norm(target_states, width)
    return widen(error).square().mean(1)


def _to_grid(values: Tensor, grid_indices: Tensor, like: Tensor, fill: float) -> Tensor:
    """Scatter the scored slots' ``values`` into [blocks, draft tokens], the shape of ``like``."""
    return values.new_full((like.numel(),), fill).scatter_(0, grid_indices, values).view_as(like)
