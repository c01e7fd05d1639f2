"""Shell completion of the commands, their flags, file names and, in bash, the config's keys."""

import argparse
from collections.abc import Iterable
from typing import Any

import shtab

from ds_dflash.config.schema import RunConfig
from ds_dflash.planning.gpus import GPUS

_PATHS = {
    *(
        "config",
        "out",
        "prompts",
        "model",
        "target",
        "drafter",
        "checkpoint",
        "folder",
        "output_dir",
    ),
    *("chat_template", "per_prompt"),
}
_BASH_KEYS = """
_ds_dflash_keys() {
  [[ ${COMP_WORDS[COMP_CWORD-1]} == = ]] && return
  local found=($(compgen -W "%s" -- "$1"))
  # bash would put a space after a lone match, where the value belongs.
  [[ ${#found[@]} == 1 ]] && found+=("${found[0]}VALUE")
  compgen -W "${found[*]}"
}"""


def add_completion(
    parser: argparse.ArgumentParser, commands: Iterable[argparse.ArgumentParser]
) -> None:
    """Add ``--print-completion``. The script is static, so completing starts no Python."""

    class _Print(shtab.completion_action()):  # type: ignore[misc]
        def __call__(self, *args: Any) -> None:
            for command in commands:
                for action in command._actions:
                    _describe(action)
            super().__call__(*args)

    explanation = f"print the script that completes this command in a shell: {', '.join(shtab.SUPPORTED_SHELLS)}"
    parser.add_argument(
        "--print-completion",
        action=_Print,
        choices=shtab.SUPPORTED_SHELLS,
        metavar="SHELL",
        help=explanation,
    )


def _describe(action: Any) -> None:
    if action.dest in _PATHS:
        # After a flag that takes any number of files, shtab would offer no other flag.
        action.complete, action.nargs = shtab.FILE, None
    elif action.dest == "gpu":
        action.choices = sorted(GPUS)
    elif action.dest == "overrides":
        words = " ".join(f"{key}=" for key in RunConfig.value_keys())
        action.complete = {"bash": "_ds_dflash_keys", "preamble": {"bash": _BASH_KEYS % words}}
