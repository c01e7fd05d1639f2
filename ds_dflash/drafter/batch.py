"""From a row and its anchors to the tensors of one forward pass. All arithmetic is done on the host."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ds_dflash.drafter.blocks import Indices, layer_masks
from ds_dflash.drafter.shape import DrafterShape
from ds_dflash.drafter.slots import Slots
from ds_dflash.kernels.attention import Mask
from ds_dflash.kernels.runs import Runs
from ds_dflash.kernels.transfer import to_device


class PackedRow(Protocol):
    """Conversations end to end; a position of 0 starts one."""

    @property
    def tokens(self) -> Indices: ...
    @property
    def positions(self) -> Indices: ...
    @property
    def supervised(self) -> NDArray[np.bool_]: ...


@dataclass(frozen=True)
class Batch:
    """Its shapes are the same for every row. A grid is [blocks, draft tokens]."""

    embeddings: Tensor
    positions: Tensor
    masks: Sequence[Mask | Runs]
    keep: Tensor
    """The scored slots, as the model counts slots."""
    cells: Tensor
    """The scored slots, as indices into a flattened grid."""
    chunks: tuple[tuple[int, int], ...]
    source: Tensor
    """For each scored slot, where in the row the token before its label stands."""
    previous: Tensor
    labels: Tensor
    reach: Tensor
    """A grid: how many slots each scored slot stands for; 0 where it has no label."""


def labelled(row: PackedRow, anchors: Indices, draft_tokens: int) -> NDArray[np.bool_]:
    """[anchors, draft tokens]: true up to the end of the response in which the anchor stands."""
    continues = np.append(row.supervised & (row.positions > 0), np.zeros(draft_tokens, bool))
    return np.logical_and.accumulate(
        continues[anchors[:, None] + 1 + np.arange(draft_tokens)], axis=1
    )


def make_batch(
    shape: DrafterShape,
    row: PackedRow,
    anchors: Indices,
    slots: Slots,
    embedding: Tensor,  # the target's, [vocabulary, H], on the host
    device: torch.device,
    sparse: bool,
    anchor_weight: float = 1.0,
) -> Batch:
    """``anchors`` ascend. If there are fewer than ``slots`` has blocks, the rest count for nothing."""
    blocks, width = slots.reach.shape
    length, missing = len(row.tokens), blocks - len(anchors)
    reach = (
        slots.reach * np.pad(labelled(row, anchors, width), ((0, missing), (0, 0))) * anchor_weight
    )
    anchors = np.pad(anchors, (0, missing))
    position = row.positions[anchors]
    block, offset = np.nonzero(slots.reach)
    source = np.minimum(anchors[block] + offset, length - 1)
    tokens = torch.from_numpy(np.append(row.tokens[anchors], shape.mask_token_id))
    put = partial(to_device, device=device)
    return Batch(
        embeddings=put(embedding.index_select(0, tokens)) * shape.embedding_scale,
        positions=put(np.append(row.positions, position[:, None] + np.arange(shape.block_size))),
        masks=layer_masks(
            shape, anchors, anchors - position, length, device, sparse, embedding.dtype
        ),
        keep=put(block * shape.block_size + shape.first_slot + offset),
        cells=put(block * width + offset),
        chunks=slots.chunks,
        source=put(source),
        previous=put(row.tokens[source]),
        labels=put(row.tokens[np.minimum(source + 1, length - 1)]),
        reach=put(reach.astype(np.float32)),
    )
