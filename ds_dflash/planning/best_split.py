"""Measuring both roles here, to say how a number of ranks is best used."""

import gc
from dataclasses import asdict, replace
from typing import Any

import torch

from ds_dflash.config.arguments import LINK_GB_PER_S
from ds_dflash.config.deepspeed import BATCH_KEYS, engine_settings, read_deepspeed
from ds_dflash.config.schema import RunConfig
from ds_dflash.drafter.model import count_parameters
from ds_dflash.errors import UserError
from ds_dflash.kernels.precision import DTYPES, check_precision
from ds_dflash.pipeline.compiler import Compiler
from ds_dflash.pipeline.device import device_name
from ds_dflash.planning import timing
from ds_dflash.planning.memory import GIB, colocated_bytes, drafter_bytes, fits, stage_bytes, stages_needed
from ds_dflash.planning.throughput import Costs, Split, Traffic, predict, splits
from ds_dflash.training.drafter_role import DrafterRole
from ds_dflash.training.payload import new_payload, training_dtype
from ds_dflash.training.setup import Setup, resolve


def plan(
    config: RunConfig, ranks: int, device: torch.device, capacity: int | None, link_gb_per_s: float = LINK_GB_PER_S
) -> dict[str, Any]:
    """The costs, every split, fastest first, and both roles on every rank, if one stage holds the target.

    The target's weights are random, so none are downloaded.
    """
    config = config.updated("target", random_weights=True)
    config = config.updated("topology", target_ranks=None, drafter_ranks=1, colocate=False)
    # These describe the real launch, not the one rank of each kind that is timed here.
    tunable = {key: value for key, value in read_deepspeed(config).items() if key not in BATCH_KEYS}
    config = config.updated("warmup", order="ranks").model_copy(update={"deepspeed": tunable})
    setup = resolve(config, [0] * (config.topology.target_stages + 1))
    check_precision(setup.config, device)
    # The real run holds more of the target at its start, which must fit too.
    real = replace(setup, config=setup.config.updated("target", random_weights=False))
    stages = stages_needed(real, capacity) if capacity else config.topology.target_stages
    if stages > 1 and ranks <= stages:
        raise UserError(f"The target takes {stages} stages, and the drafter a rank too: --ranks {ranks} is too few.")
    costs = measure(replace(setup, config=setup.config.updated("topology", target_stages=stages)), device)
    rows, traffic = setup.steps * setup.rows_per_step, link_traffic(setup, link_gb_per_s)

    def described(split: Split) -> dict[str, Any]:
        return asdict(split) | {
            "tokens_per_s": split.rows_per_s * config.data.row_tokens,
            "hours": rows / split.rows_per_s / 3600,
            "target_gib": max(stage_bytes(real, stages)) / GIB,
            "drafter_gib": drafter_bytes(setup, split.drafters) / GIB,
        }

    options = [described(split) for split in splits(costs, ranks, stages, setup.rows_per_step, traffic)]
    colocated = None
    if stages == 1 and ranks > 1:
        need = colocated_bytes(real, ranks)
        colocated = described(predict(costs, 0, ranks, 1, setup.rows_per_step, traffic))
        colocated |= {"both_gib": need / GIB, "fits": fits(need, capacity) if capacity else None}
    return {
        "device": device_name(device),
        "target_stages": stages,
        "rows": rows,
        "seconds": asdict(costs),
        "link_gb_per_s": link_gb_per_s,
        "splits": options,
        "colocated": colocated,
    }


def link_traffic(setup: Setup, link_gb_per_s: float) -> Traffic:
    """A row's payload, and the drafter's gradients and weights, over a link of that speed."""
    settings, size = engine_settings(setup.config, 1), training_dtype(setup).itemsize
    row = sum(tensor.nbytes for tensor in new_payload(setup, torch.device("meta")).tensors())
    sent_as = settings.get("communication_data_type")
    gradient_size = size if sent_as is None else DTYPES.get(sent_as, torch.float16).itemsize
    parameters, rate = count_parameters(setup.shape), link_gb_per_s * 1e9
    exchanges_per_row = setup.config.train.draws_per_row if settings["zero_optimization"]["stage"] == 2 else 0
    return Traffic(row / rate, parameters * gradient_size / rate, parameters * size / rate, exchanges_per_row)


def measure(setup: Setup, device: torch.device) -> Costs:
    """Of a pipeline, the first and last stages are timed: the others do no more than these."""
    compiler = Compiler(setup.config.compile.backend, device, setup.config.compile_cache)
    target_times = []
    for stage in {0, setup.config.topology.target_stages - 1}:
        target_times.append(timing.seconds(timing.target_row(setup, stage, device, compiler), device))
        gc.collect()
    role, payload = DrafterRole(setup, device, compiler), timing.random_payload(setup, device)
    row = timing.seconds(timing.drafter_row(role, payload), device)
    costs = Costs(max(target_times), row, timing.optimizer_seconds(role, payload))
    compiler.forget()
    return costs
