"""Ranks finding each other, and small exchanges between them through one key-value store."""

import json
import os
import socket
import uuid
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import psutil
import torch.distributed as dist

from ds_dflash.errors import UserError
from ds_dflash.pipeline.launch import Launch

FOREVER = timedelta(days=14)
"""For the transports' own timeouts. The watchdog decides when to give up, since it can say whom to blame."""


@dataclass(frozen=True)
class Member:
    """One rank's process."""

    node: int
    host: str
    pid: int


class World:
    """All ranks of the job. Rank 0 hosts the store, so it must leave last."""

    def __init__(self, launch: Launch, timeout_s: float) -> None:
        self.launch, self.rank = launch, launch.rank
        self._address = "127.0.0.1" if launch.single_host else launch.address
        self.store = self._open(timedelta(seconds=timeout_s))
        self._join(timedelta(seconds=timeout_s))
        self.store.set_timeout(FOREVER)
        self.members = [Member(**json.loads(self.store.get(f"member/{rank}"))) for rank in range(launch.ranks)]
        self.job_id = self.store.get("job").decode()
        interface = self._interface()
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        if launch.single_host:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)

    def connect(self) -> Any:
        """One more connection, for a thread: a blocking wait holds up all else on its own connection."""
        return dist.TCPStore(self._address, self.store.port, timeout=FOREVER)

    def put(self, key: str, value: Any) -> None:
        """Publish a JSON value."""
        self.store.set(key, json.dumps(value))

    def get(self, key: str) -> Any:
        """Wait for a value."""
        return json.loads(self.store.get(key))

    def gather(self, key: str, value: Any = None) -> list[Any]:
        """Every rank's value, once all have given one. Each key serves once."""
        self.put(f"{key}/{self.rank}", value)
        return [self.get(f"{key}/{rank}") for rank in range(len(self.members))]

    def agree(self, what: str, values: dict[str, Any]) -> None:
        """Stop unless all ranks hold the same values."""
        first, *others = self.gather(f"agree/{what}", values)
        for rank, other in enumerate(others, 1):
            if keys := [key for key in {**first, **other} if other.get(key) != first.get(key)]:
                found = "; ".join(f"{key} is {other.get(key)!r} there, not {first.get(key)!r}" for key in keys)
                raise UserError(
                    f"The {what} on host {self.members[rank].host} (rank {rank}) differs from that on "
                    f"{self.members[0].host}: {found}. Give every host the same."
                )

    def _open(self, timeout: timedelta) -> Any:
        launch = self.launch
        if self.rank > 0:
            try:
                return dist.TCPStore(self._address, launch.port, timeout=timeout)
            except dist.DistError:
                raise UserError(
                    f"Rank 0 did not answer at {self._address}:{launch.port} within failure.join_timeout_s. "
                    "Check --master_addr, --master_port and that the first host was launched."
                ) from None
        # Left to itself the store would listen on every interface, also when no other host needs it.
        family = socket.AF_INET6 if ":" in self._address else socket.AF_INET
        try:
            listener = socket.create_server((self._address if launch.single_host else "", launch.port), family=family)
        except OSError as error:
            raise _port_taken(launch, error.strerror) from None
        port = listener.getsockname()[1]
        store = dist.TCPStore(
            self._address, port, None, True, timeout, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        store.set("ranks", str(launch.ranks))
        store.set("job", uuid.uuid4().hex)
        return store

    def _join(self, timeout: timedelta) -> None:
        launch = self.launch
        if int(self.store.get("ranks")) != launch.ranks or self.store.add(f"joined/{self.rank}", 1) > 1:
            raise _port_taken(launch, "another job, or a host with another hostfile or the same --node_rank, uses it")
        host = socket.gethostname() if launch.single_host else f"{socket.gethostname()} (node {launch.node})"
        self.put(f"member/{self.rank}", {"node": launch.node, "host": host, "pid": os.getpid()})
        keys = [f"member/{rank}" for rank in range(launch.ranks)]
        try:
            self.store.wait(keys, timeout)
        except dist.DistStoreError:
            missing = [rank for rank, key in enumerate(keys) if not self.store.check([key])]
            raise UserError(
                f"Ranks {missing} did not join within failure.join_timeout_s. Were they launched?"
            ) from None
        except dist.DistNetworkError:
            raise UserError("Rank 0 left before all ranks had joined. Its host's output says why.") from None

    def _interface(self) -> str:
        """The one that reaches rank 0. gloo would pick by host name, which often means loopback."""
        family, _, _, _, address = socket.getaddrinfo(self._address, self.store.port, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(address)
            own = probe.getsockname()[0]
        return next(name for name, found in psutil.net_if_addrs().items() if any(a.address == own for a in found))


def _port_taken(launch: Launch, reason: str | None) -> UserError:
    return UserError(f"Port {launch.port} cannot be used ({reason}). Give the launcher another --master_port.")
