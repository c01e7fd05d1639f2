"""Shell completion of the commands, their flags, file names and, in bash, the config's keys."""

import argparse
from collections.abc import Iterable
from typing import Any

import shtab

from ds_dflash.config.schema import RunConfig
from ds_dflash.planning.gpus import GPUS

_PATH_ARGUMENTS = {
    "chat_template",
    "checkpoint",
    "config",
    "drafter",
    "folder",
    "image_folders",
    "model",
    "out",
    "output_dir",
    "per_prompt",
    "prompts",
    "target",
}
"""The arguments, by their argparse ``dest``, for which file names are offered."""
_BASH_KEYS = """
_ds_dflash_keys() {
  [[ ${COMP_WORDS[COMP_CWORD-1]} == = ]] && return
  local found=($(compgen -W "%s" -- "$1"))
  # bash would put a space after a lone match, where the value belongs.
  [[ ${#found[@]} == 1 ]] && found+=("${found[0]}VALUE")
  compgen -W "${found[*]}"
}"""
"""A bash function that completes an override's key. The config's keys go in place of ``%s``."""


def add_completion(
    parser: argparse.ArgumentParser, commands: Iterable[argparse.ArgumentParser]
) -> None:
    """Add ``--print-completion``, which prints a completion script that the shtab library writes.

    The script is static, so completing starts no Python.
    """

    class _PrintScript(shtab.completion_action()):  # type: ignore[misc]
        def __call__(self, *args: Any) -> None:
            for command in commands:
                for action in command._actions:
                    _set_completions(action)
            super().__call__(*args)

    shells = ", ".join(shtab.SUPPORTED_SHELLS)
    parser.add_argument(
        "--print-completion",
        action=_PrintScript,
        choices=shtab.SUPPORTED_SHELLS,
        metavar="SHELL",
        help=f"print the script that completes this command in a shell: {shells}",
    )


def _set_completions(action: Any) -> None:
    """Tell shtab what to offer for an argument. The parser cannot parse with it afterwards."""
    if action.dest in _PATH_ARGUMENTS:
        action.complete = shtab.FILE
        # After a flag that takes any number of files, shtab would offer no other flag.
        action.nargs = None
    elif action.dest == "gpu":
        action.choices = sorted(GPUS)
    elif action.dest == "draft_sampling":
        action.choices = ["greedy", "probabilistic"]
    elif action.dest == "overrides":
        words = " ".join(f"{key}=" for key in RunConfig.value_keys())
        action.complete = {"bash": "_ds_dflash_keys", "preamble": {"bash": _BASH_KEYS % words}}
