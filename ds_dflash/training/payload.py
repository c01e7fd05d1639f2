"""The payload: what the target computes from a row and hands to the drafter."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ds_dflash.drafter.loss import Teacher
from ds_dflash.training.resolved import ResolvedConfig


@dataclass(frozen=True)
class Payload:
    """Buffers that are allocated once, and filled again for each row."""

    features: Tensor
    """The tapped layers' hidden states, [tapped layers, tokens, hidden].

    Layers come first, so that those of the stages so far are one contiguous message.
    """
    teacher: Teacher | None
    """The target's top-k predictions, if the loss needs them."""

    def tensors(self) -> list[Tensor]:
        """The payload's tensors that are not empty, in the order in which they are sent."""
        return [tensor for tensor in (self.features, *(self.teacher or ())) if len(tensor)]

    def of_tokens(self, tokens: slice) -> list[Tensor]:
        """Views of all its tensors at some of the row's tokens."""
        return [self.features[:, tokens], *(tensor[tokens] for tensor in self.teacher or ())]

    def clone(self) -> "Payload":
        teacher = Teacher(*(tensor.clone() for tensor in self.teacher)) if self.teacher else None
        return Payload(self.features.clone(), teacher)


def new_teacher(tokens: int, top_k: int, device: torch.device) -> Teacher:
    """Buffers for the target's ``top_k`` most likely tokens at each position."""
    ids = torch.zeros(tokens, top_k, dtype=torch.int32, device=device)
    probs = torch.zeros(tokens, top_k, dtype=torch.float32, device=device)
    return Teacher(ids, probs)


def new_payload(config: ResolvedConfig, device: torch.device, layers: int | None = None) -> Payload:
    """Buffers for what the target's first ``layers`` yield. By default, that is all of them."""
    layers = layers or config.target_layers
    taps = sum(tap < layers for tap in config.shape.target_layer_ids)
    size = (taps, config.row_tokens, config.shape.hidden_size)
    features = torch.zeros(size, dtype=config.dtype, device=device)
    teacher = None
    # ``teacher_width`` is the k of top-k, and is 0 if the loss needs no predictions.
    if config.loss.teacher_width and layers == config.target_layers:
        teacher = new_teacher(config.row_tokens, config.loss.teacher_width, device)
    return Payload(features, teacher)
