"""The journal of finished conversations, by which ranks share the work and resume after a kill.

A *job* here is the answering of one file of prompts under one set of settings, however many
attempts that takes. Ranks never talk to each other. Each appends to a log of its own, and the one
that finds every record done writes the output. The journal is a folder beside the output:

    settings        the settings that the job began with, which may not change
    JOB-UUID.log    the results of one rank in one attempt, until the output is complete
    written         the hash of the output, which tells it from a file of the user's
    gaps            exists while the output lacks responses that a server failed to give
    problems        why records were skipped or ended early
"""

import json
import uuid
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TextIO

from filelock import FileLock

from ds_dflash import migrations
from ds_dflash.config.schema import RunConfig
from ds_dflash.data.files.permissions import ReadAccess
from ds_dflash.decoding.served import as_request, stored_sampling
from ds_dflash.disk import hash_files, publish, unused_path, write_whole
from ds_dflash.errors import UserError
from ds_dflash.generation.conversations import Result
from ds_dflash.generation.job_settings import (
    PROMPTS,
    READER_VERSION,
    JobFiles,
    JobSettings,
    StoredSettings,
    read_run_settings,
)
from ds_dflash.generation.journal_log import (
    Position,
    append_result,
    intact_lines,
    locate_results,
    read_results,
)
from ds_dflash.generation.matching import PromptComparison
from ds_dflash.terminal import plural

SETTINGS_FILE = "settings"
_PROBLEMS_SHOWN = 5


@dataclass
class Summary:
    """A job's counts, and its first few problems."""

    counts: Counter[str] = field(default_factory=Counter)
    problems: list[str] = field(default_factory=list)
    earlier_output: Path | None = None
    """Where the output that this job has replaced is now."""

    def add(self, result: Result) -> None:
        self.counts.update(result.counts, server_failed=int(result.server_failed))
        if result.output:
            self.counts["conversations"] += 1
        if result.problem:
            self.counts["ended_early" if result.output else "skipped"] += 1
            if len(self.problems) < _PROBLEMS_SHOWN:
                self.problems.append(result.problem)


class Journal:
    """The stored progress of a job with ``total`` records. Making one writes nothing."""

    def __init__(
        self,
        files: JobFiles,
        settings: dict[str, Any],
        total: int,
        access: ReadAccess,
        comparison: PromptComparison,
    ) -> None:
        self.out = files.out
        self.total = total
        self.folder = journal_folder(files)
        self.problems_file = self.folder / "problems"
        self._settings_file = self.folder / SETTINGS_FILE
        self._hash_file = self.folder / "written"
        self._gaps_file = self.folder / "gaps"
        self._lock = FileLock(self.folder / "lock")
        self._files = files
        self._sampling = as_request(stored_sampling(settings))
        self._access = access
        self._comparison = comparison
        self._settings = JobSettings(settings, files.prompts_key)
        # The ID is in the logs' names, so that jobs with different settings never mix results.
        self._job_id = self._settings.job_id
        self._bytes_counted: dict[Path, int] = {}
        self._done: set[int] = set()

    @property
    def settings_id(self) -> str:
        """A hash of the prompts and of all else that decides the responses."""
        return self._settings.job_id

    def start(self) -> set[int] | None:
        """Begin or resume. Returns the finished records, or None if the output is complete."""
        if self.out.exists() and not self._hash_file.exists():
            raise self._foreign_output_error()
        self.out.parent.mkdir(parents=True, exist_ok=True)
        self.folder.mkdir(self._access.folder_mode(self.out.parent), exist_ok=True)
        with self._lock:
            complete = self._output_is_complete()
            if has_begun(self._files):
                remedy = self._how_to_start_again(complete)
                stored = self._read_settings(remedy)
                if not self._only_the_reader_changed(stored):
                    self._require_same_settings(stored, remedy)
                    self._job_id = stored.job_id
                elif complete or (self.out.exists() and self._files.trained_on):
                    return None
                else:
                    self._adopt_results(stored.job_id)
            if complete:
                self._remove_logs()
                return None
            self._write(self._settings_file, self._settings.dump(self._job_id))
            positions = locate_results(self._logs(self._job_id))
            return {index for index, position in positions.items() if not position.server_failed}

    def check(self) -> None:
        """Raise if ``start`` would refuse the stored settings or output, but write nothing."""
        complete = self._output_is_complete()
        if has_begun(self._files):
            remedy = self._how_to_start_again(complete)
            stored = self._read_settings(remedy)
            if not self._only_the_reader_changed(stored):
                self._require_same_settings(stored, remedy)

    def is_missing(self) -> bool:
        """Whether a run's responses are there without their journal.

        Earlier releases hid the journal, so ``cp -r RUN/*`` copied the responses alone.
        """
        return self._files.in_run and self.out.is_file() and not self._hash_file.exists()

    def check_output_alone(self, known_settings: dict[str, Any]) -> None:
        """Refuse an output that has no journal, if it was written for other settings or prompts.

        ``known_settings`` are as many of the missing journal's as could be reconstructed.
        """
        if not self._comparison.is_generated_file(self.out):
            raise self._foreign_output_error()
        remedy = f"move {self.out} away"
        changes = self._settings.describe_changes(self._settings.completed(known_settings))
        if changes:
            raise self._changed_settings_error(changes, remedy)
        mismatch = self._comparison.find_mismatch(self.out)
        if mismatch:
            raise self._changed_settings_error([f"  {self._files.prompts_key}: {mismatch}"], remedy)

    def restrict_permissions(self) -> list[str]:
        """Make the files as private as the prompts have become since. Returns warnings."""
        return self._access.restrict(self.folder, self.out)

    def add(self, result: Result) -> None:
        """Store one record's result. From here on it survives a kill."""
        append_result(self._own_log, result)

    def results(self, indices: Iterable[int]) -> Iterator[Result]:
        """The stored results of these records, from all ranks, in the records' order."""
        positions = locate_results(self._logs(self._job_id))
        return read_results({index: positions[index] for index in indices if index in positions})

    def output_line(self, result: Result) -> str:
        """A result that has an output, as a line of the output file."""
        assert result.output is not None
        # Added here, so that the results of an earlier release get it too.
        output = result.output | {"sampling_params": self._sampling}
        return json.dumps(output, ensure_ascii=False, separators=(",", ":"))

    def count_done(self) -> int:
        """Count the records that all ranks have finished, reading only what is new."""
        for log in self._logs(self._job_id):
            # The last rank removes the logs, maybe while another is still counting.
            with suppress(FileNotFoundError):
                for line in intact_lines(log, self._bytes_counted.get(log, 0)):
                    self._done.add(line.record_index)
                    self._bytes_counted[log] = line.offset + len(line.text)
        return len(self._done)

    def finish(
        self, expected: Collection[int], validate: Callable[[Summary], None]
    ) -> Summary | None:
        """Write the output in the prompts' order, unless it is complete or a rank is still at work.

        The ``expected`` records are known to be finished, so it is an error if they are not stored.
        If ``validate`` raises, there is no output, and the results stay in the journal.
        """
        with self._lock:
            if self._output_is_complete():
                return None
            positions = locate_results(self._logs(self._job_id))
            lost = sum(index not in positions for index in expected)
            if lost:
                raise UserError(
                    f"{self.folder} has lost {plural(lost, 'finished record')}. "
                    "The same command resumes."
                )
            # If another job has begun on the same output, none of its ranks will write this one's.
            remedy = f"delete {self.folder}"
            self._require_same_settings(self._read_settings(remedy), remedy)
            if len(positions) < self.total:
                return None
            merged = self.folder / "merged"
            try:
                summary = self._merge(positions, merged)
                if not summary.counts["conversations"]:
                    self._remove_logs()
                    raise UserError("\n".join(["No prompt could be answered:", *summary.problems]))
                validate(summary)
                self._publish(merged, summary)
            finally:
                merged.unlink(missing_ok=True)
            return summary

    # Writing the output

    def _merge(self, positions: dict[int, Position], merged: Path) -> Summary:
        summary = Summary()
        with self._open_text(merged) as outputs, self._open_text(self.problems_file) as problems:
            for result in read_results(positions):
                summary.add(result)
                if result.output:
                    print(self.output_line(result), file=outputs)
                if result.problem:
                    print(result.problem, file=problems)
        return summary

    def _publish(self, merged: Path, summary: Summary) -> None:
        merged_hash = hash_files(merged)
        if self.out.exists():
            if not self._wrote_the_output():
                raise self._foreign_output_error()
            if merged_hash != hash_files(self.out):
                # The old output is kept, because a run that trained on it needs it to resume.
                earlier_path = unused_path(self.folder / "earlier", ".jsonl")
                summary.earlier_output = self.out.rename(earlier_path)
        self._write(self._hash_file, merged_hash)
        has_gaps = summary.counts["server_failed"] > 0
        if has_gaps:
            self._write(self._gaps_file, "")
        else:
            self._gaps_file.unlink(missing_ok=True)
        publish(merged, self.out)
        # With gaps the logs stay, so that only the failed records are asked again.
        if not has_gaps:
            self._remove_logs()

    def _output_is_complete(self) -> bool:
        """Whether the output exists and has no gaps. Refuses a file that we did not write."""
        if self.out.exists() and not self._wrote_the_output():
            raise self._foreign_output_error()
        return self.out.exists() and not self._gaps_file.exists()

    def _wrote_the_output(self) -> bool:
        if not self.out.is_file() or not self._hash_file.exists():
            return False
        return self._hash_file.read_bytes() == hash_files(self.out).encode()

    # Resuming

    def _read_settings(self, remedy: str) -> StoredSettings:
        try:
            return self._settings.parse(self._settings_file.read_bytes())
        except (FileNotFoundError, ValueError, TypeError):
            raise UserError(
                f"{self.folder} has lost its record of the settings; {remedy} to start again."
            ) from None

    def _require_same_settings(self, stored: StoredSettings, remedy: str) -> None:
        changes = self._settings.describe_changes(stored.settings)
        if stored.reader_version == 0 and PROMPTS in self._settings.changed_keys(stored.settings):
            changes.append("  An earlier version began it, and may have misread the same prompts.")
        if changes:
            raise self._changed_settings_error(changes, remedy)

    def _only_the_reader_changed(self, stored: StoredSettings) -> bool:
        """Whether the prompts' hash alone differs, and only since an earlier release read them.

        The same file may give other conversations today, so the stored responses are compared with
        the prompts record by record.
        """
        if stored.reader_version >= READER_VERSION:
            return False
        if self._settings.changed_keys(stored.settings) != [PROMPTS]:
            return False
        same_count = stored.settings[PROMPTS].startswith(f"{self.total} ")
        if self.out.exists():
            return same_count and not self._comparison.find_mismatch(self.out)
        # Version 0 of the reader ignored whole columns, so a record that differs does not prove
        # that the file has changed. One result that still matches is enough.
        if stored.reader_version == 0 and any(self._exact_results(stored.job_id)):
            return True
        logs = self._logs(stored.job_id)
        if not same_count or not logs:
            return False
        return self._comparison.results_match(read_results(locate_results(logs)))

    def _exact_results(self, job_id: str) -> Iterator[Result]:
        """The results of an earlier job whose records are still read the same."""
        results = read_results(locate_results(self._logs(job_id)))
        return filter(self._comparison.is_exact, results)

    def _adopt_results(self, job_id: str) -> None:
        """Copy an earlier job's results that are still valid into this job's log."""
        for result in self._exact_results(job_id):
            self.add(result)

    # Errors

    def _how_to_start_again(self, complete: bool) -> str:
        paths = []
        if self.out.exists():
            paths.append(str(self.out))
        if not complete:
            paths.append(str(self.folder))
        return f"delete {' and '.join(paths)}"

    def _changed_settings_error(self, changes: list[str], remedy: str) -> UserError:
        out_key = self._files.out_key
        if self._files.trained_on:
            advice = (
                "The run has trained on these responses, so they cannot be written again. Put the "
                f"settings back, or choose another {out_key}, where data.train can name these "
                "responses and drafter.init_from an export."
            )
        else:
            advice = f"Put them back, choose another {out_key}, or {remedy} to start again."
        heading = f"{self.out} was begun with other settings:"
        return UserError("\n".join([heading, *changes, advice]))

    def _foreign_output_error(self) -> UserError:
        """The error for an output that this journal did not write, or that was edited since."""
        return UserError(
            f"{self.out} exists and is not as this command wrote it; "
            f"move it, or choose another {self._files.out_key}."
        )

    # Files

    @cached_property
    def _own_log(self) -> Path:
        """A new log for each attempt, so that nothing is ever appended to half a line."""
        log = self.folder / f"{self._job_id}-{uuid.uuid4().hex}.log"
        log.touch(self._access.file_mode(self.folder))
        return log

    def _logs(self, job_id: str) -> list[Path]:
        return sorted(self.folder.glob(f"{job_id}-*.log"))

    def _remove_logs(self) -> None:
        for log in self._logs(self._job_id):
            log.unlink()

    def _write(self, path: Path, text: str) -> None:
        write_whole(path, text, self._access.file_mode(self.folder))

    def _open_text(self, path: Path) -> TextIO:
        path.touch(self._access.file_mode(self.folder))
        # JSON can hold half of a surrogate pair, and UTF-8 cannot. This writes its JSON escape.
        return path.open("w", encoding="utf-8", errors="backslashreplace")


def has_begun(files: JobFiles) -> bool:
    """Whether there is work that binds a job to the settings that it began with."""
    folder = journal_folder(files)
    has_checkpoints = files.trained_on and (folder / SETTINGS_FILE).exists()
    return has_checkpoints or files.out.exists() or any(folder.glob("*.log"))


def begun_settings(config: RunConfig, files: JobFiles) -> dict[str, Any]:
    """Read the settings that a job's stored responses were written with. Empty if it has none."""
    if not has_begun(files):
        return {}
    # A journal that is missing or damaged is reported when the job is opened.
    with suppress(OSError, ValueError, TypeError):
        stored = dict(json.loads((journal_folder(files) / SETTINGS_FILE).read_bytes()))
        return migrations.upgrade_response_limits(stored)
    return read_run_settings(config, files) if files.in_run else {}


def journal_folder(files: JobFiles) -> Path:
    """The folder of a job's journal. A run's is not hidden, so that a copy of the run has it."""
    visible = files.out.with_name(f"{files.out.name}.progress")
    hidden = visible.with_name(f".{visible.name}")
    if visible.exists():
        return visible
    # Earlier releases hid a run's journal too.
    if hidden.exists() or not files.in_run:
        return hidden
    return visible
