"""Passes over logits [rows, vocabulary] that make no fp32 copy of them on a GPU."""

import math

import torch
from torch import Tensor


def summarise(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's log-sum-exp, in fp32 or better, and the index of its first largest entry."""
    if logits.is_cuda:
        from ds_dflash.kernels import softmax_triton

        return softmax_triton.summarise(logits)
    return widen(logits).logsumexp(-1), logits.argmax(-1)


def scaled_softmax(logits: Tensor, lse: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """``factor * softmax(logits)`` in ``dtype``, with one factor for each row. May overwrite ``logits``."""
    if logits.is_cuda:
        from ds_dflash.kernels import softmax_triton

        return softmax_triton.scaled_softmax(logits, lse, factor, dtype)
    return widen(logits).sub_(lse[:, None]).exp_().mul_(factor[:, None]).to(dtype)


def top_ids(logits: Tensor, count: int) -> Tensor:
    """``logits.topk(count).indices``, found by searching only the groups with the largest maxima."""
    width = math.gcd(logits.shape[1], 128)
    groups = logits.unflatten(1, (-1, width))
    best = _maxima(groups).topk(min(count, groups.shape[1]), sorted=False).indices
    found = groups.gather(1, best[..., None].expand(-1, -1, width)).flatten(1).topk(count).indices
    return best.gather(1, found // width) * width + found % width


def _maxima(groups: Tensor) -> Tensor:
    if groups.is_cuda:
        from ds_dflash.kernels import softmax_triton

        return softmax_triton.maxima(groups)
    return groups.amax(-1)


def nucleus_floor(probabilities: Tensor, share: float) -> Tensor:
    """[rows, 1]: the least of the fewest fp32 ``probabilities`` that hold ``share``. A GPU finds it without sorting."""
    if probabilities.is_cuda:
        from ds_dflash.kernels import softmax_triton

        return softmax_triton.nucleus_floor(probabilities, share)
    ranked = probabilities.sort(descending=True).values
    return ranked.gather(
        1, (ranked[:, :-1].cumsum(-1, dtype=torch.float64) < share).sum(-1, keepdim=True)
    )


def widen(values: Tensor) -> Tensor:
    """At least fp32."""
    return values.to(torch.promote_types(values.dtype, torch.float32))
