"""The device that this process computes on, its precisions, and its share of the CPU's cores."""

import os
import time
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from ds_dflash.errors import UserError, explained

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp8": torch.bfloat16}
"""By precision, the dtype of weights and activations. ``fp8`` has only matrix products in FP8."""


def pick_device(name: str | None = None) -> torch.device:
    """Return the named device, or else the first GPU if there is one.

    DeepSpeed's ``DS_ACCELERATOR=cpu`` makes the CPU the default even on a machine with a GPU.
    """
    if not name:
        if asks_for_cpu() or not torch.cuda.is_available():
            return torch.device("cpu")
        _refuse_rocm()
        return torch.device("cuda", 0)
    with explained("--device must be cpu, cuda or cuda:N", RuntimeError):
        device = torch.device(name)
    if device.type == "cpu":
        return device
    gpus = torch.cuda.device_count()
    if device.type != "cuda" or (device.index or 0) >= gpus:
        raise UserError(f"--device: '{name}' is neither cpu nor one of the {gpus} CUDA devices.")
    _refuse_rocm()
    return device


def asks_for_cpu() -> bool:
    """Whether the user chose the CPU. Without that, it is used only if torch sees no GPU."""
    return os.environ.get("DS_ACCELERATOR") == "cpu"


def _refuse_rocm() -> None:
    # ROCm's torch calls AMD's GPUs "cuda" too, with capabilities that would pass for NVIDIA's.
    if torch.version.hip:
        raise UserError(
            f"This torch is built for AMD's GPUs (ROCm {torch.version.hip}), and our kernels are "
            "for NVIDIA's only. To use the CPU, set DS_ACCELERATOR=cpu."
        )


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def check_run_precisions(train: str | None, target: str | None, device: torch.device) -> None:
    """Refuse a run whose ``train.precision`` or ``target.precision`` the device lacks."""
    check_has_precision("train.precision=", train, device)
    check_has_precision("target.precision=", target, device)


def check_has_precision(setting: str, precision: str | None, device: torch.device) -> None:
    """Refuse a precision that the device lacks.

    ``setting`` is what the user wrote before the precision's name, such as ``train.precision=``.
    """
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


class Stopwatch:
    """Times the work that a device is given from now until ``stop``, without waiting for it."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._started = self._now()

    def stop(self) -> None:
        self._stopped = self._now()

    def seconds(self) -> float:
        """The time that the work took. It must be done by now."""
        if self._on_gpu:
            return self._started.elapsed_time(self._stopped) / 1000
        return self._stopped - self._started

    def _now(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))


class HostCopy:
    """A tensor on its way to the host. Waiting for it does not wait for work that comes later."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=True)
        self._arrived = None
        if tensor.is_cuda:
            self._arrived = torch.cuda.current_stream(tensor.device).record_event()

    def wait(self) -> NDArray[Any]:
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._copy.numpy()


def made_current(device: torch.device) -> torch.cuda.device:
    """A context in which Triton launches its kernels on ``device``. For a CPU it does nothing."""
    return torch.cuda.device(device if device.type == "cuda" else -1)


def to_device(values: NDArray[Any] | Tensor, device: torch.device) -> Tensor:
    """Copy from the host without waiting for the device."""
    tensor = torch.as_tensor(values).contiguous()
    if device.type == "cpu":
        return tensor
    # A copy from pageable memory would first wait for all the work that is queued on the GPU.
    return tensor.pin_memory().to(device, non_blocking=True)


def share_cores(local_ranks: int) -> None:
    """Divide the cores among a host's ranks, since the launcher lets each of them claim all."""
    if local_ranks > 1:
        divide_cores(local_ranks)


def divide_cores(ranks: int) -> None:
    """Give torch one rank's share of the cores, unless the user has set the number of threads."""
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // ranks))
