"""Reading what a record says of one image, and naming the media that cannot be used.

An image's *source* is its bytes, or text: a data URL, base64, a URL or a path. Until it is loaded,
an image is a *reference*: a part with the type ``image``, which holds the source.
"""

from typing import Any

from ds_dflash.data.conversations.conversation import MediaError
from ds_dflash.data.files.image_loader import ImageSource
from ds_dflash.data.files.records import column_key
from ds_dflash.terminal import printable

IMAGE_TYPES = ("image", "image_url", "input_image", "image_file")
_BASE64_KEYS = ("bytes", "base64", "data")
_NESTING_KEYS = ("imageurl", "image", "source", "url", "path", "imagepath")
_PROVIDER_KEYS = {"fileid", "imagefile", "fileuri", "s3location"}
_MAX_NESTING = 4
_OTHER_MEDIA = {
    "audio": "audio",
    "video": "video",
    **dict.fromkeys(("document", "file", "pdf"), "a document"),
}
"""For a word in the name of a part's type, a column or a MIME type, what that holds."""


def reference(source: ImageSource | None, index: int | None = None) -> dict[str, Any]:
    """Without a source, it stands for an entry of the ``images`` column: the next, or ``index``."""
    return {"type": "image", "source": source, "index": index}


def read_image_part(part: dict[str, Any]) -> dict[str, Any]:
    """Make a reference of an image part in the form of any API."""
    index = part.get("index")
    return reference(read_source(part), index if type(index) is int else None)


def read_source(value: Any, depth: int = _MAX_NESTING) -> ImageSource | None:
    """Find the source in a value, such as OpenAI's ``{url}`` or a data set's ``{bytes, path}``."""
    if isinstance(value, str | bytes):
        return value or None
    if not isinstance(value, dict) or not depth:
        raise MediaError(
            f"an image must be a path, a URL, base64 or bytes, not {type(value).__name__}"
        )
    keyed = {column_key(str(name)): item for name, item in value.items() if item}
    for key in _BASE64_KEYS:
        if isinstance(keyed.get(key), bytes):
            return bytes(keyed[key])
        if isinstance(keyed.get(key), str):
            return "data:;base64," + keyed[key].rpartition(";base64,")[2]
    if not _PROVIDER_KEYS.isdisjoint(keyed):
        raise MediaError(
            "an image is only named by a provider's file id; give its bytes, a path or a URL"
        )
    inner = next((keyed[key] for key in _NESTING_KEYS if key in keyed), None)
    return read_source(inner, depth - 1) if inner else None


def other_media(name: str) -> str | None:
    """Say in words what a part's type or a column of this name holds, if it is no text or image."""
    return next((media for word, media in _OTHER_MEDIA.items() if word in name), None)


def unsupported_part(kind: str) -> MediaError:
    part = f"a part of type '{printable(kind, 40)}'"
    media = other_media(kind)
    found = f"{media} ({part})" if media else part
    return MediaError(f"a message has {found}, and only text and images are supported")
