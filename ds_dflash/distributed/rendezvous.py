"""Ranks finding each other, and small exchanges between them through one key-value store."""

import contextlib
import copy
import ipaddress
import json
import os
import selectors
import socket
import time
import uuid
from collections.abc import Iterator
from dataclasses import asdict
from datetime import timedelta
from typing import Any

import psutil
import torch.distributed as dist

from ds_dflash.distributed.launch import Launch
from ds_dflash.distributed.verdict import Member
from ds_dflash.errors import UserError

FOREVER = timedelta(days=14)
"""For NCCL's and gloo's own timeouts. The watchdog gives up first, as it can name the culprit."""
_POLL_S = 0.1
_ABANDON_TIMEOUT_S = 20
_PORT_KEY = "ds_dflash/port"
"""Where rank 0 leaves the port of our store, in the store of torchrun's agent."""


class World:
    """All ranks of the job. Rank 0 hosts the store, so it must leave last."""

    def __init__(self, launch: Launch, timeout_s: float) -> None:
        self.launch = launch
        self.rank = launch.rank
        self._key_prefix = ""
        self.store = _open(launch, timeout_s)
        try:
            self.side_store = dist.TCPStore(
                _address(launch), self.store.port, timeout=timedelta(seconds=timeout_s)
            )
            """The heartbeat's own connection, since a blocking call holds up a connection."""
            self.members = self._join(timeout_s)
            self.job_id = self.store.get("job").decode()
        except dist.DistError:
            raise UserError(
                "Rank 0 left before all ranks had joined. Its host's output says why."
            ) from None
        if launch.port_is_agents and self.rank == 0:
            # After a restart, no rank may find this store, which can outlive its own launch.
            _agent_store(launch, timeout_s).delete_key(_PORT_KEY)
        for store in (self.store, self.side_store):
            store.set_timeout(FOREVER)
        self._address = self._own_address()
        interfaces = psutil.net_if_addrs().items()
        interface = next(
            name for name, found in interfaces if any(a.address == self._address for a in found)
        )
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        if launch.single_host:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)

    def put(self, key: str, value: Any) -> None:
        self.store.set(self._key_prefix + key, json.dumps(value))

    def get(self, key: str) -> Any:
        """Wait for a value."""
        return json.loads(self.store.get(self._key_prefix + key))

    @contextlib.contextmanager
    def own_keys(self, name: str) -> Iterator[None]:
        """Keep the keys that are used in this block apart, so that the job can use them again."""
        outer = self._key_prefix
        self._key_prefix = f"{outer}{name}/"
        try:
            yield
        finally:
            self._key_prefix = outer

    def gather(self, key: str, value: Any = None) -> list[Any]:
        """Every rank's value, once all have given one. A key can be used only once in a job.

        Without a value, it is a barrier.
        """
        self.put(f"{key}/{self.rank}", value)
        return [self.get(f"{key}/{rank}") for rank in range(len(self.members))]

    def agree(self, what: str, values: dict[str, Any]) -> None:
        """Raise ``UserError`` unless all ranks hold the same values. It is a collective."""
        first, *others = self.gather(f"agree/{what}", values)
        for rank, other in enumerate(others, 1):
            keys = [key for key in {**first, **other} if other.get(key) != first.get(key)]
            if keys:
                found = "; ".join(
                    f"{key} is {other.get(key)!r} there, not {first.get(key)!r}" for key in keys
                )
                raise UserError(
                    f"The {what} on host {self.members[rank].host} differs from that on "
                    f"{self.members[0].host}: {found}. Give every host the same."
                )

    def for_thread(self) -> "World":
        """The same world over a new connection, on which a thread can wait by itself."""
        other = copy.copy(self)
        other.store = self.store.clone()
        return other

    def open_socket(self, name: str, listens: bool) -> socket.socket:
        """A socket to the one other rank that gives the same name. Other callers are ignored."""
        if listens:
            greeting = uuid.uuid4().hex
            with socket.create_server(
                (self._address, 0), family=_family(self._address)
            ) as listener:
                self.put(f"socket/{name}", [*listener.getsockname()[:2], greeting])
                connection = _accept_peer(listener, greeting.encode())
        else:
            host, port, greeting = self.get(f"socket/{name}")
            connection = socket.create_connection((host, port))
            connection.sendall(greeting.encode())
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        return connection

    def _join(self, timeout_s: float) -> list[Member]:
        launch = self.launch
        store = self.store
        if int(store.get("ranks")) != launch.ranks or store.add(f"joined/{self.rank}", 1) > 1:
            raise _port_taken(
                launch,
                "another job, or a host with another hostfile or the same --node_rank, uses it",
            )
        master = socket.getaddrinfo(_address(launch), store.port, type=socket.SOCK_DGRAM)[0][4][0]
        self.put(
            f"member/{self.rank}",
            asdict(Member(launch.node, _host(launch), os.getpid(), str(master))),
        )
        keys = [f"member/{rank}" for rank in range(launch.ranks)]
        deadline = time.monotonic() + timeout_s
        while not store.check(keys):
            if store.check(["abandoned"]):
                reason = self.get("abandoned")
                store.add("leaving", 1)
                raise UserError(reason)
            if time.monotonic() > deadline:
                missing = [rank for rank, key in enumerate(keys) if not store.check([key])]
                raise UserError(
                    f"Ranks {missing} did not join within failure.join_timeout_s. "
                    "Were they launched?"
                )
            time.sleep(_POLL_S)
        return [Member(**self.get(key)) for key in keys]

    def _own_address(self) -> str:
        """This host's address towards rank 0. gloo would go by host name, often to loopback."""
        # On rank 0's host, rank 0's name may resolve to loopback too. The other hosts know a better
        # address.
        masters = [member.master for member in (self.members[self.rank], *self.members)]
        master = next(
            (each for each in masters if not ipaddress.ip_address(each).is_loopback), masters[0]
        )
        with socket.socket(_family(master), socket.SOCK_DGRAM) as probe:
            probe.connect((master, self.store.port))
            return probe.getsockname()[0]


def abandon(launch: Launch, reason: str) -> None:
    """Tell the other hosts that this one will not join. Those launched much later time out."""
    deadline = time.monotonic() + _ABANDON_TIMEOUT_S
    with contextlib.suppress(UserError, dist.DistError):
        store = _open(launch, _ABANDON_TIMEOUT_S)
        store.set("abandoned", json.dumps(f"Host {_host(launch)} cannot start: {reason}"))
        store.add("leaving", launch.local_ranks)
        while (
            launch.rank == 0
            and store.add("leaving", 0) < launch.ranks
            and time.monotonic() < deadline
        ):
            time.sleep(_POLL_S)


def _accept_peer(listener: socket.socket, greeting: bytes) -> socket.socket:
    """Accept the connection that sends ``greeting``. A silent caller holds up no other."""
    heard: dict[socket.socket, bytes] = {}
    with selectors.DefaultSelector() as selector, contextlib.ExitStack() as closing:
        selector.register(listener, selectors.EVENT_READ)
        while True:
            ready = {key.fileobj for key, _ in selector.select()}
            for caller in [each for each in heard if each in ready]:
                received = b""
                with contextlib.suppress(OSError):
                    # What follows the greeting is the link's first signal.
                    received = caller.recv(len(greeting) - len(heard[caller]))
                heard[caller] += received
                if heard[caller] == greeting:
                    return caller.dup()
                if not received or len(heard[caller]) == len(greeting):
                    selector.unregister(caller)
                    caller.close()
                    del heard[caller]
            if listener in ready:
                with contextlib.suppress(ConnectionError):
                    caller = closing.enter_context(listener.accept()[0])
                    selector.register(caller, selectors.EVENT_READ)
                    heard[caller] = b""


def _open(launch: Launch, timeout_s: float) -> Any:
    """Connect to the job's key-value store. Rank 0 starts it."""
    address = _address(launch)
    timeout = timedelta(seconds=timeout_s)
    if launch.rank > 0:
        try:
            port = _announced_port(launch, timeout_s) if launch.port_is_agents else launch.port
            return dist.TCPStore(address, port, timeout=timeout)
        except (dist.DistError, TimeoutError):
            raise UserError(
                f"Rank 0 did not answer at {address}:{launch.port} within failure.join_timeout_s. "
                "Check --master_addr, --master_port and that the first host was launched."
            ) from None
    port = 0 if launch.port_is_agents else launch.port
    # Left to itself the store would listen on every interface, also when no other host needs it.
    try:
        listener = socket.create_server(
            (address if address == "127.0.0.1" else "", port), family=_family(address)
        )
    except OSError as error:
        raise _port_taken(launch, os.strerror(error.errno or 0)) from None
    port = listener.getsockname()[1]
    try:
        store = dist.TCPStore(
            address,
            port,
            None,
            True,
            timeout,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
    except dist.DistError:
        raise UserError(
            f"--master_addr ({address}) must be an address of the first host, {_host(launch)}."
        ) from None
    store.set("job", uuid.uuid4().hex)
    store.set("ranks", str(launch.ranks))
    if launch.port_is_agents:
        _agent_store(launch, timeout_s).set(_PORT_KEY, str(port))
    return store


def _agent_store(launch: Launch, timeout_s: float) -> Any:
    """The job cannot use this store itself: it holds the old keys after each restart."""
    return dist.TCPStore(_address(launch), launch.port, timeout=timedelta(seconds=timeout_s))


def _announced_port(launch: Launch, timeout_s: float) -> int:
    """Wait for rank 0's port. One at which nobody listens is left from before a restart.

    The agents' counts of restarts cannot tell that, since they differ between hosts.
    """
    deadline = time.monotonic() + timeout_s
    agent = _agent_store(launch, timeout_s)
    while time.monotonic() < deadline:
        port = int(agent.get(_PORT_KEY))
        with contextlib.suppress(OSError):
            socket.create_connection((_address(launch), port), timeout_s).close()
            return port
        time.sleep(_POLL_S)
    raise TimeoutError


def _address(launch: Launch) -> str:
    return "127.0.0.1" if launch.single_host else launch.address


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def _host(launch: Launch) -> str:
    return (
        socket.gethostname()
        if launch.single_host
        else f"{socket.gethostname()} (node {launch.node})"
    )


def _port_taken(launch: Launch, reason: str) -> UserError:
    remedy = "Give the launcher another --master_port."
    if launch.launcher == "srun":
        remedy = "Set MASTER_PORT to another."
    return UserError(f"Port {launch.port} cannot be used ({reason}). {remedy}")
