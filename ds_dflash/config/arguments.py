"""The command-line arguments that name a run config."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ds_dflash.config.data import NO_DATA
from ds_dflash.config.schema import RunConfig
from ds_dflash.errors import UserError

MOST_RANKS = 4096
LINK_GB_PER_S = 100.0
"""What ``plan`` takes a link between two GPUs to carry unless it is told: between PCIe's speed and NVLink's."""
UNNAMED = "(no data)"
"""Stands in ``data.prompts`` where ``plan`` is given a config without data."""


@dataclass(frozen=True)
class GivenSizes:
    """What ``plan`` is told of the data. The tokens are means for one conversation."""

    conversations: int | None = None
    prompt_tokens: int | None = None
    response_tokens: int | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and (type(value) is not int or not 0 < value <= 10**9):
                raise UserError(f"--{name.replace('_', '-')} must be a whole number from 1 to a billion.")


NO_SIZES = GivenSizes()


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    """Add ``--config`` and the overrides, to be given to ``load_config``."""
    parser.add_argument("--config", type=Path, required=True, metavar="RUN.yaml", help="the run config")
    parser.add_argument("overrides", nargs="*", metavar="section.key=value", help="settings that replace the file's")


def add_machine_arguments(parser: argparse.ArgumentParser) -> None:
    """Add what a command must be told of a launch that it does not make."""
    parser.add_argument(
        "--ranks", type=int, metavar="N", help="ranks to be launched (default: the config's split, or 8)"
    )
    parser.add_argument("--gpu-gib", type=float, metavar="GIB", help="memory of one GPU (default: this machine's)")


def with_or_without_data(load: Callable[[Sequence[str]], RunConfig]) -> RunConfig:
    """``load`` validates a config with some more overrides."""
    try:
        return load([])
    except UserError as error:
        if NO_DATA not in str(error):
            raise
    return load([f"data.prompts={UNNAMED}"])


def rank_count(config: RunConfig, given: int | None) -> int:
    """The value of ``--ranks``, or its default."""
    if given is None:
        targets, drafters = config.topology.target_ranks, config.topology.drafter_ranks
        given = targets + drafters if targets and drafters else 8
    if not isinstance(given, int) or given < 1:
        raise UserError(f"--ranks must be a whole number of at least 1, not {given!r}.")
    if given > MOST_RANKS:
        raise UserError(f"A job may have at most {MOST_RANKS:,} ranks; lower --ranks, or those in topology.")
    return given


def check_positive(flag: str, value: float) -> None:
    if not 0 < value <= 10**9:
        raise UserError(f"{flag} must be a number above 0, and at most a billion.")
