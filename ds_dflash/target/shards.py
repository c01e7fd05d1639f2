"""The tensors in a target's safetensors files. Their names and shapes are known before any is downloaded or read."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from math import prod
from pathlib import Path

import torch
from httpx2 import HTTPError
from huggingface_hub import parse_safetensors_file_metadata
from huggingface_hub.errors import EntryNotFoundError, SafetensorsParsingError
from safetensors import SafetensorError
from torch import Tensor

from ds_dflash.errors import UserError, explained
from ds_dflash.target.location import INDEX, WEIGHTS, Location, refuse_pointer
from ds_dflash.tensor_file import TensorFile

Rows = Callable[[slice], Tensor]
"""Gives some rows of a weight in fp32. All its dimensions but the last count as rows."""
_CHUNK_VALUES = 1 << 18
_Header = dict[str, tuple[tuple[int, ...], str]]


class _Shard:
    """Opened once, since a header may list thousands of tensors. It is not mapped, so what was read can be freed."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @functools.cached_property
    def file(self) -> TensorFile:
        return TensorFile(self.path)


@dataclass(frozen=True)
class Stored:
    """A tensor as it lies in its file."""

    shape: tuple[int, ...]
    dtype: str
    """As safetensors names it."""
    shard: _Shard
    name: str

    def read(self) -> Tensor:
        with explained(
            f"target.model: {self.name} cannot be read from {self.shard.path}",
            OSError,
            SafetensorError,
        ):
            return self.shard.file.read(self.name)

    def open(self) -> Rows:
        matrix = self.read().reshape(-1, self.shape[-1])
        return lambda rows: matrix[rows].float()


@dataclass(frozen=True)
class Derived:
    """A weight that is computed from stored tensors."""

    shape: tuple[int, ...]
    open: Callable[[], Rows]

    def compute(self, dtype: torch.dtype) -> Tensor:
        """A few rows at a time, so that it takes little more memory than the result."""
        result, rows = torch.empty(prod(self.shape[:-1]), self.shape[-1], dtype=dtype), self.open()
        step = max(_CHUNK_VALUES // self.shape[-1], 1)
        for start in range(0, len(result), step):
            result[start : start + step] = rows(slice(start, start + step))
        return result.view(self.shape)


@dataclass(frozen=True)
class Unreadable:
    """It is an error only if the text model needs it."""

    cause: str


Weight = Stored | Derived | Unreadable


def shard_names(location: Location) -> list[str]:
    """The files with a whole model's weights. As in transformers, a single file comes before an index."""
    if (location.is_local and (location.folder / WEIGHTS).is_file()) or not (
        location.folder / INDEX
    ).is_file():
        return [WEIGHTS]
    files = location.read_json(INDEX).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
        raise UserError(
            f"target.model: {INDEX} of '{location.name}' has no weight_map from tensors to files."
        )
    if outside := [
        name for name in files.values() if Path(name).is_absolute() or ".." in Path(name).parts
    ]:
        raise UserError(
            f"target.model: {INDEX} of '{location.name}' names a file outside its folder, {outside[0]}."
        )
    return sorted(set(files.values()))


def list_tensors(location: Location, files: Sequence[str]) -> tuple[dict[str, Stored], list[str]]:
    """The tensors by name, and the files that do not exist, which matters only if a needed tensor is in one."""
    with ThreadPoolExecutor(8) as pool:
        headers = dict(
            zip(files, pool.map(functools.partial(_header, location), files), strict=True)
        )
    absent = [file for file, header in headers.items() if header is None]
    if len(absent) == len(files):
        require_files(location, files)
    folder, homes = location.folder, location.read_json(INDEX)["weight_map"] if files[1:] else {}
    tensors: dict[str, Stored] = {}
    for file, header in headers.items():
        shard = _Shard(folder / file)
        for name, (shape, dtype) in (header or {}).items():
            if name not in tensors or homes.get(name) == file:
                tensors[name] = Stored(shape, dtype, shard, name)
    return tensors, absent


def require_files(location: Location, files: Sequence[str]) -> None:
    """At least one of them must be here."""
    if not any((location.folder / name).is_file() for name in files):
        listed = (
            f"has none of the files that {INDEX} lists, such as {files[0]}" if files[1:] else ""
        )
        if not listed and (
            shard := min(location.folder.glob("*-[0-9]*.safetensors"), default=None)
        ):
            listed = f"has shards such as {shard.name}, but no {INDEX} to list them"
        lacking = (
            listed
            or f"has no safetensors weights ({', '.join(files)}), and pickled ones can run code"
        )
        raise UserError(f"target.model: '{location.name}' {lacking}.")


def _header(location: Location, name: str) -> _Header | None:
    path, problem = (
        location.folder / name,
        f"target.model: no weights load from {name} of '{location.name}'",
    )
    if path.is_file():
        refuse_pointer(path)
        remedy = "It must be a whole safetensors file; download or save it again."
        with explained(problem, OSError, SafetensorError, remedy=remedy):
            return {key: (info.shape, info.dtype) for key, info in TensorFile(path).tensors.items()}
    if not location.is_local:
        with (
            explained(problem, OSError, HTTPError, SafetensorsParsingError),
            suppress(EntryNotFoundError),
        ):
            found = parse_safetensors_file_metadata(
                location.name, name, revision=location.folder.name
            )
            return {key: (tuple(info.shape), info.dtype) for key, info in found.tensors.items()}
    return None
