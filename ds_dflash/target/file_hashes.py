"""Hashes of a target's files, by which a resume tells whether it is still the same target."""

import contextlib
import hashlib
import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import xxhash
from filelock import FileLock
from transformers.dynamic_module_utils import get_relative_import_files

from ds_dflash.config.models import TargetConfig
from ds_dflash.disk import write_whole
from ds_dflash.errors import explained
from ds_dflash.target.location import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    INDEX,
    Location,
    Origin,
    locate,
)
from ds_dflash.target.shards import shard_names

_SAMPLES = 256
_SAMPLE_BYTES = 4096
_THREADS = 8
_WORTH_KEEPING_BYTES = 1 << 24
_COARSEST_FILE_TIME_S = 2
_SHA256 = re.compile("[0-9a-f]{64}")


def config_hash(target: TargetConfig) -> str:
    """Of all that defines the target but its tensors, so that no weights need be here."""
    origin = locate(target)
    files = [origin.base.folder / "config.json", origin.base.folder / "hf_quant_config.json"]
    files.append(origin.holder("generation_config.json").folder / "generation_config.json")
    if origin.adapter:
        files.append(origin.adapter.folder / ADAPTER_CONFIG)
    # It ends a response as those of the generation config do.
    eos_token = (
        origin.holder("tokenizer_config.json").read_json("tokenizer_config.json").get("eos_token")
    )
    return _combine([_hash_each(files, None), eos_token])


def full_hash(target: TargetConfig, cache: Path | None) -> str:
    """Of the config and of every byte of the weights. Those of large files are kept in ``cache``, if it is given."""
    origin = locate(target)
    files = _own_code(origin.base) if target.trust_remote_code else []
    if not target.random_weights:
        files += [origin.base.folder / name for name in (INDEX, *shard_names(origin.base))]
        if origin.adapter:
            files.append(origin.adapter.folder / ADAPTER_WEIGHTS)
    return _combine([config_hash(target), _hash_each(files, cache)])


def sampled_hash(origin: Origin, random_weights: bool) -> str:
    """The whole fingerprint of earlier releases. Their checkpoints and journals hold it, so it must not change."""
    folder = origin.base.folder
    shards = sorted(folder.glob("model*.safetensors")) or [
        folder / name for name in shard_names(origin.base)
    ]
    if origin.adapter:
        shards += [origin.adapter.folder / name for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)]
    digest = xxhash.xxh3_64()
    for path in filter(Path.is_file, [folder / "config.json", *([] if random_weights else shards)]):
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def _own_code(location: Location) -> list[Path]:
    """The files that define a causal LM which brings its own code."""
    classes = location.read_json("config.json").get("auto_map") or {}
    modules = {
        classes[key].rpartition(".")[0]
        for key in ("AutoConfig", "AutoModelForCausalLM")
        if key in classes
    }
    files = set(filter(Path.is_file, (location.folder / f"{module}.py" for module in modules)))
    return sorted(
        files | {Path(imported) for path in files for imported in get_relative_import_files(path)}
    )


def _combine(parts: list[object]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(parts).encode())


def _hash_each(files: list[Path], cache: Path | None) -> list[str | None]:
    """None for a file that is not there."""
    with ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(partial(_hash_one, cache=cache), files))


def _hash_one(path: Path, cache: Path | None) -> str | None:
    """SHA-256, since the Hub names a large file by that, and a download and a copy of it must count as the same."""
    if not path.is_file():
        return None
    with explained(f"target.model: {path} cannot be read", OSError):
        if name := _blob_name(path):
            return name
        if cache is not None and path.stat().st_size >= _WORTH_KEEPING_BYTES:
            # A cache that cannot be written costs only time.
            with contextlib.suppress(OSError):
                return _kept_sha256(path, cache / "target-hashes")
        return _sha256(path)


def _blob_name(path: Path) -> str | None:
    """In the Hub's cache a file is a link to a blob. One that was written to after the download is newer than that."""
    if not path.is_symlink():
        return None
    blob = path.readlink()
    is_blob = blob.parent.name == "blobs" and _SHA256.fullmatch(blob.name)
    return blob.name if is_blob and path.stat().st_mtime_ns <= path.lstat().st_mtime_ns else None


def _kept_sha256(path: Path, folder: Path) -> str:
    """Whichever rank comes first reads the file. The rest wait for its result, and later launches find it."""
    status = path.stat()
    # A program can put a file's mtime back after a write, but not its ctime.
    version = [
        str(path.resolve()),
        status.st_ino,
        status.st_size,
        status.st_mtime_ns,
        status.st_ctime_ns,
    ]
    entry = folder / _combine([*version])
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
