"""The small heads with which DFlash2 and DSpark let a slot depend on the token chosen before it."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# In each head one table starts at zero, so that it begins by changing nothing. The other starts wide, since the
# first learns in proportion to it.
_WIDE_STD = 0.5


class CandidateSelector(nn.Module):
    """DFlash2: rescores a slot's top candidates."""

    def __init__(self, vocab: int, hidden: int, rank: int, top_k: int) -> None:
        super().__init__()
        self.top_k = top_k
        self.predecessor_codebook = nn.Parameter(torch.empty(vocab, rank).normal_(std=_WIDE_STD))
        self.successor_codebook = nn.Parameter(torch.zeros(vocab, rank))
        self.hidden_projection = nn.Linear(hidden, rank, bias=False)

    def forward(self, hidden: Tensor, previous: Tensor, candidates: Tensor) -> Tensor:
        """What to add to the logits of ``candidates`` [slots, k], given hidden [slots, H] and previous [slots]."""
        query = F.embedding(previous, self.predecessor_codebook) * self.hidden_projection(hidden)
        return (F.embedding(candidates, self.successor_codebook) @ query[..., None])[..., 0]


class MarkovHead(nn.Module):
    """DSpark: adds ``markov_w2(markov_w1(previous token))`` to the logits."""

    def __init__(self, vocab: int, rank: int) -> None:
        super().__init__()
        self.markov_w1 = nn.Embedding(vocab, rank)
        self.markov_w2 = nn.Linear(rank, vocab, bias=False)
        nn.init.normal_(self.markov_w1.weight, std=_WIDE_STD)
        nn.init.zeros_(self.markov_w2.weight)


class ConfidenceHead(nn.Module):
    """DSpark: the logit of the chance that a slot is accepted."""

    def __init__(self, hidden: int, rank: int) -> None:
        super().__init__()
        self.proj = nn.Linear(hidden + rank, 1)

    def forward(self, hidden: Tensor, previous_embedding: Tensor) -> Tensor:
        return self.proj(torch.cat([hidden, previous_embedding], -1))[..., 0]
