"""Chooses the slots of each block that the loss scores, and how much each of them counts.

To *score* a slot is to compute its logits and its loss. That is done in *chunks* of whole blocks,
so that only one chunk's logits exist at a time.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

CHUNK_SLOTS = 2048
"""The number of slots whose logits exist at once.

Fewer would leave part of a large GPU idle in the backward pass through the LM head.
"""
_CHUNK_LOGITS = 3 * 2**28
"""A chunk may have more than ``CHUNK_SLOTS`` slots if it has no more logits than this."""


@dataclass(frozen=True)
class Slots:
    """The slots to score. Their number does not depend on the random draw, so shapes are static."""

    weights: NDArray[np.float64]
    """[blocks, draft tokens]: one over a scored slot's chance of being scored, and 0 for the rest.

    So every slot's expected weight is 1.
    """
    chunks: tuple[tuple[int, int], ...]
    """The numbers of blocks and of scored slots in each chunk of the loss. No block is split."""


def decay_weights(draft_tokens: int, gamma: float) -> NDArray[np.float64]:
    """Return the DFlash paper's loss weight for each predicted token of a block.

    It starts at 1, and falls by a factor of e over every ``gamma`` tokens.
    """
    return np.exp(-np.arange(draft_tokens) / gamma)


def chunk_slots(vocab_size: int) -> int:
    """Return the most slots in a chunk.

    A small vocabulary leaves room for more slots at once, and needs them to keep a GPU busy.
    """
    return max(CHUNK_SLOTS, _CHUNK_LOGITS // vocab_size)


def all_slots(blocks: int, draft_tokens: int, vocab_size: int | None = None) -> Slots:
    """Score every slot."""
    max_slots = chunk_slots(vocab_size) if vocab_size else CHUNK_SLOTS
    sizes = _blocks_per_chunk(blocks, draft_tokens, max_slots)
    chunks = tuple((size, size * draft_tokens) for size in sizes)
    return Slots(np.ones((blocks, draft_tokens)), chunks)


def sample_slots(blocks: int, decay: NDArray[np.float64], rng: np.random.Generator) -> Slots:
    """Score about half of the slots, each with a chance that follows its loss weight ``decay``.

    A block is scored from its start to a random depth, so its accepted length can still be counted.
    """
    mean_depth = (len(decay) + 1) // 2
    chances = _chances(decay, mean_depth)
    weights = []
    chunks = []
    for size in _blocks_per_chunk(blocks, mean_depth, CHUNK_SLOTS):
        # Rounding the running sum keeps the total exact, and so the matrices' sizes aligned.
        running_total = np.rint(np.cumsum(size * chances))
        counts = np.diff(running_total, prepend=0).clip(1, size)
        counts = np.sort(counts)[::-1]  # [draft tokens]: how many blocks are scored at each slot
        scored = rng.permutation(size)[:, None] < counts
        weights.append(np.where(scored, size / counts, 0))
        chunks.append((size, int(counts.sum())))
    return Slots(np.concatenate(weights), tuple(chunks))


def _chances(decay: NDArray[np.float64], total: int) -> NDArray[np.float64]:
    """Return each slot's chance of being scored, such that they sum to ``total``.

    They are in proportion to ``decay``, except that none exceeds 1 and the first slot's is 1.
    """
    for certain in range(1, total):  # how many leading slots are always scored
        rest = decay[certain:] * (total - certain) / max(decay[certain:].sum(), 1e-300)
        if rest[0] <= 1:
            return np.concatenate([np.ones(certain), rest])
    return np.ones(len(decay))


def _blocks_per_chunk(blocks: int, slots_per_block: int, max_slots: int) -> list[int]:
    """Cut the blocks into chunks of the largest power of two that fits, and a remainder."""
    max_blocks = max(max_slots // slots_per_block, 1)
    size = 2 ** (max_blocks.bit_length() - 1)
    return [min(size, blocks - start) for start in range(0, blocks, size)]
