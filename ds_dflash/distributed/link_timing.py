"""Timing the links and the drafters' gradient exchange, at start-up."""

import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ds_dflash.distributed.connecting import (
    TIMEOUT_KEY,
    describe_group,
    describe_link,
    sum_over_role,
)
from ds_dflash.distributed.links import Links
from ds_dflash.distributed.rank_state import RankState
from ds_dflash.distributed.topology import Pair

_TRANSFERS = 6
_GROWTH = 8
_MIN_BYTES = 1 << 18
_MAX_BYTES = {"cuda": 1 << 27, "cpu": 1 << 22}
"""On a GPU, this is near the size of a row's hidden states."""
_ALL_LINKS_S = 2.0
_MIN_TRANSFER_S = 0.002
"""A shorter transfer would time little but the message that starts it."""
_MAX_TRANSFER_S = 0.1


class LinkTimer:
    """Measures bytes a second. Each call is a collective of all ranks, and all get its result.

    Only one group is timed at once, since links that share a network card would slow each other.
    """

    def __init__(self, state: RankState, links: Links, device: torch.device) -> None:
        self._state = state
        self._world = state.world
        self._links = links
        self._device = device

    def time_links(self, key: str, pairs: Sequence[Pair]) -> dict[Pair, float]:
        """The rate of each link. A ``key`` can be used only once in a job."""
        if not pairs:
            return {}
        share_s = _ALL_LINKS_S / len(pairs) / _TRANSFERS
        transfer_s = min(max(share_s, _MIN_TRANSFER_S), _MAX_TRANSFER_S)
        buffer = self._begin(key)
        rates = {}
        for pair in pairs:
            sender, receiver = pair
            name = f"{key}/{sender}-{receiver}"
            if self._world.rank in pair:
                what = describe_link(pair, self._world.members)
                link = self._links[receiver if self._world.rank == sender else sender]
                # The receiver keeps the time, since a send is complete before it is delivered.
                self._take_part(name, what, receiver, link.transfer, buffer, transfer_s)
            rates[pair] = self._await_rate(name)
        return rates

    def time_gradients(self, drafters: Sequence[int]) -> float:
        """The rate at which a tensor is summed over the drafter ranks."""
        key = "gradients"
        buffer = self._begin(key)
        if self._world.rank in drafters:
            what = describe_group(drafters, self._world.members)
            self._take_part(key, what, drafters[0], sum_over_role, buffer, _MAX_TRANSFER_S)
        return self._await_rate(key)

    def _begin(self, key: str) -> Tensor:
        """Return a buffer, once every rank has one."""
        self._state.waiting("waiting for the other ranks to connect")
        buffer = torch.zeros(_MAX_BYTES[self._device.type] // 4, device=self._device)
        torch.get_device_module(self._device).synchronize()
        self._world.gather(f"timing/{key}")  # a barrier
        return buffer

    def _take_part(
        self,
        key: str,
        what: str,
        timekeeper: int,
        move: Callable[[Tensor], None],
        buffer: Tensor,
        transfer_s: float,
    ) -> None:
        """Move ever more of the buffer, but no more than should take ``transfer_s``.

        The timekeeper announces each size after it has started its clock. So a delay can only make
        a transfer seem slower, and the best rate is the truest.
        """
        world = self._world
        self._state.working(f"timing {what}", TIMEOUT_KEY)
        if world.rank != timekeeper:
            for number in range(_TRANSFERS):
                move(buffer[: world.get(f"elements/{key}/{number}")])
            # Until then, a failure is this group's.
            world.get(f"rate/{key}")
            return
        size = _MIN_BYTES
        best = 0.0
        for number in range(_TRANSFERS):
            part = buffer[: size // buffer.itemsize]
            started = time.perf_counter()
            world.put(f"elements/{key}/{number}", len(part))
            move(part)
            best = max(best, part.nbytes / (time.perf_counter() - started))
            affordable = int(best * transfer_s) // _MIN_BYTES * _MIN_BYTES
            size = max(min(affordable, size * _GROWTH, buffer.nbytes), _MIN_BYTES)
        world.put(f"rate/{key}", best)

    def _await_rate(self, key: str) -> float:
        self._state.waiting("waiting for the other ranks to time their links")
        return self._world.get(f"rate/{key}")
