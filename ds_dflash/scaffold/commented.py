"""Writing a config with a comment on each line. No value can reach a comment, or leave its own line."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import yaml

from ds_dflash.config.schema import RunConfig


@dataclass(frozen=True)
class Suggestion:
    key: str
    value: Any
    why: str
    active: bool = True
    """If not, its line is commented out, for the user to decide."""


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        """Only double quotes have escapes."""
        return self.represent_scalar(
            "tag:yaml.org,2002:str", text, None if text.isprintable() else '"'
        )


_Dumper.add_representer(str, _Dumper.represent_text)


def suggested_tree(given: Mapping[str, Any], suggestions: Sequence[Suggestion]) -> dict[str, Any]:
    """The ``given`` sections, with the active suggestions added."""
    tree = {name: dict(section) for name, section in given.items()}
    for each in filter(lambda each: each.active, suggestions):
        section, _, name = each.key.rpartition(".")
        (tree.setdefault(section, {}) if section else tree)[name] = each.value
    return tree


def commented_yaml(config: RunConfig, suggestions: Sequence[Suggestion]) -> str:
    """The keys that are set, in the schema's order. One that differs from its suggestion goes without the reason."""
    tree, by_key = (
        config.model_dump(mode="json", exclude_unset=True),
        {each.key: each for each in suggestions},
    )
    sections: dict[str, list[str]] = {"": []}
    for key in RunConfig.value_keys():
        section, _, name = key.rpartition(".")
        values, idea = tree.get(section, {}) if section else tree, by_key.get(key)
        if name in values:
            kept = idea and idea.value == values[name]
            line = (
                f"{name}: {_flow(idea.value)}  # {idea.why}"
                if idea and kept
                else f"{name}: {_flow(values[name])}"
            )
        elif idea and not idea.active:
            line = f"# {name}: {_flow(idea.value)}  # {idea.why}"
        else:
            continue
        sections.setdefault(section, [f"{section}:"]).append(f"  {line}" if section else line)
    return "".join(f"{line}\n" for lines in sections.values() for line in lines)


def _flow(value: Any) -> str:
    """Alone, a scalar would be followed by the end of the document."""
    options: dict[str, Any] = {
        "default_flow_style": True,
        "width": math.inf,
        "allow_unicode": True,
        "sort_keys": False,
    }
    return yaml.dump([value], Dumper=_Dumper, **options)[1:-2]
