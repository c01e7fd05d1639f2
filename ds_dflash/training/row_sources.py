"""Where a trainer's hidden states come from: the target in its own process, or target ranks."""

from typing import Protocol

from ds_dflash.distributed.flow import Endpoint, Flow, Place
from ds_dflash.distributed.rank import Rank
from ds_dflash.distributed.schedule import Item, Schedule
from ds_dflash.training.payload import Payload, new_payload
from ds_dflash.training.setup import Setup
from ds_dflash.training.target_role import TargetRole


class RowSource(Protocol):
    buffer: Payload
    """One of those that ``fetch`` returns, to compile with."""

    def fetch(self, item: Item) -> Payload:
        """What the target makes of a row. It is the caller's until the next call."""


class LocalRows:
    """Each row is computed when it is asked for."""

    def __init__(self, target: TargetRole, rank: Rank) -> None:
        self.target, self.buffer, self._rank = target, target.payload, rank

    def fetch(self, item: Item) -> Payload:
        self._rank.working(f"running the target on {item}")
        self.target.compute(item, None, self.buffer)
        self._rank.working(f"running the drafter on {item}")
        return self.buffer


class RemoteRows:
    """Rows arrive ahead of time, so they must be asked for in the schedule's order."""

    def __init__(self, setup: Setup, schedule: Schedule, end: Endpoint, rank: Rank) -> None:
        ring = [new_payload(setup, rank.device) for _ in range(setup.config.topology.rows_ahead)]
        items = schedule.items(
            setup.topology.drafters.index(end.rank), len(setup.topology.drafters)
        )
        self.buffer, self._flow = (
            ring[0],
            iter(Flow(end, items, [Place(each, each.tensors()) for each in ring])),
        )

    def fetch(self, item: Item) -> Payload:
        arrived, payload = next(self._flow)
        assert arrived == item
        return payload
