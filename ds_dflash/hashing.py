"""Telling whether files are still what they were. Stored checkpoints hold these hashes, so they must not change."""

from pathlib import Path

import xxhash


def hash_files(*paths: Path, prefix: bytes = b"") -> str:
    """One hash of ``prefix`` and the files' contents, end to end."""
    digest = xxhash.xxh3_128(prefix)
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()
