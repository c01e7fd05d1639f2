"""One checkpoint's files: each drafter rank's shard of the fp32 state, and a manifest with hashes.

The pieces in a shard are keyed by parameter and offset, not by rank, so any number of ranks can
read them back.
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

MANIFEST = "manifest.json"
_PLAIN_FORMAT = 1
_FORMAT_WITH_DIVISORS = 2
"""The format of a run with ``train.scale_features``. A release that knows only the first format
must refuse it, as it would export the weights without dividing them."""

MASTER = "master"
"""The kind of state that is the fp32 master weights.

The other kinds are the optimizer's moments, and ``DIVISOR``.
"""
DIVISOR = "divisor"
"""The kind of state that the target's hidden states are divided by, with one value a channel."""
FEATURE_PROJECTION = "fc.weight"
"""The parameter whose inputs are those hidden states."""

# These are keys among a manifest's metrics.
ACCEPTED_LENGTH = "eval/accepted_length"
"""The accepted length of greedy drafts against the held-out data's tokens."""
SERVED_LENGTH = "eval/served_accepted_length"
"""The accepted length on held-out data that a server is estimated to get at the run's sampling.

Only a run that samples has it, and only if its loss has the target's probabilities.
"""
INITIAL_ACCEPTED_LENGTH = "init_from/accepted_length"
"""The accepted length that a warm start had before its first step."""
INITIAL_SERVED_LENGTH = "init_from/served_accepted_length"
"""The same at the run's sampling."""
INITIAL_LENGTHS = {SERVED_LENGTH: INITIAL_SERVED_LENGTH, ACCEPTED_LENGTH: INITIAL_ACCEPTED_LENGTH}
"""For each held-out length, the key of a warm start's value of it."""
EVALUATED_SHARE = "eval/held_out_share"
"""The share of the held-out data that an evaluation covered, if it left some out."""


class DamagedCheckpoint(UserError):
    """A checkpoint is not what was written."""


class Manifest(Section):
    """Everything in a checkpoint but the tensors."""

    step: int
    updates: int
    """The number of steps that were applied, and not skipped."""
    shape: DrafterShape
    settings: dict[str, Any]
    """The resolved config by dotted key, with ``steps`` and the fingerprints of data and target."""
    metrics: dict[str, float]
    parameters: dict[str, tuple[int, ...]]
    """The shape of each parameter."""
    files: dict[str, str]
    """The hash of each shard, by its file's name."""
    family: str | None = None
    """The target's ``model_type`` if it was recorded, for the model card."""
    adapter_base: str | None = None
    """The base's name if the target is a LoRA adapter, for the model card."""
    run: str | None = None
    """The ID that all of a run's checkpoints share. It is set when a checkpoint is committed."""

    @property
    def run_id(self) -> str:
        assert self.run is not None, "the checkpoint has not been committed"
        return self.run

    @property
    def scales_features(self) -> bool:
        return self.settings["train.scale_features"]

    def better_warm_start(self) -> float | None:
        """Return the warm start's accepted length, if it is above this step's of the same kind."""
        for key, initial_key in INITIAL_LENGTHS.items():
            if key in self.metrics and initial_key in self.metrics:
                initial = self.metrics[initial_key]
                return initial if initial > self.metrics[key] else None
        return None

    def with_metrics(self, metrics: dict[str, float]) -> "Manifest":
        return self.model_copy(update={"metrics": self.metrics | metrics})


def write_pieces(path: Path, state: Iterable[tuple[str, Piece, Tensor]]) -> str:
    """Write one rank's shard from host memory, and return its hash.

    Each item of ``state`` has a kind of state, a piece of a parameter, and the piece's flat values.
    """
    tensors = {f"{kind}/{piece.name}/{piece.start}": values for kind, piece, values in state}
    try:
        with usual_mode(path):
            save_file(tensors, path)
    except SafetensorError as error:
        raise OSError(str(error)) from None
    sync(path)
    return hash_files(path)


def write_manifest(folder: Path, manifest: Manifest) -> None:
    """Write or replace the manifest atomically. The shards that it lists must be written first."""
    content = manifest.model_dump(mode="json")
    version = _FORMAT_WITH_DIVISORS if manifest.scales_features else _PLAIN_FORMAT
    document = {"format_version": version, "hash": _hash_json(content), "checkpoint": content}
    write_whole(folder / MANIFEST, json.dumps(document, indent=1))


def is_checkpoint(folder: Path) -> bool:
    """Say whether the folder holds a checkpoint, damaged or not."""
    return (folder / MANIFEST).exists() or any(folder.glob("drafter-*.safetensors"))


def read_manifest(folder: Path) -> Manifest:
    """Return the manifest in today's form, or raise ``DamagedCheckpoint``. No shard is read."""
    try:
        document = json.loads((folder / MANIFEST).read_bytes())
        version = document["format_version"]
        if version not in (_PLAIN_FORMAT, _FORMAT_WITH_DIVISORS):
            raise UserError(
                f"{folder} has checkpoint format {version}, which needs a later release of "
                "ds_dflash."
            )
        if document["hash"] != _hash_json(document["checkpoint"]):
            raise DamagedCheckpoint(f"{folder} is damaged: {MANIFEST} has been changed.")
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
        raise DamagedCheckpoint(
            f"{folder} is damaged: {MANIFEST} is missing or unreadable."
        ) from None


def verify(folder: Path) -> Manifest:
    """Check every shard against its hash, and return the manifest."""
    manifest = read_manifest(folder)
    for name, expected in manifest.files.items():
        if not (folder / name).is_file() or hash_files(folder / name) != expected:
            raise DamagedCheckpoint(
                f"{folder} is damaged: {name} is missing or is not what was written."
            )
    return manifest


class Reader:
    """Reads any range of any parameter's state from a checkpoint, whichever shards hold it."""

    def __init__(self, folder: Path) -> None:
        self.manifest = read_manifest(folder)
        # For each kind of state and parameter: each piece's offset, file, and key in that file.
        self._pieces: dict[tuple[str, str], list[tuple[int, TensorFile, str]]] = defaultdict(list)
        for file_name in self.manifest.files:
            file = TensorFile(folder / file_name)
            for key in file.tensors:
                kind, name, offset = key.split("/")
                self._pieces[kind, name].append((int(offset), file, key))

    def read_into(self, values: Tensor, kind: str, name: str, start: int) -> Tensor:
        """Fill the flat ``values`` with the flattened parameter's elements from ``start`` on."""
        filled = 0
        for offset, file, key in self._pieces[kind, name]:
            low = max(start, offset)
            high = min(start + len(values), offset + file.tensors[key].shape[0])
            if low < high:
                overlap = file.read_flat(key, low - offset, high - offset)
                values[low - start : high - start].copy_(overlap)
                filled += high - low
        assert filled == len(values), f"the checkpoint lacks part of {kind}/{name}"
        return values

    def weights(self) -> dict[str, Tensor]:
        """Return the drafter's state dict as it is served, which is for unscaled hidden states."""
        weights = {
            name: self.read_into(torch.empty(math.prod(shape)), MASTER, name, 0).view(shape)
            for name, shape in self.manifest.parameters.items()
        }
        if self.manifest.scales_features:
            divisors = torch.empty(weights[FEATURE_PROJECTION].shape[1])  # [features]
            weights[FEATURE_PROJECTION] /= self.read_into(divisors, DIVISOR, FEATURE_PROJECTION, 0)
        return weights


def _hash_json(content: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True).encode())
