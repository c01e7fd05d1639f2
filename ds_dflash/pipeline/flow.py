"""Rows flowing from the target's stages to the drafters, through fixed rings of buffers."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from ds_dflash.pipeline.links import Link, finish
from ds_dflash.pipeline.schedule import Item, Schedule
from ds_dflash.pipeline.topology import Topology

Buffer = TypeVar("Buffer")
Route = list[tuple[int, Tensor]]
"""Tensors, each with the rank that it goes to or comes from."""


@dataclass(frozen=True)
class Endpoint:
    """A rank's place in the pipeline."""

    rank: int
    topology: Topology
    links: dict[int, Link]
    device: torch.device
    waiting: Callable[[str], AbstractContextManager[None]]
    """Wraps every wait for another rank, and is told what the wait is for."""

    def post(self, route: Route) -> list[Any]:
        """Start transfers."""
        return [self.links[rank].post(tensor) for rank, tensor in route]

    def finish(self, transfers: Sequence[Any], purpose: str) -> None:
        """Wait for transfers."""
        with self.waiting(purpose):
            finish(transfers, self.device)


def _receive(
    end: Endpoint, items: Iterator[Item | None], buffers: Sequence[Buffer], route: Callable[[Item, Buffer], Route]
) -> Iterator[Buffer]:
    """One buffer for each item, the reader's until it asks for the next. The others are being filled meanwhile."""
    posted: deque[tuple[Item | None, Buffer, list[Any]]] = deque()

    def oldest() -> Buffer:
        item, buffer, transfers = posted.popleft()
        end.finish(transfers, f"waiting to receive {item}")
        return buffer

    for count, item in enumerate(items):
        buffer = buffers[count % len(buffers)]
        posted.append((item, buffer, [] if item is None else end.post(route(item, buffer))))
        if len(posted) == len(buffers):
            yield oldest()
    while posted:
        yield oldest()


def feed(
    end: Endpoint, schedule: Schedule, buffers: Sequence[Buffer], parts: Callable[[Buffer, int], list[Tensor]]
) -> Iterator[Buffer]:
    """A drafter's rows, in the schedule's order. ``parts`` names the tensors of a buffer that a stage fills."""

    def route(item: Item, buffer: Buffer) -> Route:
        stages = enumerate(end.topology.pipeline_for(item.number))
        return [(rank, tensor) for stage, rank in stages for tensor in parts(buffer, stage)]

    drafters = end.topology.drafters
    return _receive(end, schedule.items(drafters.index(end.rank), len(drafters)), buffers, route)


@dataclass(frozen=True)
class Outputs(Generic[Buffer]):
    """What a stage makes of one row."""

    buffer: Buffer
    for_drafter: list[Tensor]
    stream: Tensor | None
    """For the next stage; the last has none."""


def serve(
    end: Endpoint,
    schedule: Schedule,
    inputs: Sequence[Tensor],
    outputs: Sequence[Outputs[Buffer]],
    work: Callable[[Item, Tensor | None, Outputs[Buffer]], None],
) -> None:
    """Run a target stage over its rows. It gets ahead of its readers by at most its ``outputs``.

    ``inputs`` are buffers for the stream from the stage before; the first stage has none.
    """
    pipeline, stage = end.topology.stage_of(end.rank)
    ranks = end.topology.pipelines[pipeline]

    def items() -> Iterator[Item]:
        return (item for item in schedule.items(pipeline, len(end.topology.pipelines)) if item is not None)

    incoming = _receive(end, items(), inputs, lambda _, buffer: [(ranks[stage - 1], buffer)])
    sent: deque[tuple[list[Any], str]] = deque()
    for count, item in enumerate(items()):
        if len(sent) == len(outputs):
            end.finish(*sent.popleft())
        slot = outputs[count % len(outputs)]
        work(item, next(incoming) if stage > 0 else None, slot)
        route = [] if slot.stream is None else [(ranks[stage + 1], slot.stream)]
        route += [(end.topology.drafter_for(item.number), tensor) for tensor in slot.for_drafter]
        sent.append((end.post(route), f"waiting for {item} to be taken"))
    while sent:
        end.finish(*sent.popleft())
