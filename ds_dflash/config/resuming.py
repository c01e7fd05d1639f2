"""Which changes of settings a run may resume with, as the schema's fields are marked."""

from typing import Any

from pydantic_core import to_jsonable_python

from ds_dflash.config.load import flatten
from ds_dflash.config.schema import RunConfig
from ds_dflash.config.section import DECIDES_RESPONSES, Resume
from ds_dflash.redaction import without_text

# A path may change, or a length be given in other terms. What it stands for is stored beside it, and may not.
_DERIVED = {
    "target_fingerprint": (Resume.SAME_TARGET, "the target's config, EOS tokens or weights"),
    "data_fingerprint": (Resume.SAME_ROWS, "the prepared data"),
    "steps": (
        Resume.SAME_STEPS,
        "the number of steps (which may only rise, and only with train.lr_schedule=flat)",
    ),
}
_NO_CAUSE = {
    "data_fingerprint": "with the same settings; if the files are the same too, the data cache has lost the run's "
    "rows, and `ds-dflash prepare` of the release that began it makes them again"
}
_FIELDS = dict(RunConfig.dotted_fields())


def resume_rule(key: str) -> Resume | None:
    """The mark of a key's section, else its own."""
    marks = [
        mark
        for name in (key.partition(".")[0], key)
        if name in _FIELDS
        for mark in _FIELDS[name].metadata
    ]
    return next((mark for mark in marks if isinstance(mark, Resume)), None)


def changes_of_meaning(saved: dict[str, Any], current: dict[str, Any]) -> list[str]:
    """The changes with which going on would give a run that neither the old settings nor the new describe."""
    # Earlier releases stored the user's text as it was given.
    saved = without_text(saved)
    changed = {}
    for key, value in current.items():
        before = saved.get(key, value_before_it_existed(key))
        if value != before:
            changed[key] = f"{key} was {before!r}, now {value!r}"
    if is_same_target(saved.get("target_fingerprint"), current.get("target_fingerprint")):
        changed.pop("target_fingerprint", None)
    if current.get("train.lr_schedule") == "flat" and current["steps"] > saved["steps"]:
        del changed["steps"]
    faults = [
        text for key, text in changed.items() if key not in _DERIVED and resume_rule(key) is None
    ]
    for derived, (rule, what) in _DERIVED.items():
        if derived in changed:
            causes = [text for key, text in changed.items() if resume_rule(key) is rule]
            faults.append(
                f"{what} changed ({'; '.join(causes) or _NO_CAUSE.get(derived, 'with the same settings')})"
            )
    return faults


def is_same_target(recorded: str | None, current: str | None) -> bool:
    """By their fingerprints. Earlier releases recorded only the first part, so only that can be compared."""
    return recorded == current or (current is not None and recorded == current.partition("-")[0])


def defining_settings(saved: dict[str, Any]) -> dict[str, Any]:
    """Those of a checkpoint that tell its run from others, whichever release wrote it and however it resumed."""
    # A path may change, so init_from may; but it is all that tells two warm starts apart.
    keys = {key for key in saved if resume_rule(key) is None or key == "drafter.init_from"}
    keys -= {"steps"} if saved.get("train.lr_schedule") == "flat" else set()
    return {key: saved[key] for key in keys if saved[key] != value_before_it_existed(key)}


def response_settings(config: RunConfig) -> dict[str, Any]:
    """Those that must stay the same when ``generate`` resumes."""

    def decides(key: str) -> bool:
        marks = _FIELDS[key].metadata if key in _FIELDS else []
        return (
            Resume.FREE not in marks if key.startswith("generate.") else DECIDES_RESPONSES in marks
        )

    return {key: value for key, value in flatten(config).items() if decides(key)}


def value_before_it_existed(key: str) -> Any:
    """What a run had whose checkpoints lack the key."""
    if key == "recipe":
        return "paper"
    if key not in _FIELDS or _FIELDS[key].is_required():
        return None
    return to_jsonable_python(_FIELDS[key].get_default(call_default_factory=True))
