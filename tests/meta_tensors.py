"""Tests build thousands of models on the meta device, where torch draws their weights through slow Python code."""

import torch

_KERNELS = torch.library.Library("aten", "IMPL")


def skip_random_draws():
    """A meta tensor has no values, so it is the same after a draw in place."""
    for operator in ("uniform_", "normal_"):
        _KERNELS.impl(operator, lambda tensor, *_, **__: tensor, "Meta", allow_override=True)
