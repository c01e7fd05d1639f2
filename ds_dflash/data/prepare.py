"""The run's packed rows, built once and then opened from the cache."""

import dataclasses
import json
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import xxhash

from ds_dflash.config.data import DataConfig, Source
from ds_dflash.config.schema import RunConfig
from ds_dflash.data.conversations.account import Account
from ds_dflash.data.files.permissions import Audience
from ds_dflash.data.files.sources import resolve
from ds_dflash.data.rows.answer_text import THOUGHT_CLOSING
from ds_dflash.data.rows.build import Input, Progress, Stats, anchor_rate, build, cost_of_segments
from ds_dflash.data.rows.cache_entry import DamagedEntry, describe, open_or_fill, read_entry
from ds_dflash.data.rows.chat_template import Template, encode, tokenizer_id
from ds_dflash.data.rows.segments import Segmenter
from ds_dflash.data.rows.source_report import format_note
from ds_dflash.data.rows.store import Rows
from ds_dflash.data.rows.template_args import check_template_args
from ds_dflash.errors import UserError, explained

# Raise it with any change to the files, or to the rows that the same data gives.
FORMAT_VERSION = 1
# Raise it when the reader is mended. New runs then read their data again, and stopped ones keep their entries.
READING = 2
_READ_BEFORE = "The run goes on with the rows that an earlier version read for it. A new run reads the data again."
# These do not change the rows, or enter the key by their content.
_NOT_IN_KEY = {"cache_dir", "anchors_per_row", "prompts", "train", "eval", "columns", "chat_template"}


@dataclass(frozen=True)
class Prepared:
    train: Rows
    eval: Rows
    fingerprint: str
    """A hash of the packed rows, whatever the host and the paths."""
    stats: Stats
    notes: list[str]
    """Warnings for the user."""
    folder: Path
    _used: bytes = field(repr=False)
    accounts: Sequence[tuple[str, Account]] = ()
    """Each source's name, and how it was read."""

    def uses_token(self, token_id: int) -> bool:
        """Whether the id occurs in the training or held-out rows, padding aside."""
        return 0 <= token_id < 8 * len(self._used) and bool(self._used[token_id // 8] >> token_id % 8 & 1)


def prepare(
    config: RunConfig, tokenizer: Any, vocab_size: int, progress: Progress | None = None, resumes: str | None = None
) -> Prepared:
    """Open the run's rows, building them first if the cache lacks them. Many processes may call it at once.

    ``resumes`` is the fingerprint of the rows that a stopped run began with.
    """
    notes = check_template_args(tokenizer, config.data)
    data = _with_responses(config)
    inputs = _inputs(data, notes.append)
    prepared = _open_or_build(inputs, data, tokenizer, vocab_size, progress, resumes)
    return dataclasses.replace(prepared, notes=notes + prepared.notes)


def _with_responses(config: RunConfig) -> DataConfig:
    """With the target's answers in place of any prompts. The user's names for columns do not hold in those."""
    data, answers = config.data, {key: out for key, (_, out) in config.prompt_files.items()}
    if not answers:
        return data
    if unanswered := [key for key, out in answers.items() if not out.exists()]:
        raise UserError(
            f"{unanswered[0]} has not been answered yet. The launch does that first, and so does "
            "`ds-dflash generate --config RUN.yaml`."
        )
    own = (source.model_copy(update={"columns": data.columns_of(source)}) for source in data.sources)
    train, held = (Source(path=str(answers["data.prompts"])), *own), data.eval and str(answers["data.eval"])
    return data.model_copy(update={"train": train, "eval": held, "columns": {}})


def _inputs(data: DataConfig, say: Callable[[str], None]) -> list[Input]:
    inputs = [Input(source.path, resolve(source.path, say), data.columns_of(source)) for source in data.sources]
    if data.eval is not None:
        inputs.append(Input(data.eval, resolve(data.eval, say), data.columns))
    return inputs


def _open_or_build(
    inputs: list[Input],
    data: DataConfig,
    tokenizer: Any,
    vocab_size: int,
    progress: Progress | None,
    resumes: str | None,
) -> Prepared:
    root = Path(data.cache_dir or os.environ.get("DS_DFLASH_CACHE") or "~/.cache/ds_dflash").expanduser()
    key = _key(inputs, data, tokenizer, vocab_size)
    folder, notes = root / "data" / f"{key}-{READING}", []
    audience = Audience.of((part for source in inputs for part in source.parts), data, folder.parent)
    notes += audience.restrict(*folder.parent.glob(f"{key}*"))
    for earlier, then in _earlier_entries(key, inputs, data, tokenizer, vocab_size) if resumes else ():
        try:
            if (prepared := _open(folder.with_name(earlier), then, data)) and prepared.fingerprint == resumes:
                return dataclasses.replace(prepared, notes=[*notes, *prepared.notes, _READ_BEFORE])
        except DamagedEntry as damage:
            notes.append(f"The data cache in {folder.with_name(earlier)} is damaged ({damage}), so it is not used.")

    def fill() -> None:
        segmenter = Segmenter(tokenizer, data, vocab_size)
        built = build(folder, inputs, segmenter, data, vocab_size, progress or (lambda stage, done: None))
        if _key(inputs, data, tokenizer, vocab_size) != key:
            raise UserError("The data changed while it was being read. Run again once it is fully written.")
        describe(folder, {"version": FORMAT_VERSION, **dataclasses.asdict(built)})

    remedy = "Set data.cache_dir to a folder with room that you may write to."
    with explained(f"Cannot write the data cache in {root}", OSError, DamagedEntry, remedy=remedy):
        prepared = open_or_fill(folder, lambda: _open(folder, inputs, data), fill, notes.append, audience)
    return dataclasses.replace(prepared, notes=notes + prepared.notes)


def _earlier_entries(
    key: str, inputs: list[Input], data: DataConfig, tokenizer: Any, vocab_size: int
) -> Iterator[tuple[str, list[Input]]]:
    """The names that earlier readers gave their entries for this data, each with the files that it took."""
    yield from ((name, inputs) for name in (key, *(f"{key}-{reading}" for reading in range(2, READING))))
    # The first passed over a folder's workbooks.
    fewer = [Input(each.name, [part for part in each.parts if part.format != "xlsx"], each.columns) for each in inputs]
    if fewer != inputs:
        yield _key(fewer, data, tokenizer, vocab_size), fewer


def _key(inputs: Sequence[Input], data: DataConfig, tokenizer: Any, vocab_size: int) -> str:
    """A hash of all that decides the rows. It has the template but none of its output, which may hold today's date."""
    # Encoding also clears any padding and truncation that the last caller left in the tokenizer's state.
    sample = encode(tokenizer, ["Hello, wörld 123\n"], special_tokens=True)
    backend = getattr(tokenizer, "backend_tokenizer", None)
    # Entries from before these keys existed must keep their names.
    unset = {key for key in ("system", "encoding") if getattr(data, key) is None}
    described = {
        "version": FORMAT_VERSION,
        "inputs": [[source.columns, [part.digest() for part in source.parts]] for source in inputs],
        "weights": [source.weight for source in data.sources],
        "settings": data.model_dump(mode="json", exclude=_NOT_IN_KEY | unset),
        "template": Template(tokenizer, data).source,
        "tokenizer": [backend.to_str() if backend else tokenizer_id(tokenizer), tokenizer.special_tokens_map, sample],
        "vocab_size": vocab_size,
    }
    if THOUGHT_CLOSING in str(described["template"]):
        # Entries without this lack Gemma 4's thoughts. A new version would cost all other stopped runs their entries.
        described["thoughts"] = True
    return xxhash.xxh3_128_hexdigest(json.dumps(described, sort_keys=True, default=str).encode())


def _open(folder: Path, inputs: Sequence[Input], data: DataConfig) -> Prepared | None:
    """The cache entry, or None if there is none."""
    # It may be sound and someone else's, so it is not rebuilt.
    with explained(f"Cannot read the data cache in {folder}", OSError, remedy="Delete it, or set data.cache_dir."):
        entry = read_entry(folder, data.row_tokens)
    if entry is None:
        return None
    (description, train, held), names = entry, [part.name for source in inputs for part in source.parts]
    try:
        stats = Stats(**description["stats"])
        rate = anchor_rate(description["candidates"], data, stats.train_supervised_tokens)
        stored = description.get("accounts", ())
        accounts = [(source.name, Account(**account)) for source, account in zip(inputs, stored, strict=False)]
        notes = [format_note(note, names) for note in description["notes"]]
        used = bytes.fromhex(description["used_tokens"])
    except (ValueError, KeyError, TypeError):
        raise DamagedEntry("its description is incomplete") from None
    notes += cost_of_segments(stats, description.get("repeated_tokens"))
    notes += [warning for name, account in accounts for warning in account.warnings(name)]
    stats = dataclasses.replace(stats, anchors_per_supervised_token=rate)
    return Prepared(train, held, description["fingerprint"], stats, notes, folder, used, accounts)
