"""Files that outlast a kill or a power cut whole, and telling whether they are still what was written."""

import hashlib
import os
from pathlib import Path
from typing import Any

import xxhash


def hash_files(*paths: Path, prefix: bytes = b"") -> str:
    """One hash of ``prefix`` and the files' contents. Stored checkpoints hold such hashes, so it must not change."""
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


def publish(draft: Path, path: Path) -> None:
    """Give a finished file, or a folder of synced files, its name in one step."""
    sync(draft)
    draft.replace(path)
    sync(path.parent)


def write_whole(path: Path, text: str, mode: int = 0o666) -> None:
    """Whatever happens, ``path`` holds either all of ``text`` or what it held before."""
    draft = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        draft.touch(mode)
        draft.write_text(text, "utf-8")
        publish(draft, path)
    finally:
        draft.unlink(missing_ok=True)
