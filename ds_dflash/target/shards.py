"""The tensors in a target's safetensors files, listed before any is downloaded or read.

A *shard* is one such file. A *row* here is a row of a weight matrix.
"""

import functools
import json
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass
from math import prod
from pathlib import Path

import torch
from httpx2 import HTTPError
from huggingface_hub import parse_safetensors_file_metadata
from huggingface_hub.errors import EntryNotFoundError, SafetensorsParsingError
from safetensors import SafetensorError
from torch import Tensor

from ds_dflash.storage.store import Store
from ds_dflash.target.location import (
    INDEX,
    WEIGHTS,
    Location,
    as_target_error,
    refuse_lfs_pointer,
    target_error,
)
from ds_dflash.tensor_file import TensorFile

RowReader = Callable[[slice], Tensor]
"""Returns some rows of a weight in fp32. All its dimensions but the last count as rows."""
_Header = dict[str, tuple[tuple[int, ...], str]]
"""The shape and dtype of each tensor in a file, by name."""
_CHUNK_VALUES = 1 << 18
"""About how many elements of a derived weight are computed at a time."""
_THREADS = 8
_LENGTH_BYTES = 8
"""A file starts with the length of its JSON header, as an integer of this many bytes."""
_LONGEST_HEADER = 100_000_000


class _Shard:
    """A file that is opened on first use and only once, as it may list thousands of tensors.

    It is not memory-mapped, so what was read from it can be freed.
    """

    def __init__(self, path: Path) -> None:
        self.path = path

    @functools.cached_property
    def file(self) -> TensorFile:
        return TensorFile(self.path)


@dataclass(frozen=True)
class Stored:
    """A tensor as it is stored in its file."""

    shape: tuple[int, ...]
    dtype: str
    """The name that safetensors uses, such as ``BF16``."""
    shard: _Shard
    name: str

    def read(self) -> Tensor:
        problem = f"{self.name} cannot be read from {self.shard.path}"
        with as_target_error(problem, OSError, SafetensorError):
            return self.shard.file.read(self.name)

    def open(self) -> RowReader:
        matrix = self.read().reshape(-1, self.shape[-1])
        return lambda rows: matrix[rows].float()


@dataclass(frozen=True)
class Derived:
    """A weight that is computed from stored tensors: dequantised, or merged with an adapter."""

    shape: tuple[int, ...]
    open: Callable[[], RowReader]
    """Reads the stored tensors, and returns a function that computes rows from them."""

    def compute(self, dtype: torch.dtype) -> Tensor:
        """Compute a few rows at a time, which takes little more memory than the result."""
        width = self.shape[-1]
        result = torch.empty(prod(self.shape[:-1]), width, dtype=dtype)
        read_rows = self.open()
        step = max(_CHUNK_VALUES // width, 1)
        for start in range(0, len(result), step):
            rows = slice(start, start + step)
            result[rows] = read_rows(rows)
        return result.view(self.shape)


@dataclass(frozen=True)
class Unreadable:
    """A weight that cannot be computed. That is an error only if the text model needs it."""

    cause: str


Weight = Stored | Derived | Unreadable


def read_weight(weight: Stored | Derived, dtype: torch.dtype) -> Tensor:
    """Read a stored tensor as it is, or compute a derived one in ``dtype``."""
    return weight.read() if isinstance(weight, Stored) else weight.compute(dtype)


def shard_names(location: Location) -> list[str]:
    """The files with a whole model's weights. As in transformers, one file wins over an index."""
    if location.lists(WEIGHTS) or not location.has(INDEX):
        return [WEIGHTS]
    files = location.read_json(INDEX).get("weight_map")
    index = f"{INDEX} of '{location.name}'"
    if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
        raise target_error(f"{index} has no weight_map from tensors to files.")
    for name in files.values():
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise target_error(f"{index} names a file outside its folder, {name}.")
    return sorted(set(files.values()))


def list_tensors(location: Location, files: Sequence[str]) -> tuple[dict[str, Stored], list[str]]:
    """Return the tensors in these files by name, and the files that do not exist.

    A missing file matters only if a tensor that is needed is in it.
    """
    with ThreadPoolExecutor(_THREADS) as pool:
        # The caller's context goes along, as it holds what errors call the setting that names the
        # target (see errors.setting_name).
        reads = {
            file: pool.submit(copy_context().run, _read_header, location, file) for file in files
        }
    headers = {file: read.result() for file, read in reads.items()}
    missing = [file for file, header in headers.items() if header is None]
    if len(missing) == len(files):
        require_any_file(location, files)
    weight_map = location.read_json(INDEX)["weight_map"] if len(files) > 1 else {}
    tensors: dict[str, Stored] = {}
    for file, header in headers.items():
        shard = _Shard(location.folder / file)
        for name, (shape, dtype) in (header or {}).items():
            # If several files have a tensor, the index decides.
            if name not in tensors or weight_map.get(name) == file:
                tensors[name] = Stored(shape, dtype, shard, name)
    return tensors, missing


def require_any_file(location: Location, files: Sequence[str]) -> None:
    """Raise ``UserError`` unless at least one of these weight files is in the local folder."""
    if any(map(location.has, files)):
        return
    unlisted = min(location.folder.glob("*-[0-9]*.safetensors"), default=None)
    if len(files) > 1:
        problem = f"has none of the files that {INDEX} lists, such as {files[0]}"
    elif unlisted:
        problem = f"has shards such as {unlisted.name}, but no {INDEX} to list them"
    else:
        problem = f"has no safetensors weights ({', '.join(files)}), and pickled ones can run code"
    raise target_error(f"'{location.name}' {problem}.")


def _read_header(location: Location, name: str) -> _Header | None:
    """Read a header from the local file, or else from its URL or the Hub. None if it has none."""
    path = location.folder / name
    problem = f"no weights load from {name} of '{location.name}'"
    if path.is_file():
        refuse_lfs_pointer(path)
        remedy = "It must be a whole safetensors file; download or save it again."
        with as_target_error(problem, OSError, SafetensorError, remedy=remedy):
            return {key: (info.shape, info.dtype) for key, info in TensorFile(path).tensors.items()}
    if location.stored:
        if not location.lists(name):
            return None
        remedy = "It must be a whole safetensors file; upload it again."
        with as_target_error(problem, ValueError, TypeError, KeyError, remedy=remedy):
            return _read_stored_header(location.stored.store, name)
    if not location.is_local:
        with (
            as_target_error(problem, OSError, HTTPError, SafetensorsParsingError),
            suppress(EntryNotFoundError),
        ):
            commit = location.folder.name
            header = parse_safetensors_file_metadata(location.name, name, revision=commit)
            return {key: (tuple(info.shape), info.dtype) for key, info in header.tensors.items()}
    return None


def _read_stored_header(store: Store, name: str) -> _Header:
    length = int.from_bytes(store.read(name, 0, _LENGTH_BYTES), "little")
    end = _LENGTH_BYTES + min(length, _LONGEST_HEADER)
    header = dict(json.loads(store.read(name, _LENGTH_BYTES, end)))
    header.pop("__metadata__", None)
    return {key: (tuple(entry["shape"]), entry["dtype"]) for key, entry in header.items()}
