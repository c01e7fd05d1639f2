"""Where a target's files are: in a folder or on the Hub, and for an adapter, in its base as well."""

import functools
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError
from transformers.utils import logging

from ds_dflash.config.models import TargetConfig
from ds_dflash.errors import UserError, explained, reason
from ds_dflash.network import quoting_no_password

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
ADAPTER_WEIGHTS, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"


@dataclass(frozen=True)
class Location:
    """A folder, or a repository of the Hub at some revision."""

    name: str
    revision: str | None = None

    @property
    def is_local(self) -> bool:
        return Path(self.name).is_dir()

    @property
    def folder(self) -> Path:
        """It has the configs and the index. Of a repository's other files, it has those that were fetched."""
        return Path(self.name) if self.is_local else _small_files(self.name, self.revision)

    def fetch(self, names: Sequence[str]) -> Path:
        """Download those of these files that exist. Returns their folder."""
        if self.is_local or all((self.folder / name).is_file() for name in names):
            return self.folder
        with (
            explained(f"target.model: cannot download '{self.name}'", OSError),
            quoting_no_password(),
        ):
            return Path(
                snapshot_download(self.name, revision=self.folder.name, allow_patterns=list(names))
            )

    def read_json(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        path = self.folder / name
        with explained(
            f"target.model: {name} of '{self.name}' cannot be read", OSError, ValueError
        ):
            found = json.loads(path.read_bytes()) if path.is_file() else {}
        if not isinstance(found, dict):
            raise UserError(f"target.model: {name} of '{self.name}' must hold a JSON object.")
        return found


@dataclass(frozen=True)
class Origin:
    """A whole model, and perhaps an adapter of it."""

    base: Location
    adapter: Location | None = None

    def holder(self, name: str) -> Location:
        """The adapter, if it has its own small file of this name; else the base."""
        return (
            self.adapter if self.adapter and (self.adapter.folder / name).is_file() else self.base
        )


def locate(target: TargetConfig) -> Origin:
    given = Location(target.model, target.revision)
    if given.is_local and target.revision is not None:
        raise UserError(
            f"target.revision is for a model on the Hub, but '{target.model}' is a folder. Remove it."
        )
    try:
        if not _is_adapter(given):
            return Origin(given)
    except (OSError, ValueError) as error:
        if isinstance(error, UserError):
            raise
        problem = f"target.model: no model config loads from '{target.model}'"
        if target.revision:
            raise UserError(
                f"{problem} at target.revision '{target.revision}': check both ({_why(error)})"
            ) from None
        raise UserError(
            f"{problem}: give a Hub name or a folder with config.json ({_why(error)})"
        ) from None
    settings = given.read_json(ADAPTER_CONFIG)
    base = Location(str(settings.get("base_model_name_or_path")), settings.get("revision"))
    problem = f"target.model: '{target.model}' is an adapter, and its base '{base.name}'"
    remedy = (
        f"Put the base's Hub name or folder in base_model_name_or_path of its {ADAPTER_CONFIG}."
    )
    if not settings.get("base_model_name_or_path"):
        raise UserError(
            f"target.model: '{target.model}' is an adapter that names no base. {remedy}"
        )
    try:
        stacked = _is_adapter(base)
    except (OSError, ValueError) as error:
        pinned = f" Check its revision '{base.revision}' there too." if base.revision else ""
        raise UserError(f"{problem} cannot be found: {_why(error)}. {remedy}{pinned}") from None
    if stacked:
        raise UserError(f"{problem} is an adapter too. Merge that one into its own base first.")
    return Origin(base, given)


def refuse_pointer(path: Path) -> None:
    """A clone made without Git LFS has a few lines of text in place of each large file."""
    if (
        path.is_file()
        and path.stat().st_size < 1024
        and path.read_bytes().startswith(b"version https://git-lfs")
    ):
        raise UserError(
            f"target.model: {path} is only a Git LFS pointer; run `git lfs pull` in its folder."
        )


@contextmanager
def quietly() -> Iterator[None]:
    """transformers would list every weight that was left unread on purpose, and draw a bar for each layer."""
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


def _why(error: Exception) -> str:
    return "there is no such folder" if isinstance(error, HFValidationError) else reason(error)


def _is_adapter(location: Location) -> bool:
    """Whole weights beside an adapter's files are what an engine serves, and most often have it merged."""
    if not (location.folder / ADAPTER_CONFIG).is_file() or (location.folder / INDEX).is_file():
        return False
    return not (location.fetch([WEIGHTS]) / WEIGHTS).is_file()


@functools.cache
def _small_files(name: str, revision: str | None) -> Path:
    """Asked once, so that a branch that moves cannot give a process files of two commits."""
    with quietly(), quoting_no_password():
        return Path(
            snapshot_download(name, revision=revision, allow_patterns=["*config.json", INDEX])
        )
