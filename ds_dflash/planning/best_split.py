"""What a job costs and how its ranks are best used, measured here or estimated for a named GPU."""

import gc
import math
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch

from ds_dflash.compiler import Compiler
from ds_dflash.config.arguments import LINK_GB_PER_S, NO_SIZES, GivenSizes
from ds_dflash.config.deepspeed import BATCH_KEYS, engine_settings, read_deepspeed
from ds_dflash.config.schema import RunConfig
from ds_dflash.device import device_name
from ds_dflash.distributed.topology import split_ranks
from ds_dflash.drafter.model import count_parameters
from ds_dflash.errors import UserError
from ds_dflash.kernels.precision import DTYPES, check_precision
from ds_dflash.planning import timing
from ds_dflash.planning.estimate import estimate_costs, estimate_pace
from ds_dflash.planning.forecast import Decoder, Forecast, typical
from ds_dflash.planning.foresight import obstacle_to_decoding
from ds_dflash.planning.gpus import Gpu
from ds_dflash.planning.memory import (
    GIB,
    WholeTarget,
    colocated_bytes,
    drafter_bytes,
    fits,
    gpu_capacity,
    layout_bytes,
    stage_bytes,
    stages_needed,
)
from ds_dflash.planning.survey import best_guess, survey
from ds_dflash.planning.throughput import Costs, Split, Traffic, predict, splits
from ds_dflash.target.facts import read_facts
from ds_dflash.training.drafter_role import DrafterRole
from ds_dflash.training.payload import new_payload, training_dtype
from ds_dflash.training.recipes import is_oversized
from ds_dflash.training.setup import Setup, count_steps, resolve, sketch
from ds_dflash.training.stand_in import StandIn

_MOST_ON_A_CPU = 10**9
"""Parameters."""
_SERVER_WEIGHTS = 2 / 3
"""Of its memory, at most. The rest is for the cache."""


def plan(
    config: RunConfig,
    ranks: int,
    device: torch.device,
    capacity: int | None,
    link_gb_per_s: float = LINK_GB_PER_S,
    given: GivenSizes = NO_SIZES,
    on_cpu: bool = False,
) -> dict[str, Any]:
    """The costs, every split, fastest first, both roles on every rank, if one stage holds the target, and the phases.

    The target's weights are random, so none are downloaded.
    """
    if device.type == "cpu" and not on_cpu:
        _refuse_a_large_target(config)
    lone = _with_one_of_each(config).updated("target", random_weights=True)
    setup = resolve(lone, _hosts(lone), stand_in=partial(survey, given=given))
    check_precision(setup.config, device)
    setup = _in_stages(setup, ranks, capacity)
    costs, obstacle, decoder = measure(setup, device), obstacle_to_decoding(setup, capacity), None
    writes = (
        isinstance(setup.data, StandIn) and setup.data.unanswered and not config.generate.endpoint
    )
    gpus = 0 if device.type == "cpu" else 1 if config.topology.share_gpu else ranks
    if (writes or config.proof_prompts) and not (
        obstacle or obstacle_to_decoding(setup, gpu_capacity())
    ):
        # Loading looks at the memory that is free, which what torch keeps from the roles is not.
        gc.collect()
        torch.cuda.empty_cache()
        corpus = typical(setup)
        decoder = Decoder(
            timing.decoding_pace(setup, device, corpus, math.ceil(corpus.conversations / ranks)),
            ranks,
            gpus,
        )
    result, layout = _ranked(config, setup, ranks, costs, capacity, link_gb_per_s)
    forecast = Forecast(
        _as_launched(setup, config),
        layout,
        result["steps"],
        costs,
        decoder,
        obstacle,
        "measured",
        gpus,
        capacity,
    )
    return {"device": device_name(device), **result, **forecast.describe(), "calibrated": None}


def plan_for(
    config: RunConfig,
    ranks: int,
    gpu: Gpu,
    link_gb_per_s: float = LINK_GB_PER_S,
    given: GivenSizes = NO_SIZES,
) -> dict[str, Any]:
    """The same by arithmetic. It needs only the target's config, but prepares any answered data that it can."""
    lone, capacity = _with_one_of_each(config), int(gpu.gib * GIB)
    setup = _in_stages(
        sketch(lone, _hosts(lone), partial(best_guess, given=given)), ranks, capacity
    )
    costs, obstacle, corpus, together = (
        estimate_costs(setup, gpu),
        obstacle_to_decoding(setup, capacity),
        typical(setup),
        1,
    )
    while obstacle and WholeTarget.of(setup).least > _SERVER_WEIGHTS * together * capacity:
        together *= 2
    copies = max(ranks // together, 1)
    pace = estimate_pace(
        setup, gpu.times(together), corpus, math.ceil(corpus.conversations / copies)
    )
    result, layout = _ranked(config, setup, ranks, costs, capacity, link_gb_per_s)
    decoder = Decoder(pace, copies, copies * together)
    forecast = Forecast(
        _as_launched(setup, config),
        layout,
        result["steps"],
        costs,
        decoder,
        obstacle,
        "estimated",
        ranks,
        capacity,
    )
    return {"device": gpu.title, **result, **forecast.describe(), "calibrated": gpu.calibrated}


def _refuse_a_large_target(config: RunConfig) -> None:
    facts = read_facts(config.target)
    if (
        parameters := sum(facts.layer_parameters) + facts.vocab_size * facts.hidden_size
    ) > _MOST_ON_A_CPU:
        raise UserError(
            f"There is no GPU here, and timing would load the target's {parameters / 1e9:.1f} billion parameters onto "
            "the CPU. For an estimate that loads nothing, name a GPU, as in --gpu h100. To go on, add --on-cpu."
        )


def _with_one_of_each(config: RunConfig) -> RunConfig:
    config = config.updated("topology", target_ranks=None, drafter_ranks=1, colocate=False)
    # These describe the real launch, not the one rank of each kind that is timed here.
    tunable = {key: value for key, value in read_deepspeed(config).items() if key not in BATCH_KEYS}
    return config.updated("warmup", order="ranks").model_copy(update={"deepspeed": tunable})


def _hosts(config: RunConfig) -> list[int]:
    return [0] * (config.topology.target_stages + 1)


def _as_launched(setup: Setup, config: RunConfig) -> Setup:
    """The real run holds more of the target at its start, which must fit too."""
    real = setup.config.updated("target", random_weights=False)
    return replace(setup, config=real.updated("warmup", order=config.warmup.order))


def _in_stages(setup: Setup, ranks: int, capacity: int | None) -> Setup:
    stages = (
        stages_needed(_as_launched(setup, setup.config), capacity)
        if capacity
        else setup.config.topology.target_stages
    )
    if stages > 1 and ranks <= stages:
        raise UserError(
            f"The target takes {stages} stages, and the drafter a rank too: --ranks {ranks} is too few."
        )
    return replace(setup, config=setup.config.updated("topology", target_stages=stages))


def _ranked(
    config: RunConfig,
    setup: Setup,
    ranks: int,
    costs: Costs,
    capacity: int | None,
    link_gb_per_s: float,
) -> tuple[dict[str, Any], Split]:
    """Every layout is timed for the rows that a launch of the chosen one trains on."""
    setup = _as_launched(setup, config)
    stages = setup.config.topology.target_stages
    traffic = link_traffic(setup, link_gb_per_s)
    options = splits(costs, ranks, stages, setup.rows_per_step, traffic)
    both = (
        predict(costs, 0, ranks, 1, setup.rows_per_step, traffic)
        if stages == 1 and ranks > 1
        else None
    )

    def has_room(split: Split) -> bool | None:
        return (
            fits(layout_bytes(setup, split.targets, split.drafters), capacity) if capacity else None
        )

    wanted = _configured_split(config, ranks, stages)
    asked = [each for each in (*options, both) if each and (each.targets, each.drafters) == wanted]
    chosen = (asked or list(filter(has_room, options)) or options)[0]
    epoch = len(setup.data.train)
    # A recipe's step grows with the drafter ranks. One that is given sets the run's length whatever the layout.
    step = config.train.rows_per_step or chosen.rows_per_step
    rows = step * count_steps(setup.config.train, epoch, step)

    def described(split: Split) -> dict[str, Any]:
        together = {"both_gib": colocated_bytes(setup, ranks) / GIB} if split is both else {}
        return asdict(split) | {
            **together,
            "tokens_per_s": split.rows_per_s * config.data.row_tokens,
            "hours": rows / split.rows_per_s / 3600,
            "target_gib": max(stage_bytes(setup, stages)) / GIB,
            "drafter_gib": drafter_bytes(setup, split.drafters) / GIB,
            "fits": has_room(split),
            "weaker": is_oversized(setup.config, epoch, split.rows_per_step, chosen.rows_per_step),
        }

    result = {
        "target_stages": stages,
        "rows": rows,
        "steps": math.ceil(rows / chosen.rows_per_step),
        "seconds": asdict(costs),
        "link_gb_per_s": link_gb_per_s,
        "splits": list(map(described, options)),
        "colocated": described(both) if both else None,
        "layout": described(chosen) | {"configured": bool(asked)},
    }
    return result, chosen


def _configured_split(config: RunConfig, ranks: int, stages: int) -> tuple[int, int] | None:
    """Its target and drafter ranks, or None if these ranks and this target cannot have it."""
    if stages != config.topology.target_stages:
        return None
    try:
        return split_ranks(config.topology, ranks)
    except UserError:
        return None


def link_traffic(setup: Setup, link_gb_per_s: float) -> Traffic:
    """A row's payload, and the drafter's gradients and weights, over a link of that speed."""
    settings, size = engine_settings(setup.config, 1), training_dtype(setup).itemsize
    row = sum(tensor.nbytes for tensor in new_payload(setup, torch.device("meta")).tensors())
    sent_as = settings.get("communication_data_type")
    gradient_size = size if sent_as is None else DTYPES.get(sent_as, torch.float16).itemsize
    parameters, rate = count_parameters(setup.shape), link_gb_per_s * 1e9
    exchanges_per_row = (
        setup.config.train.draws_per_row if settings["zero_optimization"]["stage"] == 2 else 0
    )
    return Traffic(
        row / rate, parameters * gradient_size / rate, parameters * size / rate, exchanges_per_row
    )


def measure(setup: Setup, device: torch.device) -> Costs:
    """Of a pipeline, the first and last stages are timed: the others do no more than these."""
    compiler = Compiler(setup.config.compile.backend, device, setup.config.compile_cache)
    target_times = []
    for stage in {0, setup.config.topology.target_stages - 1}:
        target_times.append(
            timing.seconds(timing.target_row(setup, stage, device, compiler), device)
        )
        gc.collect()
    role, payload = DrafterRole(setup, device, compiler), timing.random_payload(setup, device)
    row = timing.seconds(timing.drafter_row(role, payload), device)
    costs = Costs(max(target_times), row, timing.optimizer_seconds(role, payload))
    compiler.forget()
    return costs
