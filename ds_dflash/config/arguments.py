"""Arguments that several commands share, and their checks: the config, overrides and machine."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ds_dflash.config.load import apply_override
from ds_dflash.config.parsing import check_size
from ds_dflash.config.schema import RunConfig
from ds_dflash.errors import UserError
from ds_dflash.redaction import holds_secret

MAX_RANKS = 4096
LINK_GB_PER_S = 100.0
"""The default bandwidth between two GPUs, for ``plan``: between PCIe's and NVLink's."""
_WAYS_TO_GIVE_A_SECRET = {
    "mlflow": "Put it in the config file, or the whole URI in the variable MLFLOW_TRACKING_URI.",
    "generate": "Put an endpoint's key in a variable that generate.api_key_env names, "
    "and others in the config file.",
}


@dataclass(frozen=True)
class GivenSizes:
    """The data's size, as far as ``plan``'s flags give it. Tokens are means per conversation."""

    conversations: int | None = None
    prompt_tokens: int | None = None
    response_tokens: int | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and (type(value) is not int or not 0 < value <= 10**9):
                raise UserError(
                    f"--{name.replace('_', '-')} must be a whole number from 1 to a billion."
                )


NO_SIZES = GivenSizes()


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    """Add ``--config`` and the overrides, to be given to ``load_config``."""
    parser.add_argument(
        "--config", type=Path, required=True, metavar="RUN.yaml", help="the run config"
    )
    parser.add_argument(
        "overrides", nargs="*", metavar="section.key=value", help="settings that replace the file's"
    )


def refuse_secrets(overrides: Sequence[str]) -> None:
    """Refuse a password or key in an override, as DeepSpeed's launcher prints its command line."""
    for override in overrides:
        given: dict[str, Any] = {}
        apply_override(given, override)
        check_size(given, "An override")
        if not holds_secret("", given):
            continue
        (section,) = given
        # The message names only a known config key, since an unknown one may be part of the secret.
        keys = [
            key
            for key, _ in RunConfig.dotted_fields()
            if override.startswith((f"{key}=", f"{key}."))
        ]
        raise UserError(
            f"{keys[-1] if keys else 'An unknown key'}: a password or key may not be given in an "
            "override, since DeepSpeed's launcher prints its command line, even with --quiet. "
            f"{_WAYS_TO_GIVE_A_SECRET.get(section, 'Put it in the config file.')} "
            "If the launcher has printed this one where others can read it, change it."
        )


def add_machine_arguments(parser: argparse.ArgumentParser) -> None:
    """Add ``--ranks`` and ``--gpu-gib``, which describe a future launch to ``check`` and
    ``plan``."""
    parser.add_argument(
        "--ranks",
        type=int,
        metavar="N",
        help="ranks to be launched (default: the config's split, or 8)",
    )
    parser.add_argument(
        "--gpu-gib", type=float, metavar="GIB", help="memory of one GPU (default: this machine's)"
    )


def rank_count(config: RunConfig, given: int | None) -> int:
    """The value of ``--ranks``, or its default."""
    if given is None:
        targets = config.topology.target_ranks
        drafters = config.topology.drafter_ranks
        given = targets + drafters if targets and drafters else 8
    if not isinstance(given, int) or given < 1:
        raise UserError(f"--ranks must be a whole number of at least 1, not {given!r}.")
    if given > MAX_RANKS:
        raise UserError(
            f"A job may have at most {MAX_RANKS:,} ranks; lower --ranks, or those in topology."
        )
    return given


def check_positive(flag: str, value: float) -> None:
    if not 0 < value <= 10**9:
        raise UserError(f"{flag} must be a number above 0, and at most a billion.")
