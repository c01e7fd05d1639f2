"""The rows of a run, by their place in the schedule."""

from dataclasses import replace
from functools import partial

from ds_dflash.config.schema import RunConfig
from ds_dflash.data.prepare import Prepared, prepare
from ds_dflash.data.rows.row import Row, epoch_order
from ds_dflash.data.rows.row_set import ChainRows, RowSet
from ds_dflash.data.tokens.tokenising import Progress
from ds_dflash.distributed.routing import ChainCost, Item, Routing, RowOrder, Task
from ds_dflash.distributed.schedule import Schedule
from ds_dflash.target.model import Target
from ds_dflash.training.checkpoints.folder import Checkpoints
from ds_dflash.training.resolved import ResolvedConfig, ResolvedData

_ATTENTION_PARITY = 6
"""At a depth of about this many times the hidden size, attention costs as much as all else."""


def open_rows(
    config: RunConfig, data: ResolvedData, target: Target, progress: Progress | None = None
) -> Prepared:
    """Prepare the config's rows. A run under way gets the rows that it began with."""
    saved = Checkpoints(config.folder).settings() or {}
    return prepare(
        data.section,
        target.tokenizer,
        target.facts.vocab_size,
        progress,
        responses={key: path for key, (_, path) in config.prompt_files.items()},
        resumes=saved.get("data_fingerprint"),
        window_rule=data.window_rule,
        processor=target.image_processor,
    )


def divides_held_out(eval_periods: tuple[int, int], steps: int, has_proof: bool) -> bool:
    """Say whether the proof gets conversations of its own.

    It needs them if evaluation picks the best of several steps, so that they had no part in that.
    """
    return has_proof and min(eval_periods) < steps


class Dataset:
    """Maps each item of the schedule to its row.

    The target's ranks and the drafter's each read the rows themselves, so tokens never travel.
    """

    def __init__(self, prepared: Prepared, config: ResolvedConfig, has_proof: bool) -> None:
        self._train_rows = prepared.train
        self._config = config
        self.images = prepared.images
        self._eval_periods = (config.train.eval_every_steps, config.checkpoint.every_steps)
        divided = divides_held_out(self._eval_periods, config.train.max_steps, has_proof)
        self.held_out = prepared.held_out(divided)
        train = prepared.train
        held_out = prepared.eval
        shuffle = partial(epoch_order, config.seed, train.packed + len(train.chains))
        self.routing = Routing(
            RowOrder(train.packed, self._chain_costs(train), shuffle),
            RowOrder(held_out.packed, self._chain_costs(held_out)),
        )
        self.chains = [*train.chains, *held_out.chains]

    def row(self, item: Item) -> Row:
        if item.held_out:
            return self.held_out.validation_row(item.number)
        return self._train_rows.row(*self.routing.locate(item))

    def chain(self, task: Task) -> ChainRows:
        assert task.chain is not None
        rows = self.held_out.rows if task.item.held_out else self._train_rows
        return rows.chains[task.chain]

    def schedule(self, done: int, evaluated: bool = True) -> Schedule:
        """What is left after ``done`` steps, the last of which may not have been ``evaluated``."""
        train = self._config.train
        schedule = Schedule(
            done, train.max_steps, train.rows_per_step, len(self.held_out), self._eval_periods
        )
        # A warm start is evaluated before its first step, to compare the result with.
        owes_evaluation = not evaluated if done else self._config.init_from is not None
        evaluates_first = owes_evaluation and schedule.evaluates(done)
        return replace(schedule, evaluates_first=evaluates_first, routing=self.routing)

    def _chain_costs(self, rows: RowSet) -> list[ChainCost]:
        """The costs only balance the pipelines, so rough ones do."""
        parity = _ATTENTION_PARITY * self._config.shape.hidden_size
        size = self._config.row_tokens
        packed_cost = size * (parity + size / 4)
        return [
            ChainCost(
                each.last_passes,
                (each.chain.passes * size * parity + each.chain.summed_depth) / packed_cost,
            )
            for each in rows.chains
        ]
