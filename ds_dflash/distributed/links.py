"""Process groups: one for each role, and one for each pair of ranks between which tensors travel."""

import ctypes
import os
import select
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ds_dflash.distributed.rendezvous import FOREVER, World
from ds_dflash.distributed.topology import Topology
from ds_dflash.torch_private import backend_of

Done = Callable[[], bool]
"""Says whether something that was given to the device is over."""

_NCCL_BLOCKS = 4
"""A transfer takes this many of the GPU's processors from the compute beside it."""
_GPU_POLL_MS = 1


class PeerGone(ConnectionError):
    """The process at the other end of a link has ended."""


@contextmanager
def _blaming(peer: int) -> Iterator[None]:
    try:
        yield
    except ConnectionError:
        raise PeerGone(f"rank {peer} has closed its link") from None


class Link:
    """Carries tensors one way, in order: by NCCL on GPUs, by gloo on CPUs. Its ``line`` carries signals both ways.

    Keep it until every rank is done. NCCL calls a send complete before the network has delivered it, and destroying
    the group then breaks the receiver.
    """

    def __init__(self, world: World, sender: int, receiver: int, device: torch.device) -> None:
        self._sends, self._count, name = world.rank == sender, 0, f"link/{sender}-{receiver}"
        self.line = world.open_line(name, listens=self._sends)
        store, side = dist.PrefixStore(name, world.store), 0 if self._sends else 1
        self.group: Any
        if device.type == "cuda":
            options: Any = dist.ProcessGroupNCCL.Options()
            options.config.max_ctas = _NCCL_BLOCKS
            self.group = dist.ProcessGroupNCCL(store, side, 2, options)
            self.group.set_timeout(FOREVER)
        else:
            self.group = dist.ProcessGroupGloo(store, side, 2, FOREVER)
        # NCCL connects on first use and blocks until the other end does too.
        self.post(torch.zeros(1, device=device)).wait()
        torch.get_device_module(device).synchronize()

    def post(self, tensor: Tensor) -> Any:
        """Start this end's part of the next transfer."""
        self._count += 1
        tag = self._count % 2**30
        return (
            self.group.send([tensor], 1, tag) if self._sends else self.group.recv([tensor], 0, tag)
        )


class Links:
    """A rank's links, by the rank at their other end, and the device on which their transfers run."""

    def __init__(self, links: dict[int, Link], device: torch.device) -> None:
        self._links, self._device, self._on_gpu = links, device, device.type == "cuda"
        self._signals: set[int] = set()
        self._peers = {link.line.fileno(): peer for peer, link in links.items()}
        self._poll = select.poll()
        for descriptor in self._peers:
            self._poll.register(descriptor, select.POLLIN)
        # A transfer waits for the stream that posts it, so this one stays empty. NCCL takes its own from another pool.
        self._posting = (
            torch.cuda.stream(torch.cuda.Stream(device, priority=-1))
            if self._on_gpu
            else nullcontext()
        )

    def signal(self, peer: int) -> None:
        """Say that this end is ready. The two ends take turns, so at most one signal is ever on a line."""
        with _blaming(peer):
            self._links[peer].line.sendall(b"!")

    def listen(self, wait: bool) -> None:
        """Take in the signals that have come. With ``wait``, first sleep until something may have changed."""
        # A GPU finishes work without telling anyone.
        longest_ms = _GPU_POLL_MS if self._on_gpu else None
        for descriptor, _ in self._poll.poll(longest_ms if wait else 0):
            peer = self._peers[descriptor]
            with _blaming(peer):
                if not self._links[peer].line.recv(1):
                    raise ConnectionError
            self._signals.add(peer)

    def take_signal(self, peer: int) -> bool:
        """Whether ``peer`` has signalled since this was last true."""
        found = peer in self._signals
        self._signals.discard(peer)
        return found

    def post(self, peer: int, tensors: Sequence[Tensor]) -> Done:
        """Start transfers now, whatever compute is queued. gloo cannot be asked, so its answer waits for their end."""
        with self._posting:
            transfers = [self._links[peer].post(tensor) for tensor in tensors]

        def done() -> bool:
            while transfers and (not self._on_gpu or transfers[0].is_completed()):
                # Raises if it failed.
                transfers.pop(0).wait()
            return not transfers

        return done

    def mark(self) -> Done:
        """For the compute that has been queued so far."""
        return (
            torch.cuda.current_stream(self._device).record_event().query
            if self._on_gpu
            else lambda: True
        )

    def nccl_error(self) -> str | None:
        """NCCL's reason, if a transfer or a collective has failed. It launches nothing, so any thread may ask."""
        if not self._on_gpu:
            return None
        groups = [
            backend_of(dist.group.WORLD, self._device),
            *(link.group for link in self._links.values()),
        ]
        if all(group.get_error().name == "SUCCESS" for group in groups):
            return None
        # torch gives the reason only to a thread that waits for the failed work, and ends the process a minute later.
        try:
            last_error = ctypes.CDLL("libnccl.so.2").ncclGetLastError
        except OSError:
            return "NCCL error. This build of torch gives the reason only in the rank's log."
        last_error.restype = ctypes.c_char_p
        return f"NCCL error: {last_error(None).decode(errors='replace').strip()}"


def join_role(store: Any, index: int, count: int, device: torch.device) -> None:
    """Make the ranks of one role the default process group."""
    # DeepSpeed takes the drafters for the whole world, and reads these variables as well as the group.
    os.environ.update(
        RANK=str(index), WORLD_SIZE=str(count), LOCAL_RANK="0", DS_ACCELERATOR=device.type
    )
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=index, world_size=count, timeout=FOREVER)


def connect(world: World, topology: Topology, device: torch.device) -> Links:
    """Join this rank's role, and return its links."""
    peers = topology.peers(world.rank)
    join_role(
        dist.PrefixStore(topology.role(world.rank), world.store),
        peers.index(world.rank),
        len(peers),
        device,
    )
    links = {
        receiver if sender == world.rank else sender: Link(world, sender, receiver, device)
        for sender, receiver in topology.pairs()
        if world.rank in (sender, receiver)
    }
    return Links(links, device)
