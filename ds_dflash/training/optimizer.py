"""AdamW and Muon on ZeRO's flat partitions, and the learning-rate schedule."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ds_dflash.config.schema import ResolvedTrain
from ds_dflash.training.muon import Orthogonaliser
from ds_dflash.training.zero_partition import Piece

_ADAMW_RMS = 0.2
"""The size of a typical AdamW update. Muon's is scaled to it, so that one rate serves both."""


def learning_rate(train: ResolvedTrain, step: int) -> float:
    """The rate at ``step``, counted from 1. It rises linearly, and is 0 one step after the last.

    The ``flat`` schedule holds the peak and then falls linearly. The other falls as a cosine.
    """
    steps = train.max_steps
    warmup = train.lr_warmup_steps
    if train.lr_schedule == "flat":
        rising = step / max(warmup, 1)
        falling = (steps + 1 - step) / (train.lr_decay_share * steps + 1)
        return train.lr * min(rising, 1, falling)
    if step <= warmup:
        return train.lr * step / warmup
    return train.lr * (1 + math.cos(math.pi * (step - warmup - 1) / (steps - warmup))) / 2


class Optimizer(torch.optim.AdamW):
    """AdamW, but Muon for a group that is marked ``orthogonal``.

    DeepSpeed's own Muon orthogonalises before it clips, and so clips the update. Here DeepSpeed
    clips the gradient as for any optimizer, and the matrices are found again inside the flat
    partition that it hands over.
    """

    def __init__(
        self,
        groups: list[dict[str, Any]],
        dtype: torch.dtype,
        shares: Mapping[str, float] | None = None,
    ) -> None:
        """``shares`` names the matrices whose Muon updates get only a share of the rate."""
        super().__init__(groups, fused=True)
        self._dtype = dtype
        self._shares = shares or {}

    def attach(self, pieces: Sequence[Sequence[Piece]]) -> None:
        """Make the state for ZeRO's partitions, given each group's pieces. A collective."""
        for group, owned in zip(self.param_groups, pieces, strict=True):
            (flat,) = group["params"]
            kinds = ("momentum",) if group["orthogonal"] else ("exp_avg", "exp_avg_sq")
            self.state[flat] = {kind: torch.zeros_like(flat) for kind in kinds} | {
                "step": flat.new_zeros(())
            }
            if group["orthogonal"]:
                self._orthogonaliser = Orthogonaliser(owned, flat.device)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        groups = self.param_groups
        self.param_groups = [group for group in groups if not group["orthogonal"]]
        super().step()
        self.param_groups = groups
        for group in groups:
            if group["orthogonal"]:
                self._muon_step(group)

    def _muon_step(self, group: dict[str, Any]) -> None:
        (flat,) = group["params"]
        state = self.state[flat]
        state["step"] += 1
        state["momentum"].lerp_(flat.grad, 1 - group["momentum"])
        flat.mul_(1 - group["lr"] * group["weight_decay"])
        pieces = self._orthogonaliser.pieces
        nesterov = flat.grad.lerp_(state["momentum"], group["momentum"]).to(self._dtype)
        for piece, update in zip(
            pieces, self._orthogonaliser([nesterov[piece.within] for piece in pieces]), strict=True
        ):
            rate = group["lr"] * self._shares.get(piece.name, 1)
            flat[piece.within].sub_(update, alpha=rate * _ADAMW_RMS * math.sqrt(max(piece.shape)))
