"""Tokenising in worker processes: rows on the way there, and their segments on the way back, as JSON values."""

from array import array
from collections.abc import Generator, Iterable
from contextlib import closing
from functools import partial
from typing import Any

from ds_dflash.data.conversations.conversation import BadRow, Conversation
from ds_dflash.data.rows.growing_chat import Segment
from ds_dflash.data.rows.segments import Segmenter, Tokenised
from ds_dflash.data.rows.workers import in_parallel

_Numbered = tuple[int, dict[str, Any]]


def tokenise_on_every_core(
    segmenter: Segmenter, rows: Iterable[tuple[int, Conversation | BadRow]]
) -> Generator[tuple[int, Tokenised | BadRow]]:
    """One result for each row, in order, with the number that came with the row. Closing it ends the workers."""
    with closing(in_parallel(partial(_tokenise, segmenter), ((number, vars(row)) for number, row in rows))) as results:
        for number, fields in results:
            if "reason" in fields:
                yield number, BadRow(**fields)
            else:
                yield number, Tokenised(**fields | {"segments": [_from_hex(*texts) for texts in fields["segments"]]})


def _tokenise(segmenter: Segmenter, numbered: _Numbered) -> _Numbered:
    number, fields = numbered
    result = segmenter.tokenise_row(BadRow(**fields) if "reason" in fields else Conversation(**fields))
    if isinstance(result, BadRow):
        return number, vars(result)
    return number, vars(result) | {"segments": [_as_hex(segment) for segment in result.segments]}


def _as_hex(segment: Segment) -> tuple[str, str]:
    """Lists of numbers would cost the one process that takes all results several times as much."""
    return array("I", segment.tokens).tobytes().hex(), segment.supervised.hex()


def _from_hex(tokens: str, supervised: str) -> Segment:
    return Segment(array("I", bytes.fromhex(tokens)), bytes.fromhex(supervised))
