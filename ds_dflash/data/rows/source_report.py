"""Counting what became of each row, and telling the user."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ds_dflash.config.data import DataConfig
from ds_dflash.data.conversations.conversation import BadRecord
from ds_dflash.data.conversations.read import SourceReader
from ds_dflash.data.conversations.report import ReadReport
from ds_dflash.data.rows.segments import Tokenised
from ds_dflash.errors import UserError
from ds_dflash.terminal import plural

NO_FORM_FOR_CALLS = (
    "which the chat template has no form for; if you serve with another, set data.chat_template"
)
_NO_ROOM = "its prompt leaves no room for the answer in {} tokens; raise data.row_tokens"
_ALWAYS_TOLERATED = 10
HOPELESS_AFTER = 1000
_REASONS_KEPT = 100
_REASONS_SHOWN = 5
_PLACES_SHOWN = 3

# A note is text with numbers among it. Each stands for the name of that part of the data, which is filled in when the
# cache is opened, because the same content may have another path by then.
Note = list[str | int]


def format_note(note: Note, names: Sequence[str]) -> str:
    return "".join(names[piece] if isinstance(piece, int) else piece for piece in note)


@dataclass
class SourceReport:
    """The fate of one source's rows. Every command that reads data stops by its rule."""

    source: str
    names: Sequence[str]
    """The names of the parts of all sources."""
    config: DataConfig
    usable: int = 0
    bad: int = 0
    skipped: int = 0
    """The bad rows, and the sound ones that have nothing to train on."""
    answers: int = 0
    """Those that the tokenised rows offer for training."""
    kept: float = 0
    """How many of those are left."""
    truncated: int = 0
    dropped_reasoning: int = 0
    ended_at_call: int = 0
    has_continuations: bool = False
    """Whether some rows go on from others, so that a row is not a conversation."""
    account: ReadReport = field(default_factory=ReadReport)
    remarks: list[tuple[str, str]] = field(default_factory=list)
    """With ``account``, the reader's."""
    _tokenised: int = 0
    _reasons: Counter[str] = field(default_factory=Counter)
    _places: dict[str, list[tuple[int, str]]] = field(default_factory=dict)

    @classmethod
    def of(cls, source: str, reader: SourceReader, names: Sequence[str] = ("",)) -> "SourceReport":
        """Without ``names``, for notes that are not stored."""
        return cls(source, names, reader.config, account=reader.report, remarks=reader.remarks)

    def count(self, row: Tokenised | BadRecord, part: int = 0) -> None:
        """Count one row, and give up at once on a source that starts with nothing but bad ones."""
        if isinstance(row, BadRecord):
            self.bad += 1
            self.skip(row.reason, row.location, part)
            if self.bad == HOPELESS_AFTER and not self.usable and self.config.max_bad_share < 1:
                raise self._error(
                    f"None of the first {self.skipped:,} rows of {self.source} can be used."
                )
            return
        self._tokenised += 1
        self.answers += 0 if row.rejected else max(row.answers, 1)
        self.kept += row.kept
        if row.rejected:
            self.skip("its label marks the answer as a bad one", row.location, part)
        elif row.segments:
            self.usable += 1
            self.truncated += row.truncated
            self.dropped_reasoning += row.dropped_reasoning
            self.ended_at_call += row.ended_at_call
        elif row.ended_at_call:
            self.skip(f"its first answer is a tool call, {NO_FORM_FOR_CALLS}", row.location, part)
        elif row.truncated:
            self.skip(_NO_ROOM.format(self.config.row_tokens), row.location, part)
        else:
            self.skip(
                "it has no two supervised tokens in a row, as when the answer is empty",
                row.location,
                part,
            )

    def check(self) -> None:
        """Refuse a source of which too little is usable."""
        total, share = self.usable + self.skipped, self.config.max_bad_share
        if not total:
            raise UserError(f"{self.source} has no rows.")
        if not self.usable:
            raise self._error(f"No row of {self.source} can be used.")
        if too_many(self.bad, total, share):
            raise self._error(
                f"{self.bad:,} of the {total:,} rows of {self.source} are bad. "
                f"Mend them, or raise data.max_bad_share (now {share:g}) to go on without them."
            )
        # A row that was not tokenised counts as one answer.
        answers = self.answers + total - self._tokenised
        lost = answers - (self.kept if self._tokenised else self.usable)
        if most_is_lost(lost, answers, share):
            raise self._error(
                f"{lost / answers:.0%} of the {answers:,} answers of {self.source} would be lost. To go on with the "
                f"rest, raise data.max_bad_share (now {share:g}) above that share."
            )

    def notes(self) -> list[Note]:
        """The commonest reasons for skipping, each with its first few places, and then what was in no row."""
        notes: list[Note] = []
        rest = self.skipped
        for reason, count in self._reasons.most_common(_REASONS_SHOWN):
            note: Note = [f"Skipped {plural(count, 'row')} ("]
            for index, (part, place) in enumerate(self._places[reason]):
                note += ["; " if index else "", part, place]
            notes.append(
                [*note, "; ..." if count > _PLACES_SHOWN else "", f"): {reason.rstrip('.')}."]
            )
            rest -= count
        notes += [[f"Skipped {plural(rest, 'more row')} for other reasons."]] if rest else []
        notes += [[text] for text in self._shortened()]
        return notes + [
            [self.names.index(name) if name in self.names else name, text]
            for name, text in self.remarks
        ]

    def warnings(self) -> list[str]:
        """All that the user might not expect."""
        return [format_note(note, self.names) for note in self.notes()] + self.account.warnings(
            self.source
        )

    def skip(self, reason: str, location: str, part: int = 0) -> None:
        """Count a sound row that this command has no use for."""
        self.skipped += 1
        # Reasons may quote the row, so there can be as many as there are rows.
        if reason in self._reasons or len(self._reasons) < _REASONS_KEPT:
            self._reasons[reason] += 1
            if self._reasons[reason] <= _PLACES_SHOWN:
                self._places.setdefault(reason, []).append(
                    (part, location.removeprefix(self.names[part]))
                )

    def _shortened(self) -> Iterator[str]:
        """On rows of which only a part is used."""
        noun = "row" if self.has_continuations else "conversation"
        if self.truncated:
            yield (
                f"Cut {self.truncated:,} of {plural(self.usable, noun)} at "
                f"{self.config.row_tokens:,} tokens; raise data.row_tokens to keep more."
            )
        if self.ended_at_call:
            yield f"Ended {plural(self.ended_at_call, noun)} before a tool call, {NO_FORM_FOR_CALLS}."
        if self.dropped_reasoning:
            yield (
                f"Left out the reasoning of {plural(self.dropped_reasoning, noun)}: "
                "the chat template has no place for it, or data.template_args turns thinking off."
            )

    def _error(self, summary: str) -> UserError:
        return UserError("\n  ".join([summary, *self.warnings()]))


def too_many(bad: int, total: float, share: float) -> bool:
    """The rule of ``data.max_bad_share``."""
    return bad > share * total and (bad > _ALWAYS_TOLERATED or not share)


def most_is_lost(lost: float, total: float, max_bad_share: float) -> bool:
    """Whether so many of the answers are lost that the command must stop, whatever the reason."""
    return lost > _ALWAYS_TOLERATED and lost > max(0.5, max_bad_share) * total
