"""The settings of a run's responses, by the run's other files, for a folder that was copied without their journal."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ds_dflash.config.load import read_tree
from ds_dflash.config.resuming import response_settings
from ds_dflash.config.schema import RunConfig
from ds_dflash.errors import UserError
from ds_dflash.generation.journal_settings import EXTRA_BODY, WEIGHTS
from ds_dflash.tracking.tracker import last_settings

_CONTEXT, _PRECISION = "generate.context_tokens", "target.precision"


def recorded_settings(config: RunConfig, checkpointed: Mapping[str, Any] | None) -> dict[str, Any]:
    """By dotted key. A launch records them only once it has accepted the responses, or before it writes any."""
    recorded: dict[str, Any] = {}
    # A kill or a power cut may have damaged it.
    with suppress(UserError):
        for name, value in read_tree(config.output_dir / "config.yaml").items():
            section = (
                {f"{name}.{key}": item for key, item in value.items()}
                if isinstance(value, dict)
                else {}
            )
            recorded |= section or {name: value}
    # These have the target's fingerprint, but no text of the extra body.
    shown = checkpointed or last_settings(config.folder)
    return recorded | {key: value for key, value in shown.items() if key != EXTRA_BODY}


def as_in_journal(recorded: Mapping[str, Any], config: RunConfig) -> dict[str, Any]:
    """Those of a journal's settings that follow from the ``recorded`` ones."""
    known = {key: recorded[key] for key in response_settings(config) if key in recorded}
    # The journal has the default filled in, which is the same as today's if the rows are as long.
    context = known.pop(_CONTEXT, None) or recorded.get("data.row_tokens")
    if context and context != (config.generate.context_tokens or config.data.row_tokens):
        known[_CONTEXT] = context
    if precision := recorded.get(_PRECISION):
        known[_PRECISION] = "bf16" if precision == "fp8" else precision
    if not config.generate.endpoint:
        moved = known.get("target.model", config.target.model) != config.target.model
        if "target_fingerprint" in recorded or moved:
            known[WEIGHTS] = recorded.get("target_fingerprint")
    return known
