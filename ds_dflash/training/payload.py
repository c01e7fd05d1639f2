"""What the target makes of a row for the drafter."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ds_dflash.drafter.loss import Teacher
from ds_dflash.training.setup import Setup


@dataclass(frozen=True)
class Payload:
    """Buffers that are allocated once and filled again and again."""

    features: Tensor
    """[tapped layers, tokens, H]. Layers come first, so that each stage's share is one contiguous message."""
    teacher: Teacher | None

    def tensors(self, taps: slice = slice(None), last_stage: bool = True) -> list[Tensor]:
        """The messages of one stage, in the order in which they travel."""
        teacher = self.teacher if last_stage and self.teacher else ()
        return [tensor for tensor in (self.features[taps], *teacher) if len(tensor)]


def training_dtype(setup: Setup) -> torch.dtype:
    """The type of the drafter's weights, and of the states that it receives."""
    return torch.float32 if setup.config.train.precision == "fp32" else torch.bfloat16


def new_teacher(tokens: int, width: int, device: torch.device) -> Teacher:
    """Room for the target's ``width`` most likely tokens at each position."""
    return Teacher(*(torch.zeros(tokens, width, dtype=dtype, device=device) for dtype in (torch.int32, torch.float32)))


def new_payload(setup: Setup, device: torch.device, layers: range | None = None) -> Payload:
    """Room for what ``layers`` of the target yield, or all of them."""
    layers = layers or range(setup.needed_layers)
    tokens, width = setup.config.data.row_tokens, setup.config.loss.teacher_width
    taps = sum(tap in layers for tap in setup.shape.target_layer_ids)
    features = torch.zeros(taps, tokens, setup.shape.hidden_size, dtype=training_dtype(setup), device=device)
    return Payload(
        features, new_teacher(tokens, width, device) if width and layers.stop == setup.needed_layers else None
    )


def tap_slices(taps: Sequence[int], stages: Sequence[range]) -> list[slice]:
    """Which of the tapped layers each stage holds."""
    return [slice(sum(tap < layers.start for tap in taps), sum(tap < layers.stop for tap in taps)) for layers in stages]
