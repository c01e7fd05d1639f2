"""The drafter as a decoder runs it: one block at a time, with the context's keys and values cached."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ds_dflash.drafter.blocks import layer_masks
from ds_dflash.drafter.model import Drafter
from ds_dflash.drafter.variants.dflash import DFlash
from ds_dflash.kernels.softmax import widen

Choose = Callable[[Tensor], Tensor]
"""From scores [slots, vocabulary] to one token for each slot."""


class Proposer:
    """Drafts for one sequence. ``embedding`` and ``head`` are the target's weights, [vocabulary, H]."""

    def __init__(self, drafter: Drafter, embedding: Tensor, head: Tensor) -> None:
        self.drafter, self.embedding, self.head = drafter, embedding, head
        self.length = 0
        self._cache: dict[int, tuple[Tensor, Tensor]] = {}

    @torch.no_grad()
    def propose(self, features: Tensor, anchor: Tensor, choose: Choose) -> tuple[Tensor, Tensor]:
        """The draft tokens that follow ``anchor`` (one token, [1]), and the scores that each was chosen from.

        ``features`` [tapped layers, tokens, H] are of the tokens since the last call, up to but without the anchor.
        """
        hidden = self._hidden_states(features, anchor)
        scores, variant = self._logits(hidden), self.drafter.variant
        if type(variant).rescore is DFlash.rescore:  # no slot depends on the token before it
            return choose(scores), scores
        tokens = [anchor]
        for state, row in zip(hidden[:, None], scores[:, None], strict=True):
            variant.rescore(row, state, tokens[-1])
            tokens.append(choose(row))
        return torch.cat(tokens[1:]), scores

    def _logits(self, hidden: Tensor) -> Tensor:
        shape, logits = self.drafter.shape, widen(F.linear(hidden, self.head))
        if shape.logit_multiplier != 1:
            logits *= shape.logit_multiplier
        if shape.logit_softcap:
            logits = shape.logit_softcap * torch.tanh(logits / shape.logit_softcap)
        if self.drafter.never_proposed is not None:
            logits.masked_fill_(self.drafter.never_proposed, -torch.inf)
        return logits

    def _hidden_states(self, features: Tensor, anchor: Tensor) -> Tensor:
        shape, device = self.drafter.shape, features.device
        cached, self.length = self.length, self.length + features.shape[1]
        tokens = F.pad(anchor, (0, 1), value=shape.mask_token_id)
        return self.drafter(
            features,
            self.embedding[tokens] * shape.embedding_scale,
            torch.arange(cached, self.length + shape.block_size, device=device),
            layer_masks(shape, np.array([self.length]), np.array([0]), self.length, device, sparse=False),
            torch.arange(shape.first_slot, shape.block_size, device=device),
            self._extend,
        )

    def _extend(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        if layer in self._cache:
            old_key, old_value = self._cache[layer]
            key, value = torch.cat([old_key, key]), torch.cat([old_value, value])
        self._cache[layer] = key[: self.length], value[: self.length]
        return key, value
