"""Where blocks stand and what their slots may see."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from ds_dflash.drafter.shape import DrafterShape
from ds_dflash.kernels import runs
from ds_dflash.kernels.attention import Mask, Spans, make_mask

Indices = NDArray[np.int64]


def block_spans(
    anchors: Indices, starts: Indices, context: int, size: int, window: int | None, causal: bool
) -> Spans:
    """A slot sees its conversation from ``starts`` up to its anchor, then its own block, which follows the context.

    The window is measured from each slot, as the engines measure it.
    """
    slot = np.tile(np.arange(size), len(anchors))
    anchor, start = np.repeat(anchors, size), np.repeat(starts, size)
    own = context + np.arange(len(slot))
    low, high = own - slot, own + 1 if causal else own - slot + size
    if window is not None:
        start = np.maximum(start, anchor + slot - window + 1)
        low, high = np.maximum(low, own - window + 1), np.minimum(high, own + window)
    return np.array([[start, anchor], [low, high]])


def layer_masks(
    shape: DrafterShape,
    anchors: Indices,
    starts: Indices,
    context: int,
    device: torch.device,
    sparse: bool,
    dtype: torch.dtype = torch.float32,
) -> Sequence[Mask | runs.Runs]:
    """Each layer's attention mask, in the form that its kernel takes. Layers that see the same share one."""
    windows = dict.fromkeys(shape.sliding_layers, shape.sliding_window)
    views = [
        (windows.get(layer), layer in shape.causal_layers) for layer in range(shape.num_layers)
    ]
    keys = context + len(anchors) * shape.block_size

    def mask(spans: Spans) -> Mask | runs.Runs:
        if sparse and runs.is_tuned(shape.head_dim, dtype):
            return runs.make_runs(spans, keys, shape.head_dim, device)
        return make_mask(spans, keys, device, sparse)

    masks = {
        view: mask(block_spans(anchors, starts, context, shape.block_size, *view))
        for view in set(views)
    }
    return [masks[view] for view in views]
