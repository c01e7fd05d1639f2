"""Which changes of settings a run may resume with, as the schema's fields are marked.

A *mark* is an annotation on a field, such as ``Resume.FREE``; section.py defines them.
"""

from collections.abc import Mapping
from typing import Any

from pydantic_core import to_jsonable_python

from ds_dflash import migrations
from ds_dflash.config.load import flatten
from ds_dflash.config.schema import RunConfig
from ds_dflash.config.section import DECIDES_RESPONSES, Resume

_FIELDS = dict(RunConfig.dotted_fields())
SETTING_DEFAULTS: dict[str, Any] = {
    key: to_jsonable_python(_FIELDS[key].get_default(call_default_factory=True))
    for key in RunConfig.value_keys()
    if not _FIELDS[key].is_required()
}
"""The schema's default of each dotted key that has one, as a JSON value."""

# A path may change, or the run's length be given in other terms, as long as the target, the rows
# and the number of steps stay the same. A run stores those three beside its settings, under these
# keys. Each comes with the mark of the config keys that decide it, and with what messages call it.
_DERIVED = {
    "target_fingerprint": (Resume.SAME_TARGET, "the target's config, EOS tokens or weights"),
    "data_fingerprint": (Resume.SAME_ROWS, "the prepared data"),
    "steps": (
        Resume.SAME_STEPS,
        "the number of steps (which may only rise, and only with train.lr_schedule=flat)",
    ),
}
_LOST_ROWS = (
    "; if the files are the same too, the data cache has lost the run's rows, and "
    "`ds-dflash prepare` of the release that began it makes them again"
)


def resume_rule(key: str) -> Resume | None:
    """Return the ``Resume`` mark of a key's section, else the key's. None if it may not change."""
    section = key.partition(".")[0]
    marks = [*_marks(section), *_marks(key)]
    return next((mark for mark in marks if isinstance(mark, Resume)), None)


def may_change(key: str) -> bool:
    """Say whether a key may change when a run resumes, at least under some condition."""
    return resume_rule(key) is not None


def changes_of_meaning(saved: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    """Describe each change that a run cannot resume with.

    Going on would give a run that neither the ``saved`` settings nor the ``current`` ones describe.
    """
    changed = {
        key: f"{key} was {saved.get(key)!r}, now {value!r}"
        for key, value in current.items()
        if value != saved.get(key)
    }
    fingerprint = "target_fingerprint"
    if migrations.is_same_target(saved.get(fingerprint), current.get(fingerprint)):
        changed.pop(fingerprint, None)
    if current.get("train.lr_schedule") == "flat" and current["steps"] > saved["steps"]:
        del changed["steps"]

    faults = [text for key, text in changed.items() if key not in _DERIVED and not may_change(key)]
    for derived, (rule, name) in _DERIVED.items():
        if derived not in changed:
            continue
        cause = "; ".join(text for key, text in changed.items() if resume_rule(key) is rule)
        if not cause:
            cause = "with the same settings"
            if derived == "data_fingerprint":
                cause += _LOST_ROWS
        faults.append(f"{name} changed ({cause})")
    return faults


def response_settings(config: RunConfig) -> dict[str, Any]:
    """Return the settings that must stay the same when ``generate`` resumes."""
    return {key: value for key, value in flatten(config).items() if _decides_responses(key)}


def _decides_responses(key: str) -> bool:
    if key.startswith("generate."):
        return Resume.FREE not in _marks(key)
    return DECIDES_RESPONSES in _marks(key)


def _marks(key: str) -> list[Any]:
    return _FIELDS[key].metadata if key in _FIELDS else []
