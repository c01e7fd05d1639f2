"""Which piece of each parameter a rank owns under ZeRO. DeepSpeed's private map is read only here."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class Piece:
    """A rank's run of one flattened parameter; it may be empty."""

    name: str
    shape: tuple[int, ...]
    start: int
    """In the parameter."""
    within: slice
    """In the rank's flat fp32 partition."""

    @property
    def size(self) -> int:
        return self.within.stop - self.within.start


def pieces_of(parameters: Sequence[tuple[str, Tensor]]) -> list[Piece]:
    """For one parameter group, after ``deepspeed.initialize``."""
    found = []
    for name, parameter in parameters:
        mapping: Any = parameter._hp_mapping  # type: ignore[attr-defined]
        start, within = 0, slice(0, 0)
        if mapping is not None:
            address = mapping.hp_fragment_address
            start, within = (
                mapping.lp_fragment_address.start,
                slice(address.start, address.start + address.numel),
            )
        found.append(
            Piece(
                name, tuple(parameter.shape), int(start), slice(int(within.start), int(within.stop))
            )
        )
    return found
