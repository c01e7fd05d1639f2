"""Which piece of each parameter a rank owns under ZeRO.

Only this file reads DeepSpeed's private ``_hp_mapping``. There, ``lp`` is the model's low-precision
parameter, and ``hp`` the rank's high-precision (fp32) partition.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class Piece:
    """A rank's contiguous part of one flattened parameter. It may be empty."""

    name: str
    shape: tuple[int, ...]
    start: int
    """Its offset in the parameter."""
    within: slice
    """Its place in the rank's flat fp32 partition."""

    @property
    def size(self) -> int:
        return self.within.stop - self.within.start


def pieces_of(parameters: Sequence[tuple[str, Tensor]]) -> list[Piece]:
    """This rank's pieces of one parameter group, after ``deepspeed.initialize``."""
    pieces = []
    for name, parameter in parameters:
        mapping: Any = parameter._hp_mapping  # type: ignore[attr-defined]
        start = 0
        within = slice(0, 0)
        if mapping is not None:
            start = int(mapping.lp_fragment_address.start)
            address = mapping.hp_fragment_address
            within = slice(int(address.start), int(address.start + address.numel))
        pieces.append(Piece(name, tuple(parameter.shape), start, within))
    return pieces
