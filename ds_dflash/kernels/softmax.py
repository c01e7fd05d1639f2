"""Softmax, top-k and top-p over logits [rows, vocabulary], with no fp32 copy of them on a GPU."""

import math

import torch
from torch import Tensor


def summarise(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's log-sum-exp, in fp32 or better, and its argmax (the first, in a tie)."""
    if logits.is_cuda:
        from ds_dflash.kernels import softmax_triton

        return softmax_triton.summarise(logits)
    return widen(logits).logsumexp(-1), logits.argmax(-1)


def scaled_softmax(logits: Tensor, lse: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """Compute ``factor * softmax(logits)`` in ``dtype``. It may overwrite ``logits``.

    ``lse``, the log-sum-exp, and ``factor`` have one value for each row.
    """
    if logits.is_cuda:
        from ds_dflash.kernels import softmax_triton

        return softmax_triton.scaled_softmax(logits, lse, factor, dtype)
    return widen(logits).sub_(lse[:, None]).exp_().mul_(factor[:, None]).to(dtype)


def top_ids(logits: Tensor, count: int) -> Tensor:
    """Return ``logits.topk(count).indices``, but faster.

    It cuts each row into groups, and searches only the ``count`` groups with the largest maxima.
    """
    width = math.gcd(logits.shape[1], 128)
    groups = logits.unflatten(1, (-1, width))
    best_groups = _group_maxima(groups).topk(min(count, groups.shape[1]), sorted=False).indices
    candidates = groups.gather(1, best_groups[..., None].expand(-1, -1, width)).flatten(1)
    found = candidates.topk(count).indices
    return best_groups.gather(1, found // width) * width + found % width


def _group_maxima(groups: Tensor) -> Tensor:
    if groups.is_cuda:
        from ds_dflash.kernels import softmax_triton

        return softmax_triton.group_maxima(groups)
    return groups.amax(-1)


def top_p_threshold(probabilities: Tensor, top_p: float) -> Tensor:
    """Return the smallest of the fp32 ``probabilities`` that top-p sampling keeps, [rows, 1].

    A GPU finds it without sorting.
    """
    if probabilities.is_cuda:
        from ds_dflash.kernels import softmax_triton

        return softmax_triton.top_p_threshold(probabilities, top_p)
    ranked = probabilities.sort(descending=True).values
    last_kept = (ranked[:, :-1].cumsum(-1, dtype=torch.float64) < top_p).sum(-1, keepdim=True)
    return ranked.gather(1, last_kept)


def widen(values: Tensor) -> Tensor:
    """Convert to fp32, unless the type is wider already."""
    return values.to(torch.promote_types(values.dtype, torch.float32))
