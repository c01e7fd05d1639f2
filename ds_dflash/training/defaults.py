"""The defaults of a run: the loss, the batch, the rates and the length.

These depend on the target, the data, the recipe, a warm start or other keys. A key that depends on
nothing has its default in the schema. So do the paper's recipe and, as ``Tuned(value)``, the tuned
one's constants. A variant's own loss is in its file.

A key that the user has given is never changed. A run that is under way keeps the values that it
began with, whatever these rules have become.
"""

import math
from collections.abc import Mapping
from typing import Any

from ds_dflash.config.data import DataConfig
from ds_dflash.config.models import ResolvedLoss
from ds_dflash.config.schema import RunConfig, TrainConfig
from ds_dflash.config.section import Tuned
from ds_dflash.drafter.shape import DrafterShape
from ds_dflash.drafter.variants import variant_class
from ds_dflash.drafter.variants.dflash import DFlash

EPOCHS = 6
_PAPER_ROWS_PER_STEP = 24
_MAX_SLOTS_PER_ROW = 16384
"""Anchors times block size, which decides the drafter's memory."""
_MIN_STEPS_PER_EPOCH = 64
"""No shorter epoch was tried, so a shorter one gets this one's rate, momentum and weight decay."""
_MAX_BATCH_EXCESS = 4
"""How many times larger than the recipe's a batch may be. On GSM8K, 3 trained well, 9 did not."""
_LOSS_TERMS = ("ce", "kl", "tv")
"""The ``loss`` keys that weight cross-entropy, KL divergence and total variation."""
_TUNED_LOSS = {"ce": 0.5, "kl": 4.0, "tv": 0.0, "top_k": 32, "features": 16.0, "labels": "target"}
_FEATURES_BESIDE_OTHER_TERMS = 6.0
"""``loss.features`` where the user or the variant sets the terms, whose weights are then lower."""


class Recipe:
    """Fills in the ``data``, ``loss`` and ``train`` sections.

    ``saved`` holds the settings of the run's newest checkpoint, and is empty for a new run.
    """

    def __init__(self, config: RunConfig, saved: Mapping[str, Any]) -> None:
        self._config = config
        self._saved = saved
        self.name: str = config.recipe
        if saved and "recipe" not in config.model_fields_set:
            self.name = saved["recipe"]

    def data(self, block_size: int, context_tokens: int) -> DataConfig:
        values = {"context_tokens": context_tokens}
        if self.name == "tuned":
            slots = min(2 * self._config.data.row_tokens, _MAX_SLOTS_PER_ROW)
            values["anchors_per_row"] = max(slots // block_size, 1)
        return self._fill("data", values)

    def loss(self, shape: DrafterShape) -> ResolvedLoss:
        variant = variant_class(shape.variant)
        variant_terms = variant.default_loss
        values = self._fixed_values("loss")
        if self.name == "tuned":
            values["features"] = _FEATURES_BESIDE_OTHER_TERMS
        if variant.reads_blocks:
            values["slot_sampling"] = False
        # The terms' weights only make sense together. If the user or the variant sets any of them,
        # the recipe sets none.
        terms_are_free = variant_terms == DFlash.default_loss and all(
            self._is_left_out("loss", term) for term in _LOSS_TERMS
        )
        if self.name == "tuned" and terms_are_free:
            values |= _TUNED_LOSS
            if shape.has_candidates:
                values["selector_soft"] = 0.67
        loss = self._fill("loss", values).model_dump()
        for term in _LOSS_TERMS:
            loss[term] = loss[term] or 0.0
        if not any(loss[term] for term in _LOSS_TERMS):
            loss |= variant_terms
        loss["gamma"] = loss["gamma"] or default_gamma(shape.block_size)
        return ResolvedLoss(**loss)

    def train(self, rows: int, drafters: int, hidden_size: int) -> TrainConfig:
        """The section for data of ``rows`` training rows, on ``drafters`` drafter ranks."""
        batch = _PAPER_ROWS_PER_STEP
        if self.name == "tuned":
            batch = max(round(tuned_rows_per_step(rows, self._config.data.row_tokens)), 1)
        values = self._fixed_values("train")
        values["rows_per_step"] = math.ceil(batch / drafters) * drafters

        # The other values depend on the batch and the schedule, which the user may have set.
        train = self._fill("train", values)
        if train.lr_schedule == "flat":
            # As a share, the warm-up would grow when the run is made longer.
            steps = count_steps(train, rows, train.rows_per_step)
            values["lr_warmup_steps"] = math.ceil(train.lr_warmup_share * steps)
        if self.name == "tuned":
            values |= self._muon_rates(rows / train.rows_per_step, hidden_size)
        return self._fill("train", values)

    def _muon_rates(self, steps_per_epoch: float, hidden_size: int) -> dict[str, float]:
        steps_per_epoch = max(steps_per_epoch, _MIN_STEPS_PER_EPOCH)
        scale = steps_per_epoch**-0.25
        # At this rate, Muon's update has the same largest singular value at any width.
        lr = 0.5 * scale / math.sqrt(hidden_size)
        rates = {
            "lr": lr if self._config.drafter.init_from is None else lr / 4,
            "momentum": 1 - 0.7 * scale,
            # The decay's time constant is three epochs.
            "weight_decay": 1 / (3 * steps_per_epoch * lr),
        }
        return {key: float(f"{value:.2g}") for key, value in rates.items()}

    def _fixed_values(self, section: str) -> dict[str, Any]:
        """The values that the schema gives as ``Tuned(value)``."""
        if self.name != "tuned":
            return {}
        values = {}
        for key, field in type(getattr(self._config, section)).model_fields.items():
            for mark in field.metadata:
                if isinstance(mark, Tuned) and mark.value is not None:
                    values[key] = mark.value
        return values

    def _is_left_out(self, section: str, key: str) -> bool:
        given = getattr(self._config, section)
        return key not in given.model_fields_set or getattr(given, key) is None

    def _fill(self, section: str, values: Mapping[str, Any]) -> Any:
        """The user's section, with ``values`` for the keys that it leaves out.

        A run under way gets its checkpoint's values for those keys.
        """
        chosen = {
            key: self._saved[f"{section}.{key}"] if self._saved else value
            for key, value in values.items()
            if self._is_left_out(section, key)
        }
        return getattr(self._config, section).model_copy(update=chosen)


def default_gamma(block_size: int) -> float:
    """The default of ``loss.gamma``: the slots over which the loss weight falls by a factor of e.

    It interpolates the DFlash paper's values, which are 4, 5 and 7 for blocks of 8, 10 and 16.
    """
    if block_size <= 10:
        return block_size / 2
    return 5 + (block_size - 10) / 3


def count_steps(train: TrainConfig, rows: int, rows_per_step: int) -> int:
    """The run's length in steps, for data of ``rows`` training rows."""
    if train.max_steps and not train.epochs:
        return train.max_steps
    steps = math.ceil((train.epochs or EPOCHS) * rows / rows_per_step)
    return min(steps, train.max_steps or steps)


def tuned_rows_per_step(rows: float, row_tokens: int) -> float:
    """The tuned batch: its tokens are six times the square root of the data's tokens."""
    return 6 * math.sqrt(rows / row_tokens)


def max_harmless_rows_per_step(recipe: str, rows: float, row_tokens: int) -> float:
    """The largest batch that does not train a weaker drafter, for data of ``rows`` training rows.

    That was measured for the tuned recipe only, so the other has no limit.
    """
    if recipe != "tuned":
        return math.inf
    return _MAX_BATCH_EXCESS * tuned_rows_per_step(rows, row_tokens)
