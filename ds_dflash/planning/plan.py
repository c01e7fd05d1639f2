"""The ``plan`` command: what a job costs, and the best split of its ranks."""

import gc
import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import torch

from ds_dflash.compiler import Compiler
from ds_dflash.config.arguments import LINK_GB_PER_S, NO_SIZES, GivenSizes
from ds_dflash.config.schema import RunConfig
from ds_dflash.decoding.sampling import Sampling
from ds_dflash.device import check_run_precisions, device_name, has_fp8
from ds_dflash.distributed.topology import split_ranks
from ds_dflash.errors import UserError
from ds_dflash.exports.advice import BATCH_SIZES
from ds_dflash.generation.limits import with_run_limits
from ds_dflash.generation.synthetic.job import PROMPT_SAMPLING
from ds_dflash.planning import timing
from ds_dflash.planning.corpus import Corpus
from ds_dflash.planning.cost_model import TargetCost, estimate_costs, estimate_passes
from ds_dflash.planning.data_estimate import best_effort_stats, estimate_stats
from ds_dflash.planning.data_stats import DataStats
from ds_dflash.planning.drafted_responses import DraftedResponses, drafted_responses
from ds_dflash.planning.encoder_cost import EncoderCost
from ds_dflash.planning.gpus import Gpu, gpu_of_device
from ds_dflash.planning.memory import (
    GIB,
    DecodingMemory,
    TrainingMemory,
    fits,
    gpu_capacity,
    why_no_proof,
    why_not_decodable,
)
from ds_dflash.planning.pass_costs import PassCost, TargetRowCost
from ds_dflash.planning.payoff import contexts_for, describe_payoff
from ds_dflash.planning.phase_costs import Engines, PhaseCosts, Speeds
from ds_dflash.planning.serving_cost import ServingCost
from ds_dflash.planning.throughput import Costs, DecodingSpeed, Split, predict, splits
from ds_dflash.planning.traffic import link_traffic
from ds_dflash.target.facts import TargetFacts
from ds_dflash.target.model import Target
from ds_dflash.training.checkpoints.folder import Checkpoints
from ds_dflash.training.defaults import count_steps, max_harmless_rows_per_step
from ds_dflash.training.resolved import ResolvedConfig, Resolver

_DRAFTERS = 1
"""The config is resolved for one. Each split rounds the batch up to a multiple of its own."""
_SERVER_WEIGHTS_SHARE = 2 / 3
"""The most of a server's memory that the weights may take. The rest is for the KV cache."""


def measured_plan(
    config: RunConfig,
    ranks: int,
    device: torch.device,
    capacity: int | None,
    link_gb_per_s: float = LINK_GB_PER_S,
    given: GivenSizes = NO_SIZES,
    on_cpu: bool = False,
) -> dict[str, Any]:
    """Plan the job by timing its work on ``device``. Returns what ``plan --json`` prints.

    The target gets random weights, so none are downloaded. ``capacity`` is a GPU's bytes, and
    ``given`` holds the data's sizes from the command's flags. A large target is timed on a CPU only
    with ``on_cpu``.
    """
    target = Target(config.target)
    if device.type == "cpu" and not on_cpu:
        _refuse_large_target(target.facts)
    config = config.for_device(has_fp8(device))
    config = with_run_limits(config, target, Checkpoints(config.folder).settings())
    resolver = Resolver(config, target)
    stats = estimate_stats(config, resolver.data, target, given)
    check_run_precisions(config.train.precision, config.target.precision, device)
    resolved = resolver.resolve(
        stats.rows, _DRAFTERS, stats.uses_token, auto_window=stats.auto_window
    )
    planner = _Planner(config, resolved, target, stats, ranks, capacity, link_gb_per_s)

    timed = target.with_random_weights()
    compiler = Compiler(config.compile.backend, device, config.compile_cache)
    costs = timing.measure_costs(
        resolved, timed, stats.sample_layouts, planner.stages, device, compiler
    )
    passes = []
    if stats.mix.chains:
        longest = stats.mix.longest
        passes = timing.measure_passes(resolved, timed, longest, planner.stages, device, compiler)
    image = timing.measure_image(resolved, timed, stats.images, device) if stats.images else 0.0
    gpus = 0
    if device.type == "cuda":
        gpus = 1 if config.topology.share_gpu else ranks
    engines = None
    decodes = config.proof_prompts or (stats.unanswered and not config.generate.endpoint)
    if decodes and not (planner.obstacle or why_not_decodable(config, target, gpu_capacity())):

        def measure(run: RunConfig, corpus: Corpus, sampling: Sampling) -> DecodingSpeed:
            # Loading looks at the free memory, which does not include what torch's allocator keeps.
            gc.collect()
            torch.cuda.empty_cache()
            max_batch = math.ceil(corpus.conversations / ranks)
            return timing.measure_decoding(run, timed, device, corpus, max_batch, sampling)

        speed = measure(config, stats.decoded, resolved.sampling)
        proof_speed: DecodingSpeed | None = speed
        if planner.proof_obstacle or why_no_proof(config, target, gpu_capacity()):
            proof_speed = None
        elif config.wants_fp8_cache and config.proof_prompts:
            proof_speed = measure(config.without_fp8_cache(), stats.decoded, resolved.sampling)
        prompt_speed = measure(config, stats.tries, PROMPT_SAMPLING) if stats.tries else None
        engines = Engines(speed, proof_speed, ranks, gpus, prompt_speed)
    name = device_name(device)
    gpu = gpu_of_device(name, capacity)
    plan = planner.plan(Speeds("measured", costs, engines, gpus, image), passes, gpu)
    payoff = planner.payoff(gpu) if gpu else None
    return {"device": name, **plan, "calibrated": None, "payoff": payoff}


def estimated_plan(
    config: RunConfig,
    ranks: int,
    gpu: Gpu,
    link_gb_per_s: float = LINK_GB_PER_S,
    given: GivenSizes = NO_SIZES,
) -> dict[str, Any]:
    """Plan the job by estimating its work on ``gpu``. Returns what ``plan --json`` prints.

    Of the target it needs only the config. Data is read if the run's config names some.
    """
    target = Target(config.target)
    capacity = int(gpu.gib * GIB)
    config = config.for_device(gpu.has_fp8)
    config = with_run_limits(config, target, Checkpoints(config.folder).settings())
    resolver = Resolver(config, target)
    stats = best_effort_stats(config, resolver.data, target, given)
    resolved = resolver.resolve(stats.rows, _DRAFTERS, auto_window=stats.auto_window)
    planner = _Planner(config, resolved, target, stats, ranks, capacity, link_gb_per_s)
    target_cost = TargetCost(config, target, gpu)
    costs = estimate_costs(resolved, target_cost, stats.sample_layouts, planner.stages, gpu)
    passes = []
    if stats.mix.chains:
        passes = estimate_passes(resolved, target_cost, stats.mix.longest, planner.stages)

    # A target that we cannot decode is taken to be served, on as many GPUs as it needs.
    gpus_per_engine = 1
    needed = DecodingMemory.of(config, target).minimum
    while planner.obstacle and needed > _SERVER_WEIGHTS_SHARE * gpus_per_engine * capacity:
        gpus_per_engine *= 2
    count = max(ranks // gpus_per_engine, 1)

    def estimate(run: RunConfig, corpus: Corpus) -> DecodingSpeed:
        decoding = TargetCost(run, target, gpu.in_parallel(gpus_per_engine))
        return decoding.decoding_speed(corpus, math.ceil(corpus.conversations / count))

    speed = estimate(config, stats.decoded)
    proof_speed = estimate(config.without_fp8_cache(), stats.decoded)
    prompt_speed = estimate(config, stats.tries) if stats.tries else None
    engines = Engines(speed, proof_speed, count, count * gpus_per_engine, prompt_speed)
    image = planner.encoder.seconds(gpu)
    plan = planner.plan(Speeds("estimated", costs, engines, ranks, image), passes, gpu)
    payoff = planner.payoff(gpu)
    return {"device": gpu.title, **plan, "calibrated": gpu.calibrated, "payoff": payoff}


class _Planner:
    """Compares the splits of ``ranks`` GPUs, each of ``capacity`` bytes if that is known."""

    def __init__(
        self,
        config: RunConfig,
        resolved: ResolvedConfig,
        target: Target,
        stats: DataStats,
        ranks: int,
        capacity: int | None,
        link_gb_per_s: float,
    ) -> None:
        self._config = config
        self._target = target
        self._stats = stats
        self._ranks = ranks
        self._capacity = capacity
        self._link_gb_per_s = link_gb_per_s
        self._resolved = resolved
        self.encoder = EncoderCost.of(target, stats.images, resolved.target_precision)
        self._memory = TrainingMemory(self._resolved, target, stats.mix, self.encoder.size)
        self._traffic = link_traffic(self._resolved, link_gb_per_s)
        self.stages = config.topology.target_stages
        remedy = ""
        if capacity:
            targets = (ranks - 1) // self.stages * self.stages
            split = (*(self._wanted() or (targets, ranks - targets)), self.stages)
            self.stages = self._memory.stages_needed(capacity, *split)
            remedy = self._memory.length_remedy(capacity, *split)
        if self.stages > 1 and ranks <= self.stages:
            raise UserError(
                f"The target takes {self.stages} stages, and the drafter a rank too: "
                f"--ranks {ranks} is too few. Use at least {self.stages + 1}.{remedy}"
            )
        self.obstacle = why_not_decodable(config, target, capacity)
        """Why no rank can write responses, or None if one can."""
        self.proof_obstacle = why_no_proof(config, target, capacity)

    def plan(self, speeds: Speeds, passes: Sequence[PassCost], gpu: Gpu | None) -> dict[str, Any]:
        """The keys of ``plan --json``.

        ``speeds`` are for packed rows. ``passes`` has each stage's cost in chains, if any.
        ``gpu`` is None for a device of which there is no model.

        The *chosen* split, under the key ``layout``, is the config's if these ranks allow it, and
        else the fastest that fits. The hours of every split are for as many rows as the chosen one
        trains on.
        """
        costs = speeds.training
        mix = self._stats.mix
        # The first stage runs the encoder, and is taken to be the slowest.
        encoding = self._stats.images_per_row(self._resolved.row_tokens) * speeds.image
        chain_cost = TargetRowCost(mix, costs.target_row, passes) if passes else None
        target_row = chain_cost.split() if chain_cost else costs.target_row
        costs = replace(costs, target_row=target_row + encoding)
        separate = self._splits(costs)
        colocated = None
        colocated_costs = costs
        if self.stages == 1 and self._ranks > 1:
            batch = self._resolved.train.rows_per_step
            if chain_cost:
                target_row = chain_cost.colocated(self._ranks, batch)
                colocated_costs = replace(costs, target_row=target_row + encoding)
            colocated = predict(colocated_costs, 0, self._ranks, 1, batch, self._traffic)
        configured = self._configured([*separate, colocated] if colocated else separate)
        chosen = configured or next(filter(self._fits, separate), separate[0])
        # A batch that the user has given sets the run's length, whatever the split.
        batch = self._config.train.rows_per_step or chosen.rows_per_step
        rows = batch * count_steps(self._config.train, self._stats.rows, batch)
        steps = math.ceil(rows / chosen.rows_per_step)
        phases = PhaseCosts(
            config=self._config,
            resolved=self._resolved,
            stats=self._stats,
            speeds=replace(speeds, training=colocated_costs if chosen is colocated else costs),
            split=chosen,
            stages=self.stages,
            steps=steps,
            training_bytes=self._fullest_gpu(chosen),
            decoding_memory=DecodingMemory.of(self._config, self._target, self.encoder.size),
            proof_memory=DecodingMemory.of(
                self._config.without_fp8_cache(), self._target, self.encoder.size
            ),
            obstacle=self.obstacle,
            proof_obstacle=self.proof_obstacle,
            capacity=self._capacity,
            drafted=self._drafted(chosen, gpu),
        )
        return {
            "target_stages": self.stages,
            "rows": rows,
            "steps": steps,
            "seconds": asdict(costs),
            "link_gb_per_s": self._link_gb_per_s,
            "splits": [self._describe(split, rows, chosen) for split in separate],
            "colocated": self._describe(colocated, rows, chosen) if colocated else None,
            "layout": self._describe(chosen, rows, chosen) | {"configured": bool(configured)},
            "long": self._describe_long(chosen),
            **phases.describe(),
        }

    def payoff(self, gpu: Gpu) -> dict[str, Any]:
        """What the drafter would gain in vLLM on such GPUs."""
        contexts = contexts_for(self._stats.decoded.mean_context, self._target.facts.max_positions)
        cost = ServingCost(
            self._config,
            self._target,
            self._resolved.shape,
            self._resolved.sampling,
            gpu,
            contexts[0],
            self._link_gb_per_s,
        )
        return describe_payoff(cost, contexts, self._config.proof.batch_sizes or BATCH_SIZES)

    def _drafted(self, split: Split, gpu: Gpu | None) -> DraftedResponses | None:
        """What ``generate.drafter`` does in a launch with this split."""
        if self.obstacle:
            return None
        roles = {
            "target_ranks": split.targets or None,
            "drafter_ranks": split.drafters if split.targets else None,
            "target_stages": self.stages,
            "colocate": not split.targets,
        }
        topology = self._config.topology.model_copy(update=roles)
        config = self._config.model_copy(update={"topology": topology})
        return drafted_responses(config, self._target, self._stats, gpu, self._ranks)

    def _splits(self, costs: Costs) -> list[Split]:
        batch = self._resolved.train.rows_per_step
        return splits(costs, self._ranks, self.stages, batch, self._traffic)

    def _configured(self, options: list[Split]) -> Split | None:
        """The split that the config asks for, unless these ranks or this target cannot have it."""
        if self.stages != self._config.topology.target_stages:
            return None
        wanted = self._wanted()
        return next((split for split in options if (split.targets, split.drafters) == wanted), None)

    def _wanted(self) -> tuple[int, int] | None:
        """The config's numbers of targets and drafters, unless these ranks do not allow them."""
        try:
            return split_ranks(self._config.topology, self._ranks)
        except UserError:
            return None

    def _describe_long(self, chosen: Split) -> dict[str, Any] | None:
        mix = self._stats.mix
        if not mix.longest:
            return None
        fitting = None
        if self._capacity:
            split = (chosen.targets, chosen.drafters, self.stages)
            limit = self._resolved.settings["data.context_tokens"]
            fitting = self._memory.longest_fitting(self._capacity, *split, limit)
        return {
            "conversations": mix.long_conversations,
            "longest": mix.longest,
            "passes_per_row": mix.passes_per_row,
            "longest_fitting": fitting,
        }

    def _fullest_gpu(self, split: Split) -> int:
        return self._memory.fullest_gpu(split.targets, split.drafters, self.stages)

    def _fits(self, split: Split) -> bool | None:
        return fits(self._fullest_gpu(split), self._capacity) if self._capacity else None

    def _describe(self, split: Split, rows: int, chosen: Split) -> dict[str, Any]:
        config = self._resolved
        described = asdict(split)
        if not split.targets and split.drafters > 1:
            described["both_gib"] = self._memory.colocated(split.drafters) / GIB
        target_bytes = max(self._memory.stages(self.stages, split.targets // self.stages))
        max_batch = max_harmless_rows_per_step(config.recipe, self._stats.rows, config.row_tokens)
        return described | {
            "tokens_per_s": split.rows_per_s * config.row_tokens,
            "hours": rows / split.rows_per_s / 3600,
            "target_gib": target_bytes / GIB,
            "drafter_gib": self._memory.drafter(split.drafters) / GIB,
            "fits": self._fits(split),
            # Whether this split needs so large a batch that it trains a weaker drafter.
            "weaker": split.rows_per_step > max(max_batch, chosen.rows_per_step),
        }


def _refuse_large_target(facts: TargetFacts) -> None:
    if facts.is_slow_on_cpu:
        raise UserError(
            "There is no GPU here, and timing would load the target's "
            f"{facts.parameters / 1e9:.1f} billion parameters onto the CPU. For an estimate that "
            "loads nothing, name a GPU, as in --gpu h100. To go on, add --on-cpu."
        )
