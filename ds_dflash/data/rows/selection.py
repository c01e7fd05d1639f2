"""Which conversations are held out, how often the others occur, and which rows they go to."""

from collections.abc import Iterator, Sequence

import numpy as np
import xxhash
from numpy.typing import NDArray

from ds_dflash.config.data import DataConfig
from ds_dflash.data.rows.pack import pack
from ds_dflash.data.rows.store import Spool


def shuffled(values: NDArray[np.integer], seed: int, purpose: str) -> NDArray[np.int64]:
    """The order that sorts the values by a seeded hash. Unlike NumPy's generators, it is the same in every version."""
    mixed = values.astype(np.uint64)
    mixed += np.uint64(xxhash.xxh3_64_intdigest(f"{purpose} {seed}".encode()))
    # The finaliser of SplitMix64.
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(factor)
    return np.argsort(mixed, kind="stable")


def plan_rows(spool: Spool, copies: NDArray[np.integer], config: DataConfig) -> Iterator[list[int]]:
    """Rows, as lists of segment numbers, that hold each conversation as often as ``copies`` says."""
    segments = spool.segments_of(copies)
    segments = segments[shuffled(np.arange(len(segments)), config.split_seed, "mix")]
    for row in pack(spool.lengths(segments), config.row_tokens):
        yield segments[row].tolist()


def hold_out(spool: Spool, candidates: range, config: DataConfig) -> NDArray[np.int32]:
    """For each conversation, 1 if it is evaluated on, else 0. Of equal conversations only one is."""
    keys, sizes = spool.keys()[candidates.start : candidates.stop], spool.sizes()[candidates.start : candidates.stop]
    order = shuffled(keys, config.split_seed, "hold out")
    # In this order equal conversations are neighbours.
    firsts = np.flatnonzero(np.append(True, np.diff(keys[order]) != 0))
    if config.eval is not None:
        count = len(firsts)
    elif config.eval_share == 0 or len(firsts) == 1:
        count = 0
    else:
        # Every copy of a held-out conversation is lost to training, so every copy counts against the share.
        lost = np.add.reduceat(sizes[order], firsts).cumsum()
        count = max(1, int(np.searchsorted(lost, config.eval_share * lost[-1], side="right")))
    chosen = order[firsts[:count]]
    fitting = np.searchsorted(sizes[chosen].cumsum(), config.max_eval_rows * config.row_tokens, side="right")
    chosen = chosen[: max(1, int(fitting))]
    while True:
        copies = np.zeros(len(spool), np.int32)
        copies[candidates.start + chosen] = 1
        rows = sum(1 for _ in plan_rows(spool, copies, config))
        if rows <= config.max_eval_rows or len(chosen) == 1:
            return copies
        chosen = chosen[: max(1, len(chosen) * config.max_eval_rows // rows)]


def weigh(spool: Spool, sources: Sequence[range], usable: NDArray[np.bool_], config: DataConfig) -> NDArray[np.int32]:
    """For each conversation, how often it occurs in an epoch."""
    copies = np.zeros(len(spool), np.int32)
    for span, source in zip(sources, config.sources, strict=True):
        members = span.start + np.flatnonzero(usable[span.start : span.stop])
        whole, fraction = divmod(source.weight, 1)
        copies[members] = whole
        if fraction:
            extra = max(round(fraction * len(members)), 0 if whole else 1)
            copies[members[shuffled(members - span.start, config.split_seed, "weigh")[:extra]]] += 1
    return copies
