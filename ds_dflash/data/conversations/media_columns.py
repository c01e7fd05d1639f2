"""Finding the column of a record, or the key of a message, that holds images or other media."""

import mimetypes
import re
from collections.abc import Mapping
from typing import Any

from ds_dflash.data.conversations.column_names import IMAGE_KEYS, MEDIA_KEYS, leaf_key
from ds_dflash.data.conversations.conversation import MediaError
from ds_dflash.data.conversations.image_parts import other_media
from ds_dflash.terminal import printable

_EMPTY_TEXTS = ("", "[]", "{}", "none", "null", "nan", "false", "0", "0.0")
_DOCKER_IMAGE = re.compile(r"[\w.-]+([/:@][\w.-]+)+")


def find_images(cells: Mapping[str, Any]) -> str | None:
    """Return the name of the best cell that holds images. Raises ``MediaError`` for other media."""
    names = []
    for name, value in cells.items():
        key = leaf_key(name)
        if key not in MEDIA_KEYS or not holds_something(value):
            continue
        if key not in IMAGE_KEYS:
            raise MediaError(
                f"it has {other_media(key) or 'processed media'} in '{printable(name, 60)}', and "
                "only text and images are supported"
            )
        # Coding tasks name the Docker image that they run in.
        if key != "image" or not _is_docker_image(value):
            names.append(name)
    return min(names, key=lambda name: IMAGE_KEYS.index(leaf_key(name))) if names else None


def holds_something(value: Any, depth: int = 3) -> bool:
    if isinstance(value, dict | list) and depth:
        items = value.values() if isinstance(value, dict) else value
        return any(holds_something(item, depth - 1) for item in items)
    return value.strip().lower() not in _EMPTY_TEXTS if isinstance(value, str) else bool(value)


def _is_docker_image(value: Any) -> bool:
    if not isinstance(value, str) or len(value) > 300 or not _DOCKER_IMAGE.fullmatch(value):
        return False
    media_type = mimetypes.guess_type(value)[0] or ""
    return not media_type.startswith("image/") and not value.lower().endswith(".webp")
