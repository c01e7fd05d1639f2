"""What a logged request, or a model's ``generation_config.json``, states of how to sample."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from ds_dflash.data.conversations.column_names import SAMPLING_HOLDER_KEYS, SAMPLING_NAMES, leaf_key
from ds_dflash.data.conversations.fields import Fields, object_in
from ds_dflash.data.conversations.values import has_value
from ds_dflash.terminal import printable

Stated = dict[str, float]
"""Values by their names in vLLM, such as ``top_p``. A ``top_k`` of 0 or -1 means all tokens."""


class _Range(NamedTuple):
    holds: Callable[[float], bool]
    text: str


_ANY_NUMBER = _Range(math.isfinite, "a number")
# These are the values that vLLM accepts.
_RANGES = {
    "temperature": _Range(lambda value: 0 <= value <= 2, "a number from 0 to 2"),
    "top_p": _Range(lambda value: 0 < value <= 1, "a number above 0 and at most 1"),
    "top_k": _Range(
        lambda value: value.is_integer() and -1 <= value < 2**31,
        "a whole number, or 0 or -1 for all tokens",
    ),
}


def checked_value(name: str, value: Any) -> float:
    """Read the value of a setting, which a table may hold as text.

    Raises ``ValueError`` if a server would refuse it. Its message goes after the setting's name.
    """
    number = math.nan
    if not isinstance(value, bool):
        with suppress(ValueError, TypeError, OverflowError):
            number = float(value)
    allowed = _RANGES.get(name, _ANY_NUMBER)
    if not allowed.holds(number):
        # Anything but a number may be the user's text.
        given = "" if math.isnan(number) else f", not {number:g}"
        raise ValueError(f"must be {allowed.text}{given}")
    # Loggers and tables keep 0.7 in 32 bits, which would make it another value than 0.7.
    return int(number) if name == "top_k" else float(f"{number:.6g}")


def read_sampling(fields: Fields) -> tuple[Stated, str | None]:
    """Return what a record states, and what is wrong with it, if anything.

    A record with a bad value states nothing. It stays usable, since a column such as
    ``temperature`` may be about something else.
    """
    stated: Stated = {}
    columns = []
    for column, value in _settings(fields):
        name = SAMPLING_NAMES[leaf_key(column)]
        try:
            stated[name] = checked_value(name, value)
        except ValueError as error:
            return {}, f"its '{printable(column, 60)}' {error}"
        if name in _RANGES:
            columns.append(column)
    for column in columns:
        fields.mark_used(column)
    return stated, None


def _settings(fields: Fields) -> Iterator[tuple[str, Any]]:
    """Yield the dotted name and the value of each sampling setting in a record."""
    for column, cell in fields.cells.items():
        key = leaf_key(column)
        if key in SAMPLING_NAMES:
            yield column, cell
        elif key in SAMPLING_HOLDER_KEYS:
            for name, value in object_in(cell).items():
                if leaf_key(str(name)) in SAMPLING_NAMES and has_value(value):
                    yield f"{column}.{name}", value
