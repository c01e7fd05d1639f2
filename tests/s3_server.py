"""A real S3 server on loopback: SeaweedFS, whose `weed` must be on the PATH."""

import json
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import fsspec

BUCKET = "bucket"
KEYS = {"AWS_ACCESS_KEY_ID": "WRITERKEYID7Q2", "AWS_SECRET_ACCESS_KEY": "writer-secret-9f3b1c"}
READER_KEYS = {"AWS_ACCESS_KEY_ID": "READERKEYID4X8", "AWS_SECRET_ACCESS_KEY": "reader-secret-5d7e2a"}
_ADMIN_KEYS = {"AWS_ACCESS_KEY_ID": "ADMINKEYID1Z5", "AWS_SECRET_ACCESS_KEY": "admin-secret-8c4d6f"}
_SERVICES = ("master", "volume", "filer", "s3")


def is_installed() -> bool:
    return shutil.which("weed") is not None


class S3Server:
    """It has one bucket. ``KEYS`` may change its files, and ``READER_KEYS`` only read."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._process: subprocess.Popen[bytes] | None = None
        flags = [f"-{service}.{kind}" for service in _SERVICES for kind in ("port", "port.grpc")]
        with ExitStack() as stack:
            listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in flags]
            self._ports = {flag: each.getsockname()[1] for flag, each in zip(flags, listeners, strict=True)}
        self.environment = KEYS | {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._ports['-s3.port']}",
            "AWS_DEFAULT_REGION": "us-east-1",
            # With these, a client looks for keys nowhere else, and goes through no proxy.
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": str(folder / "none"),
            "AWS_SHARED_CREDENTIALS_FILE": str(folder / "none"),
            "no_proxy": "127.0.0.1",
            "NO_PROXY": "127.0.0.1",
        }
        rights = [(_ADMIN_KEYS, ["Admin"]), (KEYS, ["Read", "List", "Write"]), (READER_KEYS, ["Read", "List"])]
        identities = [
            {"name": key_id, "credentials": [{"accessKey": key_id, "secretKey": secret}], "actions": actions}
            for (key_id, secret), actions in ((keys.values(), actions) for keys, actions in rights)
        ]
        (folder / "s3.json").write_text(json.dumps({"identities": identities}))

    def client(self) -> Any:
        """An fsspec file system that may do anything. The environment must be this server's."""
        key_id, secret = _ADMIN_KEYS.values()
        endpoint = self.environment["AWS_ENDPOINT_URL"]
        return fsspec.filesystem("s3", key=key_id, secret=secret, endpoint_url=endpoint, use_listings_cache=False)

    def start(self) -> None:
        """Start it with the files that it had, and wait until it takes new ones."""
        command = [
            *("weed", "server", "-s3", "-dir=.", "-s3.config=s3.json", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
            *("-master.telemetry=false", "-s3.port.iceberg=0", "-volume.max=100", "-master.volumeSizeLimitMB=1000"),
            *("-master.electionTimeout=200ms", "-master.heartbeatInterval=50ms", "-volume.minFreeSpace=0"),
            *("-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"),
            *(f"{flag}={port}" for flag, port in self._ports.items()),
        ]
        with (self._folder / "log").open("a") as log:
            self._process = subprocess.Popen(command, cwd=self._folder, stdout=log, stderr=log)
        deadline = time.monotonic() + 120
        while not self._takes_files():
            assert self._process.poll() is None and time.monotonic() < deadline, (self._folder / "log").read_text()
            time.sleep(0.1)

    def kill(self) -> None:
        """Connections are refused from now on."""
        if self._process:
            self._process.kill()
            self._process.wait()

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """In this block, requests get no answer."""
        assert self._process
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def _takes_files(self) -> bool:
        with suppress(OSError):
            socket.create_connection(("127.0.0.1", self._ports["-s3.port"])).close()
            client = self.client()
            if not client.exists(BUCKET):
                client.mkdir(BUCKET)
            client.pipe_file(f"{BUCKET}/ready", b"yes")
            return True
        return False
