"""Which slots of which blocks the head scores, and how much each counts."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

CHUNK_SLOTS = 2048
"""Slots whose logits exist at once. Fewer would leave part of a large GPU idle in the head's backward product."""
_CHUNK_LOGITS = 3 << 28


@dataclass(frozen=True)
class Slots:
    """A choice of slots from a grid [blocks, draft tokens]. Its size does not depend on the random draw."""

    reach: NDArray[np.float64]
    """One over the chance of being scored, where a slot is scored; else 0. Its expectation is 1 everywhere."""
    chunks: tuple[tuple[int, int], ...]
    """The blocks and the scored slots in each chunk. A chunk holds whole blocks."""


def default_gamma(block_size: int) -> float:
    """The paper's 4, 5 and 7 for blocks of 8, 10 and 16, joined by straight lines."""
    return block_size / 2 if block_size <= 10 else 5 + (block_size - 10) / 3


def decay_weights(draft_tokens: int, gamma: float) -> NDArray[np.float64]:
    """The paper's weight for each predicted token."""
    return np.exp(-np.arange(draft_tokens) / gamma)


def chunk_slots(vocab_size: int) -> int:
    """A small vocabulary leaves room for more slots at once, and needs them to keep a GPU busy."""
    return max(CHUNK_SLOTS, _CHUNK_LOGITS // vocab_size)


def all_slots(blocks: int, draft_tokens: int, vocab_size: int | None = None) -> Slots:
    sizes = _chunk_sizes(
        blocks, draft_tokens, chunk_slots(vocab_size) if vocab_size else CHUNK_SLOTS
    )
    return Slots(
        np.ones((blocks, draft_tokens)), tuple((size, size * draft_tokens) for size in sizes)
    )


def sample_slots(blocks: int, decay: NDArray[np.float64], rng: np.random.Generator) -> Slots:
    """Score about half of the slots, each with a chance that follows its weight.

    A block is scored from its start to a random depth, so runs of correct tokens can still be counted.
    """
    depth = (len(decay) + 1) // 2
    chance = _chances(decay, depth)
    reach, chunks = [], []
    for size in _chunk_sizes(blocks, depth, CHUNK_SLOTS):
        # Rounding the running sum keeps the total exact, and so the products' sizes aligned.
        counts = np.sort(np.diff(np.rint(np.cumsum(size * chance)), prepend=0).clip(1, size))[::-1]
        reach.append((rng.permutation(size)[:, None] < counts) * (size / counts))
        chunks.append((size, int(counts.sum())))
    return Slots(np.concatenate(reach), tuple(chunks))


def _chances(decay: NDArray[np.float64], total: int) -> NDArray[np.float64]:
    """In proportion to ``decay``, but at most 1, and 1 for the first slot; they sum to ``total``."""
    for certain in range(1, total):
        rest = decay[certain:] * (total - certain) / max(decay[certain:].sum(), 1e-300)
        if rest[0] <= 1:
            return np.concatenate([np.ones(certain), rest])
    return np.ones(len(decay))


def _chunk_sizes(blocks: int, slots_per_block: int, most: int) -> list[int]:
    size = 1 << max((most // slots_per_block).bit_length() - 1, 0)
    return [min(size, blocks - start) for start in range(0, blocks, size)]
