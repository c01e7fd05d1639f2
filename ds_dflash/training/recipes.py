"""Values for the keys that a config leaves out: those that the run began with, else its recipe's."""

import math
from collections.abc import Mapping
from typing import Any

from ds_dflash.config.schema import RunConfig
from ds_dflash.config.section import Tuned
from ds_dflash.drafter.shape import DrafterShape
from ds_dflash.drafter.variants import variant_class
from ds_dflash.drafter.variants.dflash import DFlash

_PAPER_ROWS = 24
_TUNED = {
    key: mark.value
    for key, field in RunConfig.dotted_fields()
    for mark in field.metadata
    if isinstance(mark, Tuned) and mark.value is not None
}
_TERMS = {"loss.ce": 1.0, "loss.kl": 2.0, "loss.tv": 0.0}
_MOST_SLOTS = 16384
"""In a row. They decide the drafter's memory."""
_SHORTEST_EPOCH = 64
"""Steps. No shorter one was tried, so it gets the rates of this one."""
_MOST_EXCESS = 4
"""A step's size over the recipe's. On GSM8K, 3 trained well and 9 did not."""


def with_recipe(config: RunConfig, began: Mapping[str, Any]) -> RunConfig:
    """A config that names no recipe goes on with the one that its run began with."""
    if not began or "recipe" in config.model_fields_set:
        return config
    return config.model_copy(update={"recipe": began["recipe"]})


def before_the_data(config: RunConfig, shape: DrafterShape, began: Mapping[str, Any]) -> RunConfig:
    """The keys that do not depend on the data's size."""
    if config.recipe == "paper":
        return config
    # The terms make one loss, so a single one that is given stands for all. So does a variant's own.
    terms: dict[str, float] = {}
    own_loss = variant_class(shape.variant).default_loss != DFlash.default_loss
    if not own_loss and all(_is_left_out(config, key) for key in _TERMS):
        terms = (
            _TERMS
            | {"loss.top_k": 8}
            | ({"loss.selector_soft": 0.67} if shape.selector_rank else {})
        )
    anchors = max(min(2 * config.data.row_tokens, _MOST_SLOTS) // shape.block_size, 1)
    return _filled(config, began, {**_TUNED, **terms, "data.anchors_per_row": anchors})


def with_rows_per_step(
    config: RunConfig, rows: int | None, drafters: int, began: Mapping[str, Any]
) -> RunConfig:
    """``rows`` are the data's. Until they are known, the tuned recipe cannot choose."""
    wanted = _PAPER_ROWS
    if config.recipe == "tuned":
        if rows is None:
            return config
        wanted = max(round(_fitting_rows(config, rows)), 1)
    return _filled(config, began, {"train.rows_per_step": wanted + -wanted % drafters})


def is_oversized(config: RunConfig, rows: float, rows_per_step: int, accepted: int = 0) -> bool:
    """Whether such a step is far larger than the tuned recipe would choose for data of so many ``rows``.

    One of up to ``accepted`` rows never is, so that advice can keep the step that a run already has.
    """
    return config.recipe == "tuned" and rows_per_step > max(
        accepted, _MOST_EXCESS * _fitting_rows(config, rows)
    )


def oversized_step_notes(config: RunConfig, rows: int, rows_per_step: int) -> list[str]:
    if not is_oversized(config, rows, rows_per_step):
        return []
    length = config.data.row_tokens
    fewer = (
        " or train.rows_per_step, which is at least the number of drafter ranks"
        if rows_per_step > 1
        else ""
    )
    return [
        f"A step has {rows_per_step * length:,} tokens, where about {_fitting_rows(config, rows) * length:,.0f} suit "
        f"so little data. Fewer, larger steps train a weaker drafter: add data, or lower data.row_tokens{fewer}."
    ]


def with_rates(
    config: RunConfig, width: int, epoch: float, steps: int, began: Mapping[str, Any]
) -> RunConfig:
    """For a drafter of hidden size ``width``, with ``epoch`` steps in a pass over the data and ``steps`` in all."""
    if config.train.lr_schedule == "flat":
        # As a share, the rise would grow with a run that goes on.
        config = _filled(
            config,
            began,
            {"train.lr_warmup_steps": math.ceil(config.train.lr_warmup_share * steps)},
        )
    if config.recipe == "paper":
        return config
    epoch = max(epoch, _SHORTEST_EPOCH)
    pace = epoch**-0.25
    # At this rate, Muon's update has the same largest singular value at any width.
    rate = 0.5 * pace / math.sqrt(width)
    values = {
        "train.lr": rate if config.drafter.init_from is None else rate / 4,
        "train.momentum": 1 - 0.7 * pace,
        "train.weight_decay": 1 / (3 * epoch * rate),  # the weights forget in three epochs
    }
    return _filled(config, began, {key: float(f"{value:.2g}") for key, value in values.items()})


def _fitting_rows(config: RunConfig, rows: float) -> float:
    """A step has six times the square root of the data's tokens."""
    return 6 * math.sqrt(rows / config.data.row_tokens)


def _is_left_out(config: RunConfig, key: str) -> bool:
    name, _, field = key.partition(".")
    section = getattr(config, name)
    return field not in section.model_fields_set or getattr(section, field) is None


def _filled(config: RunConfig, began: Mapping[str, Any], values: Mapping[str, Any]) -> RunConfig:
    for key, value in values.items():
        # A run that began before a key existed had that key's default.
        if _is_left_out(config, key) and (key in began or not began):
            section, _, field = key.partition(".")
            config = config.updated(section, **{field: began.get(key, value)})
    return config
