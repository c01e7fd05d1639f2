"""The config reference, made from the schema: python -m ds_dflash.config.reference > docs/config.md"""

import json
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from ds_dflash.config.schema import RunConfig

_INTRODUCTION = """# Config reference

<!-- Made by `python -m ds_dflash.config.reference > docs/config.md`. Edit the schema, not this page. -->

A run config is a YAML file with the sections below. `section.key=value` on the command line replaces a key; the value
is YAML, and `null` clears a key that has no fixed default. Only `target.model` and `data.train` are required. Paths are
relative to the working folder, except that of `deepspeed` in a file. [Training](training.md#deepspeed-settings) says
what the DeepSpeed JSON may hold."""


def reference() -> str:
    """In Markdown."""
    sections: dict[str, Any] = {
        name: field.annotation
        for name, field in RunConfig.model_fields.items()
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel)
    }
    top = {name: field for name, field in RunConfig.model_fields.items() if name not in sections}
    parts = [_INTRODUCTION, _table("", top)]
    for name, section in sections.items():
        parts += [f"## {name}", _one_line(section.__doc__), _table(f"{name}.", section.model_fields)]
    return "\n\n".join(parts) + "\n"


def _table(prefix: str, fields: dict[str, FieldInfo]) -> str:
    lines = ["| Key | Default | Meaning |", "|---|---|---|"]
    for name, field in fields.items():
        value = field.get_default(call_default_factory=True)
        default = "" if value is None else f"`{json.dumps(value, default=str)}`".replace('"', "")
        meaning = _one_line(field.description)
        choices = [kind for kind in (field.annotation, *get_args(field.annotation)) if get_origin(kind) is Literal]
        if choices and not all(f"`{choice}`" in meaning for choice in get_args(choices[0])):
            meaning += f" One of {', '.join(f'`{choice}`' for choice in get_args(choices[0]))}."
        lines.append(f"| `{prefix}{name}` | {'required' if field.is_required() else default} | {meaning} |")
    return "\n".join(lines)


def _one_line(text: str | None) -> str:
    assert text, "every key and section needs a docstring"
    return " ".join(text.split()).replace("|", "\\|")


if __name__ == "__main__":
    print(reference(), end="")
