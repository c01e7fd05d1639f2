"""How many images a run's data has, and of which sizes."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from statistics import fmean

from ds_dflash.data.rows.image_store import StoredImages
from ds_dflash.images.processor import ImageProcessor
from ds_dflash.images.table import FIRST_IMAGE_ID
from ds_dflash.images.urls import ImageError

_EXAMPLES = 4


@dataclass(frozen=True)
class ImageStats:
    count: int
    mean_tokens: float
    most_tokens: int
    examples: Sequence[str] = field(repr=False)
    """The URLs of a few."""

    @classmethod
    def counted(cls, images: StoredImages) -> "ImageStats":
        """Those of the distinct images in prepared rows."""
        ids = range(FIRST_IMAGE_ID, FIRST_IMAGE_ID + len(images))
        tokens = [images.layout(image_id).tokens for image_id in ids]
        examples = [images.url(image_id) for image_id in ids[:_EXAMPLES]]
        return cls(len(ids), fmean(tokens), max(tokens), examples)

    @property
    def have_one_size(self) -> bool:
        return math.isclose(self.mean_tokens, self.most_tokens)

    @classmethod
    def sampled(
        cls, count: int, sample: Iterable[str], processor: ImageProcessor
    ) -> "ImageStats | None":
        """Those of ``count`` images, by the URLs of some. None if the target takes none of them."""
        tokens = {}
        for url in sample:
            with suppress(ImageError):
                tokens[url] = processor.layout(url).tokens
        if not tokens:
            return None
        return cls(count, fmean(tokens.values()), max(tokens.values()), list(tokens)[:_EXAMPLES])

    @classmethod
    def joined(cls, parts: Sequence["ImageStats"]) -> "ImageStats | None":
        if not parts:
            return None
        counts = [part.count for part in parts]
        return cls(
            count=sum(counts),
            mean_tokens=fmean([part.mean_tokens for part in parts], counts),
            most_tokens=max(part.most_tokens for part in parts),
            examples=max(parts, key=lambda part: part.count).examples,
        )
