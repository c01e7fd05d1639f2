"""Keeping the files that are made from a source as private as the source itself."""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ds_dflash.config.data import DataConfig
from ds_dflash.data.files.sources import Part
from ds_dflash.disk import narrow_mode
from ds_dflash.errors import explained, reason
from ds_dflash.redaction import without_text

_READ = stat.S_IRGRP | stat.S_IROTH
_SEARCH = stat.S_IXGRP | stat.S_IXOTH


@dataclass(frozen=True)
class ReadAccess:
    """Who may read a file beside its owner: everyone, one group, or nobody.

    This is an upper limit: the umask may take more permissions away.
    """

    everyone: bool = False
    group: int | None = None

    @classmethod
    def of(
        cls, parts: Iterable[Part], data: DataConfig, folder: Path, images: Iterable[Path] = ()
    ) -> Self:
        """Find who may read all the ``parts``, and so a copy of them that is kept in ``folder``.

        ``images`` are files that their records name, as ``SourceImages.typical_files`` gives them.
        """
        if data.fetch_images:
            # Who may read what is at a URL is not known.
            return cls()
        settings = data.model_dump(
            mode="json", include={"system", "template_args", "chat_template"}
        )
        # `without_text` replaces text that the user wrote by a hash, so this tests for such text.
        if without_text(settings, "data") != settings:
            # The config adds text to every conversation, and who may read the config is not known.
            return cls()
        files = [*(file for part in parts for file in part.files), *images]
        groups = set()
        with explained("Cannot tell who may read the data", OSError):
            for path, needed in _required_permissions(files, folder.resolve()).items():
                status = path.stat()
                if not status.st_mode & needed & stat.S_IRWXG:
                    return cls()
                if not status.st_mode & needed & stat.S_IRWXO:
                    groups.add(status.st_gid)
        if len(groups) == 1:
            return cls(group=groups.pop())
        return cls(everyone=not groups)

    def folder_mode(self, parent: Path) -> int:
        """The mode with which to create a folder in ``parent``."""
        status = parent.stat()
        # Unless the parent has the setgid bit or our own group, a new folder's group is unknown: it
        # is the parent's on some file systems, and ours on others.
        knows_group = status.st_mode & stat.S_ISGID or status.st_gid == os.getegid()
        return self._mode_for_group(status.st_gid if knows_group else None)

    def file_mode(self, parent: Path) -> int:
        """The mode with which to create a file in ``parent``."""
        return self.folder_mode(parent) & 0o666

    def restrict(self, *paths: Path) -> list[str]:
        """Remove other users' access to these paths and all below, unless this object allows it.

        A path need not exist. Returns a warning for each that could not be restricted.
        """
        warnings = []
        for path in paths:
            try:
                for each in (path, *path.rglob("*")):
                    self._narrow(each)
            except OSError as error:
                warnings.append(
                    f"{path} is more readable than its source, and cannot be closed: "
                    f"{reason(error)}."
                )
        return warnings

    def _narrow(self, path: Path) -> None:
        # Another rank may be removing it.
        with suppress(FileNotFoundError, NotADirectoryError):
            narrow_mode(path, self._mode_for_group(path.stat().st_gid))

    def _mode_for_group(self, group: int | None) -> int:
        if self.everyone:
            return 0o777
        return 0o770 if group is not None and group == self.group else 0o700


def _required_permissions(paths: Iterable[Path], folder: Path) -> dict[Path, int]:
    """Map each file, and each folder above one, to the bits needed to read it."""
    files = [path.resolve() for path in paths]
    parents = {parent for file in files for parent in file.parents}
    # A folder that is above both the source and the copy protects them alike.
    parents -= {folder, *folder.parents}
    return dict.fromkeys(files, _READ) | dict.fromkeys(parents, _SEARCH)
