"""A run's packed rows, built once and then opened from the data cache.

An *entry* of that cache is a folder with the rows and their metadata. Its name starts with the
*key*, a hash of the data, the tokenizer and the settings that decide the rows.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ds_dflash import migrations
from ds_dflash.config.data import SYNTHETIC_PROMPTS, DataConfig, Source
from ds_dflash.data import cache
from ds_dflash.data.conversations.read import SourceReader
from ds_dflash.data.conversations.report import ReadReport
from ds_dflash.data.files.image_loader import SourceImages
from ds_dflash.data.files.permissions import ReadAccess
from ds_dflash.data.files.sources import resolve
from ds_dflash.data.real_prompts import RealPrompts
from ds_dflash.data.rows.build import BuildPolicy, Stats, anchor_rate, build, repetition_warnings
from ds_dflash.data.rows.held_out import EvalSplit, HeldOut
from ds_dflash.data.rows.image_store import StoredImages
from ds_dflash.data.rows.legacy import LEGACY_POLICY, find_eval_splits, without_image_columns
from ds_dflash.data.rows.requests import RequestStore
from ds_dflash.data.rows.row_set import RowSet
from ds_dflash.data.rows.selection import Selection, select
from ds_dflash.data.rows.window import WindowRule
from ds_dflash.data.template.chat_template import check_template_args
from ds_dflash.data.tokens.segments import Segmenter
from ds_dflash.data.tokens.source_report import format_note
from ds_dflash.data.tokens.tokenising import Progress, ResolvedSource, part_names
from ds_dflash.errors import UserError, explained
from ds_dflash.images.processor import TEXT_ONLY, ImageProcessor
from ds_dflash.terminal import plural

_OLDER_ROWS_NOTE = (
    "The run goes on with the rows that an earlier version read for it. A new run reads the data "
    "again."
)


@dataclass(frozen=True)
class Prepared:
    """A run's packed rows, with what is known of them."""

    train: RowSet
    eval: RowSet
    fingerprint: str
    """A hash of the packed rows, whatever the host and the paths."""
    stats: Stats
    notes: list[str]
    """Warnings for the user."""
    folder: Path
    """The cache entry."""
    _used: bytes = field(repr=False)
    """A bit for each id of the vocabulary, which says whether it occurs."""
    read_reports: Sequence[tuple[str, ReadReport]] = ()
    """Each source's name, with the layouts and columns that its records were read by."""
    eval_splits: Sequence[Sequence[int]] = field(default=(), kw_only=True, repr=False)
    """For each segment of each held-out row or chain, what it is used for, as an ``EvalSplit``."""
    auto_window: int | None = field(default=None, kw_only=True)
    """The drafter's window as these rows decide it. None if the drafter keeps its own."""
    images: StoredImages | None = field(default=None, kw_only=True, repr=False)
    """Those whose ids the rows have, if there are any."""

    def held_out(self, divided: bool) -> HeldOut:
        """Return the held-out rows.

        If ``divided``, the proof gets conversations that training does not evaluate, where there
        are any.
        """
        has_proof_split = any(EvalSplit.PROOF in row for row in self.eval_splits)
        return HeldOut(self.eval, self.eval_splits, divided and has_proof_split)

    def uses_token(self, token_id: int) -> bool:
        """Whether the id occurs in the training or held-out rows, padding aside."""
        byte, bit = divmod(token_id, 8)
        return 0 <= byte < len(self._used) and bool(self._used[byte] >> bit & 1)


def prepare(
    data: DataConfig,
    tokenizer: Any,
    vocab_size: int,
    progress: Progress | None = None,
    *,
    responses: Mapping[str, Path] | None = None,
    resumes: str | None = None,
    window_rule: WindowRule = WindowRule(),  # noqa: B008 (it is frozen)
    processor: ImageProcessor = TEXT_ONLY,
) -> Prepared:
    """Open the run's rows, and first build them if the cache lacks them.

    Many processes may call this at once. If there are prompts, ``responses`` has the files of the
    target's answers, under the keys of ``RunConfig.prompt_files``. ``resumes`` is the fingerprint
    of the rows that a stopped run began with.
    """
    notes = check_template_args(tokenizer, data)
    assert responses or not data.prompts, "prompts are trained on through their responses"
    given = data
    if responses:
        data = _with_responses(data, responses)
    sources = _resolve_sources(data, notes.append)
    policy = BuildPolicy()
    if SYNTHETIC_PROMPTS in (responses or {}) and given.has_real_data and not given.eval:
        policy = BuildPolicy(select=partial(_select_real, given, tokenizer, sources))
    progress = progress or (lambda stage, done: None)
    entries = _Entries(
        sources, data, tokenizer, vocab_size, progress, window_rule, policy, processor
    )
    prepared = entries.with_fingerprint(resumes) if resumes else entries.current()
    return replace(prepared, notes=notes + entries.notes + prepared.notes)


def _with_responses(data: DataConfig, responses: Mapping[str, Path]) -> DataConfig:
    """Put the files of the target's responses in place of the prompts that they answer."""
    for key, path in responses.items():
        if not path.exists():
            raise UserError(
                f"{key} has not been answered yet. The launch does that first, and so does "
                "`ds-dflash generate --config RUN.yaml`. If the run was launched with overrides, "
                "give --config the config.yaml in its output_dir, which has them."
            )
    # The user's names for columns do not hold in the files of responses.
    answered = [
        Source(path=str(path), columns={}) for key, path in responses.items() if key != "data.eval"
    ]
    changes: dict[str, Any] = {"train": (*answered, *data.sources_with_columns)}
    if "data.eval" in responses:
        changes |= {"eval": str(responses["data.eval"]), "columns": {}}
    return data.model_copy(update=changes)


def _select_real(
    given: DataConfig,
    tokenizer: Any,
    sources: Sequence[ResolvedSource],
    store: RequestStore,
    record_counts: Sequence[int],
    data: DataConfig,
) -> Selection:
    """Hold out the real conversations from which no prompt was written.

    ``given`` is the user's section, and ``data`` has the responses in place of the prompts.
    """
    real = RealPrompts(given, tokenizer)
    readers = (SourceReader(source.parts, data, source.columns) for source in sources)
    reserved = np.array([real.is_held_out(record) for reader in readers for record in reader])
    return select(store, record_counts, data, reserved)


def _resolve_sources(data: DataConfig, warn: Callable[[str], None]) -> list[ResolvedSource]:
    """Find the files of the training sources and then, if it is given, of ``data.eval``."""
    sources = [
        ResolvedSource(source.path, resolve(source.path, warn), data.columns_of(source))
        for source in data.sources
    ]
    if data.eval is not None:
        sources.append(ResolvedSource(data.eval, resolve(data.eval, warn), data.columns))
    return sources


class _Entries:
    """The cache's entries for one run's data: today's, and those that older releases built."""

    def __init__(
        self,
        sources: list[ResolvedSource],
        data: DataConfig,
        tokenizer: Any,
        vocab_size: int,
        progress: Progress,
        window_rule: WindowRule,
        policy: BuildPolicy,
        processor: ImageProcessor,
    ) -> None:
        self._processor = processor
        self._policy = policy
        self._window_rule = window_rule
        self._sources = sources
        self._data = data
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._progress = progress
        self._root = data.cache_root / "data"
        self._key = self._key_of(sources)
        parts = (part for source in sources for part in source.parts)
        self._access = ReadAccess.of(parts, data, self._root)
        # The sources' permissions may have been tightened since their entries were built.
        self.notes = self._access.restrict(*self._root.glob(f"{self._key}*"))

    def current(self) -> Prepared:
        """Return the rows as this release makes them."""
        return self._open_or_build(f"{self._key}-{cache.READER_VERSION}", self._data, self._policy)

    def with_fingerprint(self, fingerprint: str) -> Prepared:
        """Return the rows that a stopped run began with.

        This tries older releases' entries, then today's, then a rebuild in the older releases' way.
        If none has the fingerprint, it returns today's rows, which the run will refuse.
        """
        for name, sources in self._older_entries():
            folder = self._root / name
            try:
                prepared = _open(folder, sources, self._data, self._window_rule, self._processor)
            except cache.DamagedEntry as damage:
                self.notes.append(
                    f"The data cache in {folder} is damaged ({damage}), so it is not used."
                )
                continue
            if prepared and prepared.fingerprint == fingerprint:
                return replace(prepared, notes=[*prepared.notes, _OLDER_ROWS_NOTE])
        with suppress(UserError):
            prepared = self.current()
            if prepared.fingerprint == fingerprint:
                return prepared
        with suppress(UserError):
            # The run accepted this data when it began, so no share of bad records may stop it now.
            tolerant = self._data.model_copy(update={"max_bad_share": 1.0})
            name = migrations.rebuilt_cache_entry_name(self._key)
            prepared = self._open_or_build(name, tolerant, LEGACY_POLICY)
            if prepared.fingerprint == fingerprint:
                return replace(prepared, notes=[*prepared.notes, _OLDER_ROWS_NOTE])
        return self.current()

    def _older_entries(self) -> Iterator[tuple[str, list[ResolvedSource]]]:
        """Yield the name of each entry that an older release may have built, with its sources."""
        for name in migrations.older_cache_entry_names(self._key, cache.READER_VERSION):
            yield name, self._sources
        # The first release left out a folder's workbooks, so its key was made without them.
        fewer = []
        for source in self._sources:
            parts = [part for part in source.parts if migrations.was_always_read(part.format)]
            fewer.append(replace(source, parts=parts))
        if fewer != self._sources:
            yield self._key_of(fewer), fewer

    def _open_or_build(self, name: str, data: DataConfig, policy: BuildPolicy) -> Prepared:
        folder = self._root / name
        problem = f"Cannot write the data cache in {data.cache_root}"
        remedy = "Set data.cache_dir to a folder with room that you may write to."
        with explained(problem, OSError, cache.DamagedEntry, remedy=remedy):
            return cache.open_or_fill(
                folder,
                open_entry=lambda: _open(
                    folder, self._sources, data, self._window_rule, self._processor
                ),
                fill=lambda: self._fill(folder, data, policy),
                warn=self.notes.append,
                access=self._access,
            )

    def _fill(self, folder: Path, data: DataConfig, policy: BuildPolicy) -> None:
        built = build(
            folder / cache.TRAIN_FILE,
            folder / cache.EVAL_FILE,
            folder / cache.IMAGE_FILE,
            without_image_columns(self._sources) if policy is LEGACY_POLICY else self._sources,
            Segmenter(self._tokenizer, data, self._vocab_size, self._processor),
            data,
            self._vocab_size,
            self._progress,
            policy,
        )
        if self._key_of(self._sources) != self._key:
            raise UserError(
                "The data changed while it was being read. Run again once it is fully written."
            )
        metadata = asdict(built)
        if policy is LEGACY_POLICY:
            # That policy may hold out one part of a conversation and train on another. Without
            # this key, `_open` finds from the rows which held-out prompts are not trained on.
            del metadata["eval_uses"]
        cache.write_metadata(folder, metadata)

    def _key_of(self, sources: Sequence[ResolvedSource]) -> str:
        return cache.cache_key(sources, self._data, self._tokenizer, self._vocab_size)


def _has_other_images(
    metadata: Mapping[str, Any],
    sources: Sequence[ResolvedSource],
    data: DataConfig,
    processor: ImageProcessor,
) -> bool:
    """Whether an image's file or the target's processor has changed since an entry was built."""
    built_with = metadata["image_processor"]
    if built_with is not None and built_with != processor.fingerprint():
        return True
    return any(
        SourceImages(source.parts, data).have_changed(seen)
        for source, seen in zip(sources, metadata["image_files"], strict=False)
    )


def _open(
    folder: Path,
    sources: Sequence[ResolvedSource],
    data: DataConfig,
    window_rule: WindowRule,
    processor: ImageProcessor,
) -> Prepared | None:
    """Open the cache entry, or return None if there is none, or it is of other images."""
    # An entry that cannot be read may be intact and another user's, so it is not rebuilt.
    remedy = "Delete it, or set data.cache_dir."
    with explained(f"Cannot read the data cache in {folder}", OSError, remedy=remedy):
        entry = cache.read_entry(folder, data.row_tokens)
    if entry is None or _has_other_images(entry.metadata, sources, data, processor):
        return None
    metadata = entry.metadata
    names = part_names(sources)
    has_chains = bool(entry.train_chains or entry.eval_chains)
    auto_window = window_rule.choose(entry.train, entry.train_chains, has_chains)
    # Only chains need a window, and data for a drafter without one has none.
    sizes = (auto_window or window_rule.window or 0, window_rule.block_size)
    train = RowSet(entry.train, entry.train_chains, *sizes)
    held_out = RowSet(entry.eval, entry.eval_chains, *sizes)
    in_chains = [(count, 1) for rows in train.chains for count in rows.anchor_counts()]
    try:
        stats = Stats(**metadata["stats"])
        # data.anchors_per_row is not in the key, so the stored rate may be for another value.
        rate = anchor_rate(metadata["candidates"] + in_chains, data, stats.train_supervised_tokens)
        read_reports = [
            (source.name, ReadReport(**stored))
            for source, stored in zip(sources, metadata["accounts"], strict=False)
        ]
        notes = [format_note(note, names) for note in metadata["notes"]]
        used = bytes.fromhex(metadata["used_tokens"])
    except (ValueError, KeyError, TypeError):
        raise cache.DamagedEntry("its description is incomplete") from None
    notes += repetition_warnings(stats, metadata["repeated_tokens"])
    for name, report in read_reports:
        notes += report.warnings(name)
    splits = metadata["eval_uses"]
    if splits is None:
        splits = find_eval_splits(entry.train, entry.eval)
    seen = sum(row.count(EvalSplit.SEEN) for row in splits)
    if seen:
        segments = plural(seen, "held-out segment")
        notes.append(f"No figure counts {segments} with a prompt that is trained on too.")
    return Prepared(
        train=train,
        eval=held_out,
        fingerprint=metadata["fingerprint"],
        stats=replace(
            stats, rows=len(train), eval_rows=len(held_out), anchors_per_supervised_token=rate
        ),
        notes=notes,
        folder=folder,
        _used=used,
        read_reports=read_reports,
        eval_splits=splits,
        auto_window=auto_window,
        images=entry.images or None,
    )
