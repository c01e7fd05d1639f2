"""A config, checked against the launch, the target and the data, with every default filled in. No weights load."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from ds_dflash.config.deepspeed import engine_settings, read_deepspeed
from ds_dflash.config.load import flatten
from ds_dflash.config.models import DrafterConfig, LossConfig
from ds_dflash.config.schema import RunConfig, TrainConfig
from ds_dflash.data.prepare import Prepared, prepare
from ds_dflash.data.rows.chat_template import Template
from ds_dflash.data.rows.held_out import HeldOut
from ds_dflash.data.rows.order import row_index
from ds_dflash.data.rows.row import Row
from ds_dflash.data.rows.tokenising import Progress
from ds_dflash.distributed.schedule import Item, Schedule
from ds_dflash.distributed.topology import Topology, place
from ds_dflash.drafter.shape import DrafterShape
from ds_dflash.errors import UserError
from ds_dflash.redaction import shown_setting
from ds_dflash.target.facts import TargetFacts, read_facts
from ds_dflash.target.stage_split import balance
from ds_dflash.target.tokenizer import load_tokenizer, vocabulary_notes
from ds_dflash.target.weights import fingerprint, inspect_weights
from ds_dflash.training import recipes
from ds_dflash.training.checkpoints.history import Checkpoints, checkpoint_settings
from ds_dflash.training.drafter_defaults import (
    as_begun,
    resolve_loss,
    resolve_shape,
    unchecked_shape,
    with_tokens,
)

_EPOCHS = 6
MakeData = Callable[[RunConfig, Any, int], Prepared]
"""From the config, the tokenizer and the vocabulary's size."""


@dataclass(frozen=True)
class Setup:
    """The same on every rank."""

    config: RunConfig
    facts: TargetFacts
    shape: DrafterShape
    topology: Topology
    data: Prepared
    rows_per_step: int
    steps: int
    target_notes: tuple[str, ...] = ()

    @cached_property
    def settings(self) -> dict[str, Any]:
        """What a checkpoint records, and a resume is checked against. It fetches the target's weights."""
        target = fingerprint(self.config.target, self.config.data.cache_root)
        contents = {"data_fingerprint": self.data.fingerprint, "target_fingerprint": target}
        return shown_settings(self.config) | contents | {"steps": self.steps}

    @cached_property
    def held_out(self) -> HeldOut:
        """Where evaluation chooses among several steps, the proof needs conversations that had no part in that."""
        chooses = min(self._eval_periods) < self.steps
        return self.data.held_out(divided=chooses and self.config.proof_prompts > 0)

    @property
    def _eval_periods(self) -> tuple[int, int]:
        return self.config.train.eval_every_steps, self.config.checkpoint.every_steps

    def schedule(self, done: int, evaluated: bool = True) -> Schedule:
        """What is left after ``done`` steps: first any evaluation that is owed, of that step or of a warm start."""
        schedule = Schedule(
            done, self.steps, self.rows_per_step, len(self.held_out), self._eval_periods
        )
        owed = not evaluated if done else self.config.drafter.init_from is not None
        return replace(schedule, evaluates_first=owed and schedule.evaluates(done))

    def row(self, item: Item) -> Row:
        """Reads the packed tokens of a row, for the target and the drafter alike."""
        if item.held_out:
            return self.held_out.validation_row(item.number)
        return self.data.train[row_index(self.config.seed, len(self.data.train), item.number)]

    @property
    def needed_layers(self) -> int:
        """The target stops after the last tapped layer, unless the loss needs its predictions."""
        return (
            self.facts.num_layers
            if self.config.loss.teacher_width
            else self.shape.target_layer_ids[-1] + 1
        )

    @property
    def checks_responses(self) -> bool:
        """Whether the first pipeline starts by comparing the data with the target's own choices."""
        return self.config.target.check_responses and not self.config.target.random_weights

    def stage_layers(self, stages: int | None = None) -> list[range]:
        """The layers that each stage runs in training, balanced by the operations for a token."""
        stages = stages or self.config.topology.target_stages
        if stages > self.needed_layers:
            raise UserError(
                f"topology.target_stages must be at most {self.needed_layers}, the layers that have to run."
            )
        costs = list(self.facts.layer_active_parameters[: self.needed_layers])
        if self.config.loss.teacher_width:
            costs[-1] += self.facts.vocab_size * self.facts.hidden_size
        return balance(costs, stages)


def shown_settings(config: RunConfig) -> dict[str, Any]:
    """By dotted key, without passwords."""
    return shown_setting("", flatten(config))


def resolve(
    config: RunConfig,
    hosts: Sequence[int],
    progress: Progress | None = None,
    stand_in: MakeData | None = None,
) -> Setup:
    """``hosts`` has the host of each rank. The quick checks come first, and the data last.

    ``stand_in`` takes the place of the prepared data.
    """
    draft = _before_the_data(config, hosts)
    config, vocab_size, notes = (
        draft.config,
        draft.facts.vocab_size,
        inspect_weights(draft.config.target),
    )
    tokenizer = load_tokenizer(config.target)
    notes += vocabulary_notes(tokenizer, vocab_size)
    make_data = stand_in or partial(open_rows, progress=progress)
    data = make_data(config, tokenizer, vocab_size)
    template = Template(tokenizer, config.data).source
    shape = with_tokens(draft.shape, tokenizer, data.uses_token, draft.inherits_mask, template)
    return _with_the_data(draft._replace(shape=shape), data, notes)


def open_rows(
    config: RunConfig, tokenizer: Any, vocab_size: int, progress: Progress | None = None
) -> Prepared:
    """The prepared data. A run that is under way gets the rows that it began with."""
    return prepare(config, tokenizer, vocab_size, progress, _began(config).get("data_fingerprint"))


def prepare_alone(config: RunConfig, progress: Progress) -> Prepared:
    """The data as a launch would have it, and with its anchors, whatever the ranks."""
    facts = read_facts(config.target)
    began = _began(config)
    config = recipes.with_recipe(config, began)
    config = recipes.before_the_data(config, unchecked_shape(config, facts), began)
    return open_rows(config, load_tokenizer(config.target), facts.vocab_size, progress)


def sketch(
    config: RunConfig, hosts: Sequence[int], stand_in: Callable[[RunConfig, int], Prepared]
) -> Setup:
    """From the target's config alone. It is for arithmetic, so any token will do as the mask."""
    draft = _before_the_data(config, hosts)
    shape = draft.shape.model_copy(update={"mask_token_id": max(draft.shape.mask_token_id, 0)})
    return _with_the_data(
        draft._replace(shape=shape), stand_in(draft.config, draft.facts.vocab_size), ()
    )


def count_steps(train: TrainConfig, rows: int, rows_per_step: int) -> int:
    """For data of so many ``rows``."""
    epochs = train.epochs or (None if train.max_steps else _EPOCHS)
    limits = [train.max_steps, epochs and math.ceil(epochs * rows / rows_per_step)]
    return int(min(limit for limit in limits if limit))


class _Draft(NamedTuple):
    config: RunConfig
    facts: TargetFacts
    shape: DrafterShape
    topology: Topology
    began: dict[str, Any]
    """The settings of the run's newest checkpoint."""
    inherits_mask: bool


def _began(config: RunConfig) -> dict[str, Any]:
    return checkpoint_settings(config.output_dir) or {}


def _before_the_data(config: RunConfig, hosts: Sequence[int]) -> _Draft:
    topology, begun = place(config.topology, hosts), Checkpoints(config.output_dir).newest()
    began = begun.settings if begun else {}
    topology.turns(config.warmup.order)
    drafters = len(topology.drafters)
    config = config.model_copy(update={"deepspeed": read_deepspeed(config)})
    config = recipes.with_recipe(config, began)
    config = recipes.with_rows_per_step(config, None, drafters, began)
    if config.train.rows_per_step is not None:
        _checked_rows_per_step(config, topology)
    if not topology.colocated:
        config = config.updated(
            "topology", target_ranks=len(topology.targets), drafter_ranks=drafters
        )
    config = config.updated("target", precision=config.target_precision)

    facts = read_facts(config.target)
    shape = resolve_shape(config, facts)
    inherited = config.drafter.init_from is not None
    # Another target's checkpoint is refused later, by name.
    if begun and begun.shape.vocab_size == shape.vocab_size:
        shape = as_begun(shape, begun.shape)
        inherited |= shape.mask_token_id == begun.shape.mask_token_id
    config = recipes.before_the_data(config, shape, began)
    if config.data.anchors_per_row > config.data.row_tokens:
        raise UserError(
            f"data.anchors_per_row must be at most data.row_tokens ({config.data.row_tokens}), "
            f"but is {config.data.anchors_per_row}. Lower it, or leave it to the tuned recipe."
        )
    config = config.model_copy(update={"loss": resolve_loss(config.loss, shape)})
    # A run that began with it has to keep it.
    if not (
        config.loss.kl
        or config.loss.tv
        or config.loss.top_k in (LossConfig().top_k, began.get("loss.top_k"))
    ):
        raise UserError(
            "loss.top_k has no effect without loss.kl or loss.tv; remove it, or give one of them a weight."
        )
    return _Draft(config, facts, shape, topology, began, inherited)


def _with_the_data(draft: _Draft, data: Prepared, notes: tuple[str, ...]) -> Setup:
    config, facts, shape, topology, began, _ = draft
    config = config.updated("drafter", **shape.model_dump(include=set(DrafterConfig.model_fields)))
    config = recipes.with_rows_per_step(config, len(data.train), len(topology.drafters), began)
    rows = _checked_rows_per_step(config, topology)
    steps = count_steps(config.train, len(data.train), rows)
    config = recipes.with_rates(config, shape.hidden_size, len(data.train) / rows, steps, began)
    setup = Setup(config, facts, shape, topology, data, rows, steps, notes)
    setup.stage_layers()
    return setup


def _checked_rows_per_step(config: RunConfig, topology: Topology) -> int:
    rows, drafters = config.train.rows_per_step, len(topology.drafters)
    assert rows is not None
    if rows % drafters:
        other_remedy = (
            "make the number of ranks" if topology.colocated else "set topology.drafter_ranks to"
        )
        raise UserError(
            f"train.rows_per_step ({rows}) must be a multiple of the {drafters} drafter ranks; "
            f"set it to {rows + -rows % drafters} (in a new run), or {other_remedy} a divisor of it."
        )
    engine_settings(config, drafters)
    return rows
