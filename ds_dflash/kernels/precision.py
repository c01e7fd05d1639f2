"""What a precision's name means for tensors, and which devices support it."""

import torch

from ds_dflash.config.schema import RunConfig
from ds_dflash.errors import UserError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp8": torch.bfloat16}
"""The type of weights and activations. Under ``fp8``, only the matrix products are in FP8."""


def check_precision(config: RunConfig, device: torch.device) -> None:
    check_has_precision("train.precision=", config.train.precision, device)
    check_has_precision("target.precision=", config.target.precision, device)


def check_has_precision(setting: str, precision: str | None, device: torch.device) -> None:
    """Refuse a precision that the device lacks. The message puts ``setting`` before its name."""
    if precision == "fp8" and not has_fp8(device):
        raise UserError(
            f"{setting}fp8 needs a GPU with FP8 units (Ada, Hopper or later); use bf16."
        )
    if precision == "bf16" and not _has_bf16(device):
        raise UserError(f"{setting}bf16 needs an Ampere or later GPU; use fp32.")


def has_fp8(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


def _has_bf16(device: torch.device) -> bool:
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0)
