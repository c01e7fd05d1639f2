"""DSpark: a slot's logits depend on the token before it, and a head predicts its acceptance."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ds_dflash.drafter.variants.dflash import DFlash, SlotChunk
from ds_dflash.kernels.softmax import widen


class MarkovHead(nn.Module):
    """A low-rank table that gives a bias on the logits for each previous token."""

    def __init__(self, vocab: int, rank: int) -> None:
        super().__init__()
        self.markov_w1 = nn.Embedding(vocab, rank)
        self.markov_w2 = nn.Linear(rank, vocab, bias=False)
        # One factor starts at zero. The other starts large, since the zero one's gradient is in
        # proportion to it.
        nn.init.zeros_(self.markov_w2.weight)
        nn.init.normal_(self.markov_w1.weight, std=0.5)


class ConfidenceHead(nn.Module):
    """Predicts whether the target accepts a slot's token."""

    def __init__(self, hidden: int, rank: int) -> None:
        super().__init__()
        self.proj = nn.Linear(hidden + rank, 1)

    def forward(self, hidden: Tensor, previous_embedding: Tensor) -> Tensor:
        """Return the logit of the chance of acceptance, [slots]."""
        return self.proj(torch.cat([hidden, previous_embedding], -1))[..., 0]


class DSpark(DFlash):
    """The variant with ``MarkovHead`` and ``ConfidenceHead``."""

    default_sizes: ClassVar = {"markov_rank": 256}
    default_loss: ClassVar = {"ce": 0.1, "tv": 1.8}
    sample_from_anchor = True

    title = "DSpark"
    architectures = ("Qwen3DSparkModel", "DSparkDraftModel")
    method = "dspark"
    caveats = (
        "transformers and the dflash package cannot serve DSpark, "
        "and vLLM serves it only on a GPU.",
    )

    def add_heads(self, drafter: nn.Module) -> None:
        rank = self.sizes["markov_rank"]
        self.markov = MarkovHead(self.shape.vocab_size, rank)
        self.confidence = ConfidenceHead(self.shape.hidden_size, rank)
        drafter.markov_head = self.markov
        drafter.confidence_head = self.confidence

    def logit_bias(self, previous: Tensor) -> tuple[Tensor, Tensor]:
        return self.markov.markov_w1(previous), self.markov.markov_w2.weight

    def add_loss(self, terms: Tensor, chunk: SlotChunk) -> tuple[Tensor, Tensor]:
        """Add the binary cross-entropy of the confidence, with ``chunk.overlap`` as its label.

        That overlap with the target's distribution is the chance that the slot's token is accepted.
        """
        assert chunk.logits.bias is not None
        previous_embedding, _ = chunk.logits.bias
        confidence = widen(self.confidence(chunk.logits.hidden, previous_embedding))
        terms = terms + F.softplus(confidence) - chunk.overlap.detach() * confidence
        return terms, chunk.logits.best

    def rescore(self, scores: Tensor, hidden: Tensor, previous: Tensor) -> None:
        code, table = self.logit_bias(previous)
        scores += F.linear(code, table)

    def served_keys(self) -> tuple[dict[str, Any], dict[str, Any]]:
        top_level = {
            **self.sizes,
            # These keys tell the serving engines which form of DSpark this is.
            "markov_head_type": "vanilla",
            "sample_from_anchor": self.shape.sample_from_anchor,
            "enable_confidence_head": True,
            "confidence_head_with_markov": True,
        }
        return top_level, {}

    def complete(self, stored: dict[str, Tensor], vocabulary: Tensor | None) -> None:
        """Fill with zeros what another training tool's export may lack.

        That is the Markov head's rows for tokens outside ``vocabulary``, and the confidence head or
        its weights for the previous token.

        Zeros add nothing to a logit, and no draft depends on the confidence.
        """
        hidden_size = self.shape.hidden_size
        table = stored.get("markov_head.markov_w2.weight")
        if table is None:
            return
        if vocabulary is not None and len(table) == len(vocabulary):
            full_table = table.new_zeros(self.shape.vocab_size, *table.shape[1:])
            stored["markov_head.markov_w2.weight"] = full_table.index_copy(0, vocabulary, table)
        confidence = stored.get("confidence_head.proj.weight", table.new_zeros(1, hidden_size))
        if confidence.shape[-1] == hidden_size:
            stored["confidence_head.proj.weight"] = F.pad(confidence, (0, table.shape[-1]))
        stored.setdefault("confidence_head.proj.bias", table.new_zeros(1))
