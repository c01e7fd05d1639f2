"""Images in the decoding engine: what they add to a prefill, and to the rounds after it."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ds_dflash.decoding.cache import TwoWayRuns
from ds_dflash.device import to_device
from ds_dflash.kernels.paged import BatchMetadata
from ds_dflash.target.vision import ImageRun, PassImages, Span, Vision


class ImageInputs(NamedTuple):
    """What a pass of the target needs beside its tokens."""

    positions: Tensor | None = None
    """The target's rotary positions, if they are not the tokens' places in their sequences. A
    drafter always gets those places, as it does in vLLM and SGLang."""
    in_pass: PassImages | None = None
    two_way: Mapping[int, TwoWayRuns] = MappingProxyType({})
    """By layer."""


class BatchImages:
    """Makes the ``ImageInputs`` for sequences in batch slots up to ``slots``."""

    def __init__(self, vision: Vision, slots: int, device: torch.device) -> None:
        self.vision = vision
        self._device = device
        self._shifts = torch.zeros(slots + 1, dtype=torch.long, device=device)
        """For each batch slot, what its images add to later positions. CUDA graphs read it."""

    def for_prefill(
        self, spans: Sequence[Span], batch: BatchMetadata, slots: Tensor
    ) -> ImageInputs:
        images = self.vision.for_pass(spans)
        positions = None
        if images.positions is not None:
            positions = to_device(images.positions, self._device)
            shifts = np.array([self.vision.position_shift(span.tokens) for span in spans])
            self._shifts[slots] = to_device(shifts, self._device)
        two_way = {}
        if images.runs:
            runs = self._two_way_runs(images.runs, batch)
            two_way = dict.fromkeys(self.vision.rules.two_way_layers, runs)
        return ImageInputs(positions, images, two_way)

    def for_round(self, batch: BatchMetadata, slots: Tensor) -> ImageInputs:
        """A round has only text, whose positions are the same on all axes. No host sync."""
        if not self.vision.rules.has_grid:
            return ImageInputs()
        shifted = batch.positions.view(len(slots), -1) + self._shifts[slots][:, None]
        return ImageInputs(shifted.flatten())

    def _two_way_runs(self, runs: Sequence[ImageRun], batch: BatchMetadata) -> TwoWayRuns:
        spans, _, counts, stops = map(np.array, zip(*runs, strict=True))
        tokens = np.concatenate([run.first + np.arange(run.length) for run in runs])
        indices = to_device(tokens, self._device)
        own = BatchMetadata(
            page_table=batch.page_table[to_device(spans, self._device)],
            query_starts=to_device(np.cumsum([0, *counts]), self._device),
            seq_lens=to_device(stops, self._device),
            positions=batch.positions[indices],
            cache_indices=batch.cache_indices[indices],
            max_query_len=int(counts.max()),
        )
        return TwoWayRuns(indices, own)
