"""From the name of a source to the files or the Hub data set that it stands for."""

import glob
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ds_dflash.disk import hash_files
from ds_dflash.errors import UserError, explained
from ds_dflash.network import quoting_no_password
from ds_dflash.terminal import plural, printable

_FORMATS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".jsonlines", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    **dict.fromkeys((".xlsx", ".xlsm"), "xlsx"),
    ".txt": "text",
}
ENDINGS = ".jsonl, .json, .parquet, .arrow, .csv, .tsv, .xlsx or .txt"
_COMPRESSED = (".gz", ".gzip", ".bz2", ".xz", ".zst")
# What `datasets` saves beside its data.
_METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
_FILES_SHOWN = 20
_HUB_NAME = re.compile(
    r"(?P<name>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>[^:]+))?"
    r"(:(?P<subset>[\w.-]+))??(:(?P<split>[\w.-]+(\[[-\d%]*:[-\d%]*\])?))?"
)


@dataclass(frozen=True)
class Part:
    """One file, or one split of a Hub data set."""

    name: str
    """How messages refer to it."""
    format: str
    files: tuple[Path, ...]
    dataset: Any = None
    """For the format ``hub``: the memory-mapped ``datasets.Dataset``."""

    def digest(self) -> str:
        """A hash of what it holds, whatever its path."""
        # Slices of one Hub split share their files, so there the name counts too.
        prefix = self.name if self.format == "hub" else self.format
        with explained(f"Cannot read {self.name}", OSError):
            return hash_files(*self.files, prefix=prefix.encode())


def resolve(source: str, say: Callable[[str], None] = lambda remark: None) -> list[Part]:
    """The parts of a source, in an order that is the same on every host. ``say`` is told of files that are left."""
    with explained(f"Cannot read {source}", OSError, RuntimeError):
        path = Path(source).expanduser()
        if path.is_file():
            return [_file(path)]
        if path.is_dir():
            return _folder(path, say)
        if path.exists():
            raise UserError(
                f"{source} is a pipe or a device, which cannot be read twice; save it to a file."
            )
        # Path.glob takes no absolute pattern.
        if matches := sorted(glob.glob(str(path), recursive=True)):  # noqa: PTH207
            return _data_files([Path(match) for match in matches], source, say)
        hub = _HUB_NAME.fullmatch(source)
        if not hub or _format(path) or path.suffix.lower() in _COMPRESSED:
            raise UserError(f"No file matches '{source}'. Relative paths start from {Path.cwd()}.")
    return [_hub(source, **hub.groupdict())]


def _format(path: Path) -> str | None:
    inner = Path(path.stem) if path.suffix.lower() in _COMPRESSED else path
    return _FORMATS.get(inner.suffix.lower())


def _file(path: Path) -> Part:
    return Part(printable(str(path), 4096), _format(path) or "unknown", (path,))


def _folder(folder: Path, say: Callable[[str], None]) -> list[Part]:
    if (folder / "dataset_dict.json").exists():
        splits = sorted(path for path in folder.iterdir() if path.is_dir())
        if len(splits) > 1:
            raise UserError(
                f"{folder} holds several splits; name one of {', '.join(map(str, splits))}."
            )
    paths = [
        path
        for path in sorted(folder.rglob("*"))
        if not any(step.startswith((".", "__MACOSX")) for step in path.relative_to(folder).parts)
        # `datasets` leaves the results of map and filter beside the data that they came from.
        and not path.match("cache-*.arrow")
    ]
    return _data_files(paths, str(folder), say)


def _data_files(paths: list[Path], source: str, say: Callable[[str], None]) -> list[Part]:
    # Excel keeps a lock file beside an open workbook.
    files = [
        path for path in paths if path.name not in _METADATA and not path.name.startswith("~$")
    ]
    formats = {path: _format(path) if path.is_file() else None for path in files}
    data = {
        path.with_suffix("")
        for path, found in formats.items()
        if found not in (None, "text", "xlsx")
    }
    # A workbook beside its own export would be read twice.
    kept = [
        path
        for path, found in formats.items()
        if found and not (found == "xlsx" and path.with_suffix("") in data)
    ]
    # Beside other data, a .txt file is a licence or a note.
    kept = [path for path in kept if formats[path] != "text"] or kept
    # A link to a folder is not followed.
    left = [
        path
        for path in sorted(formats.keys() - set(kept))
        if not path.is_dir() or path.is_symlink()
    ]
    left.sort(key=lambda path: path.suffix.lower() == ".md")
    names = ", ".join(printable(path.name, 80) for path in left[:_FILES_SHOWN]) + ", ..." * (
        len(left) > _FILES_SHOWN
    )
    if not kept:
        raise UserError(
            f"{source} has no file that ends in {ENDINGS}{f', but only {names}' if left else ''}."
        )
    if left:
        say(
            f"{printable(source, 4096)}: left out {plural(len(left), 'file')} ({names}). "
            "If one is data, name it as a source of its own, after unpacking an archive."
        )
    return [_file(path) for path in kept]


def _hub(
    source: str, name: str, revision: str | None, subset: str | None, split: str | None
) -> Part:
    import datasets  # It takes seconds to import, and local files do without it.

    had_bars = datasets.is_progress_bar_enabled()
    datasets.disable_progress_bars()
    try:
        with quoting_no_password():
            dataset = datasets.load_dataset(
                name, subset, split=split or "train", revision=revision, keep_in_memory=False
            )
    except (
        Exception
    ) as error:  # The network, the Hub and each file format raise errors of their own.
        raise UserError(
            f"'{source}' is not a file or folder, and does not load as a Hub data set: {printable(str(error), 400)} "
            "A data set is named as owner/name, owner/name:split or owner/name:subset:split."
        ) from None
    finally:
        if had_bars:
            datasets.enable_progress_bars()
    return Part(
        source, "hub", tuple(Path(entry["filename"]) for entry in dataset.cache_files), dataset
    )
