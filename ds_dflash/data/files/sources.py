"""Resolving a source, such as ``data.train``, to its files or its Hub data set."""

import glob
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ds_dflash.config.places import is_url
from ds_dflash.data.files.arrow_files import hub_records
from ds_dflash.data.files.formats import COMPRESSED_ENDINGS, FORMATS, format_of, known_endings
from ds_dflash.data.files.hub_cache import real_place
from ds_dflash.data.files.records import ReadOptions, Records
from ds_dflash.disk import hash_files
from ds_dflash.errors import UserError, explained, hiding_url_passwords
from ds_dflash.storage.downloads import download
from ds_dflash.terminal import plural, printable

# The `datasets` library saves these beside its data.
_METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
_FILES_SHOWN = 20
_IMAGE_ENDINGS = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp")
_WILDCARD = re.compile(r"[*?\[]")
# owner/name, then optionally @revision, :subset and :split. A split may be sliced: train[:10%].
_HUB_NAME = re.compile(
    r"(?P<name>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>[^:]+))?"
    r"(:(?P<subset>[\w.-]+))??(:(?P<split>[\w.-]+(\[[-\d%]*:[-\d%]*\])?))?"
)


@dataclass(frozen=True)
class Part:
    """One part of a source: a file, or a split (such as ``train``) of a Hub data set."""

    name: str
    """How messages refer to it."""
    format: str
    """A key of ``FORMATS``, or ``hub``."""
    files: tuple[Path, ...]
    dataset: Any = None
    """For the format ``hub``, the memory-mapped ``datasets.Dataset``."""
    folders: tuple[Path, ...] = ()
    """The data's own folders, in which its records may name image files."""
    is_downloaded_alone: bool = False
    """Whether it is from an object store, without the other files of its folder there."""

    def records(self, options: ReadOptions) -> Records:
        """Read the records with the reader of the part's format."""
        if self.format == "hub":
            return hub_records(self.dataset, self.name, options)
        return FORMATS[self.format].read(self.files[0], options)

    def digest(self) -> str:
        """Hash the content. A file's path does not count."""
        # Slices of one Hub split share their files, so there the name counts too.
        prefix = self.name if self.format == "hub" else self.format
        with explained(f"Cannot read {self.name}", OSError):
            return hash_files(*self.files, prefix=prefix.encode())


def resolve(source: str, warn: Callable[[str], None] = lambda warning: None) -> list[Part]:
    """Find the parts of a file, folder, glob or Hub data set, in the same order on every host.

    ``warn`` is told of the files that are left out.
    """
    if is_url(source):
        return _stored_parts(source, warn)
    with explained(f"Cannot read {source}", OSError, RuntimeError):
        path = Path(source).expanduser()
        if path.is_file():
            return [_file_part(path)]
        if path.is_dir():
            return _data_parts(_paths_below(path), path, str(path), warn)
        if path.exists():
            raise UserError(
                f"{source} is a pipe or a device, which cannot be read twice; save it to a file."
            )
        # Path.glob takes no absolute pattern.
        matches = sorted(glob.glob(str(path), recursive=True))  # noqa: PTH207
        if matches:
            root = next(folder for folder in path.parents if not _WILDCARD.search(str(folder)))
            return _data_parts([Path(match) for match in matches], root, source, warn)
        hub_name = _HUB_NAME.fullmatch(source)
        names_a_file = format_of(path) != "unknown" or path.suffix.lower() in COMPRESSED_ENDINGS
        if names_a_file or not hub_name:
            raise UserError(f"No file matches '{source}'. Relative paths start from {Path.cwd()}.")
    return [_hub_part(source, **hub_name.groupdict())]


def _stored_parts(url: str, warn: Callable[[str], None]) -> list[Part]:
    """Download what is at a URL, and make parts of it that go by their own URLs."""
    found = download(url)
    folder = found.fetch(found.names)
    paths = [folder / name for name in found.names]
    if found.is_file:
        parts = [_file_part(paths[0])]
    else:
        paths = _paths_below(folder) if found.is_folder else sorted(paths)
        parts = _data_parts(paths, folder, url, warn)
    urls = (f"{found.store.url}/{part.files[0].relative_to(folder)}" for part in parts)
    return [
        replace(part, name=printable(name, 4096), is_downloaded_alone=not found.is_folder)
        for part, name in zip(parts, urls, strict=True)
    ]


def _file_part(path: Path, root: Path | None = None) -> Part:
    """``root`` is the folder of a source that has several files."""
    # If the file is a link, its images may be beside the file that it leads to.
    folders = (path.parent, root or path.parent, real_place(path).parent)
    return Part(printable(str(path), 4096), format_of(path), (path,), folders=folders)


def _paths_below(folder: Path) -> list[Path]:
    """List what a folder holds at any depth, without hidden files and caches."""
    if (folder / "dataset_dict.json").exists():
        splits = sorted(path for path in folder.iterdir() if path.is_dir())
        if len(splits) > 1:
            raise UserError(
                f"{folder} holds several splits; name one of {', '.join(map(str, splits))}."
            )
    paths = []
    for path in sorted(folder.rglob("*")):
        steps = path.relative_to(folder).parts
        is_hidden = any(step.startswith((".", "__MACOSX")) for step in steps)
        # `datasets` leaves the results of map and filter beside the data that they came from.
        if not is_hidden and not path.match("cache-*.arrow"):
            paths.append(path)
    return paths


def _data_parts(
    paths: list[Path], root: Path, source: str, warn: Callable[[str], None]
) -> list[Part]:
    """Make parts of the data files among ``paths``, and warn of the other files."""
    # Excel keeps a lock file, whose name starts with ~$, beside an open workbook.
    paths = [
        path for path in paths if path.name not in _METADATA and not path.name.startswith("~$")
    ]
    data_files = _data_files(paths)
    # A symbolic link to a folder is not followed, so the warning names it too.
    left_out = [
        path for path in sorted({*paths} - {*data_files}) if not path.is_dir() or path.is_symlink()
    ]
    if data_files:
        # Records may name them.
        left_out = [path for path in left_out if path.suffix.lower() not in _IMAGE_ENDINGS]
    # Markdown files are the least likely to be data, so they are listed last.
    left_out.sort(key=lambda path: path.suffix.lower() == ".md")
    names = ", ".join(printable(path.name, 80) for path in left_out[:_FILES_SHOWN])
    if len(left_out) > _FILES_SHOWN:
        names += ", ..."
    if not data_files:
        instead = f", but only {names}" if left_out else ""
        raise UserError(f"{source} has no file that ends in {known_endings()}{instead}.")
    if left_out:
        warn(
            f"{printable(source, 4096)}: left out {plural(len(left_out), 'file')} ({names}). "
            "If one is data, name it as a source of its own, after unpacking an archive."
        )
    return [_file_part(path, root) for path in data_files]


def _data_files(paths: list[Path]) -> list[Path]:
    formats = {path: format_of(path) for path in paths if path.is_file()}
    stems_in_other_formats = {
        path.with_suffix("")
        for path, name in formats.items()
        if name not in ("unknown", "text", "xlsx")
    }
    files = []
    for path, name in formats.items():
        # A workbook beside a copy in another format, such as a.xlsx and a.csv, would be read twice.
        is_copy = name == "xlsx" and path.with_suffix("") in stems_in_other_formats
        if name != "unknown" and not is_copy:
            files.append(path)
    # Beside other data, a .txt file is a licence or a note.
    return [path for path in files if formats[path] != "text"] or files


def _hub_part(
    source: str, name: str, revision: str | None, subset: str | None, split: str | None
) -> Part:
    import datasets  # It takes seconds to import, and local files do without it.
    from huggingface_hub.constants import HF_HUB_CACHE

    had_bars = datasets.is_progress_bar_enabled()
    datasets.disable_progress_bars()
    try:
        with hiding_url_passwords():
            dataset = datasets.load_dataset(
                name, subset, split=split or "train", revision=revision, keep_in_memory=False
            )
    # The network, the Hub and each file format raise errors of their own.
    except Exception as error:
        raise UserError(
            f"'{source}' is not a file or folder, and does not load as a Hub data set: "
            f"{printable(str(error), 400)} "
            "A data set is named as owner/name, owner/name:split or owner/name:subset:split."
        ) from None
    finally:
        if had_bars:
            datasets.enable_progress_bars()
    files = tuple(Path(entry["filename"]) for entry in dataset.cache_files)
    # A data set of image files names each by its path in the download of its repository.
    repository = Path(HF_HUB_CACHE) / f"datasets--{name.replace('/', '--')}"
    return Part(source, "hub", files, dataset, folders=(repository,))
