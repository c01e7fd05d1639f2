"""Passing rows through the target's stages to the drafters, in fixed rings of buffers.

An NCCL transfer that is *posted* (started, without waiting for it) before its other end is ready
spins on the GPU, and holds up whatever waits for the device. So the two ends shake hands first:

1. The sender offers a row, once the GPU has computed it and the sender's last transfer is over.
2. The receiver accepts, once the GPU is done with the buffer for the row. It posts its receive.
3. The sender posts its send.

A sender has one offer out at a time, and makes them in the schedule's order. So the only transfer
that can be ahead of an accepted send comes from the stage before, and the first stage has none:
a posted receive always ends.

In a chain, a pass may complete no row, and a row may need no pass; see routing.py. Such a task has
no transfer on one side, but takes its turn in the ring like any other.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import tee
from typing import Generic, TypeVar

from torch import Tensor

from ds_dflash.distributed.links import Done, Links
from ds_dflash.distributed.routing import Task
from ds_dflash.distributed.schedule import Schedule
from ds_dflash.distributed.topology import Topology

Buffer = TypeVar("Buffer")


@dataclass(frozen=True)
class Endpoint:
    """A rank's end of its links."""

    rank: int
    topology: Topology
    links: Links
    waiting: Callable[[str], AbstractContextManager[None]]
    """Wraps every wait for another rank, and is told what the wait is for."""


@dataclass(frozen=True)
class Place(Generic[Buffer]):
    """One place in a rank's ring. It holds one row at a time, and is then used for a later one.

    ``buffer`` is what the caller works on. The previous rank fills the ``incoming`` tensors, and
    the next rank gets the ``outgoing`` ones.
    """

    buffer: Buffer
    incoming: Sequence[Tensor] = ()
    outgoing: Sequence[Tensor] = ()


@dataclass
class _Incoming(Generic[Buffer]):
    """A row that has a place, and that the caller has not had yet."""

    task: Task
    place: Place[Buffer]
    sender: int | None
    """None if nothing is to be received."""
    received: Done | None = None
    """Says whether the receive has ended. None until it is posted."""


@dataclass
class _Outgoing(Generic[Buffer]):
    """A row that the caller is done with. Its place is free once it is computed and sent."""

    task: Task | None
    """None for a place that has held no row yet."""
    place: Place[Buffer]
    computed: Done
    offered: bool = False
    sent: Done | None = None
    """Says whether the send has ended. None until it is posted."""


class Flow(Generic[Buffer]):
    """Iterates once over a rank's tasks. A result is sent on when the caller asks for more."""

    def __init__(
        self, end: Endpoint, tasks: Iterable[Task], places: Sequence[Place[Buffer]]
    ) -> None:
        self._end = end
        self._links = end.links
        self._tasks, self._unplaced = tee(tasks)
        self._incoming: deque[_Incoming[Buffer]] = deque()
        # The device may still be writing to buffers that are new, or that served before.
        self._outgoing = deque(_Outgoing(None, place, end.links.mark()) for place in places)

    def __iter__(self) -> Iterator[tuple[Task, Buffer]]:
        for task in self._tasks:
            item = task.item
            receives = (self._incoming or self._outgoing)[0].place.incoming
            self._wait(
                self._may_begin,
                f"waiting to receive {item}" if receives else f"waiting for room for {item}",
            )
            place = self._incoming.popleft().place
            yield task, place.buffer
            self._outgoing.append(_Outgoing(task, place, self._links.mark()))
        self._wait(lambda: not self._outgoing, "waiting for its last rows to be taken")

    def poll(self, wait: bool = False) -> None:
        """Advance the transfers. A sender must call it often, as a receive spins until then."""
        self._links.listen(wait)
        while self._outgoing and self._send(self._outgoing[0]):
            place = self._outgoing.popleft().place
            task = next(self._unplaced, None)
            if task is not None:
                sender = self._end.topology.sender_for(self._end.rank, task)
                self._incoming.append(_Incoming(task, place, sender))
        for row in self._incoming:
            if row.sender is not None and row.received is None:
                self._accept(row, row.sender)

    def _send(self, row: _Outgoing[Buffer]) -> bool:
        """Offer the row, and send it once it is accepted. Returns whether its place is free."""
        if not row.computed():
            return False
        if row.task is None or not row.place.outgoing:
            return True
        receiver = self._end.topology.receiver_for(self._end.rank, row.task)
        if receiver is None:
            return True
        if not row.offered:
            row.offered = True
            self._links.signal(receiver)
        if row.sent is None and self._links.take_signal(receiver):
            row.sent = self._links.post(receiver, row.place.outgoing)
        return row.sent is not None and row.sent()

    def _accept(self, row: _Incoming[Buffer], sender: int) -> None:
        if self._links.take_signal(sender):
            # In this order, since posting may block until the sender has posted too.
            self._links.signal(sender)
            row.received = self._links.post(sender, row.place.incoming)

    def _may_begin(self) -> bool:
        """Whether the caller may have the next row."""
        # A host that ran further ahead of its GPU would block in a CUDA call, and miss offers.
        if not self._incoming or (len(self._outgoing) > 1 and not self._outgoing[-2].computed()):
            return False
        row = self._incoming[0]
        return row.sender is None or (row.received is not None and row.received())

    def _wait(self, condition: Callable[[], bool], purpose: str) -> None:
        with self._end.waiting(purpose):
            self.poll()
            while not condition():
                self.poll(wait=True)
            self.poll()


def serve(
    end: Endpoint,
    schedule: Schedule,
    places: Sequence[Place[Buffer]],
    work: Callable[[Task, Buffer, Callable[[], None]], object],
    barrier: Callable[[int], None],
) -> None:
    """The loop of a target rank. ``work`` gets a task, its buffer, and ``Flow.poll``.

    A stage runs ahead across steps, as far as its ``places`` allow, but it waits at the ``barrier``
    before each evaluation. If it failed on a held-out row before the drafters had copied that
    step's state for a checkpoint, the step would be lost.
    """
    pipeline, _ = end.topology.stage_of(end.rank)
    for evaluated, tasks in schedule.intervals(pipeline, len(end.topology.pipelines)):
        if evaluated is not None:
            with end.waiting(f"waiting for the drafters to finish step {evaluated}"):
                barrier(evaluated)
        flow = Flow(end, tasks, places)
        for task, buffer in flow:
            work(task, buffer, flow.poll)
