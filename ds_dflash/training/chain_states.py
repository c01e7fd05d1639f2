"""Putting a chain's rows together from what the target has computed in its passes."""

from ds_dflash.data.rows.row_set import ChainRows
from ds_dflash.training.payload import Payload


class ChainStates:
    """Keeps each pass's payload until the last row that has tokens of it is complete.

    Those are the latest passes, and the ones before each point where the chain will branch again.
    """

    def __init__(self) -> None:
        self._passes: dict[int, Payload] = {}

    def keep(self, number: int, payload: Payload) -> None:
        """Keep a copy of a pass's payload."""
        self._passes[number] = payload.clone()

    def clear(self) -> None:
        self._passes.clear()

    def fill(self, rows: ChainRows, row: int, payload: Payload) -> None:
        """Fill ``payload`` for one row, and forget the passes that no later row needs."""
        filled = 0
        for number, part in rows.sources(row):
            place = slice(filled, filled + part.stop - part.start)
            sources = self._passes[number].of_tokens(part)
            for destination, source in zip(payload.of_tokens(place), sources, strict=True):
                destination.copy_(source)
            filled = place.stop
        # What an earlier row left in the padding may have been scaled any number of times.
        for padding in payload.of_tokens(slice(filled, None)):
            padding.zero_()
        self._passes = {
            number: kept for number, kept in self._passes.items() if rows.last_rows[number] > row
        }
