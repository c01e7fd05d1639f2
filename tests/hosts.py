"""Two hosts on one machine: network namespaces joined by a virtual cable. Making them takes root."""

import subprocess
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

ADDRESSES = "10.77.0.1", "10.77.0.2"


class NoNamespacesError(RuntimeError):
    """This machine or user cannot make them."""


@dataclass(frozen=True)
class Hosts:
    """They share all but the network, and reach nothing but each other."""

    names: tuple[str, ...]

    def prefix(self, node: int) -> list[str]:
        """Runs the command after it on that host."""
        return ["ip", "netns", "exec", self.names[node]]

    def cut(self) -> None:
        """Pull the cable: packets vanish, and no connection is closed."""
        _ip("-n", self.names[1], "link", "set", "cable", "down")


@contextmanager
def two_hosts() -> Iterator[Hosts]:
    """Make the hosts, and remove them afterwards."""
    names = tuple(f"ds-dflash-{uuid.uuid4().hex[:8]}" for _ in ADDRESSES)
    with ExitStack() as stack:
        for name in names:
            _ip("netns", "add", name)
            stack.callback(_ip, "netns", "delete", name)
        _ip("link", "add", "cable", "netns", names[0], "type", "veth", "peer", "name", "cable", "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            _ip("-n", name, "address", "add", f"{address}/24", "dev", "cable")
            for interface in ("lo", "cable"):
                _ip("-n", name, "link", "set", interface, "up")
        yield Hosts(names)


def _ip(*words: str) -> None:
    try:
        subprocess.run(["ip", *words], check=True, capture_output=True, text=True)
    except FileNotFoundError:
        raise NoNamespacesError("network namespaces need the `ip` command of iproute2") from None
    except subprocess.CalledProcessError as error:
        raise NoNamespacesError(f"`ip {' '.join(words[:2])}` failed: {error.stderr.strip()}") from None
