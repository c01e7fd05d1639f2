"""From a YAML file and ``section.key=value`` overrides to a validated config."""

import difflib
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, get_args, get_origin

import yaml
from pydantic import BaseModel, ValidationError

from ds_dflash.config.parsing import check_size, parse_yaml, read_json, read_limited
from ds_dflash.config.places import CACHE_VARIABLE, local_path
from ds_dflash.config.schema import RunConfig
from ds_dflash.errors import UserError, explained
from ds_dflash.redaction import shown_setting, without_value

_MAX_FAULTS = 20
"""The most faults that a message lists. A *fault* is one item of pydantic's ``errors()``."""
_WANTED = {
    "model_type": "must be a section with keys",
    "bool_parsing": "must be true or false",
    "bool_type": "must be true or false",
}
"""Plainer words for some of pydantic's messages, by the fault's type."""
# Other trainers' names for our keys, for "did you mean" where the spelling gives no hint.
_OTHER_NAMES = {
    **dict.fromkeys(("learning_rate", "max_lr", "peak_lr"), "train.lr"),
    **dict.fromkeys(("num_train_epochs", "num_epochs"), "train.epochs"),
    **dict.fromkeys(
        ("batch_size", "global_batch_size", "per_device_train_batch_size"), "train.rows_per_step"
    ),
    **dict.fromkeys(("train_batch_size", "gradient_accumulation_steps"), "train.rows_per_step"),
    **dict.fromkeys(
        ("max_length", "max_seq_length", "max_seq_len", "sequence_len", "seq_len"),
        "data.context_tokens",
    ),
    **dict.fromkeys(("model_name_or_path", "model_name", "base_model"), "target.model"),
    **dict.fromkeys(("dataset", "train_file", "data_path"), "data.train"),
    **dict.fromkeys(("lr_scheduler", "lr_scheduler_type", "scheduler"), "train.lr_schedule"),
    "warmup_ratio": "train.lr_warmup_share",
    "warmup_steps": "train.lr_warmup_steps",
    "logging_steps": "train.log_every_steps",
    "eval_steps": "train.eval_every_steps",
    "save_steps": "checkpoint.every_steps",
    "save_total_limit": "checkpoint.keep",
    "api_key": "generate.api_key_env",
}
IGNORE_TRAIN = "data.train=null"
"""An override for a command that reads no training data, so that it passes over a mistake there."""


def load_config(path: Path | str, overrides: Sequence[str] = ()) -> RunConfig:
    """Read a run config. Any mistake in it is a ``UserError`` that names the key."""
    return validate_config(read_tree(local_path("--config", path)), overrides)


def read_tree(path: Path) -> dict[str, Any]:
    """A config file's sections, not yet validated."""
    with explained(f"Cannot read the config {path}", OSError):
        tree = parse_yaml(read_limited(path), str(path)) or {}
    if not isinstance(tree, dict):
        raise UserError(f"{path} must hold sections such as 'target:' and 'data:'.")
    if isinstance(tree.get("deepspeed"), str):
        tree["deepspeed"] = path.parent / local_path("deepspeed", tree["deepspeed"])
    return tree


def validate_config(tree: Mapping[str, Any], overrides: Sequence[str] = ()) -> RunConfig:
    """Validate nested dictionaries as a run config. A path may stand wherever text does."""
    check_size(tree, "The config")
    given = {key: value for key, value in paths_as_text(tree).items() if value is not None}
    for override in overrides:
        apply_override(given, override)
    check_size(given, "The config, with its overrides,")
    try:
        config = RunConfig.model_validate({"target": {}, "data": {}, **given})
    except ValidationError as error:
        problems: dict[str, list[str]] = {}
        for detail in _without_other_union_members(error.errors()[: 2 * _MAX_FAULTS])[:_MAX_FAULTS]:
            key, problem = _explain(detail)
            problems.setdefault(key, []).append(problem)
        lines = [f"{key}: {'; or '.join(dict.fromkeys(found))}" for key, found in problems.items()]
        raise UserError("\n".join(lines)) from None
    if config.data.cache_dir is None:
        local_path(CACHE_VARIABLE, os.environ.get(CACHE_VARIABLE, ""))  # Only to refuse a URL.
    return config


def paths_as_text(value: Any) -> Any:
    """Turn each ``Path`` in nested values into text.

    Programs give a ``Path`` for keys that may also hold a Hub name, and whose type is thus ``str``.
    """
    if isinstance(value, Mapping):
        return {key: paths_as_text(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(paths_as_text, value))
    return str(value) if isinstance(value, Path) else value


def describe_fault(detail: Any) -> str:
    """Put one of pydantic's errors into words. The given value is quoted unless it may be
    secret."""
    if detail["type"] == "value_error":
        return str(detail["ctx"]["error"])
    wanted = _WANTED.get(detail["type"], detail["msg"])
    place = ".".join(map(str, detail["loc"]))
    given = detail["input"]
    if isinstance(given, int) and abs(given) > 10**60:
        given = math.inf if given > 0 else -math.inf
    # These keys may hold a secret, and in a malformed value there is no telling which part it is.
    private = (
        place.startswith(("mlflow", "generate.extra_body", "generate.api_key_env"))
        or place == "generate"
    )
    return wanted.replace("Input should", "must") + (
        "" if private else f", not {shown_setting(place, given)!r:.60}"
    )


def dump_config(config: RunConfig) -> str:
    return dump_settings(flatten(config))


def dump_settings(settings: Mapping[str, Any]) -> str:
    """The YAML of a config that is given by dotted key, as ``flatten`` gives it."""
    tree: dict[str, Any] = {}
    for key, value in settings.items():
        section, _, name = key.rpartition(".")
        table = tree.setdefault(section, {}) if section else tree
        table[name] = value
    return yaml.safe_dump(tree, sort_keys=False, allow_unicode=True)


def flatten(config: RunConfig) -> dict[str, Any]:
    """Every setting under its dotted key, as JSON values."""
    flat = {}
    for name, value in config.model_dump(mode="json").items():
        if isinstance(getattr(config, name), BaseModel):
            flat.update({f"{name}.{key}": item for key, item in value.items()})
        else:
            flat[name] = value
    return flat


def apply_override(tree: dict[str, Any], override: str) -> None:
    """Set one ``section.key=value`` in ``tree``, a config's nested dictionaries."""
    key, equals, text = override.partition("=")
    if not equals or not key or "://" in key:
        raise UserError(
            f"The override '{without_value(override):.100}' must have the form section.key=value."
        )
    *sections, name = key.split(".")
    if sections[:1] == ["deepspeed"] and isinstance(tree.get("deepspeed"), str):
        tree["deepspeed"] = read_json(local_path("deepspeed", tree["deepspeed"]), "deepspeed")
    for section in sections:
        tree = tree.setdefault(section, {})
        if not isinstance(tree, dict):
            raise UserError(
                f"{key}: '{section}' is a value, not a section, so it has no keys to override."
            )
    # A path or a name stays text even where YAML would read a number, a date or a comment in it.
    takes_text = any(
        known == key and _is_text(field.annotation) for known, field in RunConfig.dotted_fields()
    )
    literal = takes_text and text != "null" and not text.startswith(("[", "{", '"', "'"))
    tree[name] = text if literal else parse_yaml(text, f"The value of {key}")


def _is_text(kind: Any) -> bool:
    return kind in (str, Path) or (
        get_origin(kind) is not dict and any(map(_is_text, get_args(kind)))
    )


def _without_other_union_members(faults: list[Any]) -> list[Any]:
    """Drop the fault "must be text" where a key takes text or a list, and its list has a fault.

    pydantic reports on every member of a union. A fault's ``loc`` is (section, key, member), and
    goes on with an index if the fault is inside the list.
    """
    inside = {fault["loc"][:2] for fault in faults if len(fault["loc"]) > 3}
    return [fault for fault in faults if len(fault["loc"]) != 3 or fault["loc"][:2] not in inside]


def _explain(detail: Any) -> tuple[str, str]:
    """Return the dotted key that one of pydantic's errors is about, and the problem in words."""
    known = [key for key, _ in RunConfig.dotted_fields()]
    # pydantic reports a key that is not valid Unicode at the section that holds it. For a key at
    # the top level, the location is empty.
    parts = [str(part) for part in detail["loc"]] or ["A key"]
    if detail["type"] == "extra_forbidden":
        key = ".".join(parts)[:100]
        shown = without_value(key)
        if shown != key:
            return shown, "unknown key; write a colon and a space between a key and its value"
        return key, f"unknown key; {_hint(key, known)}"
    # Past the key, pydantic's location goes on with the names of union members.
    key = ".".join(parts[:2]) if ".".join(parts[:2]) in known else parts[0]
    if detail["type"] == "missing" and len(parts) <= 2:
        return key, f"required; set it in the config or pass {key}=..."
    if key == "data.train" and len(parts) > 4:
        return key, f"source {int(parts[3]) + 1}, {parts[4]}: {describe_fault(detail)}"
    return key, describe_fault(detail)


def _hint(key: str, known: list[str]) -> str:
    """Suggest what the user may have meant by an unknown key."""
    section, _, name = key.rpartition(".")
    if key in known or key.startswith(
        tuple(f"{each}." for each in known if "." in each or each == "deepspeed")
    ):
        return f"only an override has dots. In a file or a dict, put '{name}' inside '{section}'"
    elsewhere = [
        each for each in known if each.rpartition(".")[2] == name or each == _OTHER_NAMES.get(name)
    ]
    close = elsewhere or difflib.get_close_matches(key, known, n=1, cutoff=0.7)
    return f"did you mean {' or '.join(close)}?" if close else "docs/config.md lists the keys"
