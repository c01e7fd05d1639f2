"""What the target makes of a row for the drafter."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ds_dflash.drafter.loss import Teacher
from ds_dflash.kernels.precision import DTYPES
from ds_dflash.training.setup import Setup


@dataclass(frozen=True)
class Payload:
    """Buffers that are allocated once and filled again and again."""

    features: Tensor
    """[tapped layers, tokens, H]. Layers come first, so that those of the stages so far are one contiguous message."""
    teacher: Teacher | None

    def tensors(self) -> list[Tensor]:
        """Its messages, in the order in which they travel."""
        return [tensor for tensor in (self.features, *(self.teacher or ())) if len(tensor)]


def training_dtype(setup: Setup) -> torch.dtype:
    """The type of the drafter's weights, and of the states that it receives."""
    return DTYPES[setup.config.train.precision]


def new_teacher(tokens: int, width: int, device: torch.device) -> Teacher:
    """Room for the target's ``width`` most likely tokens at each position."""
    return Teacher(
        *(
            torch.zeros(tokens, width, dtype=dtype, device=device)
            for dtype in (torch.int32, torch.float32)
        )
    )


def new_payload(setup: Setup, device: torch.device, layers: range | None = None) -> Payload:
    """Room for what the target yields up to the end of ``layers``, or in all."""
    layers = layers or range(setup.needed_layers)
    tokens, width = setup.config.data.row_tokens, setup.config.loss.teacher_width
    taps = sum(tap < layers.stop for tap in setup.shape.target_layer_ids)
    features = torch.zeros(
        taps, tokens, setup.shape.hidden_size, dtype=training_dtype(setup), device=device
    )
    return Payload(
        features,
        new_teacher(tokens, width, device)
        if width and layers.stop == setup.needed_layers
        else None,
    )
