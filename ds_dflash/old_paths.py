"""Keeps the import paths of earlier releases working, from the table in ``old_paths.toml``."""

import tomllib
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.resources import files
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

_TABLE = {
    f"ds_dflash.{old}": f"ds_dflash.{new}"
    for old, new in tomllib.loads((files("ds_dflash") / "old_paths.toml").read_text()).items()
}
_MODULES = {old.partition(":")[0] for old in _TABLE}


class OldPaths(MetaPathFinder):
    """A module in the table looks up the names that it lacks. It has no others if its file is gone."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _MODULES:
            return None
        spec = PathFinder.find_spec(name, path) or ModuleSpec(name, None)
        spec.loader = _Loader(name, spec.origin or "")
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        if self.path:
            super().exec_module(module)
        vars(module)["__getattr__"] = partial(_look_up, self.name)


def _look_up(module: str, name: str) -> Any:
    if place := _TABLE.get(f"{module}:{name}"):
        return resolve_name(place)
    if module in _TABLE and name == "__all__":
        renamed = [old.partition(":")[2] for old in _TABLE if old.startswith(f"{module}:")]
        return [each for each in dir(import_module(_TABLE[module])) if not each.startswith("_")] + renamed
    if module in _TABLE and not name.startswith("_"):
        return getattr(import_module(_TABLE[module]), name)
    raise AttributeError(f"module '{module}' has no attribute '{name}'")
