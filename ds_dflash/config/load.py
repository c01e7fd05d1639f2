"""From a YAML file and ``section.key=value`` overrides to a validated config."""

import difflib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, get_args, get_origin

import yaml
from pydantic import BaseModel, ValidationError

from ds_dflash.config.schema import RunConfig
from ds_dflash.errors import UserError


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
    try:
        tree = _parse(path.read_bytes(), str(path)) or {}
    except OSError as error:
        raise UserError(f"Cannot read the config {path}: {error.strerror}.") from None
    if not isinstance(tree, dict):
        raise UserError(f"{path} must hold sections such as 'target:' and 'data:'.")
    tree = {key: value for key, value in tree.items() if value is not None}
    if isinstance(tree.get("deepspeed"), str):
        tree["deepspeed"] = path.parent / tree["deepspeed"]
    for override in overrides:
        _apply(tree, override)
    return validate_config(tree)


def validate_config(tree: dict[str, Any]) -> RunConfig:
    """Validate nested dictionaries as a run config."""
    try:
        return RunConfig.model_validate({"target": {}, "data": {}, **tree})
    except ValidationError as error:
        problems: dict[str, list[str]] = {}
        for detail in error.errors():
            key, problem = _explain(detail)
            problems.setdefault(key, []).append(problem)
        lines = [f"{key}: {'; or '.join(dict.fromkeys(found))}" for key, found in problems.items()]
        raise UserError("\n".join(lines)) from None


def dump_config(config: RunConfig) -> str:
    """The YAML that loads as this config."""
    return yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True)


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
        raise UserError(f"{origin} is not valid YAML: {str(error).splitlines()[0]}.") from None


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
    takes_text = any(known == key and _is_text(kind) for known, kind in _keys(RunConfig))
    literal = takes_text and text != "null" and not text.startswith(("[", "{", '"', "'"))
    tree[name] = text if literal else _parse(text, f"The value of {key}")


def _is_text(kind: Any) -> bool:
    return kind in (str, Path) or (get_origin(kind) is not dict and any(map(_is_text, get_args(kind))))


def _keys(model: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, field in model.model_fields.items():
        yield prefix + name, field.annotation
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from _keys(field.annotation, f"{prefix}{name}.")


def _explain(detail: Any) -> tuple[str, str]:
    known = [key for key, _ in _keys(RunConfig)]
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
    if detail["type"] == "value_error":
        return key, str(detail["ctx"]["error"])
    if detail["type"] == "model_type":
        return key, f"must be a section with keys, not {detail['input']!r:.60}"
    return key, f"{detail['msg'].replace('Input should', 'must')}, not {detail['input']!r:.60}"
