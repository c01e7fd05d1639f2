"""Train DFlash drafters for speculative decoding.

docs/python-api.md describes the public names, each of which is imported on first use.
"""

from importlib import import_module
from typing import Any

__version__ = "0.3.0"
_MODULE_OF = {
    **dict.fromkeys(("fit", "FitResult", "open_trainer", "merge_target"), "api"),
    **dict.fromkeys(("check", "prepare", "generate", "plan", "evaluate", "export", "sync"), "api"),
    **dict.fromkeys(("init", "push"), "api"),
    "load_config": "config.load",
    "RunConfig": "config.schema",
    "load_drafter": "exports.files",
    "Trainer": "training.trainer",
    "UserError": "errors",
}
__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'ds_dflash' has no attribute '{name}'")
    return getattr(import_module(f"ds_dflash.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *_MODULE_OF]
