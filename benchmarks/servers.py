"""Serving engines for a benchmark: started together on loopback, and stopped whatever happens."""

import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx2

from ds_dflash.run.through_launcher import free_port

_HOST = "127.0.0.1"
_LOG_END = 4000


class ServerFailed(RuntimeError):
    """A server died or never became ready. The message ends with the end of its log."""


@dataclass(frozen=True)
class Server:
    """A process that leads a group of its own, which holds the engine's workers too."""

    name: str
    url: str
    log: Path
    process: subprocess.Popen[bytes]
    started: float
    """By ``time.monotonic``."""

    def wait(self, timeout_s: float = 600) -> None:
        """Return once the server is ready. ``timeout_s`` counts from its start."""
        while not self.is_ready():
            if self.process.poll() is not None:
                raise self.failure(f"exited with status {self.process.returncode}")
            if time.monotonic() > self.started + timeout_s:
                raise self.failure(f"was not ready after {timeout_s:g} s")
            time.sleep(0.2)

    def starts(self, timeout_s: float) -> bool:
        """Wait, and say whether the server is ready. One that is not is reported and stopped."""
        try:
            self.wait(timeout_s)
        except ServerFailed as error:
            print(error, flush=True)
            self.stop()
            return False
        return True

    def is_ready(self) -> bool:
        with suppress(httpx2.TransportError):
            return httpx2.get(f"{self.url}/health", timeout=5, trust_env=False).is_success
        return False

    def failure(self, what: str) -> ServerFailed:
        end = self.log.read_text(errors="replace")[-_LOG_END:]
        return ServerFailed(f"The server {self.name} {what}. {self.log} ends:\n{end}")

    def stop(self) -> None:
        """Kill the whole group. A graceful exit takes seconds, and there is nothing to save."""
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


@contextmanager
def running(
    commands: Mapping[str, Sequence[str]], logs: Path, environment: Mapping[str, str] | None = None
) -> Iterator[dict[str, Server]]:
    """Start all the named ``commands`` at once, and stop them on leaving. Call ``wait`` on each.

    Each gets ``--host`` and ``--port``, as vLLM, SGLang and llama.cpp take them, and writes to
    ``logs/NAME.log``. ``environment`` is added to this process's own.
    """
    logs.mkdir(parents=True, exist_ok=True)
    ports: set[int] = set()
    while len(ports) < len(commands):
        ports.add(free_port())
    with ExitStack() as stack:
        # By default SIGTERM ends this process at once, which would leave the servers on the GPU.
        handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        stack.callback(signal.signal, signal.SIGTERM, handler)
        servers = {}
        for (name, command), port in zip(commands.items(), ports, strict=True):
            servers[name] = _start(name, command, port, logs / f"{name}.log", environment or {})
            stack.callback(servers[name].stop)
        yield servers


def _start(
    name: str, command: Sequence[str], port: int, log: Path, environment: Mapping[str, str]
) -> Server:
    words = [*command, "--host", _HOST, "--port", str(port)]
    with log.open("w") as file:
        print(shlex.join(words), file=file, flush=True)
        process = subprocess.Popen(
            words,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            env={**os.environ, **environment},
            process_group=0,
        )
    return Server(name, f"http://{_HOST}:{port}", log, process, time.monotonic())
