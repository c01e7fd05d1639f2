"""A run as every rank works it out from the config, the target and the data. No weights load."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ds_dflash.config.deepspeed import check_batch_settings, checked_settings
from ds_dflash.config.schema import RunConfig
from ds_dflash.data.prepare import Prepared
from ds_dflash.data.tokens.tokenising import Progress
from ds_dflash.decoding.served import ServedSampling, sampling_settings
from ds_dflash.distributed.topology import Topology, place
from ds_dflash.errors import UserError
from ds_dflash.generation.limits import with_run_limits
from ds_dflash.generation.sampling import run_sampling
from ds_dflash.planning.data_estimate import estimate_stats
from ds_dflash.planning.data_stats import DataStats, counted_stats
from ds_dflash.redaction import shown_setting
from ds_dflash.target.model import Target
from ds_dflash.training.checkpoints.folder import Checkpoints
from ds_dflash.training.dataset import Dataset, open_rows
from ds_dflash.training.resolved import ResolvedConfig, Resolver


@dataclass(frozen=True)
class Run:
    """A run's config, target, data and ranks, resolved and checked against each other.

    Only this package uses it. The trainer, the roles and the planner are given its parts.
    """

    config: RunConfig
    """As the user gave it, but for the limits on responses that a run under way keeps."""
    resolved: ResolvedConfig
    target: Target
    topology: Topology
    stats: DataStats
    prepared: Prepared | None
    """The packed rows. None while some prompts have no responses; ``stats`` are then estimates."""
    target_notes: tuple[str, ...]
    """Remarks for the user from the checks of the target's weights and vocabulary."""
    served: ServedSampling
    """``resolved.sampling``, with where it comes from."""

    @cached_property
    def dataset(self) -> Dataset:
        assert self.prepared is not None
        return Dataset(self.prepared, self.resolved, has_proof=self.config.proof_prompts > 0)

    @property
    def stage_layers(self) -> list[range]:
        return self.resolved.stage_layers(self.config.topology.target_stages)

    @property
    def config_settings(self) -> dict[str, Any]:
        """The resolved config by dotted key, with this launch's split of the ranks."""
        settings = dict(self.resolved.settings)
        if self.resolved.sampling.temperature:
            # In a config, None would ask for the default again.
            settings["generate.top_k"] = self.resolved.sampling.top_k or 0
        if not self.topology.colocated:
            settings["topology.target_ranks"] = len(self.topology.targets)
            settings["topology.drafter_ranks"] = len(self.topology.drafters)
        return settings

    @cached_property
    def checkpoint_settings(self) -> dict[str, Any]:
        """The settings that a checkpoint records, and that a resume is compared with.

        Secrets in them are hidden. The target's fingerprint needs its files, so this downloads
        them.
        """
        assert self.prepared is not None
        return shown_setting("", self.config_settings) | {
            **sampling_settings(self.resolved.sampling),
            "data_fingerprint": self.prepared.fingerprint,
            "target_fingerprint": self.target.fingerprint(self.config.data.cache_root),
            "steps": self.resolved.train.max_steps,
        }


def resolve_run(
    config: RunConfig,
    hosts: Sequence[int],
    progress: Progress | None = None,
    may_estimate: bool = False,
) -> Run:
    """Resolve and check a run for ranks on ``hosts``, which has the host of each rank.

    The quick checks come first, and the data last. Prompts that have no responses yet are an error,
    except with ``may_estimate``, which has the data's sizes estimated.
    """
    topology = place(config.topology, hosts)
    topology.turns(config.warmup.order)  # raises if the order does not suit these ranks
    drafters = len(topology.drafters)
    target = Target(config.target)
    config = with_run_limits(config, target, Checkpoints(config.folder).settings())
    resolver = Resolver(config, target)
    checked_settings(resolver.deepspeed, config.train)  # raises for a mistake in them

    def check_batch(rows_per_step: int) -> None:
        _check_rows_per_step(rows_per_step, topology)
        batches = rows_per_step * config.train.draws_per_row
        check_batch_settings(resolver.deepspeed, batches, drafters)

    if resolver.fixed_rows_per_step:
        check_batch(resolver.fixed_rows_per_step)
    notes = target.check_weights() + target.check_vocabulary()

    if may_estimate and config.unanswered:
        prepared = None
        stats = estimate_stats(config, resolver.data, target, progress=progress)
    else:
        prepared = open_rows(config, resolver.data, target, progress)
        stats = counted_stats(prepared, config.generate.max_new_tokens)
        if prepared.stats.long_conversations:
            target.require_long_conversations()
            topology = replace(topology, has_chains=True)
    served = run_sampling(config, target, Checkpoints(config.folder).settings())
    resolved = resolver.resolve(
        stats.rows, drafters, stats.uses_token, served.sampling, stats.auto_window
    )

    check_batch(resolved.train.rows_per_step)
    resolved.stage_layers(config.topology.target_stages)  # raises for too many stages
    return Run(config, resolved, target, topology, stats, prepared, notes, served)


def _check_rows_per_step(rows: int, topology: Topology) -> None:
    drafters = len(topology.drafters)
    if rows % drafters == 0:
        return
    remedy = "make the number of ranks" if topology.colocated else "set topology.drafter_ranks to"
    raise UserError(
        f"train.rows_per_step ({rows}) must be a multiple of the {drafters} drafter ranks; "
        f"set it to {rows + -rows % drafters} (in a new run), or {remedy} a divisor of it. "
        f"That is for {len(topology.hosts)} ranks in all, which `check` takes from --ranks."
    )
