"""Turning an image's source into its data URL, wherever the image is."""

import base64
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import starmap
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from ds_dflash.config.data import DataConfig
from ds_dflash.data.files.image_downloads import ImageDownloads, shown_url
from ds_dflash.data.files.image_files import ImageFiles
from ds_dflash.data.files.records import BASE64_IMAGE_START, RecordError
from ds_dflash.data.files.sources import Part
from ds_dflash.errors import setting_name
from ds_dflash.images.urls import ImageError, to_url
from ds_dflash.terminal import printable

ImageSource = str | bytes
"""An image's bytes, or text: a data URL, base64, a URL or a path."""

_DATA_URL = re.compile(r"data:(?:(audio|video)/)?[^,]*,", re.IGNORECASE)
# A path has a dot or the like long before that length.
_BASE64 = re.compile(BASE64_IMAGE_START + r"|[A-Za-z0-9+/\r\n]{256}")
_SCHEME = re.compile(r"([A-Za-z][\w+.-]{1,20})://")
_FILE_URL = re.compile(r"file://(?:localhost(?=/))?", re.IGNORECASE)
_SAFE_ALPHABET = str.maketrans("-_", "+/", " \t\r\n")


class SourceImages:
    """Loads the images that the records of these parts name."""

    def __init__(self, parts: Sequence[Part], config: DataConfig) -> None:
        self._files = {part.name: ImageFiles(part, config) for part in parts}
        self._may_fetch = config.fetch_images
        self._downloads = ImageDownloads(config)

    def loader(self, part: Part) -> Callable[[ImageSource], str]:
        """Make a function that gives the data URL of a part's image, or raises ``RecordError``."""
        return partial(self._load, self._files[part.name])

    def typical_files(self) -> list[Path]:
        """A few of the files that were read. Whoever may read these may read them all."""
        return [path for files in self._files.values() for path in files.by_permissions.values()]

    def seen(self) -> dict[str, Any]:
        """Describe, as JSON, the files that were asked for so far and the URLs that have failed."""
        return {
            "files": [files.seen for files in self._files.values()],
            "failed_urls": sorted(self._downloads.failed),
        }

    def have_changed(self, seen: Mapping[str, Any]) -> bool:
        """Whether the records would get other images than those that ``seen()`` has described.

        That may have been for a copy of the parts in another folder. A file is read only if its
        size or its modification time differs.
        """
        for files, states in zip(self._files.values(), seen["files"], strict=True):
            if any(starmap(files.has_changed, states.items())):
                return True
        return not all(map(self._downloads.has_failed, seen["failed_urls"]))

    def _load(self, files: ImageFiles, source: ImageSource) -> str:
        if isinstance(source, bytes) or _is_inline(source.lstrip()):
            return load_inline(source)
        source = source.strip()
        scheme = _SCHEME.match(source)
        is_remote = scheme is not None and scheme[1].lower() != "file"
        try:
            return to_url(self._fetch(source) if is_remote else files.read(_path_in(source)))
        except ImageError as error:
            shown = shown_url(source) if is_remote else source
            raise RecordError(f"the image '{printable(shown, 120)}' {error}") from None

    def _fetch(self, url: str) -> bytes:
        if not url.lower().startswith(("http://", "https://")):
            raise ImageError(
                "is at a URL that is not http or https; put it in the data's folder, and name it "
                "by a relative path"
            )
        if not self._may_fetch:
            raise ImageError(
                f"is at a URL, which is fetched only with {setting_name('data.fetch_images')}"
            )
        return self._downloads.fetch(url)


def load_inline(source: ImageSource) -> str:
    """Return the data URL of an image that is in the record itself, or raise ``RecordError``."""
    try:
        return to_url(source if isinstance(source, bytes) else _decoded(source.strip()))
    except ImageError as error:
        raise RecordError(f"an inline image {error}") from None


def _is_inline(source: str) -> bool:
    return source[:5].lower() == "data:" or bool(_BASE64.match(source))


def _decoded(text: str) -> bytes:
    header = _DATA_URL.match(text)
    if header and header[1]:
        raise ImageError(f"is {header[1].lower()}, and only text and images are supported")
    # Google's libraries write the alphabet for URLs, and some encoders wrap lines or do not pad.
    encoded = text[header.end() if header else 0 :].translate(_SAFE_ALPHABET)
    try:
        return base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
    except ValueError:
        raise ImageError("is not valid base64, as when a logger has shortened it") from None


def _path_in(source: str) -> str:
    file_url = _FILE_URL.match(source)
    # Data that was made on Windows has its separator.
    return unquote(source[file_url.end() :]) if file_url else source.replace("\\", "/")
