"""From the user's config, with its gaps, to the ``ResolvedConfig`` that training reads."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ds_dflash.config.data import DataConfig
from ds_dflash.config.deepspeed import read_deepspeed
from ds_dflash.config.load import flatten
from ds_dflash.config.models import DrafterConfig, LossConfig, Precision, ResolvedLoss
from ds_dflash.config.schema import CheckpointConfig, ResolvedTrain, RunConfig, TrainConfig
from ds_dflash.data.rows.window import WindowRule
from ds_dflash.data.template.chat_template import Template
from ds_dflash.decoding.sampling import Sampling
from ds_dflash.decoding.served import sampling_settings, served_sampling
from ds_dflash.device import DTYPES
from ds_dflash.drafter.shape import DrafterShape
from ds_dflash.drafter.variants import variant_class
from ds_dflash.errors import UserError
from ds_dflash.kernels import fp8
from ds_dflash.target.facts import TargetFacts
from ds_dflash.target.model import Target
from ds_dflash.target.stage import split_layers
from ds_dflash.training import defaults, long_context
from ds_dflash.training.checkpoints.folder import Checkpoints
from ds_dflash.training.checkpoints.storage import Manifest
from ds_dflash.training.default_shape import drafter_shape
from ds_dflash.training.mask_token import NO_MASK_TOKEN, choose_mask_token, special_token_ids

_KEPT_ON_RESUME = {
    "rope_parameters",
    "max_positions",
    "rms_norm_eps",
    "attention_bias",
    "embedding_scale",
}
"""Fields of the drafter's shape that a resumed run takes from its checkpoint.

A warm start inherits them, and they have no config key, so only a checkpoint records them.
"""


@dataclass(frozen=True)
class ResolvedConfig:
    """What training reads of the config. Every default is filled in, and nothing changes it."""

    seed: int
    recipe: str
    shape: DrafterShape
    init_from: str | None
    """The drafter that a warm start begins from. None for a new drafter."""
    loss: ResolvedLoss
    train: ResolvedTrain
    sampling: Sampling
    """As the target is served. It governs the responses, the best step, the proof and the card."""
    row_tokens: int
    anchors_per_row: int
    target_precision: Precision
    layer_costs: tuple[int, ...]
    """The parameters that a token meets in each target layer that has to run."""
    checks_responses: bool
    """Whether the job starts by comparing the data with the target's own choices."""
    rows_ahead: int
    """The buffers in each rank's ring, which bound how many rows it can be ahead."""
    deepspeed: dict[str, Any]
    """The user's DeepSpeed settings."""
    checkpoint: CheckpointConfig
    max_skipped_steps: int
    settings: dict[str, Any] = field(repr=False)
    """Every key of the config by dotted name, passwords included, for ``config.yaml``."""

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the drafter's weights, and of the hidden states that it receives."""
        return DTYPES[self.train.precision]

    @property
    def target_layers(self) -> int:
        """How many of the target's layers have to run.

        The target stops after the last tapped layer, unless the loss needs its predictions.
        """
        return len(self.layer_costs)

    def stage_layers(self, stages: int) -> list[range]:
        """The layers that each of ``stages`` pipeline stages runs, balanced by their cost."""
        if stages > self.target_layers:
            raise UserError(
                f"topology.target_stages must be at most {self.target_layers}, "
                "the layers that have to run."
            )
        return split_layers(self.layer_costs, stages)


class ResolvedData(NamedTuple):
    """What the config decides about a run's rows."""

    section: DataConfig
    """The config's ``data``, with its defaults filled in."""
    window_rule: WindowRule


class Resolver:
    """Resolves a config in two parts, so that a mistake is found before the data is read.

    Making one resolves and checks all that does not depend on the data. ``resolve`` does the rest.
    """

    def __init__(self, config: RunConfig, target: Target) -> None:
        self._config = config
        self._target = target
        self.deepspeed = read_deepspeed(config)
        checkpoint = Checkpoints(config.folder).newest()
        saved = checkpoint.settings if checkpoint else {}
        self._saved = saved
        self._recipe = defaults.Recipe(config, saved)
        self.fixed_rows_per_step = config.train.rows_per_step or saved.get("train.rows_per_step")
        """The batch size, if the user or an earlier launch has set it."""
        self._shape = checked_shape(config, target.facts)
        self._mask_is_inherited = config.drafter.init_from is not None
        # A checkpoint of another target is refused later, with a message that says so.
        if checkpoint and checkpoint.shape.vocab_size == self._shape.vocab_size:
            self._keep_saved(checkpoint.shape)
        self.data = _resolve_data(config, target, checkpoint)
        _check_anchors(self.data.section)
        self._loss = self._recipe.loss(self._shape)
        _check_loss(self._loss, self._shape, saved.get("loss.top_k"))

    def resolve(
        self,
        rows: int,
        drafters: int,
        is_used: Callable[[int], bool] | None = None,
        sampling: Sampling | None = None,
        auto_window: int | None = None,
    ) -> ResolvedConfig:
        """Resolve the rest, for data of ``rows`` training rows and ``drafters`` drafter ranks.

        ``is_used`` tells whether a token occurs in the data. Without it no tokenizer is needed, and
        the special tokens are not chosen, so the result serves only to work out costs. A launch
        gives the ``sampling``, since responses that are stored already may have fixed it.
        ``auto_window`` is the drafter's window, if the data has decided it.
        """
        config = self._config
        sampling = sampling or served_sampling(config, self._target, self._saved).sampling
        tokens = self._special_tokens(is_used) if is_used else {"mask_token_id": 0}
        shape = self._shape.model_copy(update=tokens)
        if auto_window:
            shape = long_context.with_auto_window(config, shape, auto_window)
        train = self._recipe.train(rows, drafters, shape.hidden_size)
        checks_responses = config.target.check_responses and not config.target.random_weights
        return ResolvedConfig(
            seed=config.seed,
            recipe=self._recipe.name,
            shape=shape,
            init_from=config.drafter.init_from,
            loss=self._loss,
            train=_with_length(train, rows),
            sampling=sampling,
            row_tokens=self.data.section.row_tokens,
            anchors_per_row=self.data.section.anchors_per_row,
            target_precision=config.target_precision,
            layer_costs=self._layer_costs(),
            checks_responses=checks_responses,
            rows_ahead=config.topology.rows_ahead,
            deepspeed=self.deepspeed,
            checkpoint=config.checkpoint,
            max_skipped_steps=config.failure.max_skipped_steps,
            settings=self._settings(shape, train) | sampling_settings(sampling),
        )

    def _special_tokens(self, is_used: Callable[[int], bool]) -> dict[str, Any]:
        tokenizer = self._target.tokenizer
        mask = self._shape.mask_token_id
        if mask == NO_MASK_TOKEN:
            template = Template(tokenizer, self.data.section).source
            mask = choose_mask_token(tokenizer, self._shape.vocab_size, template, is_used)
        elif not self._mask_is_inherited:
            _check_mask_token(mask, tokenizer, is_used)
        return {
            "mask_token_id": mask,
            "bos_token_id": tokenizer.bos_token_id,
            "eos_token_id": tokenizer.eos_token_id,
            "pad_token_id": tokenizer.pad_token_id,
        }

    def _keep_saved(self, saved: DrafterShape) -> None:
        """What a stopped run chose stays, whatever has become of the tokenizer or ``init_from``."""
        kept = saved.model_dump(include=_KEPT_ON_RESUME)
        if self._shape.mask_token_id in (NO_MASK_TOKEN, saved.mask_token_id):
            kept["mask_token_id"] = saved.mask_token_id
            self._mask_is_inherited = True
        shape = self._shape.model_copy(update=kept)
        self._shape = long_context.with_saved_window(self._config, shape, saved)

    def _layer_costs(self) -> tuple[int, ...]:
        facts = self._target.facts
        costs = list(facts.layer_active_parameters)
        # A ``teacher_width`` of 0 means that the loss needs none of the target's predictions.
        if not self._loss.teacher_width:
            return tuple(costs[: self._shape.target_layer_ids[-1] + 1])
        costs[-1] += facts.vocab_size * facts.hidden_size  # the head
        return tuple(costs)

    def _settings(self, shape: DrafterShape, train: TrainConfig) -> dict[str, Any]:
        settings = flatten(self._config)
        settings["recipe"] = self._recipe.name
        settings["deepspeed"] = self.deepspeed
        settings["target.precision"] = self._config.target_precision
        sections = {
            "data": self.data.section.model_dump(mode="json"),
            "drafter": shape.model_dump(mode="json", include=set(DrafterConfig.model_fields)),
            "loss": self._loss.model_dump(mode="json"),
            "train": train.model_dump(mode="json"),
        }
        for section, values in sections.items():
            settings |= {f"{section}.{key}": value for key, value in values.items()}
        return settings


def resolve_data(config: RunConfig, target: Target) -> ResolvedData:
    """Resolve only the ``data`` section, so that a mistake elsewhere does not stop ``prepare``."""
    return _resolve_data(config, target, Checkpoints(config.folder).newest())


def _resolve_data(config: RunConfig, target: Target, checkpoint: Manifest | None) -> ResolvedData:
    saved = checkpoint.settings if checkpoint else {}
    rule = long_context.window_rule(config, target, checkpoint.shape if checkpoint else None)
    begun_context = saved.get("data.context_tokens")
    context_tokens = long_context.context_tokens(config, target, rule, begun_context)
    return ResolvedData(defaults.Recipe(config, saved).data(rule.block_size, context_tokens), rule)


def checked_shape(config: RunConfig, facts: TargetFacts) -> DrafterShape:
    """The drafter's shape with its defaults. Raises ``UserError`` unless it suits the target."""
    shape = drafter_shape(config, facts)
    faults = [*_shape_faults(shape, config, facts), *variant_class(shape.variant)(shape).faults()]
    if faults:
        raise UserError("\n".join(faults))
    return shape


def _with_length(train: TrainConfig, rows: int) -> ResolvedTrain:
    """Fill in the steps, the epochs and the rate's warm-up, for data of ``rows`` training rows."""
    assert train.rows_per_step is not None
    steps = defaults.count_steps(train, rows, train.rows_per_step)
    values = train.model_dump()
    values["max_steps"] = steps
    values["epochs"] = steps * train.rows_per_step / rows
    if train.lr_warmup_steps is None:
        values["lr_warmup_steps"] = math.ceil(train.lr_warmup_share * steps)
    # The user's values have been validated, and the computed ones need not keep their limits.
    return ResolvedTrain.model_construct(**values)


def _check_anchors(data: DataConfig) -> None:
    if data.anchors_per_row > data.row_tokens:
        raise UserError(
            f"data.anchors_per_row must be at most data.row_tokens ({data.row_tokens}), "
            f"but is {data.anchors_per_row}. Lower it, or leave it to the tuned recipe."
        )


def _check_mask_token(token: int, tokenizer: Any, is_used: Callable[[int], bool]) -> None:
    if token in special_token_ids(tokenizer):
        problem = "is the tokenizer's BOS, EOS, padding or unknown token"
    elif is_used(token):
        problem = "occurs in the data"
    else:
        return
    raise UserError(
        f"drafter.mask_token_id: token {token} {problem}. "
        "Remove the key to have an unused one chosen."
    )


def _check_loss(loss: ResolvedLoss, shape: DrafterShape, saved_top_k: int | None) -> None:
    uses_distribution = loss.kl or loss.tv
    if loss.selector_soft and not (shape.has_candidates and uses_distribution):
        raise UserError(
            "loss.selector_soft needs drafter.variant=dflash2 or lilicorr, "
            "and a weight for loss.kl or loss.tv."
        )
    if loss.slot_sampling and variant_class(shape.variant).reads_blocks:
        raise UserError(
            f"drafter.variant={shape.variant} reads all of a block's slots, so loss.slot_sampling "
            "cannot be true. Remove the key."
        )
    if loss.teacher_width > shape.vocab_size:
        raise UserError(
            f"loss.top_k ({loss.top_k}) must be at most the vocabulary's size, {shape.vocab_size}."
        )
    # A run that began with a useless top_k has to keep it in order to resume.
    if not uses_distribution and loss.top_k not in (LossConfig().top_k, saved_top_k):
        raise UserError(
            "loss.top_k has no effect without loss.kl or loss.tv; "
            "remove it, or give one of them a weight."
        )


def _shape_faults(shape: DrafterShape, config: RunConfig, facts: TargetFacts) -> Iterator[str]:
    taps = list(shape.target_layer_ids)
    last_tap = facts.num_layers - 2
    if not taps or taps != sorted(set(taps)) or taps[0] < 0 or taps[-1] > last_tap:
        yield (
            f"drafter.target_layer_ids is {taps}; they must ascend without repeats, from 0 to "
            f"{last_tap} (engines do not expose the last layer's output)."
        )
    if shape.mask_token_id >= shape.vocab_size:
        yield f"drafter.mask_token_id must be below the vocabulary's size, {shape.vocab_size}."
    if shape.num_heads % shape.num_kv_heads:
        yield (
            f"drafter.num_heads ({shape.num_heads}) must be a multiple of drafter.num_kv_heads "
            f"({shape.num_kv_heads}). One that is left out is the target's."
        )
    window = shape.sliding_window
    if shape.sliding_layers and (window is None or max(shape.sliding_layers) >= shape.num_layers):
        yield (
            "drafter.sliding_layers needs drafter.sliding_window, "
            f"and layers from 0 to {shape.num_layers - 1}."
        )
    if window is not None and window < shape.block_size:
        yield (
            f"drafter.sliding_window ({window}) must be at least "
            f"drafter.block_size ({shape.block_size})."
        )
    if config.data.row_tokens <= shape.block_size:
        yield f"data.row_tokens must be above drafter.block_size ({shape.block_size})."
    kv_size = shape.num_kv_heads * shape.head_dim
    widths = (shape.hidden_size, shape.intermediate_size, kv_size, shape.vocab_size)
    if config.train.precision == "fp8" and any(width % fp8.ALIGNMENT for width in widths):
        yield (
            "train.precision=fp8 needs widths and a vocabulary that are multiples of 16, "
            f"not {widths}; use bf16."
        )
