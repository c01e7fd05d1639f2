"""Process groups: one for each role, and one for each pair of ranks between which tensors travel."""

import os
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ds_dflash.pipeline.rendezvous import FOREVER, World
from ds_dflash.pipeline.topology import Topology

_NCCL_BLOCKS = 4
"""A posted transfer spins on this many of the GPU's processors while it waits, at the cost of the compute beside it."""


class Link:
    """Carries tensors one way, in order: by NCCL on GPUs, by gloo on CPUs."""

    def __init__(self, world: World, sender: int, receiver: int, device: torch.device) -> None:
        self._sends, self._count = world.rank == sender, 0
        store, side = dist.PrefixStore(f"link/{sender}-{receiver}", world.store), 0 if self._sends else 1
        self._group: Any
        if device.type == "cuda":
            options: Any = dist.ProcessGroupNCCL.Options()
            options._timeout = FOREVER
            options.config.max_ctas = _NCCL_BLOCKS
            self._group = dist.ProcessGroupNCCL(store, side, 2, options)
        else:
            self._group = dist.ProcessGroupGloo(store, side, 2, FOREVER)
        # NCCL connects on first use and blocks until the other end does too.
        finish([self.post(torch.zeros(1, device=device))], device)

    def post(self, tensor: Tensor) -> Any:
        """Start this end's part of the next transfer. Leave the tensor alone until it is ``finish``ed."""
        self._count += 1
        tag = self._count % 2**30
        return self._group.send([tensor], 1, tag) if self._sends else self._group.recv([tensor], 0, tag)


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """From the pool of high priority, so that it is never the stream of a link, which NCCL takes from the other."""
    return torch.cuda.Stream(device, priority=-1)


def finish(transfers: Sequence[Any], device: torch.device) -> None:
    """Block until the transfers are over, but not until the compute that was queued after them is."""
    aside = _side_stream(device) if device.type == "cuda" else None
    if aside is None:
        for transfer in transfers:
            transfer.wait()
        return
    with torch.cuda.stream(aside):
        for transfer in transfers:
            transfer.wait()
    aside.synchronize()


def connect(world: World, topology: Topology, device: torch.device) -> dict[int, Link]:
    """Make this rank's role the default process group, and return its links by the rank at their other end."""
    peers = topology.peers(world.rank)
    # DeepSpeed takes the drafters for the whole world, and reads these variables as well as the group.
    os.environ.update(RANK=str(peers.index(world.rank)), WORLD_SIZE=str(len(peers)), LOCAL_RANK="0")
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        store=dist.PrefixStore(topology.role(world.rank), world.store),
        rank=peers.index(world.rank),
        world_size=len(peers),
        timeout=FOREVER,
    )
    return {
        receiver if sender == world.rank else sender: Link(world, sender, receiver, device)
        for sender, receiver in topology.pairs()
        if world.rank in (sender, receiver)
    }
