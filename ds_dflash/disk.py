"""Atomic and durable writes, file hashes and file permissions."""

import hashlib
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import xxhash


def hash_files(*paths: Path, prefix: bytes = b"") -> str:
    """Return one hash of ``prefix`` and the files' contents.

    Stored checkpoints hold such hashes, so the method must not change.
    """
    digest: Any = xxhash.xxh3_128(prefix)
    for path in paths:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()


def sync(path: Path) -> None:
    """Make a file's content, or a folder's entries, outlast a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def publish(temporary: Path, path: Path) -> None:
    """Rename a finished file, or a folder of synced files, atomically and durably."""
    sync(temporary)
    temporary.replace(path)
    sync(path.parent)


def unused_path(stem: Path, suffix: str = "") -> Path:
    """Return the first of ``stem-1``, ``stem-2`` and so on that is free."""
    paths = (stem.with_name(f"{stem.name}-{number}{suffix}") for number in count(1))
    return next(path for path in paths if not os.path.lexists(path))


@contextmanager
def usual_mode(path: Path) -> Iterator[None]:
    """Give the file that is written inside this block the permissions that the umask allows.

    safetensors makes its files private, but a server often runs as another user.
    """
    path.touch()
    mode = path.stat().st_mode
    yield
    path.chmod(mode)


def narrow_mode(path: Path, allowed: int) -> None:
    """Take away those of a file's permission bits that are not in ``allowed``, such as 0o600."""
    mode = stat.S_IMODE(path.stat().st_mode)
    excess = mode & 0o777 & ~allowed
    if excess:
        path.chmod(mode & ~excess)


def write_whole(path: Path, text: str, mode: int = 0o666) -> None:
    """Write a file atomically: it holds either all of ``text`` or what it held before."""
    temporary = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        # A temporary file that a killed process has left would keep its mode.
        temporary.unlink(missing_ok=True)
        temporary.touch(mode)
        temporary.write_text(text, "utf-8")
        publish(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
