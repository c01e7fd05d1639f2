"""The target's logits for one sequence with images, whose ids transformers would not know."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ds_dflash.compiler import Compiler
from ds_dflash.decoding.cache import ForwardContext, KVCache
from ds_dflash.decoding.images import BatchImages
from ds_dflash.decoding.scheduler import pages_for
from ds_dflash.decoding.target_runner import TargetRunner, check_decoding
from ds_dflash.device import made_current, to_device
from ds_dflash.images.table import without_image_ids
from ds_dflash.kernels.paged import BatchMetadata
from ds_dflash.target.vision import Span, Vision


@torch.no_grad()
def logits_with_images(model: Any, vision: Vision, tokens: Sequence[int], last: int) -> Tensor:
    """The logits [last, vocabulary] after each of the ``last`` tokens, from one uncompiled pass."""
    device = model.device
    count = len(tokens)
    pages = pages_for(count)
    slots = torch.zeros(1, dtype=torch.long, device=device)
    page_table = torch.arange(pages, device=device)[None]
    batch = BatchMetadata.uniform(page_table, torch.zeros_like(slots), count)
    span = Span(np.array(tokens), 0, count)
    runner = TargetRunner(model, check_decoding(model), (), Compiler("none", device))
    context = ForwardContext(KVCache(pages), "target", batch, slots)
    kept = torch.arange(count - last, count, device=device)
    with made_current(device):
        images = BatchImages(vision, 0, device).for_prefill([span], batch, slots)
        return runner(to_device(without_image_ids(tokens), device), context, kept, images)[0]
