"""The DeepSpeed JSON: checking the user's settings, and adding those that we decide."""

import copy
import difflib
import os
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, PositiveInt, TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from ds_dflash.config.load import describe_fault
from ds_dflash.config.parsing import read_json
from ds_dflash.config.places import local_path
from ds_dflash.config.schema import ResolvedTrain, RunConfig, TrainConfig
from ds_dflash.errors import UserError

_FLOATS = "fp32", "bf16", "fp16", "float32", "bfloat16", "float16", "float", "half"
# The keys that the user may set, with their types. DeepSpeed takes them unchecked: "false" would be
# true, and other mistakes would show only in training.
_TUNABLE: dict[str, Any] = {
    "zero_optimization": dict[str, Any],
    "data_types": dict[
        str, Annotated[str, Field(pattern=rf"^(torch\.)?({'|'.join(_FLOATS)})$")] | None
    ],
    "communication_data_type": Annotated[str, Field(pattern="(?i)^(fp32|bf16|fp16)$")] | None,
    "prescale_gradients": bool | None,
    "gradient_predivide_factor": Annotated[float, Field(gt=0, allow_inf_nan=False)],
    "steps_per_print": PositiveInt | None,
    "wall_clock_breakdown": bool | None,
    "comms_logger": dict[str, Any],
}
_MONITORS = ("tensorboard", "csv_monitor", "wandb")
_DECIDED = (
    "train_batch_size",
    "gradient_accumulation_steps",
    "train_micro_batch_size_per_gpu",
    "gradient_clipping",
    "bf16",
    "fp16",
)
"""Keys whose values follow from the run config. The user may only repeat those, or say "auto"."""
_REPLACED = {
    "optimizer": "train.optimizer and train.lr",
    "scheduler": "train.lr and train.lr_warmup_share",
}
"""Keys that are refused, each with the keys of the run config that take its place."""
_BUCKET = 100_000_000
"""ZeRO's communication buckets, in elements. DeepSpeed's default takes five times the memory."""


def read_deepspeed(config: RunConfig) -> dict[str, Any]:
    if not isinstance(config.deepspeed, Path):
        # YAML has values that JSON lacks, such as dates.
        return to_jsonable_python(config.deepspeed or {})
    return read_json(config.deepspeed, "deepspeed")


def monitor_sections(config: RunConfig) -> dict[str, dict[str, Any]]:
    """Return the DeepSpeed JSON's sections for TensorBoard, CSV files and W&B, by name.

    The job writes to those trackers itself, so DeepSpeed's engine never gets the sections.
    """
    settings = read_deepspeed(config)
    _refuse_unknown(settings)
    sections = {key: _subsection(settings, key) for key in _MONITORS if key in settings}
    # local_path is called only to refuse a URL.
    for name, section in sections.items():
        for key in ("output_path", "job_name") if section.get("enabled") else ():
            local_path(f"deepspeed: {name}.{key}", str(section.get(key, "")))
    if sections.get("wandb", {}).get("enabled"):
        local_path("WANDB_DIR", os.environ.get("WANDB_DIR", ""))
    return sections


def engine_settings(user: dict[str, Any], train: ResolvedTrain, drafters: int) -> dict[str, Any]:
    """What ``deepspeed.initialize`` gets: the ``user``'s settings, and those that we decide."""
    batches = train.rows_per_step * train.draws_per_row
    return checked_settings(user, train) | _batch_settings(batches, drafters)


def checked_settings(user: dict[str, Any], train: TrainConfig) -> dict[str, Any]:
    """The engine's settings without the batch size, which may depend on the data."""
    _refuse_unknown(user)
    settings = {key: copy.deepcopy(value) for key, value in user.items() if key not in _MONITORS}
    settings |= {
        key: _validated_value(key, value) for key, value in settings.items() if key in _TUNABLE
    }
    decided = {
        "train_micro_batch_size_per_gpu": (1, "data.row_tokens"),
        "gradient_clipping": (train.max_grad_norm, "train.max_grad_norm"),
        "bf16.enabled": (train.precision != "fp32", "train.precision"),
        "bf16.check_grad_overflow": (True, "failure.max_skipped_steps"),
        "fp16.enabled": (False, "train.precision"),
    }
    for key, (value, deciding_key) in decided.items():
        section, _, name = key.rpartition(".")
        holder = _subsection(settings, section) if section else settings
        _refuse_conflict(key, holder.get(name, "auto"), value, deciding_key)
        holder[name] = value
    settings["zero_optimization"] = _zero_settings(_subsection(settings, "zero_optimization"))
    settings["zero_allow_untested_optimizer"] = True
    # The throughput timer would wait for the whole device around every row.
    settings["timers"] = {"throughput": {"enabled": False}}
    return settings


def check_batch_settings(user: dict[str, Any], batches: int, drafters: int) -> None:
    """Refuse a batch size in the ``user``'s settings other than ``batches`` in each step."""
    for key, value in _batch_settings(batches, drafters).items():
        _refuse_conflict(key, user.get(key, "auto"), value, "train.rows_per_step")


def _batch_settings(batches: int, drafters: int) -> dict[str, int]:
    return {"train_batch_size": batches, "gradient_accumulation_steps": batches // drafters}


def _refuse_conflict(key: str, given: Any, value: Any, deciding_key: str) -> None:
    if given not in ("auto", value):
        raise UserError(
            f"deepspeed: {key} is {given!r}, but {deciding_key} makes it {value!r}. "
            "Remove it from the DeepSpeed settings."
        )


def _zero_settings(given: dict[str, Any]) -> dict[str, Any]:
    zero = {"stage": 1, "reduce_bucket_size": _BUCKET, "allgather_bucket_size": _BUCKET}
    zero |= {key: _as_in_json(value) for key, value in given.items()}
    if zero["stage"] not in (1, 2):
        raise UserError(
            f"deepspeed: zero_optimization.stage is {zero['stage']!r}; set it to 1 or 2, unquoted."
        )
    for key, value in zero.items():
        if "offload" in key and value not in (False, {"device": "none"}):
            raise UserError(f"deepspeed: zero_optimization.{key} is not supported; remove it.")
    return zero


def _as_in_json(value: Any) -> Any:
    """Turn text such as 5e8 into a number. DeepSpeed's docs write sizes so, but YAML reads text."""
    return (
        float(value)
        if isinstance(value, str) and re.fullmatch(r"\d+(\.\d+)?[eE]\+?\d+", value)
        else value
    )


def _validated_value(key: str, value: Any) -> Any:
    try:
        return TypeAdapter(_TUNABLE[key]).validate_python(value)
    except ValidationError as error:
        raise UserError(f"deepspeed: {key}: {describe_fault(error.errors()[0])}.") from None


def _subsection(settings: dict[str, Any], key: str) -> dict[str, Any]:
    """Return the JSON object under ``key``. If there is none, an empty one is added."""
    if not isinstance(settings.setdefault(key, {}), dict):
        raise UserError(f"deepspeed: {key} must be an object with keys, not {settings[key]!r}.")
    return settings[key]


def _refuse_unknown(settings: dict[str, Any]) -> None:
    settable = [*_TUNABLE, *_MONITORS]
    known = [*settable, *_DECIDED]
    for key in settings:
        if key in _REPLACED:
            raise UserError(
                f"deepspeed: '{key}' clashes with {_REPLACED[key]}. "
                "Remove it from the DeepSpeed settings."
            )
        if key not in known:
            close = difflib.get_close_matches(key[:100], known, n=1)
            hint = (
                f"did you mean {close[0]}?"
                if close
                else f"these can be set: {', '.join(settable)}."
            )
            raise UserError(f"deepspeed: '{key:.100}' is not supported; {hint}")
