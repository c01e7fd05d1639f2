"""Mistakes in a chat template's arguments, which the template itself passes over without a word."""

import re
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

import jinja2
from jinja2.meta import find_undeclared_variables

from ds_dflash.terminal import printable

_SWITCHES = {
    "true": True,
    "yes": True,
    "on": True,
    "1": True,
    "false": False,
    "no": False,
    "off": False,
    "0": False,
}
# transformers' own tag, which only marks the answers.
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}")


def find_mistakes(
    args: Mapping[str, Any],
    source: str | dict[str, str] | None,
    trial: Callable[[dict[str, Any]], str],
) -> tuple[list[str], list[str]]:
    """Those that are seen to change the prompt, and the others. ``trial`` gives a prompt under changed arguments."""
    serious: list[str] = []
    harmless: list[str] = []
    if not args or not source:
        return serious, harmless
    given = trial({})
    read = {
        name
        for text in (source.values() if isinstance(source, dict) else [source])
        for name in _variables(text)
    }
    for key, value in args.items():
        if key not in read:
            problem = f"the chat template does not read '{printable(key, 60)}'"
            if meant := [
                name for name in _like(key, read - args.keys()) if trial({name: value}) != given
            ]:
                serious.append(f"{problem}; did you mean '{meant[0]}'?")
            else:
                harmless.append(f"{problem}, so it has no effect.")
        elif (
            not isinstance(value, bool)
            and (switch := _SWITCHES.get(str(value).lower())) is not None
        ):
            # Unless the template tells it from any other word, and so knows it.
            if trial({key: "Unknown7f3a"}) != given:
                continue
            problem, remedy = (
                f"'{key}' is {value!r}, not a boolean",
                f"write {str(switch).lower()}, unquoted.",
            )
            if trial({key: switch}) != given:
                serious.append(f"{problem}, and the template tells them apart; {remedy}")
            elif str(value).lower() in ("true", "false"):
                harmless.append(f"{problem}; {remedy}")
    return serious, harmless


@lru_cache
def _variables(source: str) -> set[str]:
    environment = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
    return find_undeclared_variables(environment.parse(_GENERATION_TAG.sub("", source)))


def _like(key: str, names: set[str]) -> list[str]:
    """Misspellings, and another family's name for the same switch, as ``thinking`` is for ``enable_thinking``."""
    related = [
        name
        for name in sorted(names)
        if f"enable_{name}" == key or name.startswith(f"enable_{key}")
    ]
    return [*get_close_matches(key, sorted(names), cutoff=0.8), *related]
