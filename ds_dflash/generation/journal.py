"""The record on disk of finished conversations, through which ranks share a job and a killed job resumes.

Ranks never talk. Each appends to a file of its own, and the one that finds every row done writes the output.
"""

import contextlib
import json
import uuid
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import xxhash
from filelock import FileLock

from ds_dflash.disk import hash_files, publish, write_whole
from ds_dflash.errors import UserError

_EXAMPLES = 5


@dataclass(frozen=True)
class Entry:
    """What became of one row of the prompts: `row` is None if it was skipped, and `note` locates any problem."""

    index: int
    row: dict[str, Any] | None
    counts: dict[str, int]
    note: str | None


@dataclass
class Summary:
    """The whole job's counts, and its first few problems."""

    counts: Counter[str] = field(default_factory=Counter)
    examples: list[str] = field(default_factory=list)


class Journal:
    """Lives in a hidden folder beside the output."""

    def __init__(self, out: Path, settings: dict[str, Any], total: int) -> None:
        self.out, self.total = out, total
        self.folder = out.with_name(f".{out.name}.progress")
        self.problems = self.folder / "problems"
        self._settings = json.loads(json.dumps(settings))
        # In the file names, so that two jobs started together with different settings cannot mix their rows.
        self._job = xxhash.xxh64_hexdigest(json.dumps(settings, sort_keys=True).encode())
        # A new file for each attempt, so nothing is ever appended to a torn line.
        self._own = self.folder / f"{self._job}-{uuid.uuid4().hex}.log"
        self._lock = FileLock(self.folder / "lock")
        self._seen: dict[Path, int] = {}
        self._done: set[int] = set()

    def start(self) -> set[int] | None:
        """The rows that are done, or None if the output is already this job's whole result."""
        if self.out.exists() and not (self.folder / "written").exists():
            raise self._in_the_way()
        self.folder.mkdir(parents=True, exist_ok=True)
        with self._lock:
            if self.out.exists():
                if not self._wrote_the_output():
                    raise self._in_the_way()
                self._require_same_settings(f"delete {self.out}")
                self._remove_logs()
                return None
            if any(self.folder.glob("*.log")):
                self._require_same_settings(f"delete {self.folder}")
            else:
                write_whole(self.folder / "settings", json.dumps(self._settings))
            self.count_done()
            return set(self._done)

    def add(self, entry: Entry) -> None:
        """Record one row. It survives a kill from here on."""
        body = b"%d %s" % (entry.index, json.dumps(asdict(entry)).encode())
        with self._own.open("ab") as file:
            file.write(b"%08x %s\n" % (zlib.crc32(body), body))

    def count_done(self) -> int:
        """How many rows all ranks have finished. Reads only what is new since the last call."""
        for path in self._logs():
            # The last rank removes the logs, maybe while another is still counting.
            with contextlib.suppress(FileNotFoundError):
                for index, _, end in _records(path, self._seen.get(path, 0)):
                    self._done.add(index)
                    self._seen[path] = end
        return len(self._done)

    def finish(self) -> Summary | None:
        """Write the output in prompt order, unless some rank is still at work or has already done so."""
        with self._lock:
            if self.out.exists() and self._wrote_the_output():
                return None
            if self.count_done() < self.total:
                return None
            merged = self.folder / "merged"
            summary = self._merge(merged)
            if not summary.counts["conversations"]:
                self._remove_logs()
                raise UserError("\n".join(["No prompt could be answered:", *summary.examples]))
            if self.out.exists():
                raise self._in_the_way()
            write_whole(self.folder / "written", hash_files(merged))
            publish(merged, self.out)
            self._remove_logs()
            return summary

    def _merge(self, merged: Path) -> Summary:
        summary = Summary()
        with contextlib.ExitStack() as stack:
            places = {}
            for path in self._logs():
                file = stack.enter_context(path.open("rb"))
                places.update({index: (file, start) for index, start, _ in _records(path, 0)})
            # JSON can hold half of a surrogate pair, and UTF-8 cannot; this writes it as the same JSON escape.
            rows, notes = (
                stack.enter_context(path.open("w", encoding="utf-8", errors="backslashreplace"))
                for path in (merged, self.problems)
            )
            for index in range(self.total):
                file, start = places[index]
                file.seek(start)
                entry = Entry(**json.loads(file.readline().split(b" ", 2)[2]))
                summary.counts.update(entry.counts)
                if entry.row:
                    summary.counts["conversations"] += 1
                    print(json.dumps(entry.row, ensure_ascii=False, separators=(",", ":")), file=rows)
                if entry.note:
                    summary.counts["ended_early" if entry.row else "skipped"] += 1
                    print(entry.note, file=notes)
                    if len(summary.examples) < _EXAMPLES:
                        summary.examples.append(entry.note)
        return summary

    def _require_same_settings(self, remedy: str) -> None:
        try:
            earlier = json.loads((self.folder / "settings").read_text())
        except (FileNotFoundError, ValueError):
            raise UserError(f"{self.folder} has lost its record of the settings; {remedy} to start again.") from None
        changes = [
            f"  {key}: was {json.dumps(earlier.get(key)):.80}, is {json.dumps(self._settings.get(key)):.80}"
            for key in {**earlier, **self._settings}
            if earlier.get(key) != self._settings.get(key)
        ]
        if changes:
            advice = f"Put them back, choose another --out, or {remedy} to start again."
            raise UserError("\n".join([f"{self.out} was begun with other settings:", *changes, advice]))

    def _wrote_the_output(self) -> bool:
        written = self.folder / "written"
        return self.out.is_file() and written.exists() and written.read_text() == hash_files(self.out)

    def _in_the_way(self) -> UserError:
        return UserError(f"{self.out} exists and is not as this command wrote it; move it, or choose another --out.")

    def _logs(self) -> list[Path]:
        return sorted(self.folder.glob(f"{self._job}-*.log"))

    def _remove_logs(self) -> None:
        for path in self._logs():
            path.unlink()


def describe(summary: Summary, journal: Journal) -> str:
    """What was written, and everything that the user might not expect in it."""
    counts = summary.counts
    tokens = "" if counts["without_ids"] else f", {counts['tokens']:,} tokens"
    lines = [
        f"Wrote {journal.out}: {counts['conversations']:,} conversations, {counts['responses']:,} responses{tokens}."
    ]
    remarks = {
        "cut": "Responses cut at generate.max_new_tokens or generate.context_tokens",
        "without_ids": "Responses without exact token ids, whose text will be tokenised again",
        "tool_results": "Tool results dropped with the calls that they answered",
        "ended_early": "Conversations ended before their last turn",
        "skipped": "Rows skipped",
    }
    lines += [f"{remark}: {counts[name]:,}" for name, remark in remarks.items() if counts[name]]
    lines += [f"  {example}" for example in summary.examples]
    if counts["ended_early"] + counts["skipped"] > len(summary.examples):
        lines.append(f"  All are listed in {journal.problems}")
    return "\n".join(lines)


def _records(path: Path, start: int) -> Iterator[tuple[int, int, int]]:
    """The row number, start and end of each intact line. The row of a torn or damaged line is simply done again."""
    with path.open("rb") as file:
        file.seek(start)
        for line in file:
            body = line[9:-1]
            if body and line.endswith(b"\n") and line[:8] == b"%08x" % zlib.crc32(body):
                yield int(body.partition(b" ")[0]), start, start + len(line)
            start += len(line)
