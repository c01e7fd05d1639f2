"""DSpark: a slot's logits depend on the token before it, and a head predicts whether the slot is accepted."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ds_dflash.drafter.variants.dflash import DFlash, SlotChunk
from ds_dflash.kernels.softmax import widen


class MarkovHead(nn.Module):
    def __init__(self, vocab: int, rank: int) -> None:
        super().__init__()
        self.markov_w1 = nn.Embedding(vocab, rank)
        self.markov_w2 = nn.Linear(rank, vocab, bias=False)
        # One table starts at zero. The other starts wide, since the first learns in proportion to it.
        nn.init.zeros_(self.markov_w2.weight)
        nn.init.normal_(self.markov_w1.weight, std=0.5)


class ConfidenceHead(nn.Module):
    def __init__(self, hidden: int, rank: int) -> None:
        super().__init__()
        self.proj = nn.Linear(hidden + rank, 1)

    def forward(self, hidden: Tensor, previous_embedding: Tensor) -> Tensor:
        """The logit of the chance that a slot is accepted."""
        return self.proj(torch.cat([hidden, previous_embedding], -1))[..., 0]


class DSpark(DFlash):
    default_sizes: ClassVar = {"markov_rank": 256}
    default_loss: ClassVar = {"ce": 0.1, "tv": 1.8}
    sample_from_anchor = True

    title = "DSpark"
    architectures = ("Qwen3DSparkModel", "DSparkDraftModel")
    method = "dspark"
    caveats = (
        "transformers and the dflash package cannot serve DSpark, and vLLM serves it only on a GPU.",
    )

    def add_heads(self, drafter: nn.Module) -> None:
        drafter.markov_head = self.markov = MarkovHead(
            self.shape.vocab_size, self.sizes["markov_rank"]
        )
        drafter.confidence_head = self.confidence = ConfidenceHead(
            self.shape.hidden_size, self.sizes["markov_rank"]
        )

    def logit_bias(self, previous: Tensor) -> tuple[Tensor, Tensor]:
        return self.markov.markov_w1(previous), self.markov.markov_w2.weight

    def add_loss(self, terms: Tensor, chunk: SlotChunk) -> tuple[Tensor, Tensor]:
        """The binary cross-entropy of the confidence with the overlap."""
        assert chunk.logits.bias is not None
        confidence = widen(self.confidence(chunk.logits.hidden, chunk.logits.bias[0]))
        return terms + F.softplus(
            confidence
        ) - chunk.overlap.detach() * confidence, chunk.logits.best

    def rescore(self, scores: Tensor, hidden: Tensor, previous: Tensor) -> None:
        scores += F.linear(*self.logit_bias(previous))

    def served_keys(self) -> tuple[dict[str, Any], dict[str, Any]]:
        markov = {
            "markov_head_type": "vanilla",
            "sample_from_anchor": self.shape.sample_from_anchor,
        }
        return self.sizes | markov | {
            "enable_confidence_head": True,
            "confidence_head_with_markov": True,
        }, {}

    def complete(self, stored: dict[str, Tensor], vocabulary: Tensor | None) -> None:
        """Zeros stand for the optional parts: they add nothing to a logit, and no draft depends on the confidence."""
        if (table := stored.get("markov_head.markov_w2.weight")) is None:
            return
        if vocabulary is not None and len(table) == len(vocabulary):
            wide = table.new_zeros(self.shape.vocab_size, *table.shape[1:])
            stored["markov_head.markov_w2.weight"] = wide.index_copy(0, vocabulary, table)
        confidence = stored.get(
            "confidence_head.proj.weight", table.new_zeros(1, self.shape.hidden_size)
        )
        if confidence.shape[-1] == self.shape.hidden_size:
            stored["confidence_head.proj.weight"] = F.pad(confidence, (0, table.shape[-1]))
        stored.setdefault("confidence_head.proj.bias", table.new_zeros(1))
