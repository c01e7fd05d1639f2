"""The plain drafter. Every other variant is a subclass that replaces what differs."""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from ds_dflash.drafter.layers import Layer
from ds_dflash.drafter.logits import Logits
from ds_dflash.drafter.shape import DrafterShape
from ds_dflash.kernels.softmax import widen

Choose = Callable[[Tensor, int | slice], Tensor]
"""From scores [rows, options], and the draft tokens that they are for, to one option for each row."""


class SlotChunk(NamedTuple):
    """What a variant's loss term may read of the slots that are scored together."""

    logits: Logits
    previous: Tensor  # [slots]: the token before the label
    ids: Tensor  # [slots, top_k + 1]: the likeliest tokens, best first, then the label
    picked: Tensor  # their logits
    overlap: Tensor  # [slots]: 1 - total variation from the target; with neither kl nor tv, the label's probability
    soft_share: float = 0.0  # ``loss.selector_soft``
    target_probs: Tensor | None = None  # of ``ids``, if that share is not 0


class DFlash:
    """Adds nothing to the layers, and drafts all of a block's tokens at once."""

    default_sizes: ClassVar[dict[str, int]] = {}
    default_loss: ClassVar[dict[str, float]] = {"ce": 1.0}
    free_sizes: tuple[
        str, ...
    ] = ()  # those that no weight depends on, so that a warm start may change them
    sample_from_anchor = False
    layer = Layer
    top_k = 0  # how many of a slot's likeliest tokens ``add_loss`` is given

    title = "DFlash"
    architectures: tuple[str, ...] = ("DFlashDraftModel",)  # an export gets the first; all are read
    method = "dflash"  # in the engines' flags
    caveats: tuple[str, ...] = ()
    vllm_scales_embedding = False

    def __init__(self, shape: DrafterShape) -> None:
        self.shape = shape
        self.sizes: dict[str, int] = {name: getattr(shape, name) for name in self.default_sizes}

    def faults(self) -> Iterable[str]:
        """What to tell the user about sizes that cannot be trained."""
        return ()

    def add_heads(self, drafter: nn.Module) -> None:
        """Set them on ``drafter``, under their served names. A warm start needs new heads to change no draft."""

    def logit_bias(self, previous: Tensor) -> tuple[Tensor, Tensor] | None:
        """A code [slots, r] and a table [vocabulary, r], whose product training adds to the logits."""
        return None

    def add_loss(self, terms: Tensor, chunk: SlotChunk) -> tuple[Tensor, Tensor]:
        """Each slot's loss so far plus the variant's own, and each slot's greedy draft token."""
        return terms, chunk.logits.best

    def rescore(self, scores: Tensor, hidden: Tensor, previous: Tensor) -> None:
        """In decoding, change one slot's ``scores`` [sequences, vocabulary] in place, given the tokens before it."""

    def propose(
        self, logits: Tensor, hidden: Tensor, anchors: Tensor, choose: Choose
    ) -> tuple[Tensor, Tensor]:
        """From [sequences, slots, ...], the drafts and the scores that each token was chosen from."""
        if type(self).rescore is DFlash.rescore:
            return choose(logits.flatten(0, 1), slice(None)).view(len(anchors), -1), logits
        tokens, scores = [anchors], widen(logits)
        for slot in range(scores.shape[1]):
            self.rescore(scores[:, slot], hidden[:, slot], tokens[-1])
            tokens.append(choose(scores[:, slot], slot))
        return torch.stack(tokens[1:], 1), scores

    def served_keys(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """For the top of ``config.json``, and for its ``dflash_config``. Each size must be in one of them."""
        return {}, self.sizes

    def complete(self, stored: dict[str, Tensor], vocabulary: Tensor | None) -> None:
        """Add to an export's tensors what other trainers leave out, or store for a reduced ``vocabulary`` only."""
