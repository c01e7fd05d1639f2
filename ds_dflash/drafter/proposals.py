"""What decoding would propose in each slot, after the data's own earlier tokens."""

from typing import NamedTuple

import torch
from torch import Tensor

from ds_dflash.drafter.variants.dflash import DFlash
from ds_dflash.kernels.softmax import widen

_CHUNK_LOGITS = 2**26
"""The most logits that exist at once. There are up to three copies of them in fp32."""


class Proposals(NamedTuple):
    """Each slot's draft token, chosen greedily or sampled."""

    greedy: Tensor
    """[slots]: the token of a greedy draft."""
    probs: Tensor
    """[slots, n]: the chance that a sampled draft has each of the n tokens that were asked for."""


@torch.no_grad()
def proposals(
    variant: DFlash,
    head: Tensor,  # the target's, [vocabulary, hidden]
    hidden: Tensor,  # [slots, hidden]
    previous: Tensor,  # [slots]: the token before each slot
    ids: Tensor,  # [slots, n]
    temperature: float,
) -> Proposals:
    """Ask the variant's own decoding code for its greedy tokens, and its chances of ``ids``."""
    together = variant.shape.draft_tokens if variant.reads_blocks else 1
    size = max(_CHUNK_LOGITS // (len(head) * together), 1) * together
    greedy = []
    probs = []
    chunks = zip(hidden.split(size), previous.split(size), ids.split(size), strict=True)
    for states, before, wanted in chunks:
        logits = states[:, : head.shape[1]] @ head.T
        draft, scores = variant.propose_after(logits, states, before)
        scores = widen(scores)
        # Subtracting first, and bounding the divisor, keeps a tiny temperature from overflowing.
        scores = (scores - scores.amax(1, keepdim=True)).div_(max(temperature, 1e-30))
        greedy.append(draft)
        probs.append(scores.softmax(1).gather(1, wanted))
    return Proposals(torch.cat(greedy), torch.cat(probs))
