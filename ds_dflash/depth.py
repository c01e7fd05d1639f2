"""The ranges of depth by which accepted lengths are reported.

The *depth* of an anchor is the number of tokens before it: the prompt, and the response so far.
"""

from bisect import bisect_right
from collections.abc import Iterable

DEPTH_EDGES = (0, *(2**power for power in range(9, 21)))
"""The first depth of each range: 0, 512, 1,024, and so on by doubling. The last has no end."""


def depth_ranges(depths: Iterable[int]) -> list[int]:
    """Return the index in ``DEPTH_EDGES`` of each depth's range."""
    return [bisect_right(DEPTH_EDGES, depth) - 1 for depth in depths]
