"""Measuring both roles here, to say how a number of ranks is best used."""

import gc
from dataclasses import asdict, replace
from typing import Any

import torch

from ds_dflash.config.deepspeed import BATCH_KEYS, read_deepspeed
from ds_dflash.config.schema import RunConfig
from ds_dflash.errors import UserError
from ds_dflash.pipeline.compiler import Compiler
from ds_dflash.pipeline.throughput import Costs, splits
from ds_dflash.training import timing
from ds_dflash.training.drafter_role import DrafterRole
from ds_dflash.training.memory import GIB, drafter_bytes, stage_bytes, stages_needed
from ds_dflash.training.rank import check_precision
from ds_dflash.training.setup import Setup, resolve


def plan(config: RunConfig, ranks: int, device: torch.device, capacity: int | None) -> dict[str, Any]:
    """The costs, and every split, fastest first. The target's weights are random, so none are downloaded."""
    config = config.updated("target", random_weights=True).updated("topology", target_ranks=None, drafter_ranks=1)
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
    rows = setup.steps * setup.rows_per_step
    options = [
        asdict(split)
        | {
            "tokens_per_s": split.rows_per_s * config.data.row_tokens,
            "hours": rows / split.rows_per_s / 3600,
            "target_gib": max(stage_bytes(real, stages)) / GIB,
            "drafter_gib": drafter_bytes(setup, split.drafters) / GIB,
        }
        for split in splits(costs, ranks, stages, setup.rows_per_step)
    ]
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    return {"device": name, "target_stages": stages, "rows": rows, "seconds": asdict(costs), "splits": options}


def measure(setup: Setup, device: torch.device) -> Costs:
    """Of a pipeline, the first and last stages are timed: the others do no more than these."""
    compiler = Compiler(setup.config.compile.backend, device, setup.config.compile_cache)
    target_times = []
    for stage in {0, setup.config.topology.target_stages - 1}:
        target_times.append(timing.seconds(timing.target_row(setup, stage, device, compiler), device))
        gc.collect()
    role, payload = DrafterRole(setup, device, compiler), timing.random_payload(setup, device)
    row = timing.seconds(timing.drafter_row(role, payload), device)
    return Costs(max(target_times), row, timing.optimizer_seconds(role, payload))
