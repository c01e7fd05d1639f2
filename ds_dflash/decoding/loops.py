"""Finds where a response has fallen into a loop, that is, repeats one passage token for token.

A response is looked at only at fixed lengths. So the result depends on its tokens alone, whether
they come one by one or all at once.
"""

from collections.abc import Sequence
from typing import NamedTuple

MIN_REPEATED_TOKENS = 1024
"""The repeats must be this long in all, which those of a table or a list of zeros seldom are."""
MIN_REPEATS = 2
"""A single copy of a long passage may be meant, as of code that was drafted in the reasoning."""
MAX_PERIOD = 2048
"""The longest passage that is looked for."""
CHECK_EVERY = 256


class Loop(NamedTuple):
    """Two places in a response's tokens."""

    first_end: int
    """Where the passage's first occurrence ends, and the repeats begin."""
    found_at: int
    """Where the repeats had become long enough to tell."""


def first_loop(tokens: Sequence[int], start: int = 0, checked: int = 0) -> Loop | None:
    """Find the first loop of the response ``tokens[start:]``.

    The response's first ``checked`` tokens are known to have none.
    """
    next_check = start + (checked // CHECK_EVERY + 1) * CHECK_EVERY
    for end in range(next_check, len(tokens) + 1, CHECK_EVERY):
        loop = loop_at(tokens, end, start)
        if loop:
            return loop
    return None


def loop_at(tokens: Sequence[int], end: int, start: int = 0) -> Loop | None:
    """Return the loop that ``tokens[start:end]`` ends in, if there is one."""
    length = end - start
    longest_period = min(MAX_PERIOD, length - MIN_REPEATED_TOKENS, length // (MIN_REPEATS + 1))
    for period in range(1, longest_period + 1):
        # This rules out most periods at little cost.
        if tokens[end - 1] != tokens[end - 1 - period]:
            continue
        first_end = end - max(MIN_REPEATED_TOKENS, MIN_REPEATS * period)
        if any(tokens[index] != tokens[index - period] for index in range(first_end, end)):
            continue
        while first_end > start + period:
            if tokens[first_end - 1] != tokens[first_end - 1 - period]:
                break
            first_end -= 1
        return Loop(first_end, end)
    return None
