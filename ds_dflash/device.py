"""Where this process computes."""

import os

import torch

from ds_dflash.errors import UserError, explained


def pick_device(name: str | None = None) -> torch.device:
    """The named device, else the first GPU if there is one, unless DeepSpeed's ``DS_ACCELERATOR`` says ``cpu``."""
    if not name:
        on_gpu = os.environ.get("DS_ACCELERATOR") != "cpu" and torch.cuda.is_available()
        return torch.device("cuda", 0) if on_gpu else torch.device("cpu")
    with explained("--device must be cpu, cuda or cuda:N", RuntimeError):
        device = torch.device(name)
    if device.type != "cpu" and (
        device.type != "cuda" or (device.index or 0) >= torch.cuda.device_count()
    ):
        raise UserError(
            f"--device: '{name}' is neither cpu nor one of the {torch.cuda.device_count()} CUDA devices."
        )
    return device


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def share_cores(local_ranks: int) -> None:
    """The launcher leaves every rank to claim all the cores."""
    if local_ranks > 1:
        divide_cores(local_ranks)


def divide_cores(ranks: int) -> None:
    """Among so many, unless the user has set the number of threads."""
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // ranks))
