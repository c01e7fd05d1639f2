"""From a YAML file and ``section.key=value`` overrides to a validated config."""

import difflib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, get_args, get_origin

import yaml
from pydantic import BaseModel, ValidationError

from ds_dflash.config.schema import RunConfig
from ds_dflash.errors import UserError, explained, reason


class _Loader(yaml.SafeLoader):
    """Refuses a key given twice, where PyYAML would drop the first without a word."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def load_config(path: Path | str, overrides: Sequence[str] = ()) -> RunConfig:
    """Read a run config. Any mistake in it is a ``UserError`` that names the key."""
    path = Path(path)
    with explained(f"Cannot read the config {path}", OSError):
        tree = _parse(path.read_bytes(), str(path)) or {}
    if not isinstance(tree, dict):
        raise UserError(f"{path} must hold sections such as 'target:' and 'data:'.")
    if isinstance(tree.get("deepspeed"), str):
        tree["deepspeed"] = path.parent / tree["deepspeed"]
    return validate_config(tree, overrides)


def validate_config(tree: Mapping[str, Any], overrides: Sequence[str] = ()) -> RunConfig:
    """Validate nested dictionaries as a run config. A path may stand wherever text does."""
    given = {key: value for key, value in paths_as_text(tree).items() if value is not None}
    for override in overrides:
        _apply(given, override)
    try:
        return RunConfig.model_validate({"target": {}, "data": {}, **given})
    except ValidationError as error:
        problems: dict[str, list[str]] = {}
        for detail in error.errors():
            key, problem = _explain(detail)
            problems.setdefault(key, []).append(problem)
        lines = [f"{key}: {'; or '.join(dict.fromkeys(found))}" for key, found in problems.items()]
        raise UserError("\n".join(lines)) from None


def stand_in_for_data(prompts: Path | str) -> str:
    """An override for ``generate``, which comes before there is any ``data.train``."""
    return f"data.train={json.dumps(str(prompts), ensure_ascii=False)}"


def paths_as_text(value: Any) -> Any:
    """Programs give a ``Path`` for a key that may also be a Hub name, and so is text."""
    if isinstance(value, Mapping):
        return {key: paths_as_text(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(paths_as_text, value))
    return str(value) if isinstance(value, Path) else value


def describe_fault(detail: Any) -> str:
    if detail["type"] == "value_error":
        return str(detail["ctx"]["error"])
    if detail["type"] == "model_type":
        return f"must be a section with keys, not {detail['input']!r:.60}"
    return f"{detail['msg'].replace('Input should', 'must')}, not {detail['input']!r:.60}"


def dump_config(config: RunConfig, only_given: bool = False) -> str:
    """With ``only_given``, keys that were left out stay out, for a recipe to fill in."""
    return yaml.safe_dump(config.model_dump(mode="json", exclude_unset=only_given), sort_keys=False, allow_unicode=True)


def flatten(config: RunConfig) -> dict[str, Any]:
    """Every setting under its dotted key, as JSON values."""
    flat = {}
    for name, value in config.model_dump(mode="json").items():
        if isinstance(getattr(config, name), BaseModel):
            flat.update({f"{name}.{key}": item for key, item in value.items()})
        else:
            flat[name] = value
    return flat


def _parse(text: bytes | str, origin: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{origin}{line} is not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise UserError(f"{origin} is not valid YAML: {reason(error)}.") from None


def _apply(tree: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise UserError(f"The override '{override}' must have the form section.key=value.")
    *sections, name = key.split(".")
    for section in sections:
        tree = tree.setdefault(section, {})
        if not isinstance(tree, dict):
            raise UserError(f"{key}: '{section}' is a value, not a section, so it has no keys to override.")
    # A path or a name stays text even where YAML would read a number, a date or a comment in it.
    takes_text = any(known == key and _is_text(field.annotation) for known, field in RunConfig.dotted_fields())
    literal = takes_text and text != "null" and not text.startswith(("[", "{", '"', "'"))
    tree[name] = text if literal else _parse(text, f"The value of {key}")


def _is_text(kind: Any) -> bool:
    return kind in (str, Path) or (get_origin(kind) is not dict and any(map(_is_text, get_args(kind))))


def _explain(detail: Any) -> tuple[str, str]:
    known = [key for key, _ in RunConfig.dotted_fields()]
    parts = [str(part) for part in detail["loc"]]
    if detail["type"] == "extra_forbidden":
        key = ".".join(parts)
        elsewhere = [name for name in known if name.rpartition(".")[2] == parts[-1]]
        close = elsewhere or difflib.get_close_matches(key, known, n=1, cutoff=0.7)
        hint = f"did you mean {' or '.join(close)}?" if close else "docs/config.md lists the keys"
        return key, f"unknown key; {hint}"
    # Past the key, pydantic's location goes on with the names of union members.
    key = ".".join(parts[:2]) if ".".join(parts[:2]) in known else parts[0]
    if detail["type"] == "missing" and len(parts) <= 2:
        return key, f"required; set it in the config or pass {key}=..."
    return key, describe_fault(detail)
