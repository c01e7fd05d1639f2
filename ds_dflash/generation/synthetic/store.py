"""The stored tries, by which ranks share the work and resume after a kill, and prompts.jsonl.

They are in a folder beside that file:

    JOB-UUID.log       the tries of one rank in one launch; JOB is a hash of the settings
    JOB-settled.log    the tries that the file was made from
    written            the file's hash, which tells it from one of the user's, and its settings
    earlier-N.jsonl    files that were replaced
"""

import json
import uuid
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from ds_dflash.data.files.permissions import ReadAccess
from ds_dflash.disk import hash_files, publish, unused_path, write_whole
from ds_dflash.generation.conversations import Result
from ds_dflash.generation.journal_log import append_result, intact_lines, parse_result
from ds_dflash.generation.synthetic.faults import Fault
from ds_dflash.generation.synthetic.methods import Method, Try
from ds_dflash.generation.synthetic.selection import TryId


class Written(NamedTuple):
    """What is recorded of the file of prompts."""

    file_hash: str
    prompts: int
    settings: str


class TryStore:
    """The tries of the job ``job_id``, for the file ``out``. Making one writes nothing."""

    def __init__(self, out: Path, job_id: str, access: ReadAccess) -> None:
        self.out = out
        self.folder = progress_folder(out)
        self.tries: dict[TryId, Try] = {}
        self._job_id = job_id
        self._access = access
        self._settled = self.folder / f"{job_id}-settled.log"
        self._own_log = self.folder / f"{job_id}-{uuid.uuid4().hex}.log"
        self._bytes_read: dict[Path, int] = {}

    @cached_property
    def lock(self) -> FileLock:
        """Is held while the file is looked at or replaced. This makes the folder."""
        self.out.parent.mkdir(parents=True, exist_ok=True)
        self.folder.mkdir(self._access.folder_mode(self.out.parent), exist_ok=True)
        return FileLock(self.folder / "lock")

    def read_new(self) -> bool:
        """Take in the tries of other ranks and launches, and say whether there were new ones."""
        before = len(self.tries)
        logs = set(self.folder.glob(f"{self._job_id}-*.log")) - {self._own_log}
        # In bf16, two ranks may have made the same try differently. The file keeps its version.
        for log in sorted(logs, key=lambda log: (log != self._settled, log)):
            for line in intact_lines(log, self._bytes_read.get(log, 0)):
                self.tries.setdefault(*_from_result(parse_result(line.text)))
                self._bytes_read[log] = line.offset + len(line.text)
        return len(self.tries) > before

    def add(self, key: TryId, made: Try) -> None:
        """Store a try. One that was refused is left for the next launch to make again."""
        self.tries.setdefault(key, made)
        if made.fault is not Fault.REFUSED:
            self._own_log.touch(self._access.file_mode(self.folder))
            append_result(self._own_log, _as_result(key, made))

    def publish(self, records: Iterable[dict[str, Any]], count: int, settings: str) -> Path | None:
        """Write the file, under the lock. Returns where an earlier one is now."""
        mode = self._access.file_mode(self.folder)
        partial = self.folder / "partial"
        _make_empty(partial, mode)
        for key, made in self.tries.items():
            append_result(partial, _as_result(key, made))
        publish(partial, self._settled)

        _make_empty(partial, mode)
        # JSON can hold half of a surrogate pair, and UTF-8 cannot. This writes its JSON escape.
        with partial.open("w", encoding="utf-8", errors="backslashreplace") as file:
            for record in records:
                print(json.dumps(record, ensure_ascii=False), file=file)
        written = Written(hash_files(partial), count, settings)
        earlier = None
        if self.out.exists() and hash_files(self.out) != written.file_hash:
            earlier = self.out.rename(unused_path(self.folder / "earlier", ".jsonl"))
        write_whole(self.folder / "written", json.dumps(written._asdict()), mode)
        publish(partial, self.out)
        return earlier


def progress_folder(out: Path) -> Path:
    return out.with_name(f"{out.name}.progress")


def read_written(out: Path) -> Written | None:
    """The record of the file ``out``, or None if it is missing or damaged."""
    with suppress(OSError, ValueError, TypeError):
        return Written(**json.loads((progress_folder(out) / "written").read_bytes()))
    return None


def _make_empty(path: Path, mode: int) -> None:
    path.unlink(missing_ok=True)
    path.touch(mode)


def _as_result(key: TryId, made: Try) -> Result:
    output = {"method": key.method, "turns": made.turns, "fault": made.fault}
    return Result(key.number, output, {}, None)


def _from_result(result: Result) -> tuple[TryId, Try]:
    stored = result.output
    assert stored is not None
    fault = Fault(stored["fault"]) if stored["fault"] else None
    return TryId(Method(stored["method"]), result.index), Try(stored["turns"], fault)
