"""``metrics.jsonl``: all that a folder's launches have reported, one record a line, from which trackers are fed."""

import contextlib
import json
import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from ds_dflash import migrations
from ds_dflash.config.resuming import SETTING_DEFAULTS
from ds_dflash.redaction import shown_config, shown_setting

METRICS = "metrics.jsonl"
_log = logging.getLogger(__name__)


def read_records(output_dir: Path) -> Iterator[dict[str, Any]]:
    with contextlib.suppress(FileNotFoundError), (output_dir / METRICS).open("rb") as file:
        yield from parse_records(file)


def parse_records(lines: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    for line in lines:
        try:
            yield migrations.upgrade_metrics_record(dict(json.loads(line)))
        except (ValueError, TypeError):
            # A power cut can leave one, and it must not hold back all that follow.
            _log.warning("A damaged line of %s is left out", METRICS)


def open_to_append(output_dir: Path) -> IO[str]:
    path = output_dir / METRICS
    if path.exists() and (content := path.read_bytes())[-1:] not in (b"", b"\n"):
        # A kill or a full disk has left half a line.
        os.truncate(path, content.rfind(b"\n") + 1)
    return path.open("a", buffering=1)


def last_settings(output_dir: Path) -> dict[str, Any]:
    """Those of the last launch that got as far as knowing them; none for a new folder."""
    settings = _last(output_dir, "settings")
    return migrations.upgrade_settings(settings, SETTING_DEFAULTS) if settings else {}


def last_job(output_dir: Path) -> str | None:
    """The ID of the last job that opened the folder's run."""
    return (_last(output_dir, "launch") or {}).get("job")


def last_status(output_dir: Path) -> str | None:
    """How the last launch ended, of those that have said so."""
    return _last(output_dir, "status")


def end_launch(output_dir: Path, status: str) -> None:
    """Record how the last launch ended, unless it has done so itself."""
    marks = [
        record
        for record in read_records(output_dir)
        if migrations.begins_launch(record) or "status" in record
    ]
    if marks and "status" not in marks[-1]:
        with open_to_append(output_dir) as file:
            file.write(json.dumps({"status": status}) + "\n")


def shown_description(record: Mapping[str, Any]) -> dict[str, Any]:
    """A launch's settings and config, without secrets or the user's text."""
    return {
        "settings": shown_setting("", dict(record["settings"])),
        "config": shown_config(record["config"]),
    }


def _last(output_dir: Path, kind: str) -> Any:
    return [None, *(record[kind] for record in read_records(output_dir) if kind in record)][-1]
