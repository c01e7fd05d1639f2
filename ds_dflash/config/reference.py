"""The config reference, made from the schema.

python -m ds_dflash.config.reference > docs/config.md
"""

import json
import math
import re
from typing import Any, Literal, get_args, get_origin

from pydantic import TypeAdapter
from pydantic.fields import FieldInfo

from ds_dflash.config.arguments import MAX_RANKS
from ds_dflash.config.parsing import MAX_BYTES, MAX_DEPTH, MAX_VALUES
from ds_dflash.config.resuming import resume_rule
from ds_dflash.config.schema import RunConfig
from ds_dflash.config.section import Tuned

_INTRODUCTION = f"""# Config reference

<!-- Made by `python -m ds_dflash.config.reference > docs/config.md`. Edit the schema instead. -->

A run config is a YAML file with the sections below. `section.key=value` on the command line
replaces a key; the value is YAML, and `null` clears a key that has no fixed default. Only
`target.model` is required, with `data.prompts`, `data.train` or `data.synthetic_prompts`.
Paths are relative to the working folder, except that of `deepspeed` in a file.
[Training](training.md#deepspeed-settings) says what
the DeepSpeed JSON may hold, and the [glossary](glossary.md) defines the terms. A key with nothing
in the last column must keep its value when training [resumes](long-runs.md#resume); `generate` has
[rules of its own](generate.md#resuming).

The defaults are those of `recipe: tuned`. Where `recipe: paper` has another, it is in brackets.

A config, and its DeepSpeed JSON, may each have {MAX_BYTES // 1024} KiB and {MAX_VALUES:,} keys and
values, nested {MAX_DEPTH} deep. A YAML alias counts at each use. A job may have {MAX_RANKS:,}
ranks. A key that is given twice is refused, and so is a number that YAML would read as octal, such
as `0100`."""


def reference() -> str:
    fields = dict(RunConfig.dotted_fields())
    sections = dict.fromkeys(key.rpartition(".")[0] for key in fields)
    lines = [_INTRODUCTION]
    for section in sections:
        if section:
            lines += ["", f"## {section}", "", _one_line(fields.pop(section).annotation.__doc__)]
        lines += ["", "| Key | Default | Meaning | May change on resuming |", "|---|---|---|---|"]
        lines += [
            _table_row(key, fields[key])
            for key in fields
            if key.rpartition(".")[0] == section and key not in sections
        ]
    return "\n".join(lines) + "\n"


def _table_row(key: str, field: FieldInfo) -> str:
    rule = resume_rule(key)
    meaning = _one_line(field.description)
    choices = [
        kind
        for kind in (field.annotation, *get_args(field.annotation))
        if get_origin(kind) is Literal
    ]
    if choices and not all(f"`{choice}`" in meaning for choice in get_args(choices[0])):
        meaning += f" One of {', '.join(f'`{choice}`' for choice in get_args(choices[0]))}."
    meaning += _upper_limit_sentence(field)
    return f"| `{key}` | {_default_cell(field)} | {meaning} | {rule.value if rule else ''} |"


def _default_cell(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    field_default = _as_code(field.get_default(call_default_factory=True))
    mark = next((mark for mark in field.metadata if isinstance(mark, Tuned)), None)
    if mark is None:
        return field_default
    tuned = _as_code(mark.value) or "[by the recipe](recipes.md#the-tuned-recipe)"
    return f"{tuned} ({field_default})" if field_default else tuned


def _as_code(value: Any) -> str:
    return "" if value is None else f"`{json.dumps(value, default=str)}`".replace('"', "")


def _upper_limit_sentence(field: FieldInfo) -> str:
    schema = json.dumps(TypeAdapter(field.rebuild_annotation()).json_schema())
    found = re.search(r'"(maximum|exclusiveMaximum)": ([\d.]+)', schema)
    if not found or "$defs" in schema:
        return ""
    most = json.loads(found[2])
    shown = f"2^{math.log2(most):.0f}" if most > 10**9 else f"{most:,}"
    return f" {'At most' if found[1] == 'maximum' else 'Below'} {shown}."


def _one_line(text: str | None) -> str:
    assert text, "every key and section needs a docstring"
    return " ".join(text.split()).replace("|", "\\|")


if __name__ == "__main__":
    print(reference(), end="")
