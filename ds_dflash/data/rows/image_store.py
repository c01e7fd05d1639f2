"""The images of a cache entry's rows: each distinct one once, as the file that it came in.

An image's id is ``FIRST_IMAGE_ID`` plus its place in the list.
"""

import os
import weakref
from array import array
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from ds_dflash.data.tokens.incremental import Segment
from ds_dflash.disk import sync
from ds_dflash.errors import UserError, explained
from ds_dflash.images.table import FIRST_IMAGE_ID, Image, Layout, image_ids
from ds_dflash.images.urls import content_of, to_url


class StoredImage(NamedTuple):
    """An item of ``images`` in an entry's ``meta.json``."""

    size: int
    hash: str
    tokens: int
    columns: int


class ImageWriter:
    """Appends images to a new file, which it makes only if there is one."""

    def __init__(self, path: Path) -> None:
        self.stored: list[StoredImage] = []
        self._path = path
        self._ids: dict[str, int] = {}

    def take(self, segment: Segment, images: Sequence[Image]) -> Segment:
        """Store those of a record's ``images`` that a segment has, and give it their stored ids."""
        by_id = {image.id: image for image in images}
        given = np.asarray(segment.tokens)
        tokens = given.copy()
        for image_id in image_ids(given):
            tokens[given == image_id] = self._store(by_id[image_id])
        return replace(segment, tokens=array("I", tokens.tolist()))

    def finish(self) -> None:
        if self.stored:
            sync(self._path)

    def _store(self, image: Image) -> int:
        content = content_of(image.url)
        digest = xxhash.xxh3_128_hexdigest(content)
        if digest not in self._ids:
            self._ids[digest] = FIRST_IMAGE_ID + len(self.stored)
            self.stored.append(StoredImage(len(content), digest, *image.layout))
            # An image's file may be more private than the data that names it.
            self._path.touch(0o600)
            with self._path.open("ab") as file:
                file.write(content)
        return self._ids[digest]


class StoredImages:
    """The ``ImageTable`` of an entry's rows. An image that has changed is refused when read."""

    def __init__(self, path: Path, stored: Sequence[StoredImage]) -> None:
        self._path = path
        self._stored = stored
        self._offsets = list(accumulate((image.size for image in stored), initial=0))
        if stored:
            if path.stat().st_size != self._offsets[-1]:
                raise ValueError(f"{path} has the wrong size")
            self._descriptor = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor).atexit = False

    def __reduce__(self) -> tuple[type["StoredImages"], tuple[Path, Sequence[StoredImage]]]:
        """Let a copy open the file for itself."""
        return StoredImages, (self._path, self._stored)

    def __len__(self) -> int:
        return len(self._stored)

    def layout(self, image_id: int) -> Layout:
        image = self._stored[image_id - FIRST_IMAGE_ID]
        return Layout(image.tokens, image.columns)

    def url(self, image_id: int) -> str:
        index = image_id - FIRST_IMAGE_ID
        image = self._stored[index]
        with explained(f"Cannot read the cached images in {self._path}", OSError):
            content = os.pread(self._descriptor, image.size, self._offsets[index])
        if xxhash.xxh3_128_hexdigest(content) != image.hash:
            raise UserError(
                f"The cached images in {self._path} are damaged. Delete that file, and run again "
                "to have it rebuilt."
            )
        return to_url(content)
