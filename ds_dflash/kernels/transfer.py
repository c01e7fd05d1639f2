"""Host-to-device copies that do not wait for the device."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def to_device(values: NDArray[Any] | Tensor, device: torch.device) -> Tensor:
    """A copy from pageable memory would first drain the GPU's queue, so it goes through pinned memory."""
    tensor = torch.as_tensor(values).contiguous()
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)
