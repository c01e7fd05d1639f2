"""Who may read a source, and so the files that are made from it."""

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
    """Beside the owner: everyone, one group, or nobody. The umask may allow fewer."""

    everyone: bool = False
    group: int | None = None

    @classmethod
    def of(cls, parts: Iterable[Part], data: DataConfig, folder: Path) -> Self:
        """For what is made from all the ``parts``, and kept in ``folder``."""
        settings = data.model_dump(
            mode="json", include={"system", "template_args", "chat_template"}
        )
        if without_text(settings, "data") != settings:
            # That text is in every row, and nothing says who may read the config that it came from.
            return cls()
        groups = set()
        with explained("Cannot tell who may read the data", OSError):
            for path, needed in _on_the_way(parts, folder.resolve()).items():
                status = path.stat()
                if not status.st_mode & needed & stat.S_IRWXG:
                    return cls()
                if not status.st_mode & needed & stat.S_IRWXO:
                    groups.add(status.st_gid)
        if len(groups) == 1:
            return cls(group=groups.pop())
        return cls(everyone=not groups)

    def folder_mode(self, parent: Path) -> int:
        """To create a folder with."""
        status = parent.stat()
        # Otherwise its group is the parent's on some file systems, and this process's on others.
        knows_group = status.st_mode & stat.S_ISGID or status.st_gid == os.getegid()
        return self._allowed(status.st_gid if knows_group else None)

    def file_mode(self, parent: Path) -> int:
        """To create a file with."""
        return self.folder_mode(parent) & 0o666

    def restrict(self, *paths: Path) -> list[str]:
        """Shut all others out of those that exist, and of what is in them. Returns a warning where that fails."""
        warnings = []
        for path in paths:
            try:
                for each in (path, *path.rglob("*")):
                    self._narrow(each)
            except OSError as error:
                warnings.append(
                    f"{path} is more readable than its source, and cannot be closed: {reason(error)}."
                )
        return warnings

    def _narrow(self, path: Path) -> None:
        # Another rank may be removing it.
        with suppress(FileNotFoundError, NotADirectoryError):
            narrow_mode(path, self._allowed(path.stat().st_gid))

    def _allowed(self, group: int | None) -> int:
        if self.everyone:
            return 0o777
        return 0o770 if group is not None and group == self.group else 0o700


def _on_the_way(parts: Iterable[Part], folder: Path) -> dict[Path, int]:
    """The files and folders that a reader must get past, each with the permission that it takes."""
    files = [file.resolve() for part in parts for file in part.files]
    # A folder above both guards the copy as it does the source.
    guards = {parent for file in files for parent in file.parents} - {folder, *folder.parents}
    return dict.fromkeys(files, _READ) | dict.fromkeys(guards, _SEARCH)
