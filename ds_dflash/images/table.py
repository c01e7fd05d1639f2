"""Images among token ids.

In a prompt or a row, each token of an image has that image's *id*, which lies beyond any
vocabulary. So all that compares tokens tells images apart: the search for duplicates, the choice of
held-out data, and the prefix cache. A *table* maps the ids back to the images.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple, Protocol
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ds_dflash.images.urls import digest

FIRST_IMAGE_ID = 1 << 29
"""The ids from here on fit beside the flags of a stored row."""


class Layout(NamedTuple):
    """What an image takes in a prompt."""

    tokens: int
    """Those that get its features. The processor may put text tokens between them."""
    columns: int = 0
    """If the target gives the tokens positions on a grid, that grid's width."""


class ImageTable(Protocol):
    def layout(self, image_id: int) -> Layout: ...

    def url(self, image_id: int) -> str: ...


@dataclass(frozen=True)
class Image:
    """An image of a prompt."""

    id: int
    url: str
    layout: Layout


class PromptImages:
    """The table of the prompts in use. It has an image only while a caller holds its ``Image``."""

    def __init__(self) -> None:
        self._ids: dict[bytes, int] = {}
        self._images: WeakValueDictionary[int, Image] = WeakValueDictionary()

    def add(self, url: str, layout: Layout) -> Image:
        """The same picture always gets the same id."""
        image_id = self._ids.setdefault(digest(url), FIRST_IMAGE_ID + len(self._ids))
        return self._images.setdefault(image_id, Image(image_id, url, layout))

    def layout(self, image_id: int) -> Layout:
        return self._images[image_id].layout

    def url(self, image_id: int) -> str:
        return self._images[image_id].url


def with_image_ids(tokens: Sequence[int], placeholder: int, images: Sequence[Image]) -> list[int]:
    """Give the ``placeholder`` tokens the ids of ``images``, in order, as far as both go."""
    ids = np.array(tokens, np.int64)
    wanted = np.repeat([each.id for each in images], [each.layout.tokens for each in images])
    places = np.flatnonzero(ids == placeholder)[: len(wanted)]
    ids[places] = wanted[: len(places)]
    return ids.tolist()


def without_image_ids(tokens: ArrayLike, placeholder: int = 0) -> NDArray[np.int64]:
    """Put a token of the vocabulary in place of each image's id."""
    ids = np.asarray(tokens, np.int64)
    return np.where(ids < FIRST_IMAGE_ID, ids, placeholder)


def has_images(tokens: ArrayLike) -> bool:
    return bool(np.max(tokens, initial=0) >= FIRST_IMAGE_ID)


def image_ids(tokens: ArrayLike) -> list[int]:
    """The ids of the distinct images among these tokens, in their order."""
    ids = np.asarray(tokens, np.int64)
    return list(dict.fromkeys(ids[ids >= FIRST_IMAGE_ID].tolist()))


def readable(tokenizer: Any, tokens: Sequence[int]) -> str:
    """The text of these tokens, with a note in place of those of each image."""
    texts = []
    for image_id, run in groupby(tokens, lambda token: token if token >= FIRST_IMAGE_ID else 0):
        ids = list(run)
        texts.append(f"[{len(ids)} image tokens]" if image_id else tokenizer.decode(ids))
    return "".join(texts)


def find_images(tokens: ArrayLike, table: ImageTable) -> Iterator[tuple[int, NDArray[np.int64]]]:
    """Yield each image's id, and where its tokens are. ``tokens`` may not begin within an image."""
    ids = np.asarray(tokens, np.int64)
    places = np.flatnonzero(ids >= FIRST_IMAGE_ID)
    while len(places):
        image_id = int(ids[places[0]])
        own, places = np.split(places, [table.layout(image_id).tokens])
        yield image_id, own
