"""Process groups: one for each role, and one for each pair of ranks that exchange tensors."""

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
from ds_dflash.torch_private import backend_of

Done = Callable[[], bool]
"""Says whether something that was given to the device is over."""

_NCCL_BLOCKS = 4
"""A transfer takes this many of the GPU's streaming multiprocessors from the compute beside it."""
_GPU_POLL_MS = 1


class PeerGone(ConnectionError):
    """The process at the other end of a link has ended."""


@contextmanager
def _peer_may_be_gone(peer: int) -> Iterator[None]:
    try:
        yield
    except ConnectionError:
        raise PeerGone(f"rank {peer} has closed its link") from None


class Link:
    """Carries tensors one way, in order: by NCCL on GPUs, by gloo on CPUs.

    Its ``socket`` carries the signals of ``flow.py``'s handshake both ways. Keep a link until every
    rank is done. NCCL calls a send complete before the network has delivered it, and destroying the
    group then breaks the receiver.
    """

    def __init__(self, world: World, sender: int, receiver: int, device: torch.device) -> None:
        self._sends = world.rank == sender
        self._count = 0
        name = f"link/{sender}-{receiver}"
        self.socket = world.open_socket(name, listens=self._sends)
        store = dist.PrefixStore(name, world.store)
        side = 0 if self._sends else 1
        self.group: Any
        if device.type == "cuda":
            options: Any = dist.ProcessGroupNCCL.Options()
            options.config.max_ctas = _NCCL_BLOCKS
            self.group = dist.ProcessGroupNCCL(store, side, 2, options)
            self.group.set_timeout(FOREVER)
        else:
            self.group = dist.ProcessGroupGloo(store, side, 2, FOREVER)

    def post(self, tensor: Tensor) -> Any:
        """Start this end's part of the next transfer."""
        self._count += 1
        tag = self._count % 2**30
        return (
            self.group.send([tensor], 1, tag) if self._sends else self.group.recv([tensor], 0, tag)
        )

    def transfer(self, tensor: Tensor) -> None:
        """Do this end's part of the next transfer, and wait until the device is done."""
        self.post(tensor).wait()
        torch.get_device_module(tensor.device).synchronize()


class Links:
    """A rank's links, by the rank at their other end."""

    def __init__(self, device: torch.device) -> None:
        self._links: dict[int, Link] = {}
        self._device = device
        self._on_gpu = device.type == "cuda"
        self._signals: set[int] = set()
        self._peers: dict[int, int] = {}
        self._poll = select.poll()
        # A transfer waits for the stream that posts it, so this one stays empty. It has a high
        # priority because NCCL takes its own streams from torch's pool of low-priority ones.
        self._posting = (
            torch.cuda.stream(torch.cuda.Stream(device, priority=-1))
            if self._on_gpu
            else nullcontext()
        )

    def __getitem__(self, peer: int) -> Link:
        return self._links[peer]

    def add(self, peer: int, link: Link) -> None:
        # It is a new dict, since the watchdog's thread may be going through the old one.
        self._links = self._links | {peer: link}
        self._peers[link.socket.fileno()] = peer
        self._poll.register(link.socket, select.POLLIN)

    def signal(self, peer: int) -> None:
        """Signal that this end is ready. The ends take turns, so at most one signal is unread."""
        with _peer_may_be_gone(peer):
            self._links[peer].socket.sendall(b"!")

    def listen(self, wait: bool) -> None:
        """Read the signals that have come. With ``wait``, sleep until there may be news."""
        # A GPU finishes work without telling anyone.
        longest_ms = _GPU_POLL_MS if self._on_gpu else None
        for descriptor, _ in self._poll.poll(longest_ms if wait else 0):
            peer = self._peers[descriptor]
            with _peer_may_be_gone(peer):
                if not self._links[peer].socket.recv(1):
                    raise ConnectionError
            self._signals.add(peer)

    def take_signal(self, peer: int) -> bool:
        """Whether ``peer`` has signalled since this was last true."""
        found = peer in self._signals
        self._signals.discard(peer)
        return found

    def post(self, peer: int, tensors: Sequence[Tensor]) -> Done:
        """Start transfers now, whatever compute is queued.

        gloo cannot be polled, so on a CPU the returned function waits for their end.
        """
        with self._posting:
            transfers = [self._links[peer].post(tensor) for tensor in tensors]

        def done() -> bool:
            while transfers and (not self._on_gpu or transfers[0].is_completed()):
                # Raises if it failed.
                transfers.pop(0).wait()
            return not transfers

        return done

    def mark(self) -> Done:
        """A function that says whether the compute that is queued now has finished."""
        return (
            torch.cuda.current_stream(self._device).record_event().query
            if self._on_gpu
            else lambda: True
        )

    def nccl_error(self) -> str | None:
        """NCCL's reason, if a transfer or a collective has failed. Any thread may ask."""
        if not self._on_gpu:
            return None
        groups = [
            backend_of(dist.group.WORLD, self._device),
            *(link.group for link in self._links.values()),
        ]
        if all(group.get_error().name == "SUCCESS" for group in groups):
            return None
        # torch gives the reason only to a thread that waits for the failed work, and ends the
        # process a minute later.
        try:
            last_error = ctypes.CDLL("libnccl.so.2").ncclGetLastError
        except OSError:
            return "NCCL error. This build of torch gives the reason only in the rank's log."
        last_error.restype = ctypes.c_char_p
        return f"NCCL error: {last_error(None).decode(errors='replace').strip()}"


def join_role(store: Any, index: int, count: int, device: torch.device) -> None:
    """Make the ``count`` ranks of one role the default process group. This is number ``index``."""
    # DeepSpeed takes the drafters for the whole world, and reads these variables too.
    os.environ.update(
        RANK=str(index), WORLD_SIZE=str(count), LOCAL_RANK="0", DS_ACCELERATOR=device.type
    )
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=index, world_size=count, timeout=FOREVER)
