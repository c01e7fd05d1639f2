"""Hashes of a target's files, by which a resumed run tells whether it has the same target."""

import contextlib
import hashlib
import json
import re
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import xxhash
from filelock import FileLock
from transformers.dynamic_module_utils import get_relative_import_files

from ds_dflash import migrations
from ds_dflash.config.models import TargetConfig
from ds_dflash.disk import write_whole
from ds_dflash.target.location import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    GENERATION_CONFIG,
    INDEX,
    TOKENIZER_CONFIG,
    Location,
    TargetFiles,
    as_target_error,
)
from ds_dflash.target.shards import shard_names

_THREADS = 8
_WORTH_KEEPING_BYTES = 1 << 24
"""The hash of a smaller file is not cached."""
_COARSEST_FILE_TIME_S = 2
"""The longest tick of any file system's timestamps."""
_SHA256 = re.compile("[0-9a-f]{64}")


def config_hash(files: TargetFiles) -> str:
    """Hash all that defines the target but its tensors, so no weights need be downloaded."""
    paths = [
        files.base.folder / "config.json",
        files.base.folder / "hf_quant_config.json",
        files.location_of(GENERATION_CONFIG).folder / GENERATION_CONFIG,
    ]
    if files.adapter:
        paths.append(files.adapter.folder / ADAPTER_CONFIG)
    # The tokenizer's EOS token ends a response, as those of the generation config do.
    eos_token = files.location_of(TOKENIZER_CONFIG).read_json(TOKENIZER_CONFIG).get("eos_token")
    return _combine([_hash_files(paths, None), eos_token])


def full_hash(config: TargetConfig, files: TargetFiles, cache: Path | None) -> str:
    """Hash the configs, the model's own code and every byte of the weights.

    The hashes of large files are kept in ``cache``, if it is given.
    """
    paths = _remote_code_files(files.base) if config.trust_remote_code else []
    if not config.random_weights:
        paths += [files.base.folder / name for name in (INDEX, *shard_names(files.base))]
        if files.adapter:
            paths.append(files.adapter.folder / ADAPTER_WEIGHTS)
    return _combine([config_hash(files), _hash_files(paths, cache)])


def sampled_hash(files: TargetFiles, random_weights: bool) -> str:
    """Hash the target as earlier releases did, to match the fingerprints that they stored."""
    shards = [] if random_weights else shard_names(files.base)
    adapter_files = []
    if files.adapter:
        adapter_files = [files.adapter.folder / name for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)]
    return migrations.sampled_target_hash(files.base.folder, shards, adapter_files, random_weights)


def _remote_code_files(location: Location) -> list[Path]:
    """The Python files that define a causal LM which comes with its own code."""
    classes = location.read_json("config.json").get("auto_map") or {}
    paths: set[Path] = set()
    for key in classes.keys() & {"AutoConfig", "AutoModelForCausalLM"}:
        module = classes[key].rpartition(".")[0]
        path = location.folder / f"{module}.py"
        if path.is_file():
            paths.add(path)
            paths.update(map(Path, get_relative_import_files(path)))
    return sorted(paths)


def _combine(parts: Sequence[object]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(parts).encode())


def _hash_files(paths: list[Path], cache: Path | None) -> list[str | None]:
    with ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(partial(_hash_file, cache=cache), paths))


def _hash_file(path: Path, cache: Path | None) -> str | None:
    """The file's SHA-256, or None if it is not there.

    The Hub names a large file by that hash, so a download needs no reading and still counts as
    the same as a copy of it.
    """
    if not path.is_file():
        return None
    with as_target_error(f"{path} cannot be read", OSError):
        known = _sha256_from_hub_cache(path)
        if known:
            return known
        if cache is not None and path.stat().st_size >= _WORTH_KEEPING_BYTES:
            # A cache that cannot be written costs only time.
            with contextlib.suppress(OSError):
                return _cached_sha256(path, cache / "target-hashes")
        return _sha256(path)


def _sha256_from_hub_cache(path: Path) -> str | None:
    """In the Hub's cache, a large file is a link to a blob that is named by its hash."""
    if not path.is_symlink():
        return None
    blob = path.readlink()
    is_blob = blob.parent.name == "blobs" and _SHA256.fullmatch(blob.name)
    # A blob that was written to after the download is newer than its link.
    is_unchanged = path.stat().st_mtime_ns <= path.lstat().st_mtime_ns
    return blob.name if is_blob and is_unchanged else None


def _cached_sha256(path: Path, folder: Path) -> str:
    """The file's SHA-256, through a cache in ``folder``.

    The first rank reads the file. The others wait for its result, and later launches find it.
    """
    status = path.stat()
    # A program can put a file's mtime back after a write, but not its ctime.
    version = [
        str(path.resolve()),
        status.st_ino,
        status.st_size,
        status.st_mtime_ns,
        status.st_ctime_ns,
    ]
    entry = folder / _combine(version)
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(entry.with_suffix(".lock")):
        if entry.exists():
            return entry.read_text()
        # A write within the same tick of the file system's clock would leave the version as it is.
        is_settled = time.time() - status.st_ctime > _COARSEST_FILE_TIME_S
        digest = _sha256(path)
        if is_settled:
            write_whole(entry, digest)
        return digest


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
