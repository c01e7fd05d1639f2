"""The sampling of a run or of a job, which stays the same once some of its work is stored."""

from collections.abc import Mapping
from typing import Any

from ds_dflash.config.schema import RunConfig
from ds_dflash.decoding.served import ServedSampling, served_sampling
from ds_dflash.generation.job_settings import JobFiles, run_files
from ds_dflash.generation.journal import begun_settings
from ds_dflash.target.model import Target
from ds_dflash.terminal import Terminal


def run_sampling(
    config: RunConfig, target: Target, checkpoint: Mapping[str, Any] | None
) -> ServedSampling:
    """Choose a run's sampling. ``checkpoint`` has the settings of its newest one, if any."""
    stored = (begun_settings(config, files) for files in run_files(config, checkpoint))
    return served_sampling(config, target, checkpoint or next(filter(None, stored), None))


def job_sampling(config: RunConfig, target: Target, files: JobFiles) -> ServedSampling:
    """Choose the sampling of a job that belongs to no run."""
    return served_sampling(config, target, begun_settings(config, files), files.prompts)


def announce_sampling(served: ServedSampling, terminal: Terminal) -> None:
    """Say how the responses are sampled, and why."""
    terminal.say(f"Sampling: {served.describe()}.")
    for note in served.notes:
        terminal.warn(note)
