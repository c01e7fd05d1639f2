"""Passing a run's files between rank 0's host and the others, when they share no folder.

Only rank 0 talks to the store, and its folder is always a whole run. So an outage holds up no rank.
A rank on another host sends it logs and shards, and fetches what it must read. Each request, and
each answer, is a line of JSON and then as many bytes as that says.
"""

import errno
import json
import shutil
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from io import BufferedIOBase
from pathlib import Path, PurePosixPath
from typing import Any

from ds_dflash.disk import sync
from ds_dflash.storage.local_copy import local_versions, remove_with_empty_folders
from ds_dflash.storage.run_names import (
    is_appended,
    is_log_of_prompts,
    is_read_by_all_ranks,
    is_sent_to_lead,
    is_shard,
    stays_local,
)

_CHUNK_BYTES = 16 << 20


def serve(root: Path, connection: socket.socket) -> None:
    """On rank 0: answer one rank's requests, until it closes the connection."""
    with suppress(OSError), connection, connection.makefile("rwb") as stream:
        while True:
            request, content = _receive(stream)
            try:
                answer, content = _answer(root, request, content)
            except OSError as error:
                answer = {"errno": error.errno, "error": f"{error.strerror}, on rank 0's host"}
                content = b""
            _send(stream, answer, content)


def _answer(root: Path, request: dict[str, Any], content: bytes) -> tuple[dict[str, Any], bytes]:
    if request["do"] == "list":
        return {"versions": local_versions(root, stays_local)}, b""
    _require_allowed(request["do"], request["name"])
    path = root / request["name"]
    if request["do"] == "read":
        with path.open("rb") as file:
            file.seek(request["offset"])
            return {}, file.read(_CHUNK_BYTES)
    if request["do"] == "sync":
        sync(path)
        return {}, b""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        file.write(content)
    return {}, b""


def _require_allowed(action: str, name: str) -> None:
    """Refuse files that ranks do not exchange. The folder's config.yaml may hold a password."""
    if action == "read":
        is_exchanged = is_read_by_all_ranks(name) or is_shard(name)
    else:
        is_exchanged = is_sent_to_lead(name)
    path = PurePosixPath(name)
    if not is_exchanged or path.is_absolute() or ".." in path.parts:
        raise PermissionError(errno.EACCES, f"{name} is not passed between hosts")


class Relay:
    """A rank's end of its ``connection`` to rank 0. Any thread may use it."""

    def __init__(self, root: Path, connection: socket.socket) -> None:
        self._root = root
        self._connection = connection
        self._stream = connection.makefile("rwb")
        self._lock = threading.RLock()
        self._fetched: dict[str, str] = {}
        """The version that each file from rank 0 had there."""
        self._sent_bytes: dict[str, int] = {}
        """How much rank 0 has of each log that is written on this host."""

    def hand_over(self, path: Path) -> None:
        """Move a new file to the same place in rank 0's folder."""
        name = str(path.relative_to(self._root))
        self._send_rest(name, {})
        self._call({"do": "sync", "name": name})
        path.unlink()

    def send_logs(self) -> None:
        """Send what this host's ranks have appended to their logs. One rank does it for all."""
        with self._lock:
            for name in local_versions(self._root, stays_local):
                if is_appended(name) and name not in self._fetched:
                    self._send_rest(name, self._sent_bytes)

    def fetch_new_prompts(self) -> None:
        """Fetch the other hosts' tries, by which the ranks share the writing of prompts."""
        with self._lock:
            self._fetch_changed(self._list(), is_log_of_prompts)

    def fetch(self, is_wanted: Callable[[str], bool]) -> None:
        """Make the wanted files the same as rank 0's. No other rank may be using them."""
        with self._lock:
            versions = self._list()
            for name in local_versions(self._root, stays_local):
                is_unsent = is_appended(name) and name not in self._sent_bytes | self._fetched
                if name not in versions and is_wanted(name) and not is_unsent:
                    self._fetched.pop(name, None)
                    remove_with_empty_folders(self._root / name, self._root)
            self._fetch_changed(versions, is_wanted)

    def close(self) -> None:
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def _list(self) -> dict[str, str]:
        return self._call({"do": "list"})[0]["versions"]

    def _fetch_changed(self, versions: dict[str, str], is_wanted: Callable[[str], bool]) -> None:
        for name, version in versions.items():
            is_own = name in self._sent_bytes
            if is_wanted(name) and not is_own and self._fetched.get(name) != version:
                self._fetch_file(name)
                self._fetched[name] = version

    def _fetch_file(self, name: str) -> None:
        path = self._root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if not is_appended(name):
            # A rank may still have the old one open.
            path.unlink(missing_ok=True)
        # From here on it is not taken for a log of this host's.
        self._fetched[name] = ""
        with path.open("ab") as file:
            while content := self._call({"do": "read", "name": name, "offset": file.tell()})[1]:
                file.write(content)

    def _send_rest(self, name: str, sent_bytes: dict[str, int]) -> None:
        with (self._root / name).open("rb") as file:
            file.seek(sent_bytes.get(name, 0))
            while content := file.read(_CHUNK_BYTES):
                self._call({"do": "append", "name": name}, content)
                sent_bytes[name] = file.tell()

    def _call(self, request: dict[str, Any], content: bytes = b"") -> tuple[dict[str, Any], bytes]:
        with self._lock:
            _send(self._stream, request, content)
            answer, content = _receive(self._stream)
        if "error" in answer:
            raise OSError(answer["errno"], answer["error"])
        return answer, content


def empty_folder(root: Path, keep: Path) -> None:
    """Delete what an earlier job has left on a host other than rank 0's."""
    for path in root.iterdir():
        if path.is_dir() and path != keep:
            shutil.rmtree(path)
        elif path != keep:
            path.unlink()


def _send(stream: BufferedIOBase, fields: dict[str, Any], content: bytes) -> None:
    stream.write(json.dumps(fields | {"bytes": len(content)}).encode() + b"\n")
    stream.write(content)
    stream.flush()


def _receive(stream: BufferedIOBase) -> tuple[dict[str, Any], bytes]:
    line = stream.readline()
    if line.endswith(b"\n"):
        fields = json.loads(line)
        content = stream.read(fields["bytes"])
        if len(content) == fields["bytes"]:
            return fields, content
    raise ConnectionError("connection closed while a run's files were passed between hosts")
