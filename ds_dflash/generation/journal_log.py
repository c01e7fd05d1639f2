"""One file of a journal: a line for each finished row, with a checksum."""

import json
import zlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ds_dflash.generation.backend import BY_THE_SERVER


@dataclass(frozen=True)
class Entry:
    """What became of one row of the prompts: `row` is None if it was skipped, and `note` locates any problem."""

    index: int
    row: dict[str, Any] | None
    counts: dict[str, int]
    note: str | None

    @property
    def failed(self) -> bool:
        """Whether a server is the cause of its problem, so that asking again may help."""
        return f": {BY_THE_SERVER}" in (self.note or "")


def append_entry(path: Path, entry: Entry) -> None:
    body = b"%d %s" % (entry.index, json.dumps(asdict(entry)).encode())
    with path.open("ab") as file:
        file.write(b"%08x %s\n" % (zlib.crc32(body), body))


def parse_entry(line: bytes) -> Entry:
    return Entry(**json.loads(line.split(b" ", 2)[2]))


def intact_lines(path: Path, start: int) -> Iterator[tuple[int, int, int, bytes]]:
    """Each intact line, after its row number, start and end. The row of a torn or damaged one is done again."""
    with path.open("rb") as file:
        file.seek(start)
        for line in file:
            body = line[9:-1]
            if body and line.endswith(b"\n") and line[:8] == b"%08x" % zlib.crc32(body):
                yield int(body.partition(b" ")[0]), start, start + len(line), line
            start += len(line)
