"""Connecting a job's ranks, so that a connection which fails or hangs is named."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from ds_dflash.distributed.links import Link, Links, join_role
from ds_dflash.distributed.rank_state import RankState
from ds_dflash.distributed.topology import Pair, Topology
from ds_dflash.distributed.verdict import Member

TIMEOUT_KEY = "failure.connect_timeout_s"


class Connections:
    """A rank's process groups. They last until the job ends on all ranks."""

    def __init__(self, state: RankState, device: torch.device) -> None:
        self._state = state
        self._world = state.world
        self._device = device
        self._links: Links | None = None
        self._pairs: set[Pair] = set()

    @property
    def has_role(self) -> bool:
        """Whether the ranks of this one's role are the default process group."""
        return self._links is not None

    def missing(self, topology: Topology) -> list[Pair]:
        """The links that the job lacks so far, between any ranks."""
        return [pair for pair in topology.pairs() if pair not in self._pairs]

    def connect(self, topology: Topology) -> Links:
        """Make the groups that are missing. It is a collective, and no transfer may be under way.

        NCCL connects on first use, and blocks until the other ranks do too. So each group moves one
        number now, and all ranks take the groups in the same order.
        """
        links = self._links or self._join_role(topology)
        for pair in self.missing(topology):
            if self._world.rank in pair:
                self._open_link(links, *pair)
            self._pairs.add(pair)
        return links

    def nccl_error(self) -> str | None:
        """NCCL's reason, if a group has failed, even while connecting. Any thread may ask."""
        return self._links.nccl_error() if self._links else None

    def _join_role(self, topology: Topology) -> Links:
        """Returns this rank's links, of which there are none yet."""
        world = self._world
        peers = topology.peers(world.rank)
        role = topology.role(world.rank)
        with self._together(role, describe_group(peers, world.members), peers):
            store = dist.PrefixStore(role, world.store)
            join_role(store, peers.index(world.rank), len(peers), self._device)
            self._links = Links(self._device)
            # Target ranks never use their group.
            if world.rank in topology.drafters and len(peers) > 1:
                sum_over_role(torch.zeros(1, device=self._device))
        return self._links

    def _open_link(self, links: Links, sender: int, receiver: int) -> None:
        world = self._world
        pair = (sender, receiver)
        with self._together(f"{sender}-{receiver}", describe_link(pair, world.members), pair):
            link = Link(world, sender, receiver, self._device)
            links.add(receiver if world.rank == sender else sender, link)
            link.transfer(torch.zeros(1, device=self._device))

    @contextmanager
    def _together(self, key: str, what: str, ranks: Sequence[int]) -> Iterator[None]:
        """Wrap the connecting of these ranks, which begin and end it together.

        The time limit starts once all have come, or a rank would be blamed for its peer's earlier
        link. And a sender stays until its receiver is done, or the failure of this link would be
        laid to its next.
        """
        self._state.waiting(f"waiting to connect {what}")
        self._meet(f"connecting/{key}", ranks)
        self._state.working(f"connecting {what}", TIMEOUT_KEY)
        yield
        self._meet(f"connected/{key}", ranks)
        self._state.waiting("waiting for the other ranks to connect")

    def _meet(self, key: str, ranks: Sequence[int]) -> None:
        self._world.put(f"{key}/{self._world.rank}", None)
        for rank in ranks:
            self._world.get(f"{key}/{rank}")


def sum_over_role(tensor: Tensor) -> None:
    """Sum a tensor over the ranks of this one's role, and wait until the device is done."""
    dist.all_reduce(tensor)
    torch.get_device_module(tensor.device).synchronize()


def describe_link(pair: Pair, members: Sequence[Member]) -> str:
    sender, receiver = (f"rank {rank} on {members[rank].host}" for rank in pair)
    return f"the link from {sender} to {receiver}"


def describe_group(ranks: Sequence[int], members: Sequence[Member]) -> str:
    by_host: dict[str, list[int]] = {}
    for rank in sorted(ranks):
        by_host.setdefault(members[rank].host, []).append(rank)
    parts = " and ".join(f"{on_host} on {host}" for host, on_host in by_host.items())
    return f"the group of ranks {parts}"
