"""The record on disk of finished conversations, through which ranks share a job and a killed job resumes.

Ranks never talk. Each appends to a file of its own, and the one that finds every row done writes the output.
"""

import contextlib
import json
import uuid
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from ds_dflash.data.files.permissions import ReadAccess
from ds_dflash.disk import hash_files, publish, unused_path, write_whole
from ds_dflash.errors import UserError
from ds_dflash.generation.journal_log import Entry, append_entry, intact_lines, parse_entry
from ds_dflash.generation.journal_settings import READING, JobSettings, Recorded
from ds_dflash.generation.matching import Matcher
from ds_dflash.generation.prompt_file import PROMPTS
from ds_dflash.terminal import plural

_EXAMPLES = 5


class Naming(NamedTuple):
    """The flags or keys by which the user has named the prompts and the output's place."""

    prompts: str
    place: str
    trained_on: bool = False
    """Whether that place has checkpoints, which resume on no other responses."""

    @property
    def is_run(self) -> bool:
        return self.place == "output_dir"


FLAGS = Naming(PROMPTS, "--out")


@dataclass
class Summary:
    """The whole job's counts, and its first few problems."""

    counts: Counter[str] = field(default_factory=Counter)
    examples: list[str] = field(default_factory=list)
    replaced: Path | None = None
    """Where the output now is that this one has taken the place of."""

    def add(self, entry: Entry) -> None:
        self.counts.update(entry.counts, failed=entry.failed)
        if entry.note and len(self.examples) < _EXAMPLES:
            self.examples.append(entry.note)


class _Place(NamedTuple):
    """The better of two entries for a row sorts first."""

    failed: bool
    minus_responses: int
    log: Path
    start: int


class Journal:
    """Lives in a folder beside the output."""

    def __init__(
        self,
        out: Path,
        settings: dict[str, Any],
        total: int,
        naming: Naming,
        audience: ReadAccess,
        matcher: Matcher,
    ) -> None:
        self.out = out
        self.total = total
        self._naming = naming
        self._audience = audience
        self._matcher = matcher
        self.folder = journal_folder(out, naming)
        self.problems = self.folder / "problems"
        self._gaps = self.folder / "gaps"
        """Marks an output that lacks what a server failed. Its logs are kept, so that the rest need not be redone."""
        self._settings = JobSettings(settings, naming.prompts)
        # In the file names, so that two jobs started together with different settings cannot mix their rows.
        self._job = self._settings.job
        self._lock = FileLock(self.folder / "lock")
        self._seen: dict[Path, int] = {}
        self._done: set[int] = set()

    def start(self) -> set[int] | None:
        """The rows that need not be asked again, or None if the output is already this job's whole result."""
        if self.out.exists() and not (self.folder / "written").exists():
            raise self._in_the_way()
        self.out.parent.mkdir(parents=True, exist_ok=True)
        self.folder.mkdir(self._audience.folder_mode(self.out.parent), exist_ok=True)
        with self._lock:
            whole = self._output_is_whole()
            if self._has_begun():
                begun = self._recorded(self._deleting(whole))
                if not self._was_read_otherwise(begun):
                    self._job = self._require_same_settings(self._deleting(whole))
                elif whole or (self.out.exists() and self._naming.trained_on):
                    return None
                else:
                    for entry in filter(self._matcher.fits, self._entries(begun.job)):
                        self.add(entry)
            if whole:
                self._remove_logs()
                return None
            self._write(self.folder / "settings", self._settings.record(self._job))
            return {index for index, place in self._places(self._job).items() if not place.failed}

    def restrict(self) -> list[str]:
        """The prompts may have been made private since an earlier start. Returns warnings."""
        return self._audience.restrict(self.folder, self.out)

    def check(self) -> None:
        """Refuse what ``start`` would, and write nothing."""
        whole = self._output_is_whole()
        if self._has_begun() and not self._was_read_otherwise(
            self._recorded(self._deleting(whole))
        ):
            self._require_same_settings(self._deleting(whole))

    @property
    def was_left_behind(self) -> bool:
        """Earlier releases hid a run's journal, so ``cp -r RUN/*`` copied the responses without it."""
        return self._naming.is_run and self.out.is_file() and not (self.folder / "written").exists()

    def check_without_it(self, known: dict[str, Any]) -> None:
        """Refuse an output that is not this job's, by those of its settings that are ``known``, and by its rows."""
        if not self._matcher.is_output(self.out):
            raise self._in_the_way()
        remedy = f"move {self.out} away"
        self._refuse(self._settings.changes(self._settings.with_known(known)), remedy)
        if sign := self._matcher.in_output(self.out):
            self._refuse([f"  {self._naming.prompts}: {sign}"], remedy)

    def add(self, entry: Entry) -> None:
        """Record one row. It survives a kill from here on."""
        append_entry(self._own_log, entry)

    def count_done(self) -> int:
        """How many rows all ranks have finished. Reads only what is new since the last call."""
        for path in self._logs():
            # The last rank removes the logs, maybe while another is still counting.
            with contextlib.suppress(FileNotFoundError):
                for index, _, end, _ in intact_lines(path, self._seen.get(path, 0)):
                    self._done.add(index)
                    self._seen[path] = end
        return len(self._done)

    def finish(
        self, share: Collection[int] = (), accept: Callable[[Summary], None] = lambda _: None
    ) -> Summary | None:
        """Write the output in prompt order, unless some rank is still at work or has already done so.

        If ``accept`` raises, there is no output, and the finished rows stay.
        """
        with self._lock:
            if self._output_is_whole():
                return None
            places = self._places(self._job)
            if lost := sum(index not in places for index in share):
                raise UserError(
                    f"{self.folder} has lost {plural(lost, 'finished row')}. The same command resumes."
                )
            # Another job has begun on the same output, and none of its ranks will write this one's.
            self._require_same_settings(f"delete {self.folder}")
            if len(places) < self.total:
                return None
            merged = self.folder / "merged"
            try:
                summary = self._merge(places, merged)
                if not summary.counts["conversations"]:
                    self._remove_logs()
                    raise UserError("\n".join(["No prompt could be answered:", *summary.examples]))
                accept(summary)
                self._publish(merged, summary)
            finally:
                merged.unlink(missing_ok=True)
            return summary

    @cached_property
    def _own_log(self) -> Path:
        """A new file for each attempt, so nothing is ever appended to a torn line."""
        return self._created(self.folder / f"{self._job}-{uuid.uuid4().hex}.log")

    def _created(self, path: Path) -> Path:
        path.touch(self._audience.file_mode(self.folder))
        return path

    def _write(self, path: Path, text: str) -> None:
        write_whole(path, text, self._audience.file_mode(self.folder))

    def _has_begun(self) -> bool:
        bound = self._naming.trained_on and (self.folder / "settings").exists()
        return bound or self.out.exists() or any(self.folder.glob("*.log"))

    def _deleting(self, whole: bool) -> str:
        ours = [self.out] * self.out.exists() + [self.folder] * (not whole)
        return f"delete {' and '.join(map(str, ours))}"

    def _publish(self, merged: Path, summary: Summary) -> None:
        written = hash_files(merged)
        if self.out.exists():
            if not self._wrote_the_output():
                raise self._in_the_way()
            if written != hash_files(self.out):
                # A run that trains on it can resume on nothing else.
                summary.replaced = self.out.rename(unused_path(self.folder / "earlier", ".jsonl"))
        self._write(self.folder / "written", written)
        if summary.counts["failed"]:
            self._write(self._gaps, "")
        else:
            self._gaps.unlink(missing_ok=True)
        publish(merged, self.out)
        if not summary.counts["failed"]:
            self._remove_logs()

    def _places(self, job: str) -> dict[int, _Place]:
        """Where each row's entry is, read and checked anew. Of several, it is the one that got furthest."""
        places: dict[int, _Place] = {}
        for path in self._logs(job):
            for index, start, _, line in intact_lines(path, 0):
                # Most rows have no problem, and need not be parsed.
                entry = None if line.endswith(b'"note": null}\n') else parse_entry(line)
                failed, responses = (
                    (entry.failed, entry.counts.get("responses", 0)) if entry else (False, 0)
                )
                place = _Place(failed, -responses, path, start)
                places[index] = min(place, places.get(index, place))
        return places

    def _merge(self, places: dict[int, _Place], merged: Path) -> Summary:
        summary = Summary()
        with contextlib.ExitStack() as stack:
            # JSON can hold half of a surrogate pair, and UTF-8 cannot; this writes it as the same JSON escape.
            rows, notes = (
                stack.enter_context(
                    self._created(path).open("w", encoding="utf-8", errors="backslashreplace")
                )
                for path in (merged, self.problems)
            )
            for entry in _in_order(places):
                summary.add(entry)
                if entry.row:
                    summary.counts["conversations"] += 1
                    print(
                        json.dumps(entry.row, ensure_ascii=False, separators=(",", ":")), file=rows
                    )
                if entry.note:
                    summary.counts["ended_early" if entry.row else "skipped"] += 1
                    print(entry.note, file=notes)
        return summary

    def _entries(self, job: str) -> Iterator[Entry]:
        return _in_order(self._places(job))

    def _was_read_otherwise(self, begun: Recorded) -> bool:
        """Whether the only change is that an earlier release made other rows of the same prompts."""
        if begun.reading >= READING or self._settings.changed(begun.settings) != [PROMPTS]:
            return False
        same_count = begun.settings[PROMPTS].startswith(f"{self.total} ")
        if self.out.exists():
            return same_count and not self._matcher.in_output(self.out)
        if not begun.reading and any(map(self._matcher.fits, self._entries(begun.job))):
            # It passed over whole columns, so a row that differs is no sign of a change.
            return True
        return (
            same_count
            and bool(self._logs(begun.job))
            and not self._matcher.in_journal(self._entries(begun.job))
        )

    def _recorded(self, remedy: str) -> Recorded:
        try:
            return self._settings.parse((self.folder / "settings").read_bytes())
        except (FileNotFoundError, ValueError, TypeError):
            raise UserError(
                f"{self.folder} has lost its record of the settings; {remedy} to start again."
            ) from None

    def _require_same_settings(self, remedy: str) -> str:
        """Returns the job's name in its logs."""
        begun = self._recorded(remedy)
        changes = self._settings.changes(begun.settings)
        if not begun.reading and PROMPTS in self._settings.changed(begun.settings):
            changes.append("  An earlier version began it, and may have misread the same prompts.")
        self._refuse(changes, remedy)
        return begun.job

    def _refuse(self, changes: list[str], remedy: str) -> None:
        """Unless there are no ``changes``."""
        if not changes:
            return
        advice = f"Put them back, choose another {self._naming.place}, or {remedy} to start again."
        if self._naming.trained_on:
            advice = (
                "The checkpoints resume on no other responses. Put the settings back, or choose another "
                f"{self._naming.place}, where data.train can name these responses and drafter.init_from an export."
            )
        raise UserError("\n".join([f"{self.out} was begun with other settings:", *changes, advice]))

    def _output_is_whole(self) -> bool:
        if self.out.exists() and not self._wrote_the_output():
            raise self._in_the_way()
        return self.out.exists() and not self._gaps.exists()

    def _wrote_the_output(self) -> bool:
        written = self.folder / "written"
        return (
            self.out.is_file()
            and written.exists()
            and written.read_bytes() == hash_files(self.out).encode()
        )

    def _in_the_way(self) -> UserError:
        remedy = f"move it, or choose another {self._naming.place}"
        return UserError(f"{self.out} exists and is not as this command wrote it; {remedy}.")

    def _logs(self, job: str | None = None) -> list[Path]:
        return sorted(self.folder.glob(f"{job or self._job}-*.log"))

    def _remove_logs(self) -> None:
        for path in self._logs():
            path.unlink()


def journal_folder(out: Path, naming: Naming) -> Path:
    """The one that exists. A run's new one is not hidden, so that a copy of the run's files has it."""
    hidden = out.with_name(f".{out.name}.progress")
    visible = out.with_name(f"{out.name}.progress")
    return visible if visible.exists() or (naming.is_run and not hidden.exists()) else hidden


def _in_order(places: dict[int, _Place]) -> Iterator[Entry]:
    with contextlib.ExitStack() as stack:
        files = {
            log: stack.enter_context(log.open("rb"))
            for log in {place.log for place in places.values()}
        }
        for _, place in sorted(places.items()):
            files[place.log].seek(place.start)
            yield parse_entry(files[place.log].readline())
