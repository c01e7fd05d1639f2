"""The run's packed rows, built once and then opened from the cache."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import xxhash

from ds_dflash.config.data import DataConfig, Source
from ds_dflash.config.schema import RunConfig
from ds_dflash.data import earlier_rows
from ds_dflash.data.conversations.report import ReadReport
from ds_dflash.data.files.permissions import ReadAccess
from ds_dflash.data.files.sources import resolve
from ds_dflash.data.rows.answer_layout import THOUGHT_CLOSING
from ds_dflash.data.rows.build import Rules, Stats, anchor_rate, build, cost_of_segments
from ds_dflash.data.rows.cache_entry import DamagedEntry, describe, open_or_fill, read_entry
from ds_dflash.data.rows.chat_template import Template, encode, tokenizer_id
from ds_dflash.data.rows.held_out import HeldOut, Use
from ds_dflash.data.rows.segments import Segmenter
from ds_dflash.data.rows.source_report import format_note
from ds_dflash.data.rows.store import Rows
from ds_dflash.data.rows.template_args import check_template_args
from ds_dflash.data.rows.tokenising import Input, Progress
from ds_dflash.errors import UserError, explained
from ds_dflash.terminal import plural

# Raise it with any change to the files, or to the rows that the same data gives.
FORMAT_VERSION = 1
# Raise it when the reader is mended. New runs then read their data again, and stopped ones keep their entries.
READING = 3
_REBUILT = "earlier"
"""In place of that number, for rows that were built again by the rules of earlier releases."""
_READ_BEFORE = "The run goes on with the rows that an earlier version read for it. A new run reads the data again."
# These do not change the rows, or enter the key by their content.
_NOT_IN_KEY = {
    "cache_dir",
    "anchors_per_row",
    "prompts",
    "train",
    "eval",
    "columns",
    "chat_template",
}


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
    accounts: Sequence[tuple[str, ReadReport]] = ()
    """Each source's name, and how it was read."""
    eval_uses: Sequence[Sequence[int]] = field(default=(), kw_only=True, repr=False)
    """The ``Use`` of each segment of each held-out row."""

    def held_out(self, divided: bool) -> HeldOut:
        """If ``divided``, the proof gets conversations that training does not evaluate, where there are any."""
        return HeldOut(
            self.eval, self.eval_uses, divided and any(Use.PROOF in row for row in self.eval_uses)
        )

    def uses_token(self, token_id: int) -> bool:
        """Whether the id occurs in the training or held-out rows, padding aside."""
        return 0 <= token_id < 8 * len(self._used) and bool(
            self._used[token_id // 8] >> token_id % 8 & 1
        )


def prepare(
    config: RunConfig,
    tokenizer: Any,
    vocab_size: int,
    progress: Progress | None = None,
    resumes: str | None = None,
) -> Prepared:
    """Open the run's rows, building them first if the cache lacks them. Many processes may call it at once.

    ``resumes`` is the fingerprint of the rows that a stopped run began with.
    """
    notes = check_template_args(tokenizer, config.data)
    data = _with_responses(config)
    inputs = _inputs(data, notes.append)
    cache = _Cache(inputs, data, tokenizer, vocab_size, progress or (lambda stage, done: None))
    prepared = cache.begun_with(resumes) if resumes else cache.current()
    return replace(prepared, notes=notes + cache.notes + prepared.notes)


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
    own = data.sources_with_columns
    train, held = (
        (Source(path=str(answers["data.prompts"])), *own),
        data.eval and str(answers["data.eval"]),
    )
    return data.model_copy(update={"train": train, "eval": held, "columns": {}})


def _inputs(data: DataConfig, say: Callable[[str], None]) -> list[Input]:
    inputs = [
        Input(source.path, resolve(source.path, say), data.columns_of(source))
        for source in data.sources
    ]
    if data.eval is not None:
        inputs.append(Input(data.eval, resolve(data.eval, say), data.columns))
    return inputs


class _Cache:
    """The entries for one run's data."""

    def __init__(
        self,
        inputs: list[Input],
        data: DataConfig,
        tokenizer: Any,
        vocab_size: int,
        progress: Progress,
    ) -> None:
        self._inputs = inputs
        self._data = data
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._progress = progress
        self._root = data.cache_root
        self._key = self._key_of(inputs)
        entries = self._root / "data"
        self._audience = ReadAccess.of(
            (part for source in inputs for part in source.parts), data, entries
        )
        self.notes = list(self._audience.restrict(*entries.glob(f"{self._key}*")))

    def current(self) -> Prepared:
        """The rows as this release makes them."""
        return self._open_or_build(f"{self._key}-{READING}", self._data, Rules())

    def begun_with(self, fingerprint: str) -> Prepared:
        """The rows of a stopped run. If none have its fingerprint, they are the current ones, which it will refuse."""
        for name, inputs in self._earlier_entries():
            folder = self._root / "data" / name
            try:
                prepared = _open(folder, inputs, self._data)
            except DamagedEntry as damage:
                self.notes.append(
                    f"The data cache in {folder} is damaged ({damage}), so it is not used."
                )
                continue
            if prepared and prepared.fingerprint == fingerprint:
                return replace(prepared, notes=[*prepared.notes, _READ_BEFORE])
        with suppress(UserError):
            prepared = self.current()
            if prepared.fingerprint == fingerprint:
                return prepared
        with suppress(UserError):
            # The run has accepted whatever is lost.
            tolerant = self._data.model_copy(update={"max_bad_share": 1.0})
            prepared = self._open_or_build(f"{self._key}-{_REBUILT}", tolerant, earlier_rows.RULES)
            if prepared.fingerprint == fingerprint:
                return replace(prepared, notes=[*prepared.notes, _READ_BEFORE])
        return self.current()

    def _earlier_entries(self) -> Iterator[tuple[str, list[Input]]]:
        """The names that earlier readers gave their entries for this data, each with the files that it took."""
        inputs = self._inputs
        yield self._key, inputs
        yield from (
            (f"{self._key}-{reading}", inputs) for reading in (*range(2, READING), _REBUILT)
        )
        # The first passed over a folder's workbooks.
        fewer = [
            replace(each, parts=[part for part in each.parts if part.format != "xlsx"])
            for each in inputs
        ]
        if fewer != inputs:
            yield self._key_of(fewer), fewer

    def _open_or_build(self, name: str, data: DataConfig, rules: Rules) -> Prepared:
        folder = self._root / "data" / name

        def fill() -> None:
            segmenter = Segmenter(self._tokenizer, data, self._vocab_size)
            built = build(
                folder, self._inputs, segmenter, data, self._vocab_size, self._progress, rules
            )
            if self._key_of(self._inputs) != self._key:
                raise UserError(
                    "The data changed while it was being read. Run again once it is fully written."
                )
            description = {"version": FORMAT_VERSION, **asdict(built)}
            if rules is earlier_rows.RULES:
                # Those rules did not keep a conversation on one side, so the rows have to show what is unseen.
                del description["eval_uses"]
            describe(folder, description)

        remedy = "Set data.cache_dir to a folder with room that you may write to."
        with explained(
            f"Cannot write the data cache in {self._root}", OSError, DamagedEntry, remedy=remedy
        ):
            return open_or_fill(
                folder,
                lambda: _open(folder, self._inputs, data),
                fill,
                self.notes.append,
                self._audience,
            )

    def _key_of(self, inputs: Sequence[Input]) -> str:
        return _key(inputs, self._data, self._tokenizer, self._vocab_size)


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
        "tokenizer": [
            backend.to_str() if backend else tokenizer_id(tokenizer),
            tokenizer.special_tokens_map,
            sample,
        ],
        "vocab_size": vocab_size,
    }
    if THOUGHT_CLOSING in str(described["template"]):
        # Entries without this lack Gemma 4's thoughts. A new version would cost all other stopped runs their entries.
        described["thoughts"] = True
    return xxhash.xxh3_128_hexdigest(json.dumps(described, sort_keys=True, default=str).encode())


def _open(folder: Path, inputs: Sequence[Input], data: DataConfig) -> Prepared | None:
    """The cache entry, or None if there is none."""
    # It may be sound and someone else's, so it is not rebuilt.
    with explained(
        f"Cannot read the data cache in {folder}",
        OSError,
        remedy="Delete it, or set data.cache_dir.",
    ):
        entry = read_entry(folder, data.row_tokens)
    if entry is None:
        return None
    (description, train, held), names = (
        entry,
        [part.name for source in inputs for part in source.parts],
    )
    try:
        stats = Stats(**description["stats"])
        rate = anchor_rate(description["candidates"], data, stats.train_supervised_tokens)
        stored = description.get("accounts", ())
        accounts = [
            (source.name, ReadReport(**account))
            for source, account in zip(inputs, stored, strict=False)
        ]
        notes = [format_note(note, names) for note in description["notes"]]
        used = bytes.fromhex(description["used_tokens"])
    except (ValueError, KeyError, TypeError):
        raise DamagedEntry("its description is incomplete") from None
    notes += cost_of_segments(stats, description.get("repeated_tokens"))
    notes += [warning for name, account in accounts for warning in account.warnings(name)]
    stats = replace(stats, anchors_per_supervised_token=rate)
    uses = (
        description["eval_uses"]
        if "eval_uses" in description
        else earlier_rows.uses_of_held_out(train, held)
    )
    if seen := sum(row.count(Use.NONE) for row in uses):
        notes.append(
            f"No figure counts {plural(seen, 'held-out segment')} with a prompt that is trained on too."
        )
    return Prepared(
        train,
        held,
        description["fingerprint"],
        stats,
        notes,
        folder,
        used,
        accounts,
        eval_uses=uses,
    )
