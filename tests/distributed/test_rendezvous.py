"""Whoever else connects to a rank's sockets at start-up, such as a health probe, is ignored."""

import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch
import torch.distributed as dist

from ds_dflash.distributed.launch import Launch
from ds_dflash.distributed.links import Link
from ds_dflash.distributed.rendezvous import World
from ds_dflash.run.through_launcher import free_port

PATIENCE_S = 60


def reset(stray):
    stray.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    stray.close()


STRAYS = {
    "silent": lambda stray: None,
    "closed": socket.socket.close,
    "reset": reset,
    "a signal": lambda stray: stray.sendall(b"!"),
    "a request": lambda stray: stray.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"),
}


@pytest.mark.parametrize("kinds", [*([kind] for kind in STRAYS), 4 * list(STRAYS)], ids=[*STRAYS, "several"])
def test_strays_at_the_store_and_at_a_line_are_ignored(kinds):
    port = free_port()
    first, second = (Launch(rank=rank, ranks=2, local_rank=rank, local_ranks=2, port=port) for rank in range(2))
    with ThreadPoolExecutor(2) as pool, ExitStack() as strays:

        def visit(address):
            for kind in kinds:
                STRAYS[kind](strays.enter_context(socket.create_connection(address)))

        joining = pool.submit(World, first, PATIENCE_S)
        # This waits until the store listens.
        dist.TCPStore("127.0.0.1", port)
        visit(("127.0.0.1", port))
        world = World(second, PATIENCE_S)
        linking = pool.submit(Link, joining.result(), 0, 1, torch.device("cpu"))
        visit(tuple(world.get("socket/link/0-1")[:2]))
        receiver = Link(world, 0, 1, torch.device("cpu"))
        sender = linking.result(PATIENCE_S)
        with sender.socket, receiver.socket:
            for one, other in ((sender, receiver), (receiver, sender)):
                other.socket.settimeout(PATIENCE_S)
                one.socket.sendall(b"?")
                assert other.socket.recv(64) == b"?"
