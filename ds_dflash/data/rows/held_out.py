"""The held-out rows, and what each of their segments may be used for."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from ds_dflash.data.rows.hashes import shuffled
from ds_dflash.data.rows.requests import SHORTEST_PROMPT, replies
from ds_dflash.data.rows.row import Row
from ds_dflash.data.rows.store import Rows


class Use(IntEnum):
    """Stored in the data cache."""

    VALIDATION = 0
    PROOF = 1
    NONE = 2
    """Its conversation is trained on too. Only rows of earlier releases have such segments."""


@dataclass(frozen=True)
class HeldOut:
    """Unless it is ``divided``, evaluation during training and the proof both use all that is unseen."""

    rows: Rows
    uses: Sequence[Sequence[int]]
    """By row and segment. Empty: all are for validation."""
    divided: bool

    def __len__(self) -> int:
        """The rows that training evaluates."""
        return len(self.rows) if self.validation_share else 0

    def has(self, use: Use) -> bool:
        return any(use in row for row in self.uses)

    @property
    def validation_share(self) -> float:
        """Of the segments, those that training evaluates."""
        uses = [use for row in self.uses for use in row]
        return float(np.isin(uses, self._for(Use.VALIDATION)).mean()) if uses else 1.0

    def validation_row(self, number: int) -> Row:
        return self._row(number, Use.VALIDATION)

    def proof_prompts(self, longest: int, count: int, seed: int) -> list[list[int]]:
        """A seeded sample of the distinct prompts of at most ``longest`` tokens, from any turn."""
        rows = (self._row(number, Use.PROOF) for number in range(len(self.rows)))
        found = (
            (prompt.tobytes(), prompt)
            for row in rows
            for _, prompt in prompts_in(row)
            if len(prompt) <= longest
        )
        prompts = list(dict(found).values())
        return [
            prompts[index].tolist()
            for index in shuffled(np.arange(len(prompts)), seed, "proof")[:count]
        ]

    def _for(self, use: Use) -> list[Use]:
        return [use] if self.divided else [Use.VALIDATION, Use.PROOF]

    def _row(self, number: int, use: Use) -> Row:
        """With nothing supervised in the segments that have another use."""
        row = self.rows[number]
        if not self.uses:
            return row
        # Padding is one more segment.
        kept = np.isin([*self.uses[number], Use.NONE], self._for(use))
        return replace(row, supervised=row.supervised & kept[np.cumsum(row.positions == 0) - 1])


def prompts_in(row: Row) -> Iterator[tuple[int, NDArray[np.int64]]]:
    """The prompt of each request, after the number of its segment."""
    segments = np.cumsum(row.positions == 0) - 1
    for start, _ in replies((row.supervised & (row.positions > 0)).tobytes()):
        given = row.positions[start]
        if given >= SHORTEST_PROMPT:
            yield int(segments[start]), row.tokens[start - given : start]
