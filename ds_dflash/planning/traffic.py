"""What training sends between GPUs."""

import torch

from ds_dflash.config.deepspeed import engine_settings
from ds_dflash.device import DTYPES
from ds_dflash.drafter.model import count_parameters
from ds_dflash.planning.memory import payload_bytes
from ds_dflash.planning.throughput import Traffic
from ds_dflash.training.resolved import ResolvedConfig


def link_traffic(config: ResolvedConfig, link_gb_per_s: float) -> Traffic:
    """The seconds for a row's payload, and for the drafter's gradients and weights."""
    settings = engine_settings(config.deepspeed, config.train, 1)
    gradient_dtype = config.dtype
    if settings.get("communication_data_type") is not None:
        gradient_dtype = DTYPES.get(settings["communication_data_type"], torch.float16)
    parameters = count_parameters(config.shape)
    bytes_per_s = link_gb_per_s * 1e9
    reduces_every_batch = settings["zero_optimization"]["stage"] == 2
    return Traffic(
        row=payload_bytes(config) / bytes_per_s,
        gradients=parameters * gradient_dtype.itemsize / bytes_per_s,
        weights=parameters * config.dtype.itemsize / bytes_per_s,
        reductions_per_row=config.train.draws_per_row if reduces_every_batch else 0,
    )
