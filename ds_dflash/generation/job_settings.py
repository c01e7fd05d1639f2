"""The files and settings that define a generation job, that is, the answering of one prompt file.

A journal stores the settings that it was begun with. They are compared with the current ones on
resuming, so that one output never mixes responses that were written under different settings.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from ds_dflash import migrations
from ds_dflash.config.load import read_tree
from ds_dflash.config.resuming import response_settings
from ds_dflash.config.schema import RunConfig
from ds_dflash.decoding.served import sampling_settings, stored_sampling
from ds_dflash.errors import UserError
from ds_dflash.redaction import comparable, without_text
from ds_dflash.tracking.tracker import last_settings

# Keys of the stored settings, beside the config's own.
PROMPTS = "--prompts"
TEMPLATE = "the chat template"
WEIGHTS = "the target's weights"
TARGET_CONFIG = "the target's config or EOS tokens"
IMAGE_PROCESSOR = "the settings of the target's image processor"
_EXTRA_BODY = "generate.extra_body"

READER_VERSION = 3
"""The version of the code that reads prompts. Increase it when a change makes the same file give
other conversations. A journal of an earlier version is then compared with the prompts record by
record, and not by their hash."""


@dataclass(frozen=True)
class JobFiles:
    """A job's prompts and output, and how the user has named them."""

    prompts: str
    out: Path
    prompts_key: str = "--prompts"
    """The flag or config key that named the prompts, for messages."""
    in_run: bool = False
    """Whether the output is in a run's ``output_dir``."""
    checkpoint_settings: Mapping[str, Any] | None = None
    """The settings of that run's newest checkpoint, if it has one."""

    @property
    def out_key(self) -> str:
        """The flag or config key that chose the output's place, for messages."""
        return "output_dir" if self.in_run else "--out"

    @property
    def trained_on(self) -> bool:
        """Whether the run has checkpoints, and so can resume only with these very responses."""
        return self.checkpoint_settings is not None


def run_files(config: RunConfig, checkpoint: Mapping[str, Any] | None) -> list[JobFiles]:
    """The files of a run's jobs, one for each of ``RunConfig.prompt_files``."""
    return [
        JobFiles(prompts, out, key, in_run=True, checkpoint_settings=checkpoint)
        for key, (prompts, out) in config.prompt_files.items()
    ]


class StoredSettings(NamedTuple):
    """What a journal says of the job that began it."""

    job_id: str
    settings: dict[str, Any]
    reader_version: int


class JobSettings:
    """This job's settings, with hashes in place of secrets and of the user's text."""

    def __init__(self, settings: dict[str, Any], prompts_key: str) -> None:
        # By way of JSON, so that they compare equal to stored ones.
        self._settings = _without_secrets(json.loads(json.dumps(settings)))
        self._labels = {
            PROMPTS: prompts_key,
            WEIGHTS: "the config, the EOS tokens or the target's weights",
        }
        self.job_id = xxhash.xxh64_hexdigest(json.dumps(self._settings, sort_keys=True).encode())

    def dump(self, job_id: str) -> str:
        """The text of a journal's settings file."""
        return json.dumps(self._settings | {"job": job_id, "reading": READER_VERSION})

    def parse(self, text: bytes) -> StoredSettings:
        """Read a journal's settings file. Raises ``ValueError`` or ``TypeError`` if damaged."""
        stored = migrations.upgrade_journal_settings(dict(json.loads(text)), self._settings)
        job_id = stored.pop("job")
        reader_version = stored.pop("reading")
        return StoredSettings(job_id, without_text(stored), reader_version)

    def completed(self, known: dict[str, Any]) -> dict[str, Any]:
        """Return an earlier job's ``known`` settings, with this job's in place of unknown ones."""
        return self._settings | _without_secrets(known)

    def changed_keys(self, earlier: dict[str, Any]) -> list[str]:
        """The keys of the settings that differ from the ``earlier`` ones in a way that matters."""
        current = self._settings
        changed = [key for key in earlier | current if earlier.get(key) != current.get(key)]
        same_weights = migrations.is_same_target(earlier.get(WEIGHTS), current.get(WEIGHTS))
        if WEIGHTS in changed and same_weights:
            changed.remove(WEIGHTS)
        # The same weights may have moved to another folder.
        if "target.model" in changed and WEIGHTS in earlier and WEIGHTS not in changed:
            changed.remove("target.model")
        return changed

    def describe_changes(self, earlier: dict[str, Any]) -> list[str]:
        """One line for each setting that differs from the ``earlier`` one."""
        lines = []
        changed = self.changed_keys(earlier)
        # Only a job that decodes here knows the weights.
        if (WEIGHTS in earlier) != (WEIGHTS in self._settings):
            changed = [key for key in changed if key not in (WEIGHTS, TARGET_CONFIG)]
            change = "was null, is set" if WEIGHTS in earlier else "was set, is null"
            lines.append(f"  generate.endpoint: {change}")
        for key in changed:
            then = json.dumps(earlier.get(key))
            now = json.dumps(self._settings.get(key))
            lines.append(f"  {self._labels.get(key, key)}: was {then:.80}, is {now:.80}")
        if PROMPTS in changed and IMAGE_PROCESSOR in earlier:
            lines.append("  That hash covers their images, of which one may have changed or gone.")
        return lines


def recorded_precision(precision: str) -> str:
    """The precision as a journal stores it: FP8 as bf16, so that any kind of GPU can resume."""
    return "bf16" if precision == "fp8" else precision


def read_run_settings(config: RunConfig, files: JobFiles) -> dict[str, Any]:
    """Read a run's settings, by dotted key, from its saved config and its checkpoint or metrics.

    They can stand in for the settings of a journal that is missing, because a launch records them
    only once it has accepted the responses, or before it writes any.
    """
    settings: dict[str, Any] = {}
    # A kill or a power cut may have damaged the file.
    with suppress(UserError):
        for name, value in read_tree(config.folder.config).items():
            if isinstance(value, dict) and value:
                settings |= {f"{name}.{key}": item for key, item in value.items()}
            else:
                settings[name] = value
    settings = migrations.upgrade_response_limits(settings)
    # Unlike the saved config, a checkpoint and the metrics file have the target's fingerprint. But
    # they hide the text in generate.extra_body, so that key is taken from the config.
    reported = files.checkpoint_settings or last_settings(config.folder)
    return settings | {key: value for key, value in reported.items() if key != _EXTRA_BODY}


def as_job_settings(run_settings: Mapping[str, Any], config: RunConfig) -> dict[str, Any]:
    """Reconstruct a missing journal's settings from its run's, as far as that is possible."""
    known = {key: run_settings[key] for key in response_settings(config) if key in run_settings}
    if "generate.temperature" in known:
        known |= sampling_settings(stored_sampling(known))
    # A journal stores the context length with its default filled in. A config that states none
    # has taken the run's, so only one that does can differ.
    context = known.pop("generate.context_tokens", None) or run_settings.get("data.context_tokens")
    stated = config.generate.context_tokens or config.data.context_tokens
    if context and stated and context != stated:
        known["generate.context_tokens"] = context
    if run_settings.get("target.precision"):
        known["target.precision"] = recorded_precision(run_settings["target.precision"])
    if not config.generate.endpoint:
        moved = known.get("target.model", config.target.model) != config.target.model
        if "target_fingerprint" in run_settings or moved:
            known[WEIGHTS] = run_settings.get("target_fingerprint")
    return known


def _without_secrets(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        key: comparable(value) if key == _EXTRA_BODY else value
        for key, value in without_text(settings).items()
    }
