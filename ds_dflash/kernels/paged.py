"""Attention over keys and values that are kept in pages, for sequences of any lengths packed end to end."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ds_dflash.kernels.attention import attend

PAGE = 16
"""Tokens in a page. A store is [heads, pages * PAGE, head size]."""
NO_WINDOW = 2**30


@dataclass(frozen=True)
class Packing:
    """Which tokens of a pass belong to which sequence, and where the sequences' pages are."""

    table: Tensor  # [sequences, pages]
    starts: Tensor  # [sequences + 1]: each one's first token in the pass
    ends: Tensor  # [sequences]: each one's length, this pass included
    positions: Tensor  # [tokens]
    places: Tensor  # [tokens]: in a store
    longest: int
    """The most tokens that one sequence has in the pass."""

    @classmethod
    def even(cls, table: Tensor, lengths: Tensor, width: int) -> "Packing":
        """Each sequence goes on from its length by ``width`` tokens. The host reads nothing."""
        positions = lengths[:, None] + torch.arange(width, device=table.device)
        starts = torch.arange(0, (len(table) + 1) * width, width, device=table.device)
        return cls(
            table,
            starts,
            lengths + width,
            positions.flatten(),
            _places(table, positions).flatten(),
            width,
        )


@dataclass(frozen=True)
class Scoring:
    """What a query sees, and how its scores are made."""

    scale: float
    window: int = NO_WINDOW
    """It sees keys fewer than this many positions away."""
    causal: bool = True
    softcap: float | None = None
    sinks: Tensor | None = None  # [heads]: the score of one more key, whose value is zero


def store(key: Tensor, value: Tensor, keys: Tensor, values: Tensor, places: Tensor) -> None:
    """Put ``key`` and ``value`` [tokens, heads, head size] into their stores."""
    if key.is_cuda:
        from ds_dflash.kernels import paged_triton

        paged_triton.store(key, value, keys, values, places)
    else:
        keys[:, places], values[:, places] = key.transpose(0, 1), value.transpose(0, 1)


def attend_paged(
    query: Tensor, keys: Tensor, values: Tensor, packing: Packing, scoring: Scoring
) -> Tensor:
    """From [tokens, heads, head size] to the same. The pass's own keys must have been stored."""
    if query.is_cuda:
        from ds_dflash.kernels import paged_triton

        return paged_triton.attend(query, keys, values, packing, scoring)
    return attend_gathered(query, keys, values, packing, scoring)


def attend_gathered(
    query: Tensor, keys: Tensor, values: Tensor, packing: Packing, scoring: Scoring
) -> Tensor:
    """The plain twin. Sequences go together if they have equally many queries, else one by one."""
    starts, outputs = packing.starts.tolist(), []
    together = len(packing.ends) if len(query) == len(packing.ends) * packing.longest else 1
    for first in range(0, len(packing.ends), together):
        own, ends = (
            slice(starts[first], starts[first + together]),
            packing.ends[first : first + together, None],
        )
        at = torch.arange(int(ends.max()), device=query.device)
        # Past a sequence's end a store may hold NaN, which a mask would not stop.
        places = _places(packing.table[first : first + together], at.minimum(ends - 1))
        behind = packing.positions[own].view(together, -1, 1) - at
        mask = (behind.abs() < scoring.window) & (
            behind >= 0 if scoring.causal else at < ends[:, None]
        )
        key, value = (
            part.index_select(1, places.flatten()).unflatten(1, places.shape)
            for part in (keys, values)
        )
        queries = query[own].unflatten(0, (together, -1)).transpose(1, 2)
        options = scoring.scale, scoring.softcap, scoring.sinks
        outputs.append(
            attend(queries, key.transpose(0, 1), value.transpose(0, 1), mask[:, None], *options)
        )
    return torch.cat([output.flatten(0, 1) for output in outputs]).contiguous()


def _places(table: Tensor, positions: Tensor) -> Tensor:
    return torch.add(positions % PAGE, table.gather(1, positions // PAGE), alpha=PAGE)
