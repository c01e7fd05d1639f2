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
"""A sampler that picks one column from each row of scores [rows, options].

Its second argument says which of the block's draft tokens the scores are for.
"""


class SlotChunk(NamedTuple):
    """What a variant's loss term may read of the slots that are scored together."""

    logits: Logits
    previous: Tensor
    """[slots]: the token before the *label*, which is the token that the slot should predict."""
    ids: Tensor
    """[slots, top_k + 1]: the drafter's likeliest tokens, best first, and then the label."""
    picked: Tensor
    """The logits of ``ids``."""
    overlap: Tensor
    """[slots]: one minus the total variation distance from the target.

    If ``loss.kl`` and ``loss.tv`` are both 0, it is the label's probability.
    """
    soft_share: float = 0.0
    """``loss.selector_soft``: the share of a variant's loss with ``target_probs`` as its label."""
    target_probs: Tensor | None = None
    """The target's probabilities of ``ids``, unless ``soft_share`` is 0."""
    states: Tensor | None = None
    """``logits.hidden``, and after it what ``DFlash.reads_blocks`` adds."""


class HeadCost(NamedTuple):
    """What a head that reads whole blocks costs. It is for ``plan``."""

    layers: int = 0
    parameters: int = 0
    """Those that each of a slot's ``top_k`` candidates passes through."""
    activations: int = 0
    """The values that training keeps for the backward pass, for each slot."""


class DFlash:
    """The base variant. It adds nothing to the layers, and drafts a whole block at once."""

    default_sizes: ClassVar[dict[str, int]] = {}
    """The variant's own sizes, such as a head's width, by name and with their defaults."""
    default_loss: ClassVar[dict[str, float]] = {"ce": 1.0}
    """The defaults of ``loss.ce``, ``loss.kl`` and ``loss.tv``, which weigh the loss's terms."""
    free_sizes: tuple[str, ...] = ()
    """The sizes that no weight depends on, and that a warm start may therefore change."""
    optional_sizes: tuple[str, ...] = ()
    """The sizes of a part that another training tool's export may lack. They are then all None."""
    sample_from_anchor = False
    """Whether the anchor's slot yields a draft token too."""
    layer = Layer
    top_k = 0
    """How many of a slot's likeliest tokens ``add_loss`` is given."""
    reads_blocks = False
    """Whether the variant's heads read a whole block at once.

    Training then scores every slot, and the heads' weights may depend on the block's size. A slot's
    state is twice as wide: its second half is the context of the token before the anchor.
    """

    title = "DFlash"
    """The variant's name in the model card and in messages."""
    architectures: tuple[str, ...] = ("DFlashDraftModel",)
    """The names in ``config.json`` that are read as this variant. An export gets the first."""
    method = "dflash"
    """The variant's name in the serving engines' flags."""
    caveats: tuple[str, ...] = ()
    """Sentences for the model card that say which engines cannot serve it."""
    only_vllm = False
    """Whether the model card should have no other engine's command."""
    vllm_scales_embedding = False
    """Whether vLLM applies the target's embedding scale when it serves this variant."""

    def __init__(self, shape: DrafterShape) -> None:
        self.shape = shape
        self.sizes: dict[str, int] = {name: getattr(shape, name) for name in self.default_sizes}

    def faults(self) -> Iterable[str]:
        """Return a message to the user for each size that cannot be trained."""
        return ()

    def add_heads(self, drafter: nn.Module) -> None:
        """Set the variant's own modules on ``drafter``, under the names that engines load.

        For a warm start to work, a newly made head must change no draft.
        """

    def compile_parts(self, compiler: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
        """Make ``add_loss`` use ``compiler``'s versions of the functions worth compiling."""

    def use_embedding(self, embedding: Tensor) -> None:
        """Take the target's embedding [vocabulary, hidden], on the device, if ``reads_blocks``."""

    def head_cost(self) -> HeadCost:
        """Say what the heads cost, if ``reads_blocks``. It is called after ``add_heads``."""
        return HeadCost()

    def logit_bias(self, previous: Tensor) -> tuple[Tensor, Tensor] | None:
        """Return the two factors of a low-rank correction to the logits, or None for none.

        They are ``code`` [slots, r] and ``table`` [vocabulary, r], and training adds
        ``code @ table.T`` to the logits. ``previous`` [slots] is the token before each label.
        """
        return None

    def add_loss(self, terms: Tensor, chunk: SlotChunk) -> tuple[Tensor, Tensor]:
        """Return ``terms`` plus the variant's loss, and each slot's greedy draft token.

        ``terms`` [slots] is each slot's loss so far, before the slots are weighted.
        """
        return terms, chunk.logits.best

    def rescore(self, scores: Tensor, hidden: Tensor, previous: Tensor) -> None:
        """Change one slot's ``scores`` [sequences, vocabulary] in place, when decoding.

        ``previous`` [sequences] holds the token before that slot.
        """

    def propose(
        self,
        logits: Tensor,  # [sequences, slots, vocabulary]
        hidden: Tensor,  # [sequences, slots, hidden]
        anchors: Tensor,  # [sequences]
        choose: Choose,
    ) -> tuple[Tensor, Tensor]:
        """Return the drafts [sequences, slots], and the scores that each token was chosen from."""
        if type(self).rescore is DFlash.rescore:
            # No slot depends on the token before it, so all are chosen at once.
            draft = choose(logits.flatten(0, 1), slice(None))
            return draft.view(len(anchors), -1), logits
        tokens = [anchors]
        scores = widen(logits)
        for slot in range(scores.shape[1]):
            self.rescore(scores[:, slot], hidden[:, slot], tokens[-1])
            tokens.append(choose(scores[:, slot], slot))
        return torch.stack(tokens[1:], 1), scores

    def propose_after(
        self,
        logits: Tensor,  # [slots, vocabulary]
        hidden: Tensor,  # [slots, hidden]
        previous: Tensor,  # [slots]
    ) -> tuple[Tensor, Tensor]:
        """Return each slot's greedy token and its scores, had the draft before it been the data's.

        ``previous`` holds the data's token before each slot.
        """
        # Each slot is a block of its own, so that it follows the data's token and not a draft's.
        draft, scores = self.propose(
            logits[:, None], hidden[:, None], previous, lambda scores, _: scores.argmax(1)
        )
        return draft[:, 0], scores[:, 0]

    def served_keys(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return what the variant adds to an export's ``config.json``, as two dicts.

        The first goes at the top level, and the second under the key ``dflash_config``. Each of the
        variant's sizes must be in one of them.
        """
        return {}, self.sizes

    def complete(self, stored: dict[str, Tensor], vocabulary: Tensor | None) -> None:
        """Fill in, in place, what the ``stored`` tensors of another training tool's export lack.

        The tool may have left some out, or stored them only for the token ids in ``vocabulary``.
        """
