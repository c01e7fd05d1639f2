"""The prompts in a run's held-out rows."""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from ds_dflash.data.rows.row import Row


def unseen_prompts(held_out: Iterable[Row], trained: Iterable[Row]) -> tuple[list[list[int]], int]:
    """Each once, and how many were left out because they were trained on too, with another response."""
    prompts = {prompt.tobytes(): prompt for row in held_out for prompt in _prompts(row)}
    distinct = len(prompts)
    for row in trained:
        for prompt in _prompts(row):
            prompts.pop(prompt.tobytes(), None)
    return [prompt.tolist() for prompt in prompts.values()], distinct - len(prompts)


def _prompts(row: Row) -> Iterator[NDArray[np.int64]]:
    """Each conversation up to the first token that the target wrote."""
    starts, written = np.flatnonzero(row.positions == 0), np.append(np.flatnonzero(row.supervised), len(row.tokens))
    ends, firsts = [*starts[1:], len(row.tokens)], written[np.searchsorted(written, starts)]
    for start, first, end in zip(starts, firsts, ends, strict=True):
        if start < first < end:
            yield row.tokens[start:first]
