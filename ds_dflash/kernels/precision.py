"""What a precision's name means for tensors, and which devices have it."""

import torch

from ds_dflash.config.schema import RunConfig
from ds_dflash.errors import UserError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp8": torch.bfloat16}
"""The type of weights and activations. Under ``fp8``, only the matrix products are in FP8."""


def check_precision(config: RunConfig, device: torch.device) -> None:
    capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else None
    for key, precision in (("train", config.train.precision), ("target", config.target.precision)):
        if precision == "fp8" and (capability is None or capability < (8, 9)):
            raise UserError(f"{key}.precision=fp8 needs a GPU with FP8 units (Ada, Hopper or later); use bf16.")
        if precision == "bf16" and capability is not None and capability < (8, 0):
            raise UserError(f"{key}.precision=bf16 needs an Ampere or later GPU; use fp32.")
