"""The limits on a run's or a job's responses, which stay the same once some work is stored."""

from collections.abc import Mapping
from typing import Any

from ds_dflash.config.schema import RunConfig
from ds_dflash.generation.engine_settings import context_tokens
from ds_dflash.generation.job_settings import JobFiles, run_files
from ds_dflash.generation.journal import begun_settings
from ds_dflash.target.model import Target


def with_run_limits(
    config: RunConfig, target: Target, checkpoint: Mapping[str, Any] | None
) -> RunConfig:
    """Return the config with the limits that its run began with, where it states none.

    ``checkpoint`` has the settings of the run's newest one, if any.
    """
    stored = (begun_settings(config, files) for files in run_files(config, checkpoint))
    begun = dict(next(filter(None, stored), checkpoint or {}))
    if not config.prompt_files:
        # Where training cut its data has limited no response.
        begun.pop("data.context_tokens", None)
    return _with_limits(config, target, begun)


def with_job_limits(config: RunConfig, target: Target, files: JobFiles) -> RunConfig:
    """Do the same for a job that belongs to no run."""
    return _with_limits(config, target, begun_settings(config, files))


def _with_limits(config: RunConfig, target: Target, stored: Mapping[str, Any]) -> RunConfig:
    kept = {
        name: stored[f"generate.{name}"]
        for name in ("max_new_tokens", "stop_loops")
        if name not in config.generate.model_fields_set and f"generate.{name}" in stored
    }
    context = _kept_context(config, target, stored)
    if context:
        kept["context_tokens"] = context
    return config.model_copy(update={"generate": config.generate.model_copy(update=kept)})


def _kept_context(config: RunConfig, target: Target, stored: Mapping[str, Any]) -> int | None:
    """The context that the work began with, or None if the config's own holds."""
    begun = stored.get("generate.context_tokens") or stored.get("data.context_tokens")
    if config.generate.context_tokens or not begun:
        return None
    limit = target.max_context_tokens(served=bool(config.generate.endpoint))
    begun = min(begun, limit or begun)
    current = context_tokens(config, target)
    # A user who raises data.context_tokens wants longer responses, and the journal must object.
    # One who lowers it can still train on those that are stored.
    asks_for_more = config.data.context_tokens is not None and current > begun
    return None if current == begun or asks_for_more else begun
