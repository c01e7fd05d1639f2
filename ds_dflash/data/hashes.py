"""64-bit hashes in NumPy arrays, for finding equal token sequences and for shuffling.

Unlike NumPy's random generators, they give the same order in every version of NumPy.
"""

import numpy as np
import xxhash
from numpy.typing import ArrayLike, NDArray


def mixed(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Hash each value in place, with the finaliser of SplitMix64."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        values ^= values >> np.uint64(shift)
        values *= np.uint64(factor)
    return values


def shuffled(values: NDArray[np.integer], seed: int, purpose: str) -> NDArray[np.int64]:
    """Return the indices that sort the values by a seeded hash.

    Each ``purpose``, which is any label, gets an order of its own from the same seed.
    """
    salt = np.uint64(xxhash.xxh3_64_intdigest(f"{purpose} {seed}".encode()))
    return np.argsort(mixed(values.astype(np.uint64) + salt), kind="stable")


def prefix_hashes(tokens: NDArray[np.integer]) -> NDArray[np.uint64]:
    """Hash every prefix. Entry ``n`` is the hash of the first ``n + 1`` tokens."""
    positions = np.arange(1, len(tokens) + 1, dtype=np.uint64)
    return mixed(positions << np.uint64(32) | tokens.astype(np.uint64)).cumsum()


class HashIndex:
    """Finds where hashes stand in a list of them."""

    def __init__(self, hashes: ArrayLike) -> None:
        self._sorted, self._positions = np.unique(np.asarray(hashes, np.uint64), return_index=True)

    def find(self, hashes: ArrayLike) -> NDArray[np.int64]:
        """Return the first position of each hash, or -1."""
        wanted = np.asarray(hashes, np.uint64)
        if not len(self._sorted):
            return np.full(len(wanted), -1)
        nearest = self._sorted.searchsorted(wanted).clip(max=len(self._sorted) - 1)
        return np.where(self._sorted[nearest] == wanted, self._positions[nearest], -1)
