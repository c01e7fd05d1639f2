"""A seeded sample of a stream of unknown length."""

import random
from typing import Generic, TypeVar

_Item = TypeVar("_Item")
_SIZE = 256


class Reservoir(Generic[_Item]):
    """All that is offered is equally likely to be among its ``items``."""

    def __init__(self) -> None:
        self.items: list[_Item] = []
        self._offered = 0
        self._rng = random.Random(0)

    def offer(self, item: _Item) -> None:
        self._offered += 1
        if self._offered <= _SIZE:
            self.items.append(item)
            return
        place = self._rng.randrange(self._offered)
        if place < _SIZE:
            self.items[place] = item
