"""Counting what became of each record of a source, and telling the user."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ds_dflash.config.data import DataConfig
from ds_dflash.data.conversations.conversation import BadRecord
from ds_dflash.data.conversations.read import SourceReader
from ds_dflash.data.conversations.report import ReadReport
from ds_dflash.data.tokens.segments import TokenisedRecord
from ds_dflash.errors import UserError, setting_name
from ds_dflash.terminal import plural

_TEMPLATE_LACKS_CALLS = (
    "which the chat template cannot render; if you serve with another, set data.chat_template"
)
_NO_ANCHOR = "it has no two supervised tokens in a row, as when the answer is empty"
_ALWAYS_TOLERATED = 10
"""This many bad records or lost answers stop nothing, except bad records under a limit of 0."""
GIVE_UP_AFTER = 1000
"""A source that starts with this many bad records is refused without reading the rest."""
_REASONS_KEPT = 100
_REASONS_SHOWN = 5
_LOCATIONS_SHOWN = 3
_QUOTED = re.compile(r"(?<!\w)'.*?'(?!\w)")

Note = list[str | int]
"""A warning in pieces. A number stands for a file's name, as an index into all sources' parts.

The names are filled in when the cache is opened, as the same content may have another path by then.
"""


def format_note(note: Note, names: Sequence[str]) -> str:
    return "".join(names[piece] if isinstance(piece, int) else piece for piece in note)


@dataclass
class SourceReport:
    """Counts of one source's records, by which every command decides whether it can go on.

    A record is *bad* if it cannot be read or rendered. A valid one may still be skipped, for having
    nothing to train on.
    """

    source: str
    names: Sequence[str]
    """The names of the parts of all sources."""
    config: DataConfig
    usable: int = 0
    bad: int = 0
    skipped: int = 0
    """The bad records, and the valid ones that have nothing to train on."""
    answers: int = 0
    """How many answers the tokenised records offer for training."""
    answers_kept: float = 0
    """How many of those are in segments. One that is cut counts by the share that is left."""
    truncated: int = 0
    """The usable records that were cut at ``data.context_tokens``."""
    cut_at_row: int = 0
    """Those of them that were cut at ``data.row_tokens`` instead, because of their images."""
    dropped_reasoning: int = 0
    """The usable records with reasoning that the chat template has no place for."""
    ended_at_call: int = 0
    """The usable records that were ended before a tool call which the template cannot show."""
    has_continuations: bool = False
    """Whether some records continue others, so that a record is not a conversation."""
    read_report: ReadReport = field(default_factory=ReadReport)
    """The layouts and columns that the records were read by."""
    remarks: list[tuple[str, str]] = field(default_factory=list)
    """The reader's warnings about input that became no record, as a file's name and a text."""
    _tokenised: int = 0
    _cut_locations: list[tuple[int, str]] = field(default_factory=list)
    _reasons: Counter[str] = field(default_factory=Counter)
    """Those that differ only in what they quote are counted as one kind."""
    _examples: dict[str, str] = field(default_factory=dict)
    """The first reason of each kind."""
    _varied: set[str] = field(default_factory=set)
    """The kinds whose reasons are not all the same."""
    _locations: dict[str, list[tuple[int, str]]] = field(default_factory=dict)

    @classmethod
    def of(cls, source: str, reader: SourceReader, names: Sequence[str] = ("",)) -> "SourceReport":
        """Start the report on a reader's source. Only notes that are stored need ``names``."""
        return cls(source, names, reader.config, read_report=reader.report, remarks=reader.remarks)

    def count(self, record: TokenisedRecord | BadRecord, part: int = 0) -> None:
        """Count one record, and give up early on a source that starts with only bad ones."""
        if isinstance(record, BadRecord):
            self.bad += 1
            self.skip(record.reason, record.location, part)
            if self.bad == GIVE_UP_AFTER and not self.usable and self.config.max_bad_share < 1:
                raise self._error(
                    f"None of the first {self.skipped:,} records of {self.source} can be used."
                )
            return
        self._tokenised += 1
        if not record.rejected:
            self.answers += max(record.answers, 1)
        self.answers_kept += record.answers_kept
        if record.rejected:
            self.skip("its label marks the answer as a bad one", record.location, part)
        elif record.segments:
            self.usable += 1
            self.truncated += record.truncated
            self.cut_at_row += record.cut_at_row
            if record.truncated and self.truncated <= _LOCATIONS_SHOWN:
                self._cut_locations.append((part, record.location.removeprefix(self.names[part])))
            self.dropped_reasoning += record.dropped_reasoning
            self.ended_at_call += record.ended_at_call
        elif record.ended_at_call:
            reason = f"its first answer is a tool call, {_TEMPLATE_LACKS_CALLS}"
            self.skip(reason, record.location, part)
        elif record.truncated:
            limit = one_row_limit(self.config) if record.cut_at_row else self._limit()
            reason = f"its prompt leaves no room for the answer in {limit}"
            self.skip(reason, record.location, part)
        else:
            self.skip(_NO_ANCHOR, record.location, part)

    def check(self) -> None:
        """Refuse a source of which too little is usable."""
        total = self.usable + self.skipped
        share = self.config.max_bad_share
        if not total:
            raise UserError(f"{self.source} has no records.")
        if not self.usable:
            raise self._error(f"No record of {self.source} can be used.")
        if too_many(self.bad, total, share):
            raise self._error(
                f"{self.bad:,} of the {total:,} records of {self.source} are bad. "
                f"Mend them, or raise {setting_name('data.max_bad_share')} (now {share:g}) to go "
                "on without them."
            )
        # A record that was not tokenised counts as one answer.
        answers = self.answers + total - self._tokenised
        lost = answers - (self.answers_kept if self._tokenised else self.usable)
        if most_is_lost(lost, answers, share):
            raise self._error(
                f"{lost / answers:.0%} of the {answers:,} answers of {self.source} would be lost. "
                f"To go on with the rest, raise {setting_name('data.max_bad_share')} (now "
                f"{share:g}) above that share."
            )

    def notes(self) -> list[Note]:
        """List the commonest reasons for skipping, with a few locations, and then other losses."""
        notes: list[Note] = []
        rest = self.skipped
        for kind, count in self._reasons.most_common(_REASONS_SHOWN):
            where = _listed(self._locations[kind], count)
            like = " for reasons like the first one's" if kind in self._varied else ""
            reason = self._examples[kind].rstrip(".")
            notes.append([f"Skipped {plural(count, 'record')} ", *where, f"{like}: {reason}."])
            rest -= count
        if rest:
            notes.append([f"Skipped {plural(rest, 'more record')} for other reasons."])
        notes += self._partial_use_notes()
        for name, text in self.remarks:
            notes.append([self.names.index(name) if name in self.names else name, text])
        return notes

    def warnings(self) -> list[str]:
        """Return all that the user might not expect, as text."""
        notes = [format_note(note, self.names) for note in self.notes()]
        return notes + self.read_report.warnings(self.source)

    def skip(self, reason: str, location: str, part: int = 0) -> None:
        """Count a record that this command does not use, without counting it as bad."""
        self.skipped += 1
        # Reasons may quote the record, so there can be as many as there are records.
        kind = _QUOTED.sub("''", reason)
        if kind in self._reasons or len(self._reasons) < _REASONS_KEPT:
            self._reasons[kind] += 1
            if self._examples.setdefault(kind, reason) != reason:
                self._varied.add(kind)
            if self._reasons[kind] <= _LOCATIONS_SHOWN:
                self._locations.setdefault(kind, []).append(
                    (part, location.removeprefix(self.names[part]))
                )

    def _partial_use_notes(self) -> Iterator[Note]:
        """Yield the notes on records of which only a part is used."""
        noun = "record" if self.has_continuations else "conversation"
        if self.truncated:
            where = _listed(self._cut_locations, self.truncated)
            cut = f"Cut {self.truncated:,} of {plural(self.usable, noun)} "
            limits = [self._limit()] if self.cut_at_row < self.truncated else []
            if self.cut_at_row:
                limits.append(one_row_limit(self.config))
            yield [cut, *where, f" at {', or at '.join(limits)}."]
        if self.ended_at_call:
            ended = plural(self.ended_at_call, noun)
            yield [f"Ended {ended} before a tool call, {_TEMPLATE_LACKS_CALLS}."]
        if self.dropped_reasoning:
            yield [
                f"Left out the reasoning of {plural(self.dropped_reasoning, noun)}: "
                "the chat template has no place for it, or data.template_args turns thinking off."
            ]

    def _limit(self) -> str:
        """Name the length at which conversations are cut, and what decides it."""
        tokens = self.config.segment_tokens
        if tokens == self.config.row_tokens:
            return (
                f"{tokens:,} tokens; raise data.row_tokens, or give all drafter layers a window "
                f"of at most {tokens // 2:,} and leave out data.context_tokens"
            )
        return f"{tokens:,} tokens (data.context_tokens if it is set, else the target's own limit)"

    def _error(self, summary: str) -> UserError:
        return UserError("\n  ".join([summary, *self.warnings()]))


def one_row_limit(config: DataConfig) -> str:
    """Name the length of a conversation whose images attend both ways, and what decides it."""
    tokens = min(config.row_tokens, config.segment_tokens)
    key = "data.row_tokens" if tokens == config.row_tokens else "data.context_tokens"
    return f"{tokens:,} tokens ({key}; this target needs a conversation with images in one row)"


def _listed(locations: Sequence[tuple[int, str]], count: int) -> Note:
    """The first few of ``count`` locations, in brackets."""
    note: Note = ["("]
    for index, (part, location) in enumerate(locations):
        note += ["; " if index else "", part, location]
    return [*note, "; ...)" if count > len(locations) else ")"]


def too_many(bad: int, total: float, share: float) -> bool:
    """Whether more records are bad than ``data.max_bad_share`` allows."""
    return bad > share * total and (bad > _ALWAYS_TOLERATED or not share)


def most_is_lost(lost: float, total: float, max_bad_share: float) -> bool:
    """Whether so many of the answers are lost that the command must stop, whatever the reason."""
    return lost > _ALWAYS_TOLERATED and lost > max(0.5, max_bad_share) * total
