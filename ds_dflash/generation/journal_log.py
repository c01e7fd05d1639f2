"""A journal's log files, which have one line for each finished record.

A line is ``CRC32 INDEX JSON``, with the record's index and its ``Result``. A line whose checksum
fails was cut short by a kill or damaged since. It is skipped, so its record is answered again.
"""

import json
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from ds_dflash import migrations
from ds_dflash.generation.conversations import Result


class Line(NamedTuple):
    """One line of a log, which starts at the byte ``offset``."""

    record_index: int
    offset: int
    text: bytes


class Position(NamedTuple):
    """Where a result is stored. Of two for the same record, the better one sorts first."""

    server_failed: bool
    minus_responses: int
    """The number of responses, negated so that more sort first. It is 0 if there was no problem."""
    log: Path
    offset: int


def append_result(log: Path, result: Result) -> None:
    counts = dict(result.counts)
    if result.problem is not None:
        counts["server_failed"] = int(result.server_failed)
    stored = {"index": result.index, "row": result.output, "counts": counts, "note": result.problem}
    body = b"%d %s" % (result.index, json.dumps(stored).encode())
    with log.open("ab") as file:
        file.write(b"%08x %s\n" % (zlib.crc32(body), body))


def intact_lines(log: Path, offset: int = 0) -> Iterator[Line]:
    """The lines from ``offset`` on whose checksum holds."""
    with log.open("rb") as file:
        file.seek(offset)
        for text in file:
            checksum = text[:8]
            body = text[9:-1]
            if body and text.endswith(b"\n") and checksum == b"%08x" % zlib.crc32(body):
                yield Line(int(body.partition(b" ")[0]), offset, text)
            offset += len(text)


def locate_results(logs: Iterable[Path]) -> dict[int, Position]:
    """Map each record's index to its result's position, or to the best if it has several."""
    positions: dict[int, Position] = {}
    for log in logs:
        for line in intact_lines(log):
            # Most results have no problem (stored as "note"), and need not be parsed.
            if line.text.endswith(b'"note": null}\n'):
                position = Position(False, 0, log, line.offset)
            else:
                result = parse_result(line.text)
                responses = result.counts.get("responses", 0)
                position = Position(result.server_failed, -responses, log, line.offset)
            index = line.record_index
            positions[index] = min(position, positions.get(index, position))
    return positions


def read_results(positions: dict[int, Position]) -> Iterator[Result]:
    """Read the results in the order of their records."""
    logs = {position.log for position in positions.values()}
    with ExitStack() as stack:
        files = {log: stack.enter_context(log.open("rb")) for log in logs}
        for _, position in sorted(positions.items()):
            file = files[position.log]
            file.seek(position.offset)
            yield parse_result(file.readline())


def parse_result(text: bytes) -> Result:
    stored = json.loads(text.split(b" ", 2)[2])
    counts = stored["counts"]
    server_failed = counts.pop("server_failed", None)
    if server_failed is None:
        server_failed = migrations.journal_note_blames_server(stored["note"] or "")
    return Result(stored["index"], stored["row"], counts, stored["note"], bool(server_failed))
