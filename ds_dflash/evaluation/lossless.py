"""Explaining why greedy responses with a drafter differ from those without."""

from collections.abc import Sequence
from typing import Any

import torch

from ds_dflash.decoding.one_pass import logits_with_images
from ds_dflash.images.table import has_images
from ds_dflash.target.vision import Vision

_TIE_STEPS = 8
"""Two logits are a *near tie* if they are within this many rounding steps of the target's dtype.
One step would be too few, since rounding adds up over the layers."""
_SMALLEST_TIE = 1e-3
"""Logits this close are a near tie in any dtype."""
_DIFFERENCES_EXAMINED = 16


def explain_differences(
    target: Any,
    different: Sequence[tuple[list[int], list[int]]],
    total: int,
    vision: Vision | None = None,
) -> str:
    """Say whether rounding explains why speculative and plain decoding gave different tokens.

    ``different`` has the two token sequences of each such response, out of ``total`` responses.
    """
    gaps = []
    all_ties = True
    # The shortest cost least, and transformers' attention may not hold a deep one.
    by_length = sorted(different, key=lambda pair: len(pair[0]))
    for speculative, plain in by_length[:_DIFFERENCES_EXAMINED]:
        same = [one == other for one, other in zip(speculative, plain, strict=False)]
        position = same.index(False)
        before = speculative[:position]
        if vision and has_images(before):
            logits = logits_with_images(target, vision, before, 1)[0].float()
        else:
            logits = _next_logits(target, before).float()
        gap = abs(float(logits[speculative[position]] - logits[plain[position]]))
        rounding_step = torch.finfo(target.dtype).eps * float(logits.abs().max())
        all_ties = all_ties and gap <= max(_TIE_STEPS * rounding_step, _SMALLEST_TIE)
        gaps.append(gap)
    finding = (
        f"{len(different)} of {total} responses differ from plain decoding. Where the shortest "
        f"{len(gaps)} part, the target's logits for the two tokens are at most {max(gaps):.2g} "
        "apart."
    )
    if all_ties:
        verdict = (
            "These are near ties, which a pass over a block rounds unlike a pass over one token."
        )
    else:
        verdict = "That is more than a near tie, so do not rely on these figures for this target."
    remedy = "" if target.dtype == torch.float32 else " Use --precision fp32 for an exact check."
    return f"{finding} {verdict}{remedy}"


@torch.no_grad()
def _next_logits(target: Any, tokens: Sequence[int]) -> torch.Tensor:
    """The target's logits [vocabulary] after ``tokens``, by transformers' own attention."""
    input_ids = torch.as_tensor(tokens, device=target.device)[None]
    return target(input_ids, use_cache=False, logits_to_keep=1).logits[0, 0]
