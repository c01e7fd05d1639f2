"""Rows flowing through the target's stages to the drafters, in fixed rings of buffers.

A transfer that is posted before its other end is ready spins on the GPU, and holds up whatever waits for the device.
So each is agreed on first:

1. The sender offers a row, once the device has computed it and the sender's last transfer is over.
2. The receiver accepts, once the device is done with the buffer that the row goes into. It posts its receive.
3. The sender posts its send.

A sender has one offer out at a time, and makes them in the schedule's order. So the only transfer that can be ahead of
an accepted send comes from the stage before, and the first stage has none: a posted receive always ends.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import tee
from typing import Generic, TypeVar

from torch import Tensor

from ds_dflash.distributed.links import Done, Links
from ds_dflash.distributed.schedule import Item, Schedule
from ds_dflash.distributed.topology import Topology

Buffer = TypeVar("Buffer")


@dataclass(frozen=True)
class Endpoint:
    rank: int
    topology: Topology
    links: Links
    waiting: Callable[[str], AbstractContextManager[None]]
    """Wraps every wait for another rank, and is told what the wait is for."""


@dataclass(frozen=True)
class Place(Generic[Buffer]):
    """Room for one row, with the tensors that the rank before fills and those that the rank after gets."""

    buffer: Buffer
    incoming: Sequence[Tensor] = ()
    outgoing: Sequence[Tensor] = ()


@dataclass
class _Coming(Generic[Buffer]):
    item: Item
    place: Place[Buffer]
    received: Done | None = None


@dataclass
class _Leaving(Generic[Buffer]):
    item: Item | None
    """None for a place that has held no row yet."""
    place: Place[Buffer]
    computed: Done
    offered: bool = False
    sent: Done | None = None


class Flow(Generic[Buffer]):
    """Iterate once over a rank's rows. Each is the reader's until it asks for the next, and then travels on."""

    def __init__(
        self, end: Endpoint, items: Iterable[Item], places: Sequence[Place[Buffer]]
    ) -> None:
        self._end, self._links = end, end.links
        self._items, self._unplaced = tee(items)
        self._coming: deque[_Coming[Buffer]] = deque()
        # The device may still be writing to buffers that are new, or that served before.
        self._leaving = deque(_Leaving(None, place, end.links.mark()) for place in places)

    def __iter__(self) -> Iterator[tuple[Item, Buffer]]:
        for item in self._items:
            receives = (self._coming or self._leaving)[0].place.incoming
            self._wait(
                self._may_begin,
                f"waiting to receive {item}" if receives else f"waiting for room for {item}",
            )
            place = self._coming.popleft().place
            yield item, place.buffer
            self._leaving.append(_Leaving(item, place, self._links.mark()))
        self._wait(lambda: not self._leaving, "waiting for its last rows to be taken")

    def attend(self, wait: bool = False) -> None:
        """Move transfers on. A sender must call it often while it works, since an accepted offer spins until then."""
        self._links.listen(wait)
        while self._leaving and self._send(self._leaving[0]):
            place = self._leaving.popleft().place
            if (item := next(self._unplaced, None)) is not None:
                self._coming.append(_Coming(item, place))
        for row in self._coming:
            if row.place.incoming and row.received is None:
                self._accept(row)

    def _send(self, row: _Leaving[Buffer]) -> bool:
        """Returns whether its place is free again."""
        if not row.computed():
            return False
        if row.item is None or not row.place.outgoing:
            return True
        receiver = self._end.topology.receiver_for(self._end.rank, row.item.number)
        if not row.offered:
            row.offered = True
            self._links.signal(receiver)
        if row.sent is None and self._links.take_signal(receiver):
            row.sent = self._links.post(receiver, row.place.outgoing)
        return row.sent is not None and row.sent()

    def _accept(self, row: _Coming[Buffer]) -> None:
        sender = self._end.topology.sender_for(self._end.rank, row.item.number)
        if self._links.take_signal(sender):
            # In this order, since posting may block until the sender has posted too.
            self._links.signal(sender)
            row.received = self._links.post(sender, row.place.incoming)

    def _may_begin(self) -> bool:
        # A host that ran further ahead of its GPU would wait in some CUDA call, and take no offers meanwhile.
        if not self._coming or (len(self._leaving) > 1 and not self._leaving[-2].computed()):
            return False
        row = self._coming[0]
        return not row.place.incoming or (row.received is not None and row.received())

    def _wait(self, condition: Callable[[], bool], purpose: str) -> None:
        with self._end.waiting(purpose):
            self.attend()
            while not condition():
                self.attend(wait=True)
            self.attend()


def serve(
    end: Endpoint,
    schedule: Schedule,
    places: Sequence[Place[Buffer]],
    work: Callable[[Item, Buffer, Callable[[], None]], object],
    meet: Callable[[int], None],
) -> None:
    """The target loop. ``work`` gets a row, its buffer and ``attend``.

    A stage runs ahead across steps, as far as its ``places`` allow, but it ``meet``s the drafters before each
    evaluation: if it failed on a held-out row before they had copied that step's state, the step would be lost.
    """
    pipeline, _ = end.topology.stage_of(end.rank)
    for evaluated, items in schedule.stretches(pipeline, len(end.topology.pipelines)):
        if evaluated is not None:
            with end.waiting(f"waiting for the drafters to finish step {evaluated}"):
                meet(evaluated)
        flow = Flow(end, items, places)
        for item, buffer in flow:
            work(item, buffer, flow.attend)
