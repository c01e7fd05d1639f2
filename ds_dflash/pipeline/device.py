"""Whether this process computes on a GPU or on the CPU."""

import os

import torch


def local_device() -> torch.device:
    """The GPU if there is one, unless DeepSpeed's ``DS_ACCELERATOR`` says ``cpu``."""
    on_gpu = os.environ.get("DS_ACCELERATOR") != "cpu" and torch.cuda.is_available()
    return torch.device("cuda", 0) if on_gpu else torch.device("cpu")
