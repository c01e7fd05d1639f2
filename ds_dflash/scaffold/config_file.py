"""Writing a config as YAML, with the reason for each choice beside it."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from ds_dflash.config.load import flatten, validate_config
from ds_dflash.config.parsing import parse_yaml
from ds_dflash.config.schema import RunConfig
from ds_dflash.errors import explained
from ds_dflash.redaction import shown_setting

_HEADING = """\
# A ds_dflash run {}. Relative paths start from the folder in which you run the commands.
# `python -m ds_dflash.config.reference` describes every key.
"""


@dataclass(frozen=True)
class Suggestion:
    """A line of the config file: a dotted key, its value, and the reason as a comment."""

    key: str
    value: Any
    comment: str
    active: bool = True
    """If False, the line is commented out, for the user to decide."""


def with_suggestions(given: Mapping[str, Any], suggestions: Sequence[Suggestion]) -> dict[str, Any]:
    """The ``given`` sections, with the active suggestions added."""
    tree: dict[str, Any] = {name: dict(section) for name, section in given.items()}
    for suggestion in suggestions:
        if suggestion.active:
            section, _, name = suggestion.key.rpartition(".")
            values = tree.setdefault(section, {}) if section else tree
            values[name] = suggestion.value
    return tree


def write_config(
    out: Path, config: RunConfig, suggestions: Sequence[Suggestion], purpose: str
) -> None:
    tree = config.model_dump(mode="json", exclude_unset=True)
    if isinstance(config.deepspeed, Path) and not config.deepspeed.is_absolute():
        # In an override this path starts from the working folder, but in a file from the file's.
        tree["deepspeed"] = os.path.relpath(config.deepspeed.resolve(), out.parent.resolve())
    text = _HEADING.format(purpose) + _commented_yaml(tree, suggestions)
    # This is only a check, so that no file is written that would not load.
    validate_config(parse_yaml(text.encode(), "The config"))
    # `shown_setting` redacts a value, so a difference means that the config holds a secret.
    has_secret = shown_setting("", flatten(config)) != flatten(config)
    with explained(f"Cannot write {out}", OSError):
        out.parent.mkdir(parents=True, exist_ok=True)
        out.touch(0o600 if has_secret else 0o666, exist_ok=False)
        try:
            out.write_text(text, "utf-8")
        except OSError:
            out.unlink()
            raise


def _commented_yaml(tree: Mapping[str, Any], suggestions: Sequence[Suggestion]) -> str:
    """The keys that are set and the inactive suggestions, in the schema's order."""
    by_key = {suggestion.key: suggestion for suggestion in suggestions}
    sections: dict[str, list[str]] = {"": []}
    for key in RunConfig.value_keys():
        section, _, name = key.rpartition(".")
        values = tree.get(section, {}) if section else tree
        line = _yaml_line(name, values, by_key.get(key))
        if line and section:
            sections.setdefault(section, [f"{section}:"]).append(f"  {line}")
        elif line:
            sections[""].append(line)
    return "".join(f"{line}\n" for lines in sections.values() for line in lines)


def _yaml_line(name: str, values: Mapping[str, Any], suggestion: Suggestion | None) -> str | None:
    if name not in values:
        if suggestion and not suggestion.active:
            return f"# {name}: {_inline_yaml(suggestion.value)}  # {suggestion.comment}"
        return None
    if suggestion and suggestion.value == values[name]:
        return f"{name}: {_inline_yaml(suggestion.value)}  # {suggestion.comment}"
    # The user chose this value, so a suggestion's reason would not be true of it.
    return f"{name}: {_inline_yaml(values[name])}"


def _inline_yaml(value: Any) -> str:
    """Write a value on one line, so that no text of the user's can become a key or a comment."""
    # It goes in a list, since a lone scalar would be followed by the mark for a document's end.
    text = yaml.dump(
        [value],
        Dumper=_OneLineDumper,
        default_flow_style=True,
        width=math.inf,
        allow_unicode=True,
        sort_keys=False,
    )
    return text.removeprefix("[").removesuffix("]\n")


class _OneLineDumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        # Only double quotes have escapes for line breaks and control characters.
        style = None if text.isprintable() else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_OneLineDumper.add_representer(str, _OneLineDumper.represent_text)
