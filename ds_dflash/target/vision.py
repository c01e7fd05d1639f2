"""What the images among a pass's tokens change: embeddings, positions, and what tokens attend to.

Training's stages and the decoding engine both use this. An image's tokens have its id, as
images/table.py describes.
"""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from ds_dflash.device import to_device
from ds_dflash.images.processor import ImageProcessor
from ds_dflash.images.table import ImageTable, find_images
from ds_dflash.images.urls import MAX_PIXELS
from ds_dflash.target.image_rules import ImageRules
from ds_dflash.target.tower import BATCH_TOKENS, Features, Tower

THREADS = min(16, os.cpu_count() or 1)
"""They decode and resize images while the device works."""
IMAGES_AHEAD = 32
"""The most images whose pixels wait in memory. One of SmolVLM's can take 50 MB."""
_POLL_S = 0.002
"""The time between polls while an image is still being resized."""
_SMALL_SIDE = 64
"""A picture is shrunk no further to fit a context, as some processors give all sizes one length."""


class Span(NamedTuple):
    """The tokens of a sequence that a pass computes."""

    tokens: NDArray[np.int64]
    """The sequence from its start, and at least up to ``stop``."""
    start: int
    stop: int


class ImageRun(NamedTuple):
    """Consecutive tokens of a pass that attend to each other in both directions."""

    span: int
    first: int
    """In the pass."""
    length: int
    stop: int
    """In the sequence."""


@dataclass
class PassImages:
    """The images' part in one pass."""

    positions: NDArray[np.int64] | None = None
    """If images have a grid, [4, tokens]: each token's place in its sequence, and then its time,
    row and column. That is how transformers takes them."""
    runs: list[ImageRun] = field(default_factory=list)
    indices: Tensor | None = None
    """Where the tokens are that have ``features``."""
    features: Features | None = None

    def embed(self, x: Tensor) -> Tensor:
        """Put the features into the embeddings [1, tokens, hidden]."""
        if self.indices is None or self.features is None:
            return x
        return x.index_copy(1, self.indices, self.features.embeddings[None])

    def feed(self, layer: int, x: Tensor) -> Tensor:
        """Add any deeper features to a layer's output. vLLM gives a drafter the sum."""
        if self.indices is None or self.features is None or layer >= len(self.features.deeper):
            return x
        return x.index_add(1, self.indices, self.features.deeper[layer][None])


class Vision:
    """Shows the images of a ``table`` to a target.

    Without a ``tower``, as in a later stage, it gives no features.
    """

    def __init__(
        self, rules: ImageRules, processor: ImageProcessor, table: ImageTable, tower: Tower | None
    ) -> None:
        self.rules = rules
        self.table = table
        self._processor = processor
        self._tower = tower
        self._pool = ThreadPoolExecutor(THREADS, "images")
        self._pixels: dict[int, Future[dict[str, Any]]] = {}
        self._queued: dict[int, None] = {}
        """The expected images that have no place in ``_pixels`` yet, in order."""
        self._cut: dict[int, Features] = {}
        """The images that the last pass ended within."""

    def expect(self, image_ids: Iterable[int]) -> None:
        """Prepare the images that come next, in this order, and forget any others."""
        if self._tower is None:
            return
        wanted = [key for key in dict.fromkeys(image_ids) if key not in self._cut]
        for unwanted in self._pixels.keys() - wanted[:IMAGES_AHEAD]:
            self._pixels.pop(unwanted).cancel()
        self._queued = {key: None for key in wanted if key not in self._pixels}
        self._start_queued()

    def for_pass(
        self, spans: Sequence[Span], poll: Callable[[], None] = lambda: None
    ) -> PassImages:
        """The images' part in a pass that has these spans end to end.

        ``poll`` is called before each call of the encoder, and while pixels are awaited.
        """
        result = PassImages()
        if self.rules.has_grid:
            parts = [self._positions(span.tokens)[:, span.start : span.stop] for span in spans]
            result.positions = np.concatenate(parts, 1)
        indices = []
        wanted = []
        offset = 0
        for number, span in enumerate(spans):
            for image_id, places in find_images(span.tokens, self.table):
                first, stop = places.searchsorted([span.start, span.stop])
                if first == stop:
                    continue
                indices.append(places[first:stop] - span.start + offset)
                wanted.append((image_id, slice(first, stop)))
                if self.rules.two_way_layers:
                    assert stop == len(places), "a pass ends within an image"
                    result.runs += _runs(number, places[first:], offset - span.start)
            offset += span.stop - span.start
        if wanted and self._tower:
            result.features = self._features(wanted, poll)
            result.indices = to_device(np.concatenate(indices), result.features.embeddings.device)
        return result

    def position_shift(self, tokens: NDArray[np.int64]) -> int:
        """What a sequence's images add to the positions of the text after them."""
        with_next_token = np.append(tokens, 0)
        return int(self._positions(with_next_token)[1, -1]) - len(tokens)

    def last_cut(self, tokens: NDArray[np.int64], stop: int) -> int:
        """The last position up to ``stop`` at which a pass may end."""
        if self.rules.two_way_layers:
            for _, places in find_images(tokens, self.table):
                if places[0] < stop <= places[-1]:
                    return int(places[0])
        return stop

    def encode_largest_picture(self, context_tokens: int) -> Features:
        """Take as much memory as any images that fit a context will, so that it can be measured."""
        assert self._tower is not None
        side = math.isqrt(MAX_PIXELS)
        inputs, tokens = self._blank(side)
        while tokens > context_tokens and side > _SMALL_SIDE:
            side = side * 3 // 4
            smaller, tokens = self._blank(side)
            if tokens >= context_tokens:
                inputs = smaller
        copies = math.ceil(BATCH_TOKENS / self._processor.layout_of(inputs).tokens)
        return self._tower.encode([inputs] * copies)[0]

    def _blank(self, side: int) -> tuple[dict[str, Any], int]:
        """The inputs for a square picture, and its tokens."""
        inputs, _ = self._processor.process([Image.new("RGB", (side, side))])
        return inputs, self._processor.layout_of(inputs).tokens

    def _start(self, image_id: int) -> None:
        self._queued.pop(image_id, None)
        self._pixels[image_id] = self._pool.submit(self._processor.inputs, self.table.url(image_id))

    def _start_queued(self) -> None:
        while self._queued and len(self._pixels) < IMAGES_AHEAD:
            self._start(next(iter(self._queued)))

    def _features(self, wanted: Sequence[tuple[int, slice]], poll: Callable[[], None]) -> Features:
        """Join these parts of images.

        Rounding depends on the batch, so only the rest of a cut image is taken from the last pass.
        A resumed run then has the same batches.
        """
        assert self._tower is not None
        encoded = {key: self._cut[key] for key, part in wanted if part.start and key in self._cut}
        missing = list(dict.fromkeys(key for key, _ in wanted if key not in encoded))
        for batch in self._batches(missing, poll):
            poll()
            encoded.update(zip(batch, self._tower.encode(list(batch.values())), strict=True))
        self._cut = {
            key: encoded[key] for key, part in wanted if part.stop < len(encoded[key].embeddings)
        }
        embeddings = [encoded[image_id].embeddings[part] for image_id, part in wanted]
        deeper = [
            torch.cat([encoded[image_id].deeper[layer][part] for image_id, part in wanted])
            for layer in range(self.rules.fed_layers)
        ]
        return Features(torch.cat(embeddings), deeper)

    def _batches(
        self, image_ids: Sequence[int], poll: Callable[[], None]
    ) -> Iterator[dict[int, dict[str, Any]]]:
        """Yield the images' inputs by their ids, in batches of one shape."""
        by_shape: dict[tuple[torch.Size, ...], dict[int, dict[str, Any]]] = defaultdict(dict)
        for index, image_id in enumerate(image_ids):
            for soon in image_ids[index : index + 2 * THREADS]:
                if soon not in self._pixels:
                    self._start(soon)
            pixels = self._pixels.pop(image_id)
            self._start_queued()
            while wait([pixels], _POLL_S).not_done:
                poll()
            inputs = pixels.result()
            shape = tuple(value.shape for value in inputs.values())
            by_shape[shape][image_id] = inputs
            if (len(by_shape[shape]) + 1) * self.table.layout(image_id).tokens > BATCH_TOKENS:
                yield by_shape.pop(shape)
        yield from by_shape.values()

    def _positions(self, tokens: NDArray[np.int64]) -> NDArray[np.int64]:
        """An image starts all three axes at one position, and takes that of its longer side."""
        positions = np.tile(np.arange(len(tokens)), (4, 1))
        for image_id, places in find_images(tokens, self.table):
            count, columns = self.table.layout(image_id)
            start = positions[1, places[0]]
            row, column = np.divmod(np.arange(len(places)), columns)
            positions[1:, places] = start + np.stack([0 * row, row, column])
            positions[1:, places[-1] + 1 :] += max(count // columns, columns) - count
        return positions


def _runs(span: int, places: NDArray[np.int64], to_pass: int) -> list[ImageRun]:
    """Split an image's tokens where text stands between them, as between Gemma 3's crops."""
    runs = np.split(places, np.flatnonzero(np.diff(places) > 1) + 1)
    return [ImageRun(span, int(run[0]) + to_pass, len(run), int(run[-1]) + 1) for run in runs]
