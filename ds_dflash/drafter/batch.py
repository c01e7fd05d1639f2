"""Builds the tensors of one forward pass from a packed row and its anchors.

All the index arithmetic is done on the host.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ds_dflash.device import to_device
from ds_dflash.drafter.shape import DrafterShape
from ds_dflash.drafter.slots import Slots
from ds_dflash.drafter.variants import variant_class
from ds_dflash.images.table import without_image_ids
from ds_dflash.kernels import span_attention
from ds_dflash.kernels.attention import Mask, Spans, make_mask
from ds_dflash.kernels.span_attention import SpanMask, make_span_mask

Indices = NDArray[np.int64]


class PackedRow(Protocol):
    """Segments laid end to end. Each array is [row tokens]; a position of 0 starts a segment."""

    @property
    def tokens(self) -> Indices: ...
    @property
    def positions(self) -> Indices: ...
    @property
    def supervised(self) -> NDArray[np.bool_]: ...


@dataclass(frozen=True)
class Batch:
    """The inputs of one forward pass and its loss. Their shapes are the same for every row.

    The *scored* slots are those for which the loss computes logits: all of them, or a random
    sample. A slot's *label* is the token of the row that it should predict.
    """

    embeddings: Tensor
    """[blocks + 1, hidden]: each anchor's embedding, then the mask token's."""
    positions: Tensor
    """[row tokens + blocks * block_size]: those of the context, then those of the slots."""
    masks: Sequence[Mask | SpanMask]
    """Each layer's attention mask."""
    keep: Tensor
    """[scored]: each scored slot's index in a flattened [blocks, block_size]."""
    grid_indices: Tensor
    """[scored]: each scored slot's index in a flattened [blocks, draft tokens]."""
    chunks: tuple[tuple[int, int], ...]
    """The numbers of blocks and of scored slots in each chunk whose logits are computed at once."""
    source: Tensor
    """[scored]: the index in the row of the token before each label."""
    previous: Tensor
    """[scored]: the token before each label."""
    labels: Tensor
    """[scored]: the token that each slot should predict."""
    weights: Tensor
    """[blocks, draft tokens]: each slot's sampling weight, or 0 if it is unscored or has no label.

    The weight makes up for the anchors and the slots that sampling left out.
    """
    embedding: Tensor
    """[vocabulary, hidden]: the target's table, on the host."""
    before_anchors: Tensor | None
    """[blocks]: the index in the row of the token before each anchor, if the variant reads it.

    It is -1 for an anchor that starts its segment.
    """


def make_batch(
    shape: DrafterShape,
    row: PackedRow,
    anchors: Indices,
    slots: Slots,  # which slots are scored
    embedding: Tensor,  # the target's, [vocabulary, hidden], on the host
    device: torch.device,
    sparse: bool,  # whether attention can use block-sparse masks, which needs inductor on a GPU
    anchor_weight: float = 1.0,  # how many of the row's possible anchors each drawn one stands for
) -> Batch:
    """Build the batch for ``anchors``, which are ascending indices into the row.

    If ``slots`` has more blocks than there are anchors, the rest are padding with a weight of 0.
    """
    blocks, draft_tokens = slots.weights.shape
    length = len(row.tokens)
    padding = blocks - len(anchors)
    has_label = np.pad(labelled(row, anchors, draft_tokens), ((0, padding), (0, 0)))
    weights = np.where(has_label, slots.weights, 0) * anchor_weight

    anchors = np.pad(anchors, (0, padding))
    anchor_positions = row.positions[anchors]
    slot_positions = anchor_positions[:, None] + np.arange(shape.block_size)
    segment_starts = anchors - anchor_positions
    # Only padding and slots without a label can lie on an image.
    tokens = without_image_ids(row.tokens)
    input_ids = torch.from_numpy(np.append(tokens[anchors], shape.mask_token_id))

    block, offset = np.nonzero(slots.weights)
    source = np.minimum(anchors[block] + offset, length - 1)
    upload = partial(to_device, device=device)
    before_anchors = None
    if variant_class(shape.variant).reads_blocks:
        before_anchors = upload(np.where(anchor_positions > 0, anchors - 1, -1))
    return Batch(
        embeddings=upload(embedding.index_select(0, input_ids)) * shape.embedding_scale,
        positions=upload(np.append(row.positions, slot_positions)),
        masks=_layer_masks(shape, anchors, segment_starts, length, device, sparse, embedding.dtype),
        keep=upload(block * shape.block_size + shape.first_slot + offset),
        grid_indices=upload(block * draft_tokens + offset),
        chunks=slots.chunks,
        source=upload(source),
        previous=upload(tokens[source]),
        labels=upload(tokens[np.minimum(source + 1, length - 1)]),
        weights=upload(weights.astype(np.float32)),
        embedding=embedding,
        before_anchors=before_anchors,
    )


def labelled(row: PackedRow, anchors: Indices, draft_tokens: int) -> NDArray[np.bool_]:
    """Mark the slots [anchors, draft tokens] whose label lies within the anchor's response."""
    is_label = np.append(row.supervised & (row.positions > 0), np.zeros(draft_tokens, bool))
    label_indices = anchors[:, None] + 1 + np.arange(draft_tokens)
    return np.logical_and.accumulate(is_label[label_indices], axis=1)


def block_spans(
    anchors: Indices,
    segment_starts: Indices,  # one for each anchor
    context_len: int,
    block_size: int,
    window: int | None,
    causal: bool,
) -> Spans:
    """Return the keys that each slot sees: its segment up to its anchor, and its own block.

    The result is [2 spans, start and stop, slots]. The blocks' keys follow the context's. The
    sliding window is measured from each slot, as the serving engines measure it.
    """
    slot = np.tile(np.arange(block_size), len(anchors))
    anchor = np.repeat(anchors, block_size)
    context_start = np.repeat(segment_starts, block_size)
    own_key = context_len + np.arange(len(slot))
    block_start = own_key - slot
    block_stop = own_key + 1 if causal else block_start + block_size
    if window is not None:
        context_start = np.maximum(context_start, anchor + slot - window + 1)
        block_start = np.maximum(block_start, own_key - window + 1)
        block_stop = np.minimum(block_stop, own_key + window)
    return np.array([[context_start, anchor], [block_start, block_stop]])


def _layer_masks(
    shape: DrafterShape,
    anchors: Indices,
    segment_starts: Indices,
    context_len: int,
    device: torch.device,
    sparse: bool,
    dtype: torch.dtype,
) -> list[Mask | SpanMask]:
    """Make each layer's attention mask, in the form that its kernel takes."""
    keys = context_len + len(anchors) * shape.block_size
    kinds = [
        (shape.window_of(layer), layer in shape.causal_layers) for layer in range(shape.num_layers)
    ]
    # Layers that see the same keys share one mask.
    masks: dict[tuple[int | None, bool], Mask | SpanMask] = {}
    for window, causal in set(kinds):
        spans = block_spans(anchors, segment_starts, context_len, shape.block_size, window, causal)
        if sparse and span_attention.is_tuned(shape.head_dim, dtype):
            masks[window, causal] = make_span_mask(spans, keys, shape.head_dim, device)
        else:
            masks[window, causal] = make_mask(spans, keys, device, sparse)
    return [masks[kind] for kind in kinds]
