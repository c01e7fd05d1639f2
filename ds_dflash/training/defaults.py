"""The defaults of a run: the drafter's sizes, the loss, the batch, the rates and the length.

These depend on the target, the data, the recipe, a warm start or other keys. A key that depends on
nothing has its default in the schema. So do the paper's recipe and, as ``Tuned(value)``, the tuned
one's constants. A variant's own sizes and loss are in its file.

A key that the user has given is never changed. A run that is under way keeps the values that it
began with, whatever these rules have become.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from ds_dflash.config.data import DataConfig
from ds_dflash.config.models import VARIANTS, DrafterConfig, ResolvedLoss
from ds_dflash.config.schema import RunConfig, TrainConfig
from ds_dflash.config.section import Tuned
from ds_dflash.data.rows.window import auto_windows
from ds_dflash.drafter.shape import DrafterShape
from ds_dflash.drafter.variants import variant_class
from ds_dflash.drafter.variants.dflash import DFlash
from ds_dflash.errors import UserError
from ds_dflash.exports.embedding_scale import is_served_unscaled
from ds_dflash.exports.files import read_shape
from ds_dflash.target.facts import TargetFacts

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

NO_MASK_TOKEN = -1
"""A shape's mask token until one is chosen, which needs the data."""
_PLACEHOLDER_TOKEN = re.compile(r"(reserved|unused|dummy|place.?holder)\D*\d+\W*$", re.IGNORECASE)
_FREE_IN_WARM_START = ("variant", "block_size", "sliding_window", "sliding_layers")
"""The keys that may differ from those of the drafter that a warm start begins from."""
# The fields of that drafter's shape that a warm start does not take over.
_NOT_INHERITED = {
    "num_target_layers",
    "causal_layers",
    "logit_multiplier",
    "logit_softcap",
}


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


def drafter_shape(config: RunConfig, facts: TargetFacts) -> DrafterShape:
    """Each size as the user gave it, else as ``drafter.init_from`` has it, else its default."""
    drafter = config.drafter
    variant = variant_class(drafter.variant)
    given = _given_sizes(drafter)
    sizes = _default_sizes(facts) | variant.default_sizes
    if not is_served_unscaled(facts.model_type):
        # transformers rounds the scale to the model's dtype, and engines must get that same number.
        dtype = torch.float32 if config.train.precision == "fp32" else torch.bfloat16
        sizes["embedding_scale"] = torch.tensor(facts.embedding_scale).to(dtype).item()
    if drafter.init_from is not None:
        sizes |= _inherited_sizes(read_shape(drafter.init_from), drafter.variant, given, facts)
    sizes |= given
    if drafter.sliding_window is None:
        sizes |= {"sliding_window": None, "sliding_layers": drafter.sliding_layers or ()}
    elif drafter.sliding_window == "auto" and not inherits_window(drafter):
        # This stands until the data has been read, which may give a smaller one.
        sizes["sliding_window"] = auto_windows(sizes["block_size"])[-1]
    has_sliding_layers = drafter.sliding_layers is not None or sizes.get("sliding_layers")
    if sizes.get("sliding_window") and not has_sliding_layers:
        sizes["sliding_layers"] = tuple(range(sizes["num_layers"]))
    return DrafterShape.model_validate(sizes | {"sample_from_anchor": variant.sample_from_anchor})


def inherits_window(drafter: DrafterConfig) -> bool:
    """Whether ``auto`` begins from the window of ``drafter.init_from``, or its lack of one."""
    return drafter.init_from is not None and drafter.sliding_layers is None


def _default_sizes(facts: TargetFacts) -> dict[str, Any]:
    last_tap = max(facts.num_layers - 3, 0)
    first_tap = min(1, last_tap)
    taps = {round(first_tap + index * (last_tap - first_tap) / 4) for index in range(5)}
    return {
        "num_layers": 5,
        "block_size": 16,
        "mask_token_id": NO_MASK_TOKEN,
        "target_layer_ids": tuple(sorted(taps)),
        "vocab_size": facts.vocab_size,
        "hidden_size": facts.hidden_size,
        "intermediate_size": facts.intermediate_size,
        "num_heads": facts.num_heads,
        "num_kv_heads": facts.num_kv_heads,
        "head_dim": facts.head_dim,
        "rms_norm_eps": facts.rms_norm_eps,
        "max_positions": facts.max_positions,
        "num_target_layers": facts.num_layers,
        "rope_parameters": {"rope_type": "default", "rope_theta": facts.rope_theta},
    }


def _given_sizes(drafter: DrafterConfig) -> dict[str, Any]:
    """The sizes that the user has set. Those of another variant are refused."""
    given = drafter.model_dump(exclude_none=True, exclude={"init_from", "variant_sizes"})
    if drafter.sliding_window == "auto":
        del given["sliding_window"]
    own = variant_class(drafter.variant).default_sizes.keys()
    for other in VARIANTS:
        foreign = sorted(given.keys() & (variant_class(other).default_sizes.keys() - own))
        if foreign:
            raise UserError(
                f"drafter.{foreign[0]} belongs to drafter.variant={other}; "
                "remove it or set the variant."
            )
    allowed = sorted(own - DrafterConfig.model_fields.keys())
    unknown = sorted(drafter.variant_sizes.keys() - allowed)
    if unknown:
        raise UserError(
            f"drafter.variant_sizes has {unknown[0]}, "
            f"but {drafter.variant} takes {allowed or 'none'} there."
        )
    return given | drafter.variant_sizes


def _inherited_sizes(
    source: DrafterShape, variant: str, given: dict[str, Any], facts: TargetFacts
) -> dict[str, Any]:
    """The sizes of the drafter that a warm start begins from, if they suit the config."""
    if source.variant not in ("dflash", variant):
        raise UserError(
            f"drafter.init_from is a {source.variant} drafter; "
            f"set drafter.variant={source.variant}."
        )
    if (source.hidden_size, source.vocab_size) != (facts.hidden_size, facts.vocab_size):
        raise UserError(
            f"drafter.init_from was made for a target with hidden size {source.hidden_size} and "
            f"{source.vocab_size} tokens, but this one has {facts.hidden_size} and "
            f"{facts.vocab_size}."
        )
    sizes = source.model_dump(exclude_none=True, exclude=_NOT_INHERITED)
    free = {*_FREE_IN_WARM_START, *variant_class(variant).free_sizes}
    if variant_class(source.variant).reads_blocks:
        free.remove("block_size")
    for key, value in given.items():
        if key not in free and sizes.get(key, value) != value:
            raise UserError(
                f"drafter.{key} is {value}, but drafter.init_from has {sizes[key]}. Remove the key."
            )
    return sizes


def choose_mask_token(
    tokenizer: Any, vocab_size: int, template: object, is_used: Callable[[int], bool]
) -> int:
    """A token that served text will never hold. ``template`` is the chat template to serve with.

    ``is_used`` tells whether a token occurs in the data.
    """
    for token in _mask_candidates(tokenizer, vocab_size, f"{tokenizer.chat_template} {template}"):
        if token < vocab_size and token not in special_token_ids(tokenizer) and not is_used(token):
            return token
    raise UserError(
        "drafter.mask_token_id: the target's embedding has no spare row and no unused special "
        "token, other than tokens that were added for some use. Set it to a token that served "
        "text never holds."
    )


def special_token_ids(tokenizer: Any) -> set[int | None]:
    return {
        tokenizer.bos_token_id,
        tokenizer.eos_token_id,
        tokenizer.pad_token_id,
        tokenizer.unk_token_id,
    }


def _mask_candidates(tokenizer: Any, vocab_size: int, templates: str) -> Iterator[int]:
    """Tokens that could be the mask token, best first.

    A token that was added for a purpose is not among them, as served text may hold it though the
    data lacks it.
    """
    unused = {
        token_id: token.content
        for token_id, token in tokenizer.added_tokens_decoder.items()
        if token.special and token.content not in templates
    }
    if tokenizer.mask_token_id in unused:
        yield tokenizer.mask_token_id
    # Rows of the embedding that no token has.
    yield from range(max(tokenizer.get_vocab().values()) + 1, vocab_size)
    highest_first = sorted(unused, reverse=True)
    yield from (token for token in highest_first if _PLACEHOLDER_TOKEN.search(unused[token]))
    # These were made with the vocabulary itself. All that is added later has a higher id.
    yield from (token for token in highest_first if token < tokenizer.vocab_size)
