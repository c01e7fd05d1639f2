"""A checkpoint's files: each drafter rank's pieces of the fp32 state, and a manifest that vouches for them.

Pieces are keyed by parameter and offset, not by rank, so any number of ranks can read them back.
"""

import json
import math
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import xxhash
from pydantic import ValidationError
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from ds_dflash import migrations
from ds_dflash.config.resuming import SETTING_DEFAULTS, may_change
from ds_dflash.config.section import Section
from ds_dflash.disk import hash_files, sync, usual_mode, write_whole
from ds_dflash.drafter.shape import DrafterShape
from ds_dflash.errors import UserError
from ds_dflash.tensor_file import TensorFile
from ds_dflash.training.zero_partition import Piece

FORMAT_VERSION = 1
_WITH_DIVISORS = 2
"""The format of a run with scaled features. A release that knows only the first would export it unfolded."""
MANIFEST = "manifest.json"
MASTER = "master"
"""The kind of state that is the weights. The others are the optimizer's."""
DIVISOR, READS_FEATURES = "divisor", "fc.weight"
"""The kind of state that scales the features, and the parameter whose inputs they are."""
INHERITED_LENGTH = "init_from/accepted_length"
"""Among a manifest's metrics: what a warm start measured before its first step."""


class Damaged(UserError):
    """A checkpoint is not what was written."""


class Manifest(Section):
    """All but the tensors."""

    step: int
    updates: int
    """Steps that were applied, and not skipped."""
    shape: DrafterShape
    settings: dict[str, Any]
    """The resolved config by dotted key, with the run's length and its data's and target's fingerprints."""
    metrics: dict[str, float]
    parameters: dict[str, tuple[int, ...]]
    files: dict[str, str]
    """The hash of each."""
    family: str | None = None
    """The target's ``model_type``, for the card. The first release did not record it."""
    adapter_base: str | None = None
    """The base's name if the target is a LoRA adapter, for the card."""
    run: str | None = None
    """The same in all of a run's checkpoints. Earlier releases did not record it."""

    @property
    def run_id(self) -> str:
        assert self.run is not None, "a manifest gets its run's ID when it is committed"
        return self.run

    @property
    def scales_features(self) -> bool:
        return self.settings["train.scale_features"]

    def with_metrics(self, metrics: dict[str, float]) -> "Manifest":
        return self.model_copy(update={"metrics": self.metrics | metrics})


def write_pieces(path: Path, state: Iterable[tuple[str, Piece, Tensor]]) -> str:
    """Write one rank's file from host memory, and return its hash."""
    tensors = {f"{kind}/{piece.name}/{piece.start}": values for kind, piece, values in state}
    try:
        with usual_mode(path):
            save_file(tensors, path)
    except SafetensorError as error:
        raise OSError(str(error)) from None
    sync(path)
    return hash_files(path)


def write_manifest(folder: Path, manifest: Manifest) -> None:
    """Write it after the files that it vouches for. It replaces an earlier one in a single step."""
    content = manifest.model_dump(mode="json")
    version = _WITH_DIVISORS if manifest.scales_features else FORMAT_VERSION
    document = {"format_version": version, "hash": _hash_json(content), "checkpoint": content}
    write_whole(folder / MANIFEST, json.dumps(document, indent=1))


def is_checkpoint(folder: Path) -> bool:
    """Whether whole or not."""
    return (folder / MANIFEST).exists() or any(folder.glob("drafter-*.safetensors"))


def read_manifest(folder: Path) -> Manifest:
    """The manifest, if it is whole."""
    try:
        document = json.loads((folder / MANIFEST).read_bytes())
        if (version := document["format_version"]) not in (FORMAT_VERSION, _WITH_DIVISORS):
            raise UserError(
                f"{folder} has checkpoint format {version}, which needs a later release of ds_dflash."
            )
        if document["hash"] != _hash_json(document["checkpoint"]):
            raise Damaged(f"{folder} is damaged: {MANIFEST} has been changed.")
        content = migrations.upgrade_manifest(document["checkpoint"], SETTING_DEFAULTS, may_change)
        return Manifest.model_validate(content)
    except (
        FileNotFoundError,
        json.JSONDecodeError,
        UnicodeError,
        ValidationError,
        KeyError,
        TypeError,
    ):
        raise Damaged(f"{folder} is damaged: {MANIFEST} is missing or unreadable.") from None


def verify(folder: Path) -> Manifest:
    """The manifest, once every file has been checked against it."""
    manifest = read_manifest(folder)
    for name, expected in manifest.files.items():
        if not (folder / name).is_file() or hash_files(folder / name) != expected:
            raise Damaged(f"{folder} is damaged: {name} is missing or is not what was written.")
    return manifest


class Reader:
    """Reads any run of any parameter, whichever files hold it."""

    def __init__(self, folder: Path) -> None:
        self.manifest = read_manifest(folder)
        self._stored: dict[tuple[str, str], list[tuple[int, TensorFile, str]]] = defaultdict(list)
        for file in self.manifest.files:
            opened = TensorFile(folder / file)
            for key in opened.tensors:
                kind, name, start = key.split("/")
                self._stored[kind, name].append((int(start), opened, key))

    def read_into(self, values: Tensor, kind: str, name: str, start: int) -> Tensor:
        """Fill flat ``values`` with the elements from ``start`` on."""
        filled = 0
        for first, file, key in self._stored[kind, name]:
            low = max(start, first)
            high = min(start + len(values), first + file.tensors[key].shape[0])
            if low < high:
                values[low - start : high - start].copy_(
                    file.read_flat(key, low - first, high - first)
                )
                filled += high - low
        assert filled == len(values), f"the checkpoint lacks part of {kind}/{name}"
        return values

    def weights(self) -> dict[str, Tensor]:
        """For the target's states as they are."""
        weights = {
            name: self.read_into(torch.empty(math.prod(shape)), MASTER, name, 0).view(shape)
            for name, shape in self.manifest.parameters.items()
        }
        if self.manifest.scales_features:
            divisors = torch.empty(weights[READS_FEATURES].shape[1])
            weights[READS_FEATURES] /= self.read_into(divisors, DIVISOR, READS_FEATURES, 0)
        return weights


def _hash_json(content: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True).encode())
