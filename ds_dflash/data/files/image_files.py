"""Reading the image files that records name, only where they may, and noticing when they change."""

import os
import stat
import unicodedata
from functools import cached_property
from pathlib import Path

import xxhash

from ds_dflash.config.data import DataConfig
from ds_dflash.data.files.hub_cache import real_place
from ds_dflash.data.files.sources import Part
from ds_dflash.errors import reason, setting_name
from ds_dflash.images.urls import MAX_BYTES, ImageError

FileState = list[int | str] | None
"""A file's size, modification time and hash, as JSON has them. None if it could not be read."""


class ImageFiles:
    """The image files of one part, by the names that its records give them."""

    def __init__(self, part: Part, config: DataConfig) -> None:
        self._part = part
        self._image_folders = config.image_folders
        self.seen: dict[str, FileState] = {}
        """The state of each file when it was first asked for."""
        self.by_permissions: dict[tuple[Path, int, int], Path] = {}
        """One of the files that were read for each folder, mode and group."""

    def read(self, name: str) -> bytes:
        """Return a file's content, or raise ``ImageError``."""
        state: FileState = None
        try:
            path, status = self._find(name)
            content = _content(path)
            state = [status.st_size, status.st_mtime_ns, xxhash.xxh3_64_hexdigest(content)]
            self.by_permissions[path.parent, status.st_mode, status.st_gid] = path
            return content
        finally:
            self.seen.setdefault(name, state)

    def has_changed(self, name: str, state: FileState) -> bool:
        """Whether a file differs from its earlier entry in ``seen``."""
        try:
            path, status = self._find(name)
            if state and state[:2] == [status.st_size, status.st_mtime_ns]:
                return False
            digest = xxhash.xxh3_64_hexdigest(_content(path))
        except ImageError:
            return state is not None
        return state is None or digest != state[2]

    @cached_property
    def _folders(self) -> list[Path]:
        """The real folders that may hold images, in the order in which they are searched."""
        folders = (*self._part.folders, *self._image_folders)
        return list(dict.fromkeys(Path(os.path.realpath(folder)) for folder in folders))

    def _find(self, name: str) -> tuple[Path, os.stat_result]:
        """Find a file by its name. No message shows whether a file outside the folders exists."""
        # macOS stores an accent apart from its letter, and finds a file by either spelling.
        spellings = [name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD"))]
        paths = dict.fromkeys(folder / each for folder in self._folders for each in spellings)
        try:
            places = {path: real_place(path) for path in paths}
            allowed = [named for named, place in places.items() if self._is_allowed(place)]
            # The place of a name is certain only if it exists: a loop of links ends the resolving.
            found = next(filter(Path.exists, allowed), None)
            status = found.stat() if found else None
        except OSError as error:
            raise ImageError(f"cannot be read ({reason(error)})") from None
        except ValueError:
            raise ImageError("has a name that no file can have") from None
        if found is None or status is None:
            raise self._not_found(is_outside=next(iter(places), None) not in allowed)
        if not stat.S_ISREG(status.st_mode):
            raise ImageError("is not a regular file")
        if status.st_size > MAX_BYTES:
            raise ImageError(f"is larger than the limit of {MAX_BYTES >> 20} MiB")
        return places[found], status

    def _is_allowed(self, place: Path) -> bool:
        return any(map(place.is_relative_to, self._folders))

    def _not_found(self, is_outside: bool) -> ImageError:
        key = setting_name("data.image_folders")
        if is_outside:
            return ImageError(
                f"is outside the data's folder, or a link leads out of it; to allow that, name the "
                f"image's folder in {key}"
            )
        if self._part.is_downloaded_alone:
            return ImageError(
                "was not downloaded with the data; give the URL of a folder that holds both"
            )
        return ImageError(f"is not found, as a path from the data's folder or from any of {key}")


def _content(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            # The file may have grown since its size was checked.
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ImageError(f"cannot be read ({reason(error)})") from None
