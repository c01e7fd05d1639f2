"""Where a target's files are: in a folder, at a URL or on the Hugging Face Hub.

A target may be a LoRA *adapter*. It then has files in a second place too: those of its *base*, the
whole model that it adapts.
"""

import functools
import json
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError
from transformers.utils import logging

from ds_dflash.config.models import TargetConfig
from ds_dflash.config.places import is_url
from ds_dflash.errors import UserError, explained, hiding_url_passwords, reason, setting_name
from ds_dflash.storage.downloads import Download, download

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
_LARGE_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".h5", ".msgpack", ".onnx")


def target_error(problem: str) -> UserError:
    """Make an error that starts with the setting which names the target."""
    return UserError(f"{setting_name('target.model')}: {problem}")


def as_target_error(
    problem: str, *kinds: type[Exception], remedy: str = ""
) -> AbstractContextManager[None]:
    """Turn errors of these ``kinds`` into a ``target_error`` that quotes their reason."""
    return explained(f"{setting_name('target.model')}: {problem}", *kinds, remedy=remedy)


@dataclass(frozen=True)
class Location:
    """A folder, a URL, or a repository of the Hub at some revision."""

    name: str
    revision: str | None = None

    @property
    def is_local(self) -> bool:
        return Path(self.name).is_dir()

    @functools.cached_property
    def stored(self) -> Download | None:
        """The files at its URL, if it is one. All but the weights are downloaded at once."""
        if not is_url(self.name):
            return None
        with explained(setting_name("target.model"), UserError):
            found = download(self.name).require_folder()
            names = (name for name in found.names if "/" not in name)
            found.fetch(name for name in names if not name.endswith(_LARGE_SUFFIXES))
        return found

    @property
    def pretrained_name(self) -> str:
        """What transformers is to load."""
        return str(self.folder) if self.stored else self.name

    @property
    def folder(self) -> Path:
        """The local folder.

        For a Hub repository it is the snapshot in the Hub's cache, which is named by its commit.
        That holds the configs, the index of the weights, and whatever ``fetch`` has downloaded.
        """
        if self.is_local:
            return Path(self.name)
        if self.stored:
            return self.stored.folder
        return _download_configs(self.name, self.revision)

    def has(self, name: str) -> bool:
        """Whether this file is in the local folder."""
        return (self.folder / name).is_file()

    def lists(self, name: str) -> bool:
        """Whether its folder or URL has this file. Of the Hub that is not known."""
        return name in self.stored.names if self.stored else self.is_local and self.has(name)

    def fetch(self, names: Sequence[str]) -> Path:
        """Download those of these files that exist, and return their folder."""
        if self.is_local or all(map(self.has, names)):
            return self.folder
        if self.stored:
            return self.stored.fetch(names)
        commit = self.folder.name
        with as_target_error(f"cannot download '{self.name}'", OSError), hiding_url_passwords():
            return Path(snapshot_download(self.name, revision=commit, allow_patterns=list(names)))

    def read_json(self, name: str) -> dict[str, Any]:
        """Read a JSON object, which is empty if there is no such file."""
        path = self.folder / name
        with as_target_error(f"{name} of '{self.name}' cannot be read", OSError, ValueError):
            content = json.loads(path.read_bytes()) if path.is_file() else {}
        if not isinstance(content, dict):
            raise target_error(f"{name} of '{self.name}' must hold a JSON object.")
        return content


@dataclass(frozen=True)
class TargetFiles:
    """The location of a whole model, and of a LoRA adapter for it if the target is one."""

    base: Location
    adapter: Location | None = None

    def location_of(self, name: str) -> Location:
        """The adapter, if it was saved with its own config file of this name; else the base."""
        if self.adapter and self.adapter.has(name):
            return self.adapter
        return self.base


def locate(config: TargetConfig) -> TargetFiles:
    """Find the target's files. From the Hub, its configs are downloaded."""
    given = Location(config.model, config.revision)
    revision_setting = setting_name("target.revision")
    if (given.is_local or is_url(given.name)) and config.revision is not None:
        raise UserError(
            f"{revision_setting} is for a model on the Hub, but '{config.model}' is a folder. "
            "Remove it."
        )
    try:
        is_adapter = _is_adapter(given)
    except UserError:
        raise
    except (OSError, ValueError) as error:
        problem = f"no model config loads from '{config.model}'"
        remedy = (
            "give a Hub name or a folder with config.json. Check the spelling, and run "
            "`hf auth login` if the model is private or gated"
        )
        if config.revision:
            problem += f" at {revision_setting} '{config.revision}'"
            remedy = "check both"
        raise target_error(f"{problem}: {remedy} ({_why_not_found(error)})") from None
    if is_adapter:
        return TargetFiles(_locate_base(given), given)
    return TargetFiles(given)


def refuse_lfs_pointer(path: Path) -> None:
    """Refuse the few lines of text that a clone without Git LFS has in place of a large file."""
    is_small = path.is_file() and path.stat().st_size < 1024
    if is_small and path.read_bytes().startswith(b"version https://git-lfs"):
        raise target_error(f"{path} is only a Git LFS pointer; run `git lfs pull` in its folder.")


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Silence the warnings and progress bars of transformers.

    It would list every weight that was left unread on purpose, and draw a bar for each layer.
    """
    level = logging.get_verbosity()
    had_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if had_bars:
            logging.enable_progress_bar()


def _locate_base(adapter: Location) -> Location:
    settings = adapter.read_json(ADAPTER_CONFIG)
    remedy = (
        f"Put the base's Hub name or folder in base_model_name_or_path of its {ADAPTER_CONFIG}."
    )
    if not settings.get("base_model_name_or_path"):
        raise target_error(f"'{adapter.name}' is an adapter that names no base. {remedy}")
    base = Location(str(settings["base_model_name_or_path"]), settings.get("revision"))
    problem = f"'{adapter.name}' is an adapter, and its base '{base.name}'"
    try:
        base_is_adapter = _is_adapter(base)
    except (OSError, ValueError) as error:
        if base.revision:
            remedy += f" Check its revision '{base.revision}' there too."
        raise target_error(
            f"{problem} cannot be found: {_why_not_found(error)}. {remedy}"
        ) from None
    if base_is_adapter:
        raise target_error(f"{problem} is an adapter too. Merge that one into its own base first.")
    return base


def _why_not_found(error: Exception) -> str:
    # A path that does not exist is taken for a Hub name, and is no valid one.
    return "there is no such folder" if isinstance(error, HFValidationError) else reason(error)


def _is_adapter(location: Location) -> bool:
    """Whether the location has an adapter and no whole model's weights.

    If it has both, a serving engine loads the whole model, which most often has the adapter merged
    into it already.
    """
    if not location.has(ADAPTER_CONFIG) or location.has(INDEX):
        return False
    if location.stored:
        return not location.lists(WEIGHTS)
    return not (location.fetch([WEIGHTS]) / WEIGHTS).is_file()


@functools.cache
def _download_configs(name: str, revision: str | None) -> Path:
    # Cached, so that a branch that moves cannot give one process files of two commits.
    with quiet_transformers(), hiding_url_passwords():
        folder = snapshot_download(name, revision=revision, allow_patterns=["*config.json", INDEX])
    return Path(folder)
