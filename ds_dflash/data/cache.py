"""The data cache, which keeps packed rows between jobs and which many processes may use at once.

An entry is a folder with the training rows, the held-out rows, any images and ``meta.json``. That
file is written last, so an entry that has it is complete, and it holds the hash by which the rows
are verified. The folder's name starts with the *key*, a hash of all that decides the rows.
"""

import contextlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import xxhash
from filelock import FileLock

from ds_dflash import migrations
from ds_dflash.config.data import DataConfig
from ds_dflash.data.files.permissions import ReadAccess
from ds_dflash.data.rows.build import fingerprint
from ds_dflash.data.rows.chains import Branch, Chain
from ds_dflash.data.rows.image_store import StoredImage, StoredImages
from ds_dflash.data.rows.store import Rows
from ds_dflash.data.template.answer_layout import THOUGHT_CLOSING
from ds_dflash.data.template.chat_template import Template, encode, tokenizer_id
from ds_dflash.data.tokens.tokenising import ResolvedSource
from ds_dflash.disk import sync, write_whole

FORMAT_VERSION = 1
"""Raise it with any change to the files, or to the rows that the same data gives."""
READER_VERSION = 4
"""Raise it with a fix to the code that reads records.

New runs then read their data again, while resumed runs keep the rows that they began with.
"""
TRAIN_FILE = "train.bin"
EVAL_FILE = "eval.bin"
IMAGE_FILE = "images.bin"
_METADATA_FILE = "meta.json"
# These settings do not change the rows, or enter the key by their content.
_NOT_IN_KEY = {
    "cache_dir",
    "anchors_per_row",
    "prompts",
    "train",
    "eval",
    "columns",
    "chat_template",
}
_Opened = TypeVar("_Opened")


class DamagedEntry(Exception):
    """The entry was once complete, and is no longer what was written."""


class Entry(NamedTuple):
    """A verified entry."""

    metadata: dict[str, Any]
    train: Rows
    eval: Rows
    train_chains: list[Chain]
    eval_chains: list[Chain]
    images: StoredImages


def cache_key(
    sources: Sequence[ResolvedSource], data: DataConfig, tokenizer: Any, vocab_size: int
) -> str:
    """Hash all that decides the rows.

    That includes the chat template but none of its output, which may hold today's date.
    """
    # Encoding also clears any padding and truncation that the last caller left in the tokenizer.
    sample = encode(tokenizer, ["Hello, wörld 123\n"], special_tokens=True)
    backend = getattr(tokenizer, "backend_tokenizer", None)
    vocabulary = backend.to_str() if backend else tokenizer_id(tokenizer)
    contents = [[source.columns, [part.digest() for part in source.parts]] for source in sources]
    fields = {
        "version": FORMAT_VERSION,
        "inputs": contents,
        "weights": [source.weight for source in data.sources],
        "settings": data.model_dump(mode="json", exclude=_NOT_IN_KEY),
        "template": Template(tokenizer, data).source,
        "tokenizer": [vocabulary, tokenizer.special_tokens_map, sample],
        "vocab_size": vocab_size,
    }
    # Older entries must keep their names, except those that lack Gemma 4's reasoning.
    fields = migrations.stable_cache_key_fields(fields, THOUGHT_CLOSING)
    return xxhash.xxh3_128_hexdigest(json.dumps(fields, sort_keys=True, default=str).encode())


def write_metadata(folder: Path, metadata: dict[str, Any]) -> None:
    """Write ``meta.json``, which completes the entry."""
    metadata = {"version": FORMAT_VERSION, **metadata}
    write_whole(folder / _METADATA_FILE, json.dumps({**metadata, "checksum": _checksum(metadata)}))


def read_entry(folder: Path, row_tokens: int) -> Entry | None:
    """Open and verify an entry, or return None if it was never completed."""
    try:
        text = (folder / _METADATA_FILE).read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return None
    try:
        stored = dict(json.loads(text))
        checksum = stored.pop("checksum", None)
        if not migrations.is_cache_checksum_valid(checksum, _checksum(stored)):
            raise ValueError
        metadata = migrations.upgrade_cache_metadata(stored)
        train_rows = metadata["stats"]["rows"]
        eval_rows = metadata["stats"]["eval_rows"]
        expected = metadata["fingerprint"]
        branches = (metadata["train_chains"], metadata["eval_chains"])
        train_chains, eval_chains = (
            [Chain([Branch(*fields) for fields in chain], row_tokens) for chain in chains]
            for chains in branches
        )
        stored_images = [StoredImage(*fields) for fields in metadata["images"]]
    except (ValueError, KeyError, TypeError):
        raise DamagedEntry(f"{_METADATA_FILE} is not what was written") from None
    try:
        train = Rows(folder / TRAIN_FILE, train_rows, row_tokens)
        held_out = Rows(folder / EVAL_FILE, eval_rows, row_tokens)
        images = StoredImages(folder / IMAGE_FILE, stored_images)
    except (ValueError, TypeError, FileNotFoundError):
        raise DamagedEntry("a file of rows is missing or has the wrong size") from None
    digests = (train.digest, held_out.digest)
    processor = metadata["image_processor"]
    if fingerprint(row_tokens, *digests, *branches, stored_images, processor) != expected:
        raise DamagedEntry("its rows are not those that were written")
    return Entry(metadata, train, held_out, train_chains, eval_chains, images)


def open_or_fill(
    folder: Path,
    open_entry: Callable[[], _Opened | None],
    fill: Callable[[], None],
    warn: Callable[[str], None],
    access: ReadAccess,
) -> _Opened:
    """Open an entry. If it is missing or damaged, one process fills it while the others wait.

    ``open_entry`` returns None for a missing entry. ``access`` says who may read a new one.
    """
    # Without the lock, an entry that is just being rebuilt looks damaged too.
    with contextlib.suppress(DamagedEntry):
        opened = open_entry()
        if opened:
            return opened
    lock = Path(f"{folder}.lock")
    with FileLock(lock):
        try:
            opened = open_entry()
            if opened:
                return opened
        except DamagedEntry as damage:
            warn(f"The data cache in {folder} was damaged ({damage}), so it was built again.")
        # Under the lock, whatever is there was left by a killed process or is damaged.
        _clear(folder)
        try:
            # The folder's mode guards whatever is written in it, temporary files too.
            folder.mkdir(access.folder_mode(folder.parent), exist_ok=True)
            fill()
            for warning in access.restrict(folder, lock):
                warn(warning)
        except BaseException:
            _clear(folder)
            raise
        sync(folder.parent)
        opened = open_entry()
    if not opened:
        raise DamagedEntry("the new entry is gone")
    return opened


def _clear(folder: Path) -> None:
    """Remove the entry's own files, and the folder if it holds nothing else.

    A run that has the files open can still read them.
    """
    for name in (_METADATA_FILE, TRAIN_FILE, EVAL_FILE, IMAGE_FILE):
        (folder / name).unlink(missing_ok=True)
    for draft in folder.glob(f"{_METADATA_FILE}.[0-9]*.partial"):
        draft.unlink()
    with contextlib.suppress(OSError):
        folder.rmdir()


def _checksum(metadata: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(metadata).encode())
