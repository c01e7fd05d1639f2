"""The held-out rows, divided between evaluation during training and the proof after it.

A *split* is here one of those uses of the data, and not a split of the ranks.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from ds_dflash.data.hashes import shuffled
from ds_dflash.data.rows.requests import SHORTEST_PROMPT
from ds_dflash.data.rows.row import Row
from ds_dflash.data.rows.row_set import RowSet
from ds_dflash.data.tokens.incremental import reply_spans


class EvalSplit(IntEnum):
    """What a held-out segment is for. The data cache stores these numbers."""

    VALIDATION = 0
    """For evaluation during training."""
    PROOF = 1
    """For measuring the finished drafter."""
    SEEN = 2
    """For neither, as its prompt is trained on too. Only older releases made such segments."""


@dataclass(frozen=True)
class HeldOut:
    """The held-out rows, as validation and the proof each get them."""

    rows: RowSet
    splits: Sequence[Sequence[int]]
    """The ``EvalSplit`` of each segment of each unit. If it is empty, all are for validation."""
    divided: bool
    """Whether each gets only its own segments. If not, both get all that are not ``SEEN``."""

    def __len__(self) -> int:
        """Return the number of rows that training evaluates."""
        return len(self.rows) if self.validation_share else 0

    def has(self, split: EvalSplit) -> bool:
        return any(split in row for row in self.splits)

    @property
    def validation_share(self) -> float:
        """The share of the segments that training evaluates."""
        splits = [split for row in self.splits for split in row]
        return (
            float(np.isin(splits, self._included(EvalSplit.VALIDATION)).mean()) if splits else 1.0
        )

    def validation_row(self, number: int) -> Row:
        unit, within = self.rows.locate(number)
        numbers = self.rows.segment_numbers(unit, within)
        return self._only(EvalSplit.VALIDATION, unit, numbers, self.rows.row(unit, within))

    def proof_rows(self) -> Iterator[Row]:
        """Yield rows of whole segments, in which only the proof's share is supervised."""
        return (self._only(EvalSplit.PROOF, *each) for each in self.rows.whole_segments())

    def proof_prompts(self, longest: int, count: int, seed: int) -> list[list[int]]:
        """Sample the distinct prompts of at most ``longest`` tokens, from any turn."""
        distinct = {}
        for row in self.proof_rows():
            for _, prompt in prompts_in(row):
                if len(prompt) <= longest:
                    distinct[prompt.tobytes()] = prompt
        prompts = list(distinct.values())
        order = shuffled(np.arange(len(prompts)), seed, "proof")
        return [prompts[index].tolist() for index in order[:count]]

    def _included(self, split: EvalSplit) -> list[EvalSplit]:
        return [split] if self.divided else [EvalSplit.VALIDATION, EvalSplit.PROOF]

    def _only(self, split: EvalSplit, unit: int, numbers: Sequence[int] | None, row: Row) -> Row:
        """Return the row with nothing supervised in the segments of other splits.

        ``numbers`` say which of the unit's segments the row has, unless it has all.
        """
        if not self.splits:
            return row
        splits = self.splits[unit]
        if numbers is not None:
            splits = [splits[number] for number in numbers]
        # Padding is one more segment. It is listed as SEEN, which is never included.
        kept = np.isin([*splits, EvalSplit.SEEN], self._included(split))
        segments = np.cumsum(row.positions == 0) - 1
        return replace(row, supervised=row.supervised & kept[segments])


def prompts_in(row: Row) -> Iterator[tuple[int, NDArray[np.int64]]]:
    """Yield the number of the segment and the prompt, for each request of the row."""
    segments = np.cumsum(row.positions == 0) - 1
    for start, _ in reply_spans((row.supervised & (row.positions > 0)).tobytes()):
        prompt_length = row.positions[start]
        if prompt_length >= SHORTEST_PROMPT:  # Otherwise it is plain text, with no prompt.
            yield int(segments[start]), row.tokens[start - prompt_length : start]
