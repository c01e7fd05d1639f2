"""The settings that a journal records, and which of them differ from those that its job began with."""

import json
from typing import Any, NamedTuple

import xxhash

from ds_dflash.generation.prompt_file import PROMPTS
from ds_dflash.migrations import is_same_target
from ds_dflash.redaction import comparable, without_text

TEMPLATE = "the chat template"
WEIGHTS = "the target's weights"
EXTRA_BODY = "generate.extra_body"
TARGET_CONFIG = "the target's config or EOS tokens"
READING = 2
"""Raise it when the same prompts give other rows. Journals of an earlier reading are then compared row by row."""


class Recorded(NamedTuple):
    """What the journal says of the job that began it."""

    job: str
    settings: dict[str, Any]
    reading: int
    """0 for the first release, and 1 for the second."""


class JobSettings:
    """This job's, without secrets or the user's text. ``prompts`` is the flag or key that names the prompts."""

    def __init__(self, settings: dict[str, Any], prompts: str) -> None:
        self._settings = _without_secrets(json.loads(json.dumps(settings)))
        self._shown = {
            PROMPTS: prompts,
            WEIGHTS: "the config, the EOS tokens or the target's weights",
        }
        self.job = _job_name(self._settings)

    def record(self, job: str) -> str:
        return json.dumps(self._settings | {"job": job, "reading": READING})

    def parse(self, record: bytes) -> Recorded:
        """Raises ``ValueError`` or ``TypeError`` if it is damaged."""
        earlier = dict(json.loads(record))
        settings = {key: value for key, value in earlier.items() if key not in ("job", "reading")}
        if "job" in earlier:
            return Recorded(earlier["job"], without_text(settings), earlier.get("reading", 1))
        # The first release recorded no template, and extra_body as it was given.
        return Recorded(
            _job_name(earlier),
            {TEMPLATE: self._settings.get(TEMPLATE)} | _without_secrets(settings),
            0,
        )

    def with_known(self, known: dict[str, Any]) -> dict[str, Any]:
        """An earlier job's, of which only some are known."""
        return self._settings | _without_secrets(known)

    def changed(self, earlier: dict[str, Any]) -> list[str]:
        """The keys."""
        # Earlier releases recorded nothing of a served target's config.
        earlier = {TARGET_CONFIG: self._settings.get(TARGET_CONFIG)} | earlier
        changed = [
            key for key in earlier | self._settings if earlier.get(key) != self._settings.get(key)
        ]
        if WEIGHTS in changed and is_same_target(earlier.get(WEIGHTS), self._settings.get(WEIGHTS)):
            changed.remove(WEIGHTS)
        # The same weights may have moved.
        return [
            key
            for key in changed
            if key != "target.model" or WEIGHTS in changed or WEIGHTS not in earlier
        ]

    def changes(self, earlier: dict[str, Any]) -> list[str]:
        """A line for each."""
        return [
            f"  {self._shown.get(key, key)}: "
            f"was {json.dumps(earlier.get(key)):.80}, is {json.dumps(self._settings.get(key)):.80}"
            for key in self.changed(earlier)
        ]


def _job_name(settings: dict[str, Any]) -> str:
    return xxhash.xxh64_hexdigest(json.dumps(settings, sort_keys=True).encode())


def _without_secrets(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        key: comparable(value) if key == EXTRA_BODY else value
        for key, value in without_text(settings).items()
    }
