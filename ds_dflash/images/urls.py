"""An image as a data URL, which is how messages hold it, and the limits on images.

The URL has the file's own bytes, and is made in one way only. So equal files have equal URLs.
"""

import base64
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import xxhash
from PIL import Image, ImageFile, ImageOps

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
"""Pillow's names. It reads others too, and runs another program for some of them."""
MAX_BYTES = 20 * 2**20
MAX_PIXELS = 50_000_000


class ImageError(ValueError):
    """An image cannot be used. The message is the end of a sentence about that image."""


def to_url(content: bytes) -> str:
    """Make the URL of a file's ``content``. Only its header is checked."""
    if len(content) > MAX_BYTES:
        raise ImageError(f"is larger than the limit of {MAX_BYTES >> 20} MiB")
    with _opened(content) as image:
        media_type = image.get_format_mimetype()
    # Pillow gives a camera's JPEG that holds further pictures a type that servers do not know.
    media_type = "image/jpeg" if media_type == "image/mpo" else media_type
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def content_of(url: str) -> bytes:
    """The file in a URL that ``to_url`` has made."""
    return base64.b64decode(url.partition(",")[2])


def digest(url: str) -> bytes:
    """A hash that stands for the image."""
    return xxhash.xxh3_128_digest(url.encode())


def decode(url: str) -> Image.Image:
    """The picture as vLLM gives it to a processor: upright, in RGB, and on a white ground."""
    with _opened(content_of(url)) as image:
        upright = ImageOps.exif_transpose(image)
        if not upright.has_transparency_data:
            return upright.convert("RGB")
        ground = Image.new("RGBA", upright.size, "white")
        return Image.alpha_composite(ground, upright.convert("RGBA")).convert("RGB")


@contextmanager
def _opened(content: bytes) -> Iterator[ImageFile.ImageFile]:
    too_large = f"has more than the limit of {MAX_PIXELS:,} pixels"
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(io.BytesIO(content), formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise ImageError(too_large)
        yield image
    except ImageError:
        raise
    except Image.DecompressionBombError:
        raise ImageError(too_large) from None
    except Image.UnidentifiedImageError:
        raise ImageError("is not a PNG, JPEG, WebP, GIF or BMP file") from None
    except Exception as error:  # Pillow's decoders raise errors of many kinds.
        raise ImageError(f"is broken ({error})") from None
